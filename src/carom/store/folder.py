"""Where things are in a run folder, and how to read them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import xxhash
from pydantic import BaseModel, ValidationError

from carom.errors import CaromError
from carom.store.schema import ImageRecord, Manifest, Results, VictimRecord

Stored = TypeVar("Stored", bound=BaseModel)


def file_name(text: str, identity: str | None = None) -> str:
    """A name that is readable, safe on every file system, and unique to `identity` (by default, to `text`)."""
    readable = re.sub(r"[^a-z0-9]+", "-", text.lower())[:60].strip("-")
    return f"{readable or 'x'}-{xxhash.xxh3_64_hexdigest((identity or text).encode())[:10]}"


def _parse(kind: type[Stored], text: bytes, path: Path) -> Stored:
    try:
        return kind.model_validate_json(text)
    except ValidationError:
        raise CaromError(f"{path} is damaged, or was written by another program or version.") from None


def read_json(kind: type[Stored], path: Path) -> Stored:
    return _parse(kind, path.read_bytes(), path)


def read_lines(kind: type[Stored], path: Path) -> Iterator[Stored]:
    with path.open("rb") as lines:
        yield from (_parse(kind, line, path) for line in lines)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def manifest_file(self) -> Path:
        return self.path / "run.json"

    @property
    def results_file(self) -> Path:
        return self.path / "results.json"

    @property
    def classes_file(self) -> Path:
        return self.path / "classes.json"

    @property
    def images_file(self) -> Path:
        return self.path / "images.jsonl"

    def victim_file(self, victim: str) -> Path:
        return self.path / "victims" / f"{file_name(victim)}.jsonl"

    def clean(self, image_id: str) -> Path:
        return self.path / "clean" / f"{image_id}.png"

    def adversarial(self, image_id: str) -> Path:
        return self.path / "adversarial" / f"{image_id}.png"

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
        return read_json(Results, self.results_file)

    def class_names(self) -> list[str] | None:
        """A name for each class index, where a surrogate or the data has them."""
        return json.loads(self.classes_file.read_bytes()) if self.classes_file.is_file() else None

    def images(self) -> Iterator[ImageRecord]:
        """The images that were attacked, in the data's order."""
        return (record for record in read_lines(ImageRecord, self.images_file) if not record.skipped)

    def predictions(self, victim: str) -> Iterator[VictimRecord]:
        """One record for each of `images()`, in the same order. `victim` is a key of `results().victims`."""
        return read_lines(VictimRecord, self.victim_file(victim))
