"""Writing so that a kill or a full disk at any moment leaves only whole files."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel

from carom.errors import CaromError

_LOCK, _SCRATCH = ".lock", ".partial"


def check_folder(path: Path, marker: str) -> None:
    """Refuse a place that holds anything but what this command makes, which `marker` identifies."""
    if path.exists() and not path.is_dir():
        raise CaromError(f"{path} is a file. Give a folder for the output.")
    if not path.exists() or (path / marker).exists():
        return
    litter = {_LOCK, _SCRATCH, ".DS_Store", "Thumbs.db", "desktop.ini"}
    if any(entry.name not in litter for entry in path.iterdir()):
        raise CaromError(f"{path} holds other files, and no {marker}. Give a new or empty folder for the output.")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the folder. The operating system lets go when the process ends, however it ends."""
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise CaromError(f"{path} is in use by another carom command. Wait for it, or give another folder.") from None
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class Scratch:
    """A folder's unfinished work: files on their way into place, and the records of each finished unit."""

    folder: Path

    def _temporary(self) -> Path:
        (self.folder / _SCRATCH).mkdir(parents=True, exist_ok=True)
        return self.folder / _SCRATCH / uuid.uuid4().hex

    @contextmanager
    def _replacing(self, path: Path) -> Iterator[Path]:
        temporary = self._temporary()
        try:
            yield temporary
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)

    def write(self, path: Path, chunks: Iterable[bytes]) -> None:
        with self._replacing(path) as temporary, temporary.open("wb") as file:
            file.writelines(chunks)

    def write_json(self, path: Path, stored: BaseModel) -> None:
        self.write(path, [stored.model_dump_json(indent=2).encode(), b"\n"])

    def share(self, source: Path, path: Path) -> None:
        """Give `path` the bytes of `source`, without using more disk where the file system has hard links."""
        with self._replacing(path) as temporary:
            try:
                os.link(source, temporary)
            except OSError:
                shutil.copyfile(source, temporary)

    def _part(self, stage: str, unit: int) -> Path:
        return self.folder / _SCRATCH / stage / f"{unit}.jsonl"

    def has(self, stage: str, unit: int) -> bool:
        return self._part(stage, unit).exists()

    def commit(self, stage: str, unit: int, records: Iterable[BaseModel]) -> None:
        """Mark a unit as done. Call this only once everything that its records describe is in place."""
        self.write(self._part(stage, unit), [f"{record.model_dump_json()}\n".encode() for record in records])

    def merge(self, stage: str, units: int, path: Path) -> None:
        self.write(path, (self._part(stage, unit).read_bytes() for unit in range(units)))

    def clear(self) -> None:
        shutil.rmtree(self.folder / _SCRATCH, ignore_errors=True)
