"""Text files as editors and spreadsheets save them, cut into cells."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from carom.errors import CaromError

MAX_BYTES = 256 * 2**20
SEPARATORS = ",;\t|"

# Also 7.0, '7 and 7.00E+00, from pandas and spreadsheets. Not 1.000, which may be a thousand.
_NUMBER = re.compile(r"'?\+?(\d{1,9}(?:[.,]0{1,2})?|\d(?:[.,]\d+)?e\+?0?\d)", re.IGNORECASE)


class NotALabelFile(CaromError):
    """The file does not pair images with labels in any form that carom reads."""


class Line(NamedTuple):
    number: int
    cells: list[str]


def whole_number(cell: str) -> int | None:
    match = _NUMBER.fullmatch(cell)
    if not match:
        return None
    value = float(match[1].replace(",", "."))
    return int(value) if value.is_integer() else None


def read_text(path: Path) -> str:
    """A text file in any encoding that editors and spreadsheets save."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise NotALabelFile(f"{path} is larger than {MAX_BYTES >> 20} MiB. List fewer images.")
        text = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    except OSError as error:
        raise CaromError(f"Cannot read {path}: {error.strerror}.") from None
    if text is None:
        raise NotALabelFile(f"{path} is not text. Save it as UTF-8.")
    return str(text)


def split_lines(path: Path, text: str, separator: str) -> Iterator[Line]:
    """The lines that are not empty."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                yield Line(reader.line_num, stripped)
    except csv.Error as error:
        raise NotALabelFile(f"{path}, line {reader.line_num}: {error}. Look for an unclosed quote.") from None
