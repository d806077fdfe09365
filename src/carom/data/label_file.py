"""Label files, as their authors publish them and as spreadsheets save them again."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from carom.data.classes import SYNSET
from carom.data.images import SUFFIXES
from carom.data.table import SEPARATORS, Line, NotALabelFile, read_text, split_lines, whole_number
from carom.errors import CaromError

# Headings less their case, spaces and underscores. Where a file has several, the earliest here wins.
_FILE_HEADINGS = ("filename", "imageid", "file", "filepath", "imagepath", "path", "imagename", "image", "id", "name")
_RARER_FILE_HEADINGS = ("fname", "img", "imgname", "imgpath", "imgid", "imagefile", "filepaths", "idcode")
_CERTAIN_LABELS = ("truelabel", "label", "classid", "class", "target")  # the last is Kaggle's word
LABEL_HEADINGS = (
    *_CERTAIN_LABELS,
    *("labels", "finelabel", "labelid", "classindex", "classidx", "classname", "labelname", "categoryid", "category"),
    *("groundtruth", "gt", "y", "synset", "wnid", "breed", "species", "diagnosis", "predictionstring"),
)
_TARGET_HEADINGS = ("targetclass", "targetedlabel", "targetlabel", "target")
NOT_LABELS = {
    *_FILE_HEADINGS,
    *("url", "author", "license", "licence", "source", "credit", "title", "caption", "text", "description", "date"),
    *("width", "height", "size", "bytes", "md5", "sha256", "split", "fold", "index", "idx", ""),
}
_HEADER_WITHIN = 50  # lines
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


@dataclass(frozen=True)
class Row:
    """One image's cells, as text."""

    line: int
    file: str
    label: str
    target: str = ""


@dataclass(frozen=True)
class LabelFile:
    path: Path
    rows: list[Row]
    certain: bool = False  # its headings leave no doubt that it holds labels
    nips: bool = False  # it has the NIPS 2017 competition's headings
    class_names: list[str] | None = None  # in order, where each class has a column

    @property
    def lists_classes(self) -> bool:
        """Whether it gives each number a name of its own, as in `0,cat`. Those numbers are classes, not images."""
        names = {row.label for row in self.rows if row.file.isdecimal() and whole_number(row.label) is None}
        return 1 < len(names) == len(self.rows)


def read_label_file(path: Path, chosen: bool = False) -> LabelFile:
    """Read any known form. In a file that the user has `chosen`, a lone column beside the names is the label."""
    suffix = path.suffix.lower()
    if suffix in _SPREADSHEETS:
        raise NotALabelFile(f"{path} is a spreadsheet. Save it as CSV, with the columns filename and label.")
    if suffix == ".parquet":
        from carom.data.parquet import read_records

        found = _from_records(path, read_records(path))
    elif suffix in (".json", ".jsonl", ".ndjson"):
        found = _from_records(path, _json_records(path))
    else:
        found = _from_text(path, chosen)
    if found is None:
        raise NotALabelFile(
            f"{path} has no header that says which column holds the images and which the labels. "
            "Call them filename and label."
        )
    return found


def read_label_column(path: Path) -> list[object]:
    """Labels in the order of their images: a label on each line, or a column under its heading."""
    text = read_text(path)
    for separator in SEPARATORS:
        table = list(split_lines(path, text, separator))
        for position, header in enumerate(table[:_HEADER_WITHIN]):
            column = _column([plain_heading(cell) for cell in header.cells], LABEL_HEADINGS)
            if column is not None:
                return [_as_number(line.cells[column]) for line in _body(path, header, table[position + 1 :])]
    cells = [line.strip(' \t,;"') for line in text.splitlines()]
    return [_as_number(cell) for cell in cells if cell]


def _as_number(cell: str) -> object:
    number = whole_number(cell)
    return cell if number is None else number


def plain_heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _from_text(path: Path, chosen: bool) -> LabelFile | None:
    """Find the header, whatever the separator and whatever is above it. Failing that, try the forms without one."""
    text = read_text(path)
    for separator in SEPARATORS + " ":
        lines = split_lines(path, text, separator)
        for header in islice(lines, _HEADER_WITHIN):
            if found := _under_header(path, header, lines):
                return found
    for separator in SEPARATORS:
        table = list(split_lines(path, text, separator))
        if found := _by_shape(path, table, chosen):
            return found
    return _by_shape(path, list(_split_at_spaces(text)), chosen)


def _column(headings: list[str], wanted: Iterable[str]) -> int | None:
    return next((headings.index(name) for name in wanted if name in headings), None)


def _file_column(headings: list[str]) -> int | None:
    return _column(headings, _FILE_HEADINGS + _RARER_FILE_HEADINGS)


def _under_header(path: Path, header: Line, lines: Iterable[Line]) -> LabelFile | None:
    """The rows of `lines`, if `header` names a column of images and one of labels."""
    headings = [plain_heading(cell) for cell in header.cells]
    file = _file_column(headings)
    label = _column(headings, LABEL_HEADINGS)
    if file is None or label is None or (headings[label] == "y" and "x" in headings):  # a position, then
        return None
    target = _column(headings, (name for name in _TARGET_HEADINGS if name != headings[label]))
    for column in (file, label, target):
        if column is not None and headings.count(headings[column]) > 1:
            raise CaromError(f"{path} has two columns called {headings[column]}. Remove one.")
    rows = []
    for number, cells in _body(path, header, lines):
        row = Row(number, cells[file], cells[label], "" if target is None else cells[target])
        if "\n" in row.file + row.label + row.target:
            raise CaromError(f"{path}, line {number} ends a cell that spans several lines. Look for an unclosed quote.")
        if headings[label] == "predictionstring":  # ImageNet on Kaggle: the class, then its boxes
            row = Row(number, row.file, row.label.partition(" ")[0])
        rows.append(row)
    certain = headings[file] in _FILE_HEADINGS and headings[label] in _CERTAIN_LABELS
    return LabelFile(path, rows, certain, nips="truelabel" in headings and "imageid" in headings)


def _body(path: Path, header: Line, lines: Iterable[Line]) -> Iterator[Line]:
    """The lines under a header, each with as many cells as it has."""
    width = len(header.cells)
    headings = [plain_heading(cell) for cell in header.cells]
    for number, cells in lines:
        if len(cells) == width and all(map(str.__eq__, map(plain_heading, cells), headings)):
            continue  # repeated where two files were joined
        if any(cells[width:]):
            raise CaromError(
                f"{path}, line {number} has more cells than the header. Quote any that hold the separator."
            )
        yield Line(number, cells[:width] + [""] * (width - len(cells)))


def _by_shape(path: Path, table: list[Line], chosen: bool) -> LabelFile | None:
    """A table with no heading for its labels: names and labels alone, or a column for each class."""
    for position, header in enumerate(table[:_HEADER_WITHIN]):
        filled = [column for column, cell in enumerate(header.cells) if cell]
        if len(filled) < 2 and not _has_image_suffix(header.cells[0]):
            continue  # a title
        if _is_entry(header.cells):
            return _headless(path, table[position:])
        file = _file_column([plain_heading(cell) for cell in header.cells])
        if file is None:
            continue
        others = [column for column in filled if column != file]
        body = list(_body(path, header, table[position + 1 :]))
        if len(others) > 1:
            return _one_hot(path, header, body, file, others)
        rows = [Row(number, cells[file], cells[others[0]]) for number, cells in body]
        return LabelFile(path, rows) if chosen else None
    return None


def _is_entry(cells: list[str]) -> bool:
    """Whether a line is an image and its label. Further cells are only known to be boxes after a synset."""
    name, label, *rest = *cells, ""
    if SYNSET.fullmatch(label):
        return True
    return not any(rest) and (_has_image_suffix(name) or label.isdecimal())


def _has_image_suffix(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in SUFFIXES


def _headless(path: Path, table: list[Line]) -> LabelFile | None:
    if not any(any(line.cells[1:]) for line in table):
        return None
    has_boxes = any(table[0].cells[2:])
    if not has_boxes and any(any(line.cells[2:]) for line in table):
        return None
    return LabelFile(path, [Row(number, cells[0], "".join(cells[1:2])) for number, cells in table])


def _one_hot(path: Path, header: Line, body: list[Line], file: int, classes: list[int]) -> LabelFile | None:
    classes = [column for column in classes if plain_heading(header.cells[column]) not in NOT_LABELS]
    if len(classes) < 2 or any(whole_number(cells[column]) not in (0, 1) for _, cells in body for column in classes):
        return None
    rows = []
    for number, cells in body:
        marked = [header.cells[column] for column in classes if whole_number(cells[column])]
        if len(marked) != 1:
            raise CaromError(f"{path}, line {number} gives {cells[file]} {len(marked)} classes. It needs exactly one.")
        rows.append(Row(number, cells[file], marked[0]))
    return LabelFile(path, rows, class_names=[header.cells[column] for column in classes])


def _split_at_spaces(text: str) -> Iterator[Line]:
    """Lines such as `my cat.jpg 3`, where the name runs up to its suffix."""
    suffixes = "|".join(re.escape(suffix) for suffix in SUFFIXES)
    entry = re.compile(rf"(.{{1,1024}}?(?:{suffixes}))\s(.*)", re.IGNORECASE)
    for number, line in enumerate(text.splitlines(), 1):
        match = entry.match(line.strip())
        cells = [match[1], *match[2].split()] if match else line.split()
        if cells and not cells[0].startswith("#"):
            yield Line(number, cells)


def _json_records(path: Path) -> Sequence[Any]:
    """A list of records, a record on each line, or one mapping from names to labels."""
    text = read_text(path)
    try:
        if path.suffix.lower() != ".json":
            return [json.loads(line) for line in re.split("[\r\n]", text) if line.strip()]
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise NotALabelFile(f"{path} is not valid JSON: {error}.") from None
    if isinstance(content, dict) and not any(isinstance(label, dict | list) for label in content.values()):
        return [{"filename": name, "label": label} for name, label in content.items()]
    return content if isinstance(content, list) else []


def _from_records(path: Path, records: Sequence[Any]) -> LabelFile | None:
    if not all(isinstance(record, dict) for record in records):
        return None
    keys = list(dict.fromkeys(key for record in records for key in record))
    lines = (
        Line(number, ["" if record.get(key) is None else str(record[key]).strip() for key in keys])
        for number, record in enumerate(records, 1)
    )
    return _under_header(path, Line(0, keys), lines)
