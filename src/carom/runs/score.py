"""Scoring a victim on the saved pixels of any number of run folders that share their data."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from math import ceil
from pathlib import Path

from torch import Tensor

from carom.data.images import BrokenImage, read_image
from carom.distributed import THREADS, Worker, ahead
from carom.errors import CaromError
from carom.models.inspect import class_names
from carom.runs import pixels
from carom.runs.class_order import check_class_order
from carom.runs.classifiers import Classifier
from carom.runs.identity import Access, access, identify
from carom.runs.probes import Probes, choose_probes, make_probes, probe_count, spread
from carom.runs.sources import NamedModel, defences_of
from carom.runs.task import Task
from carom.store.files import Scratch
from carom.store.folder import RunFolder, damaged, file_name, parse
from carom.store.identity import difference, is_conclusive
from carom.store.schema import ImageRecord, ModelInfo, Results, VictimInfo, VictimRecord
from carom.store.summary import with_victim

_log = logging.getLogger(__name__)

_SMALLEST_UNIT = 32


def _units(folder: RunFolder, size: int) -> Iterator[list[ImageRecord]]:
    """The attacked images of each unit. The file is closed between units, as a study reads hundreds in step."""
    offset = 0
    while True:
        with folder.images_file.open("rb") as file:
            file.seek(offset)
            lines = list(islice(file, size))
        if not lines:
            return
        offset += sum(map(len, lines))
        records = (parse(ImageRecord, line, folder.images_file) for line in lines)
        yield [record for record in records if not record.skipped]


@dataclass(frozen=True)
class _SavedImages:
    """Reads a folder's images, and refuses any that is not as it was saved."""

    folder: RunFolder
    channels: int

    def clean(self, record: ImageRecord) -> Tensor:
        return self._read(self.folder.clean(record.id), record.digest.split()[0])

    def adversarial(self, record: ImageRecord) -> Tensor:
        return self._read(self.folder.adversarial(record.id), record.digest.split()[1])

    def _read(self, path: Path, digest: str) -> Tensor:
        try:
            image = read_image(path, channels=self.channels)
        except BrokenImage as error:
            raise damaged(path) from error
        if pixels.digest(image) != digest:
            raise damaged(path)
        return image


@dataclass(frozen=True)
class _Unit:
    """Work for one folder, whose adversarial images are already being read."""

    saved: _SavedImages
    number: int
    records: list[ImageRecord]
    adversarial: Iterator[Tensor]


class _Scoring:
    """One victim on folders that share their data, so that it classifies each clean image once."""

    def __init__(self, named: NamedModel, classifier: Classifier, probes: Probes, runs: dict[RunFolder, Results]):
        self.classifier = classifier
        self.probes = probes
        self.runs = runs
        self.like = next(iter(runs.values()))
        self.victim = identify(named, classifier, probes)
        self.unit = max(_SMALLEST_UNIT, self.like.unit)
        self.units = ceil(self.like.data.count / self.unit)
        self.stage = file_name(named.name, f"{named.name} in units of {self.unit}")
        self.scored = [folder for folder in runs if self._is_scored(folder)]
        self.folders = [folder for folder in runs if folder not in self.scored]
        self.left: set[tuple[RunFolder, int]] = set()

    def _is_scored(self, folder: RunFolder) -> bool:
        """Whether the folder has this victim's records. Refuses one that has another model's under its name."""
        stored = self.runs[folder].victims.get(self.victim.name)
        if stored is None:
            return False
        changed = difference(stored, self.victim)
        if not changed and not folder.has_whole_records(stored.name):
            _log.info("%s is damaged, so %s is scored again.", folder.victim_file(stored.name), stored.name)
            return False
        if not changed and not is_conclusive(stored) and not self._repeats_predictions(folder):
            changed = "predictions"
        if changed:
            raise _other_victim(folder, stored.name, changed)
        return True

    def _repeats_predictions(self, folder: RunFolder) -> bool:
        saved = _SavedImages(folder, self.like.channels)
        records = list(islice(folder.images(), _SMALLEST_UNIT))
        before = self._predict(records, map(saved.clean, records))
        after = self._predict(records, map(saved.adversarial, records))
        stored = islice(folder.predictions(self.victim.name), len(records))
        return all((each.clean, each.adversarial) == (before[each.id], after[each.id]) for each in stored)

    def _predict(self, records: Sequence[ImageRecord], images: Iterator[Tensor]) -> dict[str, int]:
        by_id = {record.id: image for record, image in zip(records, images, strict=True)}
        return self.classifier.predict(by_id, self.like.classes, self.like.seed)

    def begin(self) -> None:
        """Drop unfinished work that another model did under this name."""
        for folder in self.folders:
            self.probes.save(folder)
            scratch = Scratch(folder.path)
            earlier = scratch.author(self.stage, ModelInfo)
            if earlier is None or not is_conclusive(earlier) or difference(earlier, self.victim):
                scratch.restart(self.stage, self.victim)

    def find_work(self, worker: Worker) -> int:
        """Note this worker's units that are not done, and return how many images they have."""
        mine = set(worker.share(range(self.units)))
        for folder in self.folders:
            scratch = Scratch(folder.path)
            for number, records in enumerate(_units(folder, self.unit)):
                if number in mine and scratch.read(self.stage, number, VictimRecord, len(records)) is None:
                    self.left.add((folder, number))
        return sum(self._size(number) for _, number in self.left)

    def _size(self, number: int) -> int:
        return min(self.unit, self.like.data.count - number * self.unit)

    def _reads(self, pool: ThreadPoolExecutor) -> Iterator[_Unit]:
        in_step = zip(*(_units(folder, self.unit) for folder in self.folders), strict=True)
        for number, records_by_folder in enumerate(in_step):
            for folder, records in zip(self.folders, records_by_folder, strict=True):
                if (folder, number) in self.left:
                    saved = _SavedImages(folder, self.like.channels)
                    yield _Unit(saved, number, records, pool.map(saved.adversarial, records))

    def run(self, advance: Callable[[int], None]) -> None:
        before: dict[tuple[str, str], int] = {}  # by `_clean_key`
        if self.left and self.scored:
            scored = zip(self.scored[0].images(), self.scored[0].predictions(self.victim.name), strict=True)
            before = {_clean_key(image): verdict.clean for image, verdict in scored}
        with ThreadPoolExecutor(THREADS) as pool:
            for unit in ahead(self._reads(pool)):
                new = [record for record in unit.records if _clean_key(record) not in before]
                clean = pool.map(unit.saved.clean, new)
                after = self._predict(unit.records, unit.adversarial)
                predicted = self._predict(new, clean)
                before |= {_clean_key(record): predicted[record.id] for record in new}
                verdicts = (_judge(record, before[_clean_key(record)], after[record.id]) for record in unit.records)
                Scratch(unit.saved.folder.path).commit(self.stage, unit.number, verdicts)
                advance(self._size(unit.number))

    def finish(self) -> None:
        known: dict[str, Access] = {}
        for folder in self.folders:
            surrogates = self.runs[folder].surrogates
            key = repr(surrogates)
            if key not in known:
                known[key] = access(self.victim, self.classifier.model, surrogates)
            scratch = Scratch(folder.path)
            scratch.merge(self.stage, self.units, folder.victim_file(self.victim.name))
            scratch.write_json(folder.results_file, with_victim(folder, self._info(known[key])))

    def _info(self, had: Access) -> VictimInfo:
        reference = self.classifier.measure(self.probes.images)
        # Only a surrogate's tensors are looked up later, and a study stores each victim in every cell.
        fingerprints = [each.model_copy(update={"tensors": []}) for each in self.victim.fingerprints]
        return VictimInfo(
            **dict(self.victim.model_copy(update={"fingerprints": fingerprints})),
            defences=defences_of(self.classifier.model),
            white_box=had == "white",
            grey_box=had == "grey",
            random=reference.random,
            fallbacks=list(reference.notes),
        )


def _clean_key(record: ImageRecord) -> tuple[str, str]:
    """The same file has other clean pixels in a folder that resized it differently."""
    return record.id, record.digest.split()[0]


def _other_victim(folder: RunFolder, name: str, changed: str) -> CaromError:
    return CaromError(
        f"{folder.path} has results for {name} with other {changed}, and they were left untouched. "
        "Give the new model another name, or use another folder."
    )


def _judge(image: ImageRecord, clean: int, adversarial: int) -> VictimRecord:
    fooled = adversarial != image.label if image.target is None else adversarial == image.target
    return VictimRecord(
        id=image.id, clean=clean, adversarial=adversarial, clean_correct=clean == image.label, fooled=fooled
    )


def _probes_of(folder: RunFolder, results: Results) -> Probes:
    """The folder's probes. One of format 1 gets them from its clean images."""
    probes = choose_probes(folder, results)
    if probes is not None:
        return probes
    saved = _SavedImages(folder, results.channels)
    records = list(folder.images())
    example = saved.clean(records[0])
    count = probe_count(example, results.classes)
    images = (saved.clean(records[index]) for index in spread(len(records), count // 2))
    return make_probes([image for image in images if image.shape == example.shape], count)


def check_victims(
    victims: Sequence[NamedModel], task: Task, probes: Probes, worker: Worker, earlier: Sequence[RunFolder] = ()
) -> None:
    """Try each victim that the user supplies. Only running one shows whether it fits, and that must not wait.

    It must also be the model that the `earlier` folders know by its name.
    """
    in_the_data = [(task.data.class_names or {}).get(label, "") for label in range(task.classes)]
    for victim in victims:
        if victim.is_own:
            classifier = Classifier(victim.name, victim.load(), worker)
            classifier.measure(probes.images)
            classifier.predict({"the first image": task.example}, task.classes)
            for expected in (task.class_names, in_the_data):
                check_class_order(victim.name, class_names(classifier.model), expected)
            _check_unchanged(victim, classifier, earlier)


def _check_unchanged(victim: NamedModel, classifier: Classifier, folders: Sequence[RunFolder]) -> None:
    """Compare the victim with the first of the folders that has scored it."""
    for folder in folders:
        results = folder.results() if folder.results_file.exists() else None
        if results and victim.name in results.victims:
            now = identify(victim, classifier, _probes_of(folder, results))
            changed = difference(results.victims[victim.name], now)
            if changed:
                raise _other_victim(folder, victim.name, changed)
            return


def score(folders: Sequence[RunFolder], victim: NamedModel, worker: Worker) -> None:
    """Add a victim to each folder that lacks it. The caller holds the folders."""
    classifier = Classifier(victim.name, victim.load(), worker)
    groups: dict[object, tuple[Probes, dict[RunFolder, Results]]] = {}
    for folder in folders:
        results = folder.results()
        check_class_order(victim.name, class_names(classifier.model), folder.class_names())
        probes = _probes_of(folder, results)
        seed = results.seed if classifier.measure(probes.images).random else None
        alike = (results.size, results.classes, max(_SMALLEST_UNIT, results.unit), probes.digest, seed)
        groups.setdefault(alike, (probes, {}))[1][folder] = results
    scorings = [_Scoring(victim, classifier, probes, runs) for probes, runs in groups.values()]
    worker.on_leader_for_each(_Scoring.begin, scorings)
    work = sum(scoring.find_work(worker) for scoring in scorings)
    classifier.expected = 2 * work  # Clean and attacked.
    advance = worker.stage(f"Scoring {victim.name}", work)
    for scoring in scorings:
        scoring.run(advance)
    worker.on_leader_for_each(_Scoring.finish, scorings)


def score_all(folders: Sequence[RunFolder], victims: Sequence[NamedModel], worker: Worker) -> None:
    """Score each victim in turn, with one in memory at a time, then drop the folders' unfinished work."""
    # A run comes after its earlier steps, so a victim that it has is in all of those too.
    folders = [each for folder in folders for each in folder.along_the_way().values() or [folder]]
    for victim in victims:
        score(folders, victim, worker)
    worker.on_leader_for_each(Scratch.clear, (Scratch(folder.path) for folder in folders))
