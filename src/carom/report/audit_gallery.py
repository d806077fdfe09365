"""The images of an audit that took the least to break."""

import logging
import math
from dataclasses import dataclass

from torch import Tensor

from carom.audits.folder import AuditFolder
from carom.audits.pixels import read_saved, to_levels
from carom.audits.schema import Attempt, AuditRecord
from carom.store.folder import within

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fragile:
    record: AuditRecord
    attempt: Attempt
    clean: Tensor  # RGB in 0..255, unrounded
    adversarial: Tensor

    @property
    def pictures(self) -> tuple[Tensor, Tensor]:
        return to_levels(self.clean / 255), to_levels(self.adversarial / 255)


def most_fragile(audit: AuditFolder, model: str, count: int) -> list[Fragile]:
    """Fewer where files are missing: a folder is often sent without its images."""
    folder = audit.model(model)
    broken = sorted((record for record in folder.images() if record.breaking), key=_sturdiness)
    examples = []
    for record in broken[:count]:
        paths = folder.files(record)
        if not all(within(audit.path, path).is_file() for path in paths):
            _log.info("The report leaves out %s, as its files are missing.", record.id)
            continue
        clean, adversarial = (255 * read_saved(path, channels=3).expand(3, -1, -1) for path in paths)
        if clean.shape != adversarial.shape:
            _log.info("The report leaves out %s, as its clean and adversarial images differ in size.", record.id)
            continue
        examples.append(Fragile(record, record.attempts[-1], clean, adversarial))
    return examples


def _sturdiness(record: AuditRecord) -> tuple[float, float]:
    """The budget that broke an image and then, to settle ties, its clean margin."""
    margin = record.verdict(0.0).margin
    return record.attempts[-1].eps, math.inf if margin is None else margin
