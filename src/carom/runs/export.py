"""A run's images, laid out for the evaluator of TransferAttack."""

import csv
import logging
import shutil
from pathlib import Path

from carom.errors import CaromError
from carom.store.folder import RunFolder, within

_log = logging.getLogger(__name__)

_ITS_SIZE = (224, 224)
_ITS_CLASSES = 1000


def check_empty(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CaromError(f"{out} is not empty. Give a new or empty folder for the export.")


def export_run(folder: RunFolder, out: Path) -> None:
    """Write `labels.csv`, the clean `images/` and the `adversarial/` ones.

    The evaluator takes `out` as its --input_dir, and `out/adversarial` as its --output_dir.
    """
    results = folder.results()
    folder.check_images()
    if (results.size or _ITS_SIZE, results.classes) != (_ITS_SIZE, _ITS_CLASSES):
        _log.warning("TransferAttack's evaluator resizes to 224×224 and expects 1,000 classes, unlike %s.", folder.path)
    lines = []
    for record in folder.images():
        name = f"{record.id}.png"
        files = {"images": folder.clean(record.id), "adversarial": folder.adversarial(record.id)}
        for kind, source in files.items():
            destination = within(out, out / kind / name)
            destination.parent.mkdir(parents=True, exist_ok=True)
            # A copy and not a link, because TransferAttack writes over the files in its --output_dir.
            shutil.copyfile(within(folder.path, source), destination)
        lines.append([name, record.label] if results.target is None else [name, record.label, record.target])
    header = ["filename", "label"] if results.target is None else ["filename", "label", "targeted_label"]
    with (out / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *lines])
