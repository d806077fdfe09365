"""Where things are in a study's folder, and how to read them."""

from dataclasses import dataclass
from pathlib import Path

from carom.errors import CaromError
from carom.store.folder import RunFolder, read_json
from carom.store.schema import Results
from carom.studies.schema import Cell, StudyIndex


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
        """The cells whose images are crafted. In an unfinished study, their results may still lack victims."""
        cells = self.index().cells
        return [(cell, self.run(cell).results()) for cell in cells if self.run(cell).results_file.is_file()]
