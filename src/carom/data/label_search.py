"""Find the files in a folder that hold its labels, including those that carom cannot read."""

import logging
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from carom.data.files import Listing, fold
from carom.data.label_file import NOT_LABELS, plain_heading, read_label_file
from carom.data.listed import Finder, open_listed, rebased
from carom.data.samples import Data, File
from carom.data.table import MAX_BYTES, NotALabelFile, read_text
from carom.errors import CaromError

log = logging.getLogger(__name__)

_USUAL_NAMES = ("images", "dev_dataset", "val_rs", "labels")
_CSV = {".csv", ".tsv"}
_TABLES = _CSV | {".txt", ".lst", ".list", ".dat", ".labels", ".cls"}
_TEXTS = _TABLES | {".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml"}
_ZIPPED = {".xlsx", ".ods"}
_BINARIES = {".parquet", ".xls", ".mat", ".npy", ".npz", ".pkl", ".pickle", ".pt", ".h5"}
_NAMED_FOR_LABELS = re.compile(r"label|annot|truth|targets|solution|meta|(^|_)(gt|y)($|_)", re.IGNORECASE)
_NAMED_FOR_SPLITS = re.compile(r"splits?$|folds?$", re.IGNORECASE)
_WORD = re.compile(r"""[^\s,;|"'<>=:\[\]{}]+""")
_CHECKSUM = re.compile(r"[0-9a-f]{32,}")
_ENOUGH = 20  # images that a file must name, if that is less than half of them


@dataclass(frozen=True)
class Findings:
    """What a folder holds besides a CSV that is certainly its label file."""

    listed: Data | None = None  # every row of the one file that reads as its labels
    unread: list[str] = field(default_factory=list)  # a sentence on each file that seems to hold labels


def open_certain(listing: Listing, finder: Finder, limit: int | None, label_base: int | None) -> Data | None:
    """The folder as its label CSV lists it. One with a usual name must be that; any other must have clear headings."""
    paths = [listing.root / path for path in listing.others if len(path.parts) == 1 and path.suffix.lower() in _CSV]
    usual = [path for path in paths if path.stem.lower() in _USUAL_NAMES]
    files = [read_label_file(path, chosen=path.stem.lower() == "labels") for path in usual]
    for path in [] if usual else paths:
        try:
            labels = read_label_file(path)
        except CaromError:
            continue  # `search` will name it, if it is about these images
        if labels.lists_classes:
            continue
        if labels.certain and any(finder.has(_last_part(row.file)) for row in labels.rows):
            files.append(labels)
    if len(files) > 1:
        names = " and ".join(file.path.name for file in files)
        raise CaromError(f"{listing.root} has several label files: {names}. Give the one to use with --labels.")
    return open_listed(files[0], finder, limit, label_base) if files else None


def search(listing: Listing, finder: Finder, label_base: int | None) -> Findings:
    """Look through all other files, at any depth, for any that pair these images with something like a label."""
    stems = {fold(path.stem) for path in listing.images}
    known = [path for path in listing.others if path.suffix.lower() in _TEXTS | _ZIPPED | _BINARIES]
    sidecars = [path for path in known if fold(path.stem) in stems]
    unread = []
    if 2 * len(sidecars) > len(listing.images):
        unread.append(f"The images have files such as {listing.root / sidecars[0]}, which may hold their labels.")
    candidates = [path for path in known if fold(path.stem) not in stems and not _NAMED_FOR_SPLITS.search(path.stem)]
    if not candidates:
        return Findings(None, unread or _beside(listing, finder))
    words = _ImageWords.of(listing)
    readable: dict[Path, Data] = {}
    for path in (listing.root / path for path in candidates):
        try:
            labels = read_label_file(path)
            if labels.lists_classes:
                continue
            data = open_listed(rebased(labels, finder), finder, None, label_base)
        except CaromError as error:
            if _seems_to_hold_labels(path, len(listing.images), words):
                unread.append(str(error) if path.suffix.lower() not in _BINARIES else f"{path} may hold labels.")
            else:
                log.info("%s is not taken for a label file: %s", path, error)
            continue
        present = sum(isinstance(sample.source, File) and sample.source.exists for sample in data.samples)
        if 2 * present >= min(len(data), len(listing.images)):
            readable[path] = data
    if len(readable) == 1:
        return Findings(next(iter(readable.values())), unread)
    unread += [f"{path} is one of several label files." for path in readable]
    return Findings(None, unread or _beside(listing, finder))


def _beside(listing: Listing, finder: Finder) -> list[str]:
    """Label files next to the folder, as `images.csv` is to `images/`. They may be about another folder's images."""
    if len({path.parts[:-1] for path in listing.images}) > 1:
        return []  # the folders have a say
    root = listing.root.resolve()
    names = {*_USUAL_NAMES, root.name}
    found = []
    for path in sorted(root.parent / f"{name}{suffix}" for name in names for suffix in (*_CSV, ".txt")):
        if not path.is_file():
            continue
        try:
            rows = read_label_file(path).rows
        except CaromError as error:
            log.info("%s is not taken for a label file: %s", path, error)
            continue
        if 2 * sum(finder.has(_last_part(row.file)) for row in rows) >= len(listing.images):
            found.append(f"{path}, next to the folder, labels images of these names.")
    return found


def _last_part(name: str) -> str:
    return name.replace("\\", "/").rpartition("/")[2]


@dataclass(frozen=True)
class _ImageWords:
    """The words of the images' names. `my cat.png` has `my`, `cat.png` and `cat`, and is known by the last two."""

    all: set[str]
    last: set[str]

    @classmethod
    def of(cls, listing: Listing) -> "_ImageWords":
        names = [_WORD.findall(fold(name)) for path in listing.images for name in (path.name, path.stem)]
        return cls({word for words in names for word in words}, {words[-1] for words in names if words})


def _seems_to_hold_labels(path: Path, images: int, image_words: _ImageWords) -> bool:
    """Whether a file that does not read as labels says something about each of the images."""
    suffix = path.suffix.lower()
    named_for_labels = bool(_NAMED_FOR_LABELS.search(path.stem))
    if suffix in _BINARIES:
        return named_for_labels or suffix == ".parquet"
    try:
        text = fold(_unzipped(path) if suffix in _ZIPPED else read_text(path))
    except (CaromError, OSError, zipfile.BadZipFile):
        return named_for_labels
    lines = [line for line in text.splitlines() if line.strip()]
    if named_for_labels and len(lines) - images in (0, 1):
        return True  # a label for each image, in some order
    if suffix in _TABLES and lines and {plain_heading(cell) for cell in re.split(r"[,;\t|]", lines[0])} <= NOT_LABELS:
        return False

    words = [_last_part(word) for word in _WORD.findall(text)]
    named = image_words.last.intersection(words)
    if not named_for_labels:  # Names such as `a` and `12` turn up in any text, so they count only at a line's start.
        starts = {_last_part(word) for line in lines for word in _WORD.findall(line)[:1] if suffix in _TABLES}
        named = {word for word in named if word in starts or "." in word or len(word) > 5}
    if len(named) < min(images / 2, _ENOUGH):
        return False
    # A bare list of names has no other words. A number may be both a name and a label, so its second use counts.
    others = sum(word not in image_words.all and not _CHECKSUM.fullmatch(word) for word in words)
    numbers = [word for word in words if word.isdecimal() and word in named]
    others += len(numbers) - len(set(numbers))
    return others > len(named) / 2


def _unzipped(path: Path) -> str:
    """The XML of a spreadsheet, which holds its cells' text."""
    with zipfile.ZipFile(path) as archive:
        members = [
            member for member in archive.infolist() if re.search(r"(Strings|content|sheet1)\.xml$", member.filename)
        ]
        if sum(member.file_size for member in members) > MAX_BYTES:
            raise NotALabelFile(f"{path} is too large.")
        return " ".join(archive.read(member).decode(errors="replace") for member in members)
