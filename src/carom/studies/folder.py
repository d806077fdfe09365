"""Where things are in a study's folder, and how to read them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from carom.errors import CaromError
from carom.store.folder import RunFolder, read_json
from carom.store.schema import Results
from carom.store.summary import with_only
from carom.studies.frames import study_frame, study_html
from carom.studies.schema import Cell, StudyIndex

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @property
    def index_file(self) -> Path:
        return self.path / "study.json"

    def index(self) -> StudyIndex:
        if not self.index_file.is_file():
            raise CaromError(f"{self.path} is not a study's folder: it has no study.json.")
        return read_json(StudyIndex, self.index_file)

    def run(self, cell: Cell) -> RunFolder:
        return RunFolder(self.path / cell.folder)

    def results(self) -> list[tuple[Cell, Results]]:
        """The cells whose images are crafted, each with those of the study's victims that it has been scored on.

        A cell's folder keeps a victim that was dropped from the study, so that adding it again costs nothing.
        """
        index = self.index()
        specs = [victim.specs[0] for victim in index.victims]
        crafted = [cell for cell in index.cells if self.run(cell).results_file.is_file()]
        return [(cell, with_only(self.run(cell).results(), specs)) for cell in crafted]

    def to_frame(self, per_image: bool = False, per_step: bool = False) -> "DataFrame":
        """A pandas table with a row for each cell and victim. `per_image` and `per_step` give one for each of those."""
        return study_frame(self, per_image, per_step)

    def _repr_html_(self) -> str:
        return study_html(self)
