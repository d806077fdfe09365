"""Scoring a victim on the saved pixels of any number of run folders that share their data."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from math import ceil
from pathlib import Path

from torch import Tensor

from carom.data.images import read_image
from carom.distributed import THREADS, Worker, ahead
from carom.errors import CaromError
from carom.models.inspect import class_names, weights_digest
from carom.runs import pixels
from carom.runs.classifiers import Classifier
from carom.runs.sources import Source, behaviour, defences_of
from carom.store.files import Scratch
from carom.store.folder import RunFolder, file_name
from carom.store.schema import ImageRecord, Results, VictimInfo, VictimRecord
from carom.store.summary import with_victim

_UNIT = 32


def _units(folder: RunFolder) -> Iterator[list[bytes]]:
    """The lines of images.jsonl in units. The file is closed between them, as a study reads hundreds in step."""
    offset = 0
    while True:
        with folder.images_file.open("rb") as file:
            file.seek(offset)
            lines = list(islice(file, _UNIT))
        if not lines:
            return
        offset += sum(map(len, lines))
        yield lines


def _read(path: Path, channels: int, digest: str) -> Tensor:
    image = read_image(path, channels=channels) if path.is_file() else None
    if image is None or pixels.digest(image) != digest:
        raise CaromError(f"{path} is missing, or was changed after the run saved it. Restore it, or start a new run.")
    return image


class _Scoring:
    """One victim on folders whose clean images are the same, so that it classifies those once."""

    def __init__(self, victim: VictimInfo, runs: dict[RunFolder, Results], worker: Worker) -> None:
        self.victim, self.like = victim, next(iter(runs.values()))
        self.stage = file_name(victim.name, victim.model_dump_json())
        self.units = ceil(self.like.data.count / _UNIT)
        self.scored = [folder for folder, results in runs.items() if victim.name in results.victims]
        self.folders = [folder for folder in runs if folder not in self.scored]
        self.left = {
            (folder, number)
            for number in worker.share(range(self.units))
            for folder in self.folders
            if not Scratch(folder.path).has(self.stage, number)
        }
        self.clean: dict[str, int] = {}

    def work(self) -> int:
        return sum(min(_UNIT, self.like.data.count - number * _UNIT) for _, number in self.left)

    def _reads(
        self, pool: ThreadPoolExecutor
    ) -> Iterator[tuple[RunFolder, int, int, list[ImageRecord], Iterator[Tensor]]]:
        channels = self.like.channels
        for number, chunks in enumerate(zip(*map(_units, self.folders), strict=True)):
            for folder, lines in zip(self.folders, chunks, strict=True):
                if (folder, number) in self.left:
                    images = [image for line in lines if not (image := ImageRecord.model_validate_json(line)).skipped]
                    files = [(folder.adversarial(image.id), channels, image.digest.split()[1]) for image in images]
                    yield folder, number, len(lines), images, pool.map(lambda file: _read(*file), files)

    def run(self, classifier: Classifier, advance: Callable[[int], None]) -> None:
        classes, channels = self.like.classes, self.like.channels
        if self.left and self.scored:
            self.clean = {record.id: record.clean for record in self.scored[0].predictions(self.victim.name)}
        with ThreadPoolExecutor(THREADS) as pool:
            for folder, number, size, images, adversarial in ahead(self._reads(pool)):
                new = [image for image in images if image.id not in self.clean]
                files = [(folder.clean(image.id), channels, image.digest.split()[0]) for image in new]
                clean = pool.map(lambda file: _read(*file), files)
                after = classifier.predict(_by_id(images, adversarial), classes)
                self.clean |= classifier.predict(_by_id(new, clean), classes)
                records = (_judge(image, self.clean[image.id], after[image.id]) for image in images)
                Scratch(folder.path).commit(self.stage, number, records)
                advance(size)

    def finish(self) -> None:
        for folder in self.folders:
            scratch = Scratch(folder.path)
            scratch.merge(self.stage, self.units, folder.victim_file(self.victim.name))
            white_box = any(member.digest == self.victim.digest for member in folder.manifest().surrogates)
            victim = self.victim.model_copy(update={"white_box": white_box})
            scratch.write_json(folder.results_file, with_victim(folder, victim))


def _by_id(images: Sequence[ImageRecord], tensors: Iterator[Tensor]) -> dict[str, Tensor]:
    return {image.id: tensor for image, tensor in zip(images, tensors, strict=True)}


def _judge(image: ImageRecord, clean: int, adversarial: int) -> VictimRecord:
    fooled = adversarial != image.label if image.target is None else adversarial == image.target
    return VictimRecord(
        id=image.id, clean=clean, adversarial=adversarial, clean_correct=clean == image.label, fooled=fooled
    )


def _check_same(victim: VictimInfo, names: list[str] | None, folder: RunFolder, results: Results) -> None:
    stored = results.victims.get(victim.name)
    if stored and (stored.digest, stored.behaviour) != (victim.digest, victim.behaviour):
        raise CaromError(
            f"{folder.path} has results for {victim.name} with other weights or preprocessing, and they were left "
            "untouched. Give the new model another name, or use another folder."
        )
    expected = folder.class_names()
    if names and expected and names != expected and sorted(names) == sorted(expected):
        raise CaromError(
            f"{victim.name} has the run's classes in another order, so its predictions cannot be compared. "
            "Wrap it in a factory that reorders its logits."
        )


def score(folders: Sequence[RunFolder], source: Source, worker: Worker) -> None:
    """Add a victim to each folder that lacks it. The caller holds the folders."""
    model = source.load()
    victim = VictimInfo(
        name=source.name,
        spec=source.spec,
        digest=weights_digest(model),
        behaviour=behaviour(model),
        defences=defences_of(model),
        white_box=False,
    )
    groups: dict[object, dict[RunFolder, Results]] = {}
    for folder in folders:
        results = folder.results()
        _check_same(victim, class_names(model), folder, results)
        groups.setdefault((results.size, results.channels, results.classes), {})[folder] = results
    scorings = [_Scoring(victim, runs, worker) for runs in groups.values()]
    advance = worker.stage(f"Scoring {source.name}", sum(scoring.work() for scoring in scorings))
    classifier = Classifier(source.name, model, worker)
    for scoring in scorings:
        scoring.run(classifier, advance)
    worker.lead_each(_Scoring.finish, scorings)


def score_all(folders: Sequence[RunFolder], victims: Sequence[Source], worker: Worker) -> None:
    """Score each victim in turn, with one in memory at a time, then drop the folders' unfinished work."""
    for victim in victims:
        score(folders, victim, worker)
    worker.lead_each(Scratch.clear, (Scratch(folder.path) for folder in folders))
