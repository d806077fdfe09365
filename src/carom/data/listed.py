"""The images that a label file lists."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath, PureWindowsPath

from carom.data.files import Listing, fold, identify, without_suffix
from carom.data.label_file import LabelFile, Row
from carom.data.samples import Data, File, Sample
from carom.data.table import NotALabelFile, whole_number
from carom.errors import CaromError

_LOOKS_NUMERIC = re.compile(r"\W*\d[\W\deE]*")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum", re.IGNORECASE)


@dataclass(frozen=True)
class _Entry:
    """A row, and the file that it names."""

    row: Row
    file: File


def open_listed(labels: LabelFile, finder: "Finder", limit: int | None, label_base: int | None) -> Data:
    """Match each row to one of the finder's images. Ids and the label base come from all rows, whatever `limit`."""
    entries = _match(labels, finder)
    names = labels.class_names or _class_names([entry.row for entry in entries.values()])
    positions = {name: position for position, name in enumerate(names or [])}

    def number(row: Row, cell: str) -> int:
        value = positions.get(cell) if names else whole_number(cell)
        if value is None:
            found = f"the label {cell!r}" if cell else "an empty label"
            fix = "Name its class." if names else "Write a whole number from 0 up."
            raise CaromError(f"{labels.path}, line {row.line}: {row.file} has {found}. {fix}")
        return value

    samples = []
    for image_id, entry in zip(identify(entries), entries.values(), strict=True):
        row = entry.row
        target = number(row, row.target) if row.target else None
        samples.append(Sample(image_id, number(row, row.label), target, entry.file))
    if names:
        return Data(samples[:limit], f"{labels.path.name}, labels by name", names)
    numbers = [value for sample in samples for value in (sample.label, sample.target) if value is not None]
    counts_background = labels.nips or labels.path.stem.lower() == "val_rs"
    data = Data(samples[:limit], labels.path.name)
    return count_from_zero(data, str(labels.path), min(numbers), max(numbers), label_base, counts_background)


def count_from_zero(
    data: Data, source: str, lowest: int, highest: int, label_base: int | None, counts_background: bool = False
) -> Data:
    """Make labels start at 0, given the `lowest` and `highest` in the whole of their source.

    The user's `label_base` decides, then a label 0, then the source's custom. Failing all three they are taken to
    start at 0, until the model's number of classes shows otherwise.
    """

    def starting_at(base: int) -> Data:
        moved = data.relabelled(lambda label: label - base, f"{data.layout}, labels from {base}")
        return replace(moved, label_base=base)

    if label_base is not None:
        if lowest < label_base:
            raise CaromError(f"{source} has the label 0, so its labels do not start at 1. Use --label-base 0.")
        return starting_at(label_base)
    if lowest == 0:
        return starting_at(0)
    if counts_background:
        return replace(starting_at(1), counts_background=True)
    return replace(starting_at(0), highest_label=highest)


def _class_names(rows: list[Row]) -> list[str] | None:
    """The labels in sorted order, if they are words rather than numbers."""
    if any(_LOOKS_NUMERIC.fullmatch(row.label) for row in rows):
        return None
    return sorted({cell for row in rows for cell in (row.label, row.target) if cell})


def _match(labels: LabelFile, finder: "Finder") -> dict[PurePosixPath, _Entry]:
    """Each row's file, keyed by the name that its id is made from."""
    entries: dict[PurePosixPath, _Entry] = {}
    for row in labels.rows:
        where = f"{labels.path}, line {row.line}"
        name, file = finder.find(row.file, where)
        if not file.exists and (not row.label or _TOTAL.fullmatch(row.file)):  # a note or a sum under the table
            continue
        if not row.file:
            raise CaromError(f"{where} has a label and no file name. Fill it in or remove the row.")
        first = entries.setdefault(name, _Entry(row, file)).row
        if (first.label, first.target) != (row.label, row.target):
            raise CaromError(f"{where} labels {row.file} differently from line {first.line}. Remove one of the two.")
    if not any(entry.file.exists for entry in entries.values()):
        example = f", such as {labels.rows[0].file}," if labels.rows else ""
        raise NotALabelFile(
            f"No image that {labels.path} lists{example} is under {finder.root}. "
            f"Give the images' folder as the data, with --labels {labels.path}."
        )
    return entries


class Finder:
    """Looks names up among a folder's images. No path is built from a file's text, so none can lead elsewhere."""

    def __init__(self, listing: Listing) -> None:
        self.root = listing.root
        self._images = listing.images

    @cached_property
    def _endings(self) -> dict[str, list[PurePosixPath]]:
        """The images whose paths end in `dogs/rex.jpg`, `dogs/rex`, `rex.jpg`, `rex` and so on."""
        endings = defaultdict(list)
        for path in self._images:
            for spelling in (str(path), without_suffix(path)):
                parts = fold(spelling).split("/")
                for start in range(len(parts)):
                    endings["/".join(parts[start:])].append(path)
        return endings

    @cached_property
    def _whole_paths(self) -> set[str]:
        return {fold(spelling) for path in self._images for spelling in (path, without_suffix(path))}

    def has(self, name: str) -> bool:
        return fold(name) in self._endings

    def has_whole_path(self, name: str) -> bool:
        """Whether `name` leads to an image from the root, or from its images/."""
        return fold(name) in self._whole_paths or f"images/{fold(name)}" in self._whole_paths

    def find(self, text: str, where: str) -> tuple[PurePosixPath, File]:
        """The image that `text` names, and as much of its path as `text` gives."""
        name = self._within_root(text, where)
        candidates = self._endings.get(fold(name))
        if not candidates:
            return name, File(self.root / name, exists=False)

        def ending(path: PurePosixPath) -> PurePosixPath:
            return PurePosixPath(*path.parts[-len(name.parts) :])

        def distance(path: PurePosixPath) -> tuple[bool, ...]:
            """Nearest is an image in the root, then one in images/, then one that is spelt exactly so."""
            above = "/".join(path.parts[: -len(name.parts)])
            return above != "", fold(above) != "images", ending(path) != name, without_suffix(ending(path)) != str(name)

        best, *others = sorted(candidates, key=distance) if len(candidates) > 1 else candidates
        if others and distance(others[0]) == distance(best):
            raise CaromError(f"{where}: {text!r} could be {best} or {others[0]}. Write its path in full.")
        return ending(best), File(self.root / best)

    def _within_root(self, text: str, where: str) -> PurePosixPath:
        name = PurePosixPath(text.replace("\\", "/"))
        if name.is_absolute() or ":" in text:
            for root in (self.root.absolute().as_posix(), self.root.resolve().as_posix()):
                if name.is_relative_to(root):
                    name = name.relative_to(root)
        if name.is_absolute() or ".." in name.parts or (":" in text and PureWindowsPath(name).drive):
            raise CaromError(
                f"{where}: {text!r} points outside {self.root}. Give paths within that folder, or give the images' "
                "folder as the data and this file with --labels."
            )
        return name


def rebased(labels: LabelFile, finder: Finder) -> LabelFile:
    """A label file that lies apart from its images, with paths that start at their folder.

    Its paths may start anywhere, even on another machine. Where they pass through a folder of the root's name, as
    `../val/a.jpg` does for the root `val`, what follows is kept, and rows about other folders are left out. Otherwise
    each keeps the longest ending that is an image's path.
    """
    root_names = {fold(finder.root.absolute().name), fold(finder.root.resolve().name)}
    through_root = []
    by_ending = []
    for row in labels.rows:
        parts = [
            part for part in re.split(r"[\\/]", row.file) if part not in ("", ".", "..") and not part.endswith(":")
        ]
        endings = ["/".join(parts[start:]) for start in range(len(parts))] or [""]
        below_root = [ending for part, ending in zip(parts, endings[1:], strict=False) if fold(part) in root_names]
        if below_root:
            through_root.append(replace(row, file=next(filter(finder.has, below_root), below_root[-1])))
        # Only a whole path counts, or a missing dog/5.png would be taken for cat/5.png.
        by_ending.append(replace(row, file=next(filter(finder.has_whole_path, endings), endings[0])))
    return replace(labels, rows=through_root if any(finder.has(row.file) for row in through_root) else by_ending)


def label_in_order(data: Data, source: str, labels: Sequence[object], label_base: int | None) -> Data:
    """Give the samples the first of `labels`, which are all numbers or all class names."""

    def labelled(values: Sequence[int]) -> list[Sample]:
        return [replace(sample, label=value) for sample, value in zip(data.samples, values, strict=False)]

    if all(isinstance(label, str) and label for label in labels):
        names = sorted(set(map(str, labels)))
        positions = {name: position for position, name in enumerate(names)}
        samples = labelled([positions[str(label)] for label in labels])
        return Data(samples, f"{data.layout}, labels by name", names, label_base=label_base)
    numbers = []
    for row, label in enumerate(labels):
        if not isinstance(label, int | float) or not float(label).is_integer() or label < 0:
            raise CaromError(f"{source} gives image {row} the label {label!r}. Give a whole number from 0 up.")
        numbers.append(int(label))
    return count_from_zero(Data(labelled(numbers), data.layout), source, min(numbers), max(numbers), label_base)
