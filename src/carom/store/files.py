"""Writing so that a kill or a full disk at any moment leaves only whole files."""

import errno
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock
from pydantic import BaseModel

from carom.errors import CaromError
from carom.store.folder import ImageFolder, Stored, read_json, read_lines

_log = logging.getLogger(__name__)

_LOCK = ".lock"
_LEASE = ".lease"
_SCRATCH = ".partial"
_LEASE_SECONDS = 60.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def check_folder(path: Path, marker: str) -> None:
    """Refuse a place that holds anything but what this command makes, which `marker` identifies."""
    if path.exists() and not path.is_dir():
        raise CaromError(f"{path} is a file. Give a folder for the output.")
    if not path.exists() or (path / marker).exists():
        return
    litter = {_LOCK, _LEASE, _SCRATCH, ".DS_Store", "Thumbs.db", "desktop.ini"}
    if any(entry.name not in litter for entry in path.iterdir()):
        raise CaromError(f"{path} holds other files, and no {marker}. Give a new or empty folder for the output.")


def _acquire(path: Path) -> filelock.BaseFileLock:
    lock: filelock.BaseFileLock = filelock.FileLock(path / _LOCK, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        _log.info("%s cannot be locked (%s), so it is held by a lease that lapses if this job dies.", path, error)
        lock = filelock.SoftFileLease(path / _LEASE, lease_duration=_LEASE_SECONDS)
        # Only by watching a lease for its whole length can a dead holder be told from a live one.
        lock.acquire(timeout=1.5 * _LEASE_SECONDS)
    return lock


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the folder. The hold ends with the process, however that ends."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = _acquire(path)
    except filelock.Timeout:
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

    def write_class_names(self, folder: ImageFolder, names: list[str] | None) -> None:
        self.write(folder.classes_file, [json.dumps(names).encode()])

    def share(self, source: Path, path: Path) -> None:
        """Give `path` the bytes of `source`, without using more disk where the file system has hard links."""
        with self._replacing(path) as temporary:
            try:
                os.link(source, temporary)
            except OSError:
                shutil.copyfile(source, temporary)

    def _part(self, stage: str, unit: int) -> Path:
        return self.folder / _SCRATCH / stage / f"{unit}.jsonl"

    def read(self, stage: str, unit: int, kind: type[Stored], count: int) -> list[Stored] | None:
        """The `count` records of a unit. None if it is not done, or if they are damaged and it must be done again."""
        path = self._part(stage, unit)
        try:
            return list(read_lines(kind, path, count)) if path.exists() else None
        except CaromError:
            _log.info("%s is damaged, so its work is done again.", path)
            return None

    def _author_file(self, stage: str) -> Path:
        return self.folder / _SCRATCH / stage / "author.json"

    def author(self, stage: str, kind: type[Stored]) -> Stored | None:
        """What `restart` was told does this stage's work. None if that is not known."""
        try:
            return read_json(kind, self._author_file(stage))
        except (FileNotFoundError, CaromError):
            return None

    def restart(self, stage: str, author: BaseModel) -> None:
        """Drop a stage's units, and note what does its work from now on."""
        path = self._author_file(stage)
        if path.parent.exists():
            shutil.rmtree(path.parent)
        self.write_json(path, author)

    def commit(self, stage: str, unit: int, records: Iterable[BaseModel]) -> None:
        """Mark a unit as done. Call this only once everything that its records describe is in place."""
        self.write(self._part(stage, unit), [f"{record.model_dump_json()}\n".encode() for record in records])

    def merge(self, stage: str, units: int, path: Path) -> None:
        self.write(path, (self._part(stage, unit).read_bytes() for unit in range(units)))

    def clear(self) -> None:
        shutil.rmtree(self.folder / _SCRATCH, ignore_errors=True)
