"""A few images of a run or a study: what was changed, and what each victim then saw."""

import logging
from dataclasses import dataclass, field
from statistics import fmean

from torch import Tensor

from carom.data.images import read_image
from carom.report.exports import Entry
from carom.report.findings import Findings
from carom.report.names import ClassNames
from carom.report.pictures import across_classes
from carom.report.rows import Row, shared_images
from carom.store.folder import within
from carom.store.frames import mark
from carom.store.schema import ImageRecord
from carom.studies.schema import StudyModel

_IMAGES = 6
_ATTACKS = 3

_log = logging.getLogger(__name__)


@dataclass
class Example:
    record: ImageRecord
    clean: Tensor
    adversarial: list[Tensor]  # one for each attack shown
    answers: list[list[Entry]] = field(default_factory=list)  # a victim's name, then its answer on each picture


class Gallery:
    """Images of different classes, none chosen for its outcome, under a few of the first surrogate's attacks."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.rows = _choose_rows(findings)
        self._class_names = ClassNames(self.rows[0].folder.class_names())

        shared = set(shared_images(self.rows))
        records = [record for record in self.rows[0].folder.images() if record.id in shared]
        places = across_classes([record.label for record in records], _IMAGES)
        examples = [self._read(records[place]) for place in places]
        self.examples = [example for example in examples if example]
        for victim in findings.victims:
            self._add_answers(victim)

    def class_name(self, index: int) -> str:
        return self._class_names[index]

    def _read(self, record: ImageRecord) -> Example | None:
        """None where the images are gone: a folder is often sent without them."""
        paths = [self.rows[0].folder.clean(record.id), *(row.folder.adversarial(record.id) for row in self.rows)]
        if not all(within(self.findings.path, path).is_file() for path in paths):
            _log.info("The gallery leaves out %s, as its files are missing.", record.id)
            return None
        clean, *adversarial = map(read_image, paths)
        if any(image.shape != clean.shape for image in adversarial):
            _log.info("The gallery leaves out %s, as its clean and adversarial images differ in size.", record.id)
            return None
        return Example(record, clean, adversarial)

    def _add_answers(self, victim: StudyModel) -> None:
        wanted = {example.record.id for example in self.examples}
        by_attack = [
            {record.id: record for record in row.folder.predictions(victim.specs[0]) if record.id in wanted}
            for row in self.rows
        ]
        name = Entry(victim.name, mark=mark(self.rows[0].score(victim)))
        for example in self.examples:
            records = [by_id[example.record.id] for by_id in by_attack]
            clean = Entry(self.class_name(records[0].clean), style="" if records[0].clean_correct else "wrong")
            attacked = [
                Entry(self.class_name(record.adversarial), style="fooled" if record.fooled else "")
                for record in records
            ]
            example.answers.append([name, clean, *attacked])


def _choose_rows(findings: Findings) -> list[Row]:
    """The attack that transfers best, its baseline and the first others, all with the same clean images and targets."""
    rows = findings.groups()[0].rows
    best = max(rows, key=lambda row: fmean(row.by_seed(row.transfer_victims) or [0]))
    alike = [row for row in rows if row.results.size == best.results.size and row.results.target == best.results.target]

    def urgency(row: Row) -> tuple[bool, bool, bool]:
        is_noise = row.gradients == 0
        return row is best, row is findings.baseline(best), not is_noise

    chosen = sorted(alike, key=urgency, reverse=True)[:_ATTACKS]
    return [row for row in alike if row in chosen]
