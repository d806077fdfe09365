"""Find the files in a folder, and give each image a stable id."""

import os
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from carom.data.images import SUFFIXES
from carom.errors import CaromError

_SYSTEM_FOLDERS = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "__pycache__"}
_OUTPUT_MARKS = (
    {"adversarial", "clean"},
    {"adversarial", "run.json"},
    {"study.json", "cells"},
    {"audit.json", "models"},
)


def fold(text: object) -> str:
    """A name less its letter case and Unicode form, which file systems and spreadsheets do not keep."""
    return unicodedata.normalize("NFKC", str(text)).casefold()


def is_hidden(name: str) -> bool:
    """Whether an operating system or an editor, rather than the user, put this in the folder."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_FOLDERS


@dataclass(frozen=True)
class Listing:
    """The files at any depth under `root`, as sorted relative paths."""

    root: Path
    images: list[PurePosixPath]
    others: list[PurePosixPath]


def list_files(root: Path) -> Listing:
    """Links are followed, but not in circles. Hidden files, and carom's own output, are left out."""
    found: list[tuple[str, ...]] = []

    def visit(folder: Path, parts: tuple[str, ...], ancestors: frozenset[Path]) -> None:
        real = folder.resolve()
        if real in ancestors:
            return
        try:
            entries = [entry for entry in os.scandir(folder) if not is_hidden(entry.name)]
        except OSError as error:
            raise CaromError(f"Cannot list {folder}: {error.strerror}.") from None
        names = {entry.name for entry in entries}
        if ancestors and any(marks <= names for marks in _OUTPUT_MARKS):
            return
        for entry in entries:
            if entry.is_dir():
                visit(folder / entry.name, (*parts, entry.name), ancestors | {real})
            else:
                found.append((*parts, entry.name))

    visit(root, (), frozenset())
    listing = Listing(root, [], [])
    for parts in sorted(found):
        path = PurePosixPath(*parts)
        (listing.images if path.suffix.lower() in SUFFIXES else listing.others).append(path)
    return listing


def without_suffix(path: PurePosixPath) -> str:
    """The path less its image suffix. Other dots are part of the name."""
    return str(path)[: -len(path.suffix)] if path.suffix.lower() in SUFFIXES else str(path)


def identify(paths: Collection[PurePosixPath]) -> list[str]:
    """Each path less its suffix, unless that would make two ids the same on any file system."""
    uses = Counter(name for path in paths for name in {fold(path), fold(without_suffix(path))})
    return [without_suffix(path) if uses[fold(without_suffix(path))] == 1 else str(path) for path in paths]
