"""A run's data before any model has seen it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Dataset

from carom.data.dataset import Data, open_data
from carom.data.samples import File
from carom.distributed import THREADS
from carom.errors import CaromError
from carom.store.folder import RunFolder

DataSource = str | Path | Dataset[Any] | DataLoader[Any]


@dataclass(frozen=True)
class Inputs:
    """Opened data, with what a run records about it."""

    data: Data
    source: str
    digest: str
    readers: int  # a user's Dataset need not be safe to read from several threads
    labels: str | Path | None = None  # as the user gave it
    reopen_whole: Callable[[], Data] | None = None  # where a limit may have left images out
    # For the images of an earlier run that was model-labelled: that model, and its label for each id.
    labeller: str | None = None
    predictions: dict[str, int] = field(default_factory=dict)


def open_inputs(
    source: DataSource,
    limit: int | None,
    label_base: int | None,
    labels: str | Path | None = None,
    pixel_max: float | None = None,
) -> Inputs:
    """The arguments are those of `open_data`. The `clean` or `adversarial` folder of a run keeps that run's labels."""
    on_disk = isinstance(source, str | Path)
    earlier = _run_that_saved(Path(source)) if isinstance(source, str | Path) and labels is None else None
    reopen = partial(
        open_data, source, label_base=label_base, labels="model" if earlier else labels, pixel_max=pixel_max
    )
    data = reopen(limit=limit)
    inputs = Inputs(
        data,
        source=str(source) if on_disk else type(source).__name__,
        digest=data.digest(),
        readers=THREADS if on_disk else 1,
        labels=labels,
        reopen_whole=None if limit is None else reopen,
    )
    return _with_stored_labels(inputs, earlier) if earlier else inputs


def _run_that_saved(folder: Path) -> RunFolder | None:
    folder = folder.expanduser().resolve()
    run = RunFolder(folder.parent)
    return run if folder.name in ("clean", "adversarial") and run.manifest_file.is_file() else None


def _with_stored_labels(inputs: Inputs, run: RunFolder) -> Inputs:
    results = run.results()
    folder = Path(inputs.source).expanduser()
    records = {folder / f"{record.id}.png": record for record in run.images()}
    samples = []
    predictions = {}
    for sample in inputs.data.samples:
        assert isinstance(sample.source, File)
        record = records.get(sample.source.path)
        if record is None:
            raise CaromError(
                f"{sample.source.path} is not one of the images of the run in {run.path}, so it has no label there. "
                "Remove it, or use --labels model."
            )
        if results.data.labels == "model":
            predictions[sample.id] = record.label
        samples.append(replace(sample, label=None if predictions else record.label, target=record.target))
    layout = "a run's images, " + ("no labels" if predictions else "with its labels")
    data = Data(samples, layout)
    targeted = results.target is not None
    return replace(
        inputs,
        data=data,
        digest=data.digest() if targeted else inputs.digest,
        labeller=results.labeller,
        predictions=predictions,
    )
