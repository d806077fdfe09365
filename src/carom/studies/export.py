"""`carom export`, as a function."""

from os import PathLike
from pathlib import Path

from carom.errors import CaromError
from carom.runs.export import check_empty, export_run
from carom.store.folder import RunFolder, file_name, within
from carom.store.schema import Results
from carom.studies.folder import StudyFolder


def export(folder: str | PathLike[str] | Results | RunFolder | StudyFolder, out: str | PathLike[str]) -> list[Path]:
    """Copy the images of a run or a study to `out`, in the layout that TransferAttack's evaluator reads.

    A study gives a subfolder for each finished cell. Returns the folders that were written.
    """
    path = Path(folder) if isinstance(folder, str | PathLike) else folder.path
    out = Path(out)
    check_empty(out)
    study = StudyFolder(path)
    if study.index_file.is_file():
        runs = {}
        for cell, _ in study.results():
            name = file_name(f"{cell.attack} from {cell.surrogate} seed {cell.seed}")
            runs[out / name] = RunFolder(within(path, study.run(cell).path))
        if not runs:
            raise CaromError(f"The study in {path} has no finished run. Repeat the command that started it.")
    else:
        runs = {out: RunFolder(path)}
    for destination, run in runs.items():
        export_run(run, destination)
    return list(runs)
