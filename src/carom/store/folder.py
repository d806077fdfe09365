"""Where things are in a run folder, and how to read them."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import xxhash
from pydantic import BaseModel, TypeAdapter, ValidationError

from carom.errors import CaromError
from carom.store.schema import FORMAT, ImageRecord, Location, Manifest, Results, VictimRecord

if TYPE_CHECKING:
    from pandas import DataFrame

Stored = TypeVar("Stored", bound=BaseModel)

_PNG_ENDING = b"IEND\xaeB`\x82"
_CLASS_NAMES = TypeAdapter[list[str] | None](list[str] | None)


def file_name(text: str, identity: str | None = None) -> str:
    """A name that is readable, safe on every file system, and unique to `identity` (by default, to `text`)."""
    readable = re.sub(r"[^a-z0-9]+", "-", text.lower())[:60].strip("-")
    return f"{readable or 'x'}-{xxhash.xxh3_64_hexdigest((identity or text).encode())[:10]}"


def within(root: Path, path: Path) -> Path:
    """A folder may come from a stranger, so its names and links must not lead out of it."""
    if not path.resolve().is_relative_to(root.resolve()):
        raise CaromError(f"{path} leads outside {root}. Put the file itself there, and not a link to it.")
    return path


def damaged(path: Path) -> CaromError:
    return CaromError(f"{path} is missing, or was changed after the run saved it. Restore it, or start a new run.")


def parse(kind: type[Stored], text: bytes, path: Path) -> Stored:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        formats = [problem["input"] for problem in error.errors() if problem["loc"] == ("format",)]
    if formats and isinstance(formats[0], int) and formats[0] > FORMAT:
        raise CaromError(f"{path} has format {formats[0]}, which a later carom wrote. Upgrade carom to read it.")
    raise CaromError(f"{path} is damaged, or was written by another program. Restore it, or give another folder.")


def read_json(kind: type[Stored], path: Path) -> Stored:
    return parse(kind, path.read_bytes(), path)


def read_lines(kind: type[Stored], path: Path, count: int) -> Iterator[Stored]:
    """The records of a file that must have `count` of them."""
    if not path.is_file():
        raise damaged(path)
    with path.open("rb") as lines:
        found = sum(1 for _ in lines)
        if found != count:
            raise CaromError(f"{path} has {found} records, but the run saved {count}. Restore it, or start a new run.")
        lines.seek(0)
        yield from (parse(kind, line, path) for line in lines)


def is_whole_png(path: Path) -> bool:
    """Whether the file is there and was not cut short. Its pixels are checked when they are scored."""
    if not path.is_file() or path.stat().st_size < len(_PNG_ENDING):
        return False
    with path.open("rb") as file:
        file.seek(-len(_PNG_ENDING), os.SEEK_END)
        return file.read() == _PNG_ENDING


@dataclass(frozen=True)
class ImageFolder:
    """Clean and adversarial images with their records: what a run has in common with one model's audit."""

    path: Path

    @property
    def classes_file(self) -> Path:
        return self.path / "classes.json"

    @property
    def images_file(self) -> Path:
        return self.path / "images.jsonl"

    @property
    def probes_file(self) -> Path:
        return self.path / "probes.npy"

    def clean(self, image_id: str) -> Path:
        return self.path / "clean" / f"{image_id}.png"

    def adversarial(self, image_id: str) -> Path:
        return self.path / "adversarial" / f"{image_id}.png"

    def class_names(self) -> list[str] | None:
        """A name for each class index, where a surrogate or the data has them."""
        try:
            return _CLASS_NAMES.validate_json(self.classes_file.read_bytes())
        except (FileNotFoundError, ValidationError):
            raise damaged(self.classes_file) from None

    def has_class_names(self) -> bool:
        """Whether `class_names` can be read."""
        try:
            self.class_names()
        except CaromError:
            return False
        return True


@dataclass(frozen=True)
class RunFolder(ImageFolder):
    @property
    def manifest_file(self) -> Path:
        return self.path / "run.json"

    @property
    def results_file(self) -> Path:
        return self.path / "results.json"

    def victim_file(self, victim: str) -> Path:
        return self.path / "victims" / f"{file_name(victim)}.jsonl"

    def at_step(self, step: int) -> "RunFolder":
        """The run's images after that many steps, which are a run folder of their own."""
        return RunFolder(self.path / "steps" / str(step))

    def along_the_way(self, manifest: Manifest | None = None) -> dict[int, "RunFolder"]:
        """The folder of each step that is scored, ending with this one. Empty unless the run has `score_steps`."""
        steps = (manifest or self.manifest()).score_steps
        return {step: self if step == steps[-1] else self.at_step(step) for step in steps}

    def started(self) -> bool:
        """Whether it holds any image or result. Until then, a corrected command may replace the manifest."""
        return (self.path / "clean").is_dir() or self.results_file.exists()

    def manifest(self) -> Manifest:
        if not self.manifest_file.is_file():
            raise CaromError(f"{self.path} is not a run folder: it has no run.json.")
        return read_json(Manifest, self.manifest_file)

    def results(self) -> Results:
        if not self.results_file.is_file():
            self.manifest()
            raise CaromError(f"The run in {self.path} is unfinished. Repeat the command that started it.")
        results = read_json(Results, self.results_file)
        results._location = Location(self.path)
        return results

    def to_frame(self, per_image: bool = False, per_step: bool = False) -> "DataFrame":
        """See `Results.to_frame`."""
        return self.results().to_frame(per_image, per_step)

    def _repr_html_(self) -> str | None:
        return self.results()._repr_html_() if self.results_file.is_file() else None

    def records(self) -> Iterator[ImageRecord]:
        """A record for each image of the data, skipped or not, in the data's order."""
        return read_lines(ImageRecord, self.images_file, self.manifest().data.count)

    def images(self) -> Iterator[ImageRecord]:
        """The images that were attacked, in the data's order."""
        return (record for record in self.records() if not record.skipped)

    def predictions(self, victim: str) -> Iterator[VictimRecord]:
        """One record for each of `images()`, in the same order. `victim` is a key of `results().victims`."""
        return read_lines(VictimRecord, self.victim_file(victim), self.results().n)

    def has_whole_records(self, victim: str) -> bool:
        """Whether `predictions` can be read, and are those of `images()`."""
        ids = [image.id for image in self.images()]
        try:
            return ids == [record.id for record in self.predictions(victim)]
        except CaromError:
            return False

    def broken_image(self, records: Iterable[ImageRecord]) -> Path | None:
        """The first file of these records that is missing or cut short."""
        saved = (record.id for record in records if not record.skipped)
        paths = (path for image_id in saved for path in (self.clean(image_id), self.adversarial(image_id)))
        return next((path for path in paths if not is_whole_png(path)), None)

    def check_images(self) -> None:
        """Refuse a finished run that has lost any of its images or their records."""
        if not (self.path / "clean").is_dir():
            raise CaromError(f"{self.path} has results, but its images are gone. Give another folder.")
        broken = self.broken_image(self.records())
        if broken:
            raise damaged(broken)
