"""One model's audit, made one fixed unit of images at a time."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import ceil

from carom.attacks.attack import Attack
from carom.audits import pixels, resuming
from carom.audits.attacking import Attacker, Case
from carom.audits.budgets import ON_THE_GRID
from carom.audits.folder import AuditFolder
from carom.audits.schema import AuditRecord, ModelManifest
from carom.audits.verdicts import Verdicts
from carom.distributed import THREADS, Worker, ahead
from carom.engine.hardware import chunk_size
from carom.errors import CaromError
from carom.models.model import Size
from carom.runs.identity import identify
from carom.runs.inputs import Inputs
from carom.runs.job import STAGE, device_name, in_units, sizing
from carom.runs.pixels import batches
from carom.runs.probes import find_probes
from carom.runs.sources import NamedModel
from carom.runs.surrogates import LoadedSurrogate
from carom.runs.task import Task
from carom.store.files import Scratch
from carom.store.schema import Resize

_log = logging.getLogger(__name__)

_IMAGES_CHECKED_AGAIN = 16
_SAME_MARGIN = 0.25  # Within this, another answer may come from another machine's rounding.


@dataclass(frozen=True)
class Plan:
    """What all the models of an audit share."""

    folder: AuditFolder
    inputs: Inputs
    attacks: Sequence[Attack]  # one for each budget, from the smallest up
    seed: int
    size: int | Size | None
    resize: Resize
    worker: Worker


class ModelJob:
    """Making one loads and checks the model, and writes nothing."""

    def __init__(self, named: NamedModel, plan: Plan) -> None:
        worker = plan.worker
        self.named = named
        self.plan = plan
        self.folder = plan.folder.model(named.name)
        self.scratch = Scratch(self.folder.path)
        self.task = Task(plan.inputs, LoadedSurrogate([named], None, worker), plan.size, plan.resize)
        self.probes = sizing(self.task).probes
        self.classifier = self.task.surrogate.classifier
        self.classifier.predict({"the first image": self.task.example}, self.task.classes)
        self.verdicts = Verdicts(self.classifier, self.probes, plan.seed)
        self.manifest = self._measure()
        if self.folder.started():
            self._adopt()
            for index, record in islice(self._saved(), _IMAGES_CHECKED_AGAIN):
                self._check_floats(index, record)
                self._judge_again(record)

    def _measure(self) -> ModelManifest:
        task = self.task
        worker = self.plan.worker
        # An attack takes hundreds of steps on a shrinking batch, so units are as large as the device likes them.
        suitable = min(chunk_size(worker.device, sizing(task).pixels), ceil(len(task.data) / worker.count))
        return ModelManifest(
            **dict(identify(self.named, self.classifier, self.probes)),
            data=task.info,
            classes=task.classes,
            size=task.size,
            draws=self.verdicts.draws,
            unit=worker.batch_size or suitable,
            device=device_name(worker.device),
        )

    def _adopt(self) -> None:
        """Continue what the folder holds, in its own units, or refuse if that was made with another model."""
        stored = self.folder.manifest()
        if stored == self.manifest:
            return
        resuming.check_input(self.plan.folder, stored, self.manifest)
        if stored.probes != self.probes.digest:
            self.probes = find_probes(self.folder, stored.probes or "", None)
            self.manifest = self._measure()
        resuming.check_model(self.plan.folder, stored, self.manifest)
        self.manifest = stored

    def _saved(self) -> Iterator[tuple[int, AuditRecord]]:
        """Each image that is done, with its index in the data."""
        for unit, records in zip(self._units(), self._whole_units(), strict=True):
            if records:
                yield from ((index, record) for index, record in zip(unit, records, strict=True) if not record.skipped)

    def _check_floats(self, index: int, record: AuditRecord) -> None:
        """A Dataset's digest is of its images in 8 bits, so it does not show that they were rounded since."""
        now = pixels.read_clean(self.task, index)
        if isinstance(now, str) or (now.eight_bit and record.eight_bit):
            return
        before = pixels.read_saved(self.folder.files(record)[0], self.task.channels)
        if before.shape != now.pixels.shape or (before - now.pixels).abs().max() * 255 > ON_THE_GRID:
            raise resuming.other_data(self.plan.folder)

    def _judge_again(self, record: AuditRecord) -> None:
        """The probes are 8-bit and far from any boundary, so they miss edits that a saved worst case shows."""
        if self.manifest.draws > 1:
            return
        image = pixels.read_saved(self.folder.files(record)[1], self.task.channels)
        eps = self.plan.attacks[-1].eps
        before = record.verdict(eps)
        (now,) = self.verdicts(image[None], [record.label], eps)
        if now.correct != before.correct and abs((now.margin or 0) - (before.margin or 0)) > _SAME_MARGIN:
            raise resuming.edited(self.plan.folder, self.named.name, "predictions")

    def _units(self) -> list[range]:
        return in_units(self.manifest.data.count, self.manifest.unit)

    def _merged_records(self) -> list[AuditRecord] | None:
        """The records of a model that was finished. None if it was not, or if they are damaged."""
        if not self.folder.images_file.exists():
            return None
        try:
            return list(self.folder.records())
        except CaromError:
            return None

    def _whole_units(self) -> Iterator[list[AuditRecord] | None]:
        """Each unit's records, or None where any of its records or files is missing."""
        merged = self._merged_records()
        for number, unit in enumerate(self._units()):
            records = merged[unit.start : unit.stop] if merged else self._committed(number, unit)
            yield records if self._has_files(records) else None

    def _committed(self, number: int, unit: range) -> list[AuditRecord] | None:
        return self.scratch.read(STAGE, number, AuditRecord, len(unit))

    def _has_files(self, records: list[AuditRecord] | None) -> bool:
        if records is None:
            return False
        saved = (record for record in records if not record.skipped)
        return all(pixels.is_whole(path) for record in saved for path in self.folder.files(record))

    def run(self) -> None:
        """Do what is left. The caller holds the audit's folder."""
        worker = self.plan.worker
        worker.on_leader(self._begin)
        self._adopt()  # The leader chose the unit.
        if not self.folder.images_file.exists():
            self._audit_what_is_left()
        worker.on_leader(self._finish)

    def _begin(self) -> None:
        folder = self.folder
        if folder.started():
            self._adopt()  # Another command may have used the folder before this one got hold of it.
        else:
            self.scratch.clear()
            self.scratch.write_json(folder.manifest_file, self.manifest)
        self.probes.save(folder)
        self.scratch.write_class_names(folder, self.task.class_names)
        if folder.images_file.exists():
            self._reopen_if_damaged()

    def _reopen_if_damaged(self) -> None:
        units = list(self._whole_units())
        if all(units):
            return
        _log.warning("%s has lost records or images, so those are audited again.", self.folder.path)
        for number, records in enumerate(units):
            if records:
                self.scratch.commit(STAGE, number, records)
        self.folder.images_file.unlink()

    def _audit_what_is_left(self) -> None:
        plan = self.plan
        mine = plan.worker.share(enumerate(self._units()))
        left = [(number, unit) for number, unit in mine if not self._has_files(self._committed(number, unit))]
        work = sum(len(unit) for _, unit in left) * len(plan.attacks)
        advance = plan.worker.stage(f"Auditing {self.named.name}", work)
        read = partial(pixels.read_clean, self.task)
        with ThreadPoolExecutor(plan.inputs.readers) as readers, ThreadPoolExecutor(THREADS) as writers:
            for number, unit, images in ahead((number, unit, readers.map(read, unit)) for number, unit in left):
                records, cases = self._open_cases(unit, images)
                advance((len(records) - len(cases)) * len(plan.attacks))
                self._attack(cases, advance)
                list(writers.map(self._save, cases))
                self.scratch.commit(STAGE, number, records)

    def _open_cases(
        self, unit: range, images: Iterable[pixels.CleanImage | str]
    ) -> tuple[list[AuditRecord], list[Case]]:
        """A record for every image of the unit, and a case for each that can be read."""
        records = []
        cases = []
        for index, image in zip(unit, images, strict=True):
            sample = self.task.data.samples[index]
            if isinstance(image, str):
                records.append(AuditRecord(id=sample.id, skipped=image))
                continue
            record = AuditRecord(id=sample.id, eight_bit=image.eight_bit, rounded=image.rounded)
            if sample.label is not None:
                record.label = sample.label
            records.append(record)
            cases.append(Case(record, image.pixels, worst=image.pixels))
        return records, cases

    def _attack(self, cases: Sequence[Case], advance: Callable[[int], None]) -> None:
        plan = self.plan
        attacker = Attacker(self.task, plan.attacks, self.verdicts, plan.seed, plan.worker.device)
        for eight_bit in (True, False):
            alike = [case for case in cases if case.record.eight_bit == eight_bit]
            for positions in batches([case.clean for case in alike], plan.worker.batch_size or self.manifest.unit):
                attacker([alike[position] for position in positions], advance)

    def _save(self, case: Case) -> None:
        if not case.record.skipped:
            for path, image in zip(self.folder.files(case.record), (case.clean, case.worst), strict=True):
                self.scratch.write(path, [pixels.encode(image, path)])

    def _finish(self) -> None:
        if not self.folder.images_file.exists():
            self.scratch.merge(STAGE, len(self._units()), self.folder.images_file)
        self.scratch.clear()
