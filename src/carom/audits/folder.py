"""Where things are in an audit's folder, and how to read them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from carom.audits.schema import AuditManifest, AuditRecord, AuditResults, ModelManifest
from carom.errors import CaromError
from carom.store.folder import ImageFolder, damaged, file_name, read_json, read_lines
from carom.store.schema import Location

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class ModelFolder(ImageFolder):
    """One model's part of an audit."""

    @property
    def manifest_file(self) -> Path:
        return self.path / "model.json"

    def started(self) -> bool:
        """Whether it holds any image or record. Until then, a corrected command may replace the manifest."""
        return (self.path / "clean").is_dir() or self.images_file.exists()

    def manifest(self) -> ModelManifest:
        if not self.manifest_file.is_file():
            raise damaged(self.manifest_file)
        return read_json(ModelManifest, self.manifest_file)

    def records(self) -> Iterator[AuditRecord]:
        """A record for each image of the data, skipped or not, in the data's order."""
        return read_lines(AuditRecord, self.images_file, self.manifest().data.count)

    def images(self) -> Iterator[AuditRecord]:
        """The images that were audited, in the data's order."""
        return (record for record in self.records() if not record.skipped)

    def files(self, record: AuditRecord) -> tuple[Path, Path]:
        """Where an image and its worst case are: in a PNG if they were judged in 8 bits, and else in a .npy file."""
        clean = self.clean(record.id)
        worst = self.adversarial(record.id)
        return (
            clean if record.eight_bit else clean.with_suffix(".npy"),
            worst if record.worst_is_eight_bit else worst.with_suffix(".npy"),
        )


@dataclass(frozen=True)
class AuditFolder:
    path: Path

    @property
    def manifest_file(self) -> Path:
        return self.path / "audit.json"

    @property
    def results_file(self) -> Path:
        return self.path / "results.json"

    def model(self, name: str) -> ModelFolder:
        return ModelFolder(self.path / "models" / file_name(name))

    def started_models(self) -> list[ModelFolder]:
        folders = map(ModelFolder, sorted(self.path.glob("models/*")))
        return [folder for folder in folders if folder.started()]

    def manifest(self) -> AuditManifest:
        if not self.manifest_file.is_file():
            raise CaromError(f"{self.path} is not an audit's folder: it has no audit.json.")
        return read_json(AuditManifest, self.manifest_file)

    def results(self) -> AuditResults:
        if not self.results_file.is_file():
            self.manifest()
            raise CaromError(f"The audit in {self.path} is unfinished. Repeat the command that started it.")
        results = read_json(AuditResults, self.results_file)
        results._location = Location(self.path)
        return results

    def to_frame(self, per_image: bool = False) -> "DataFrame":
        """See `AuditResults.to_frame`."""
        return self.results().to_frame(per_image)

    def _repr_html_(self) -> str | None:
        return self.results()._repr_html_() if self.results_file.is_file() else None
