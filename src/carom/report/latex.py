"""A table as LaTeX that fits a two-column paper, and needs only booktabs.

Nothing is scaled, so the type stays legible. The width is estimated from the text, and the table takes one column of
the page if it fits there, and otherwise both. Columns that do not fit across both go into a second block.
"""

import math
import re
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from carom.report.exports import Entry, Section, Table, one_line

# In points, for LaTeX's own two columns in Computer Modern. Conference styles have wider columns or narrower type.
_COLUMN_WIDTH = 229
_PAGE_WIDTH = 465
_PAGE_HEIGHT = 460  # what is left beside a caption
_LEAST_GAP = 5  # between columns
_MOST_GAP = 10
_NORMAL = 8  # type sizes
_SMALL = 7  # \tiny is smaller, but its letters are as wide as this size's
_LINE_SPACING = 1.2
_HEADER_LETTERS = 6  # on one line
_NAME_LETTERS = 30

# Widths of the characters that are not of the usual one for their case, in ems.
_EMS = {".,:;'[]!|il": 0.3, " -fj": 0.36, "()trsI": 0.42, "ce": 0.48, "w+−±=×<>": 0.83, "mM%&@#∞": 0.97, "W": 1.1}

_SPECIAL = {
    **{character: "\\" + character for character in "&%$#_{}"},
    # At the start of a row, [ and * would be read as arguments of the \\ before them.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "−": "$-$",
    "–": r"\textendash{}",
    "’": "'",
    "∞": r"$_\infty$",
    "×": r"$\times$",
    "†": r"$\dagger$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
}
_GREEK = {
    letter: "$\\{}$".format(unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda"))
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
_ESCAPES = str.maketrans(_SPECIAL | _GREEK)


def escape(text: str) -> str:
    return one_line(text).translate(_ESCAPES).replace("--", "-{}-")


def _width(text: str, size: float) -> float:
    """In points, erring on the wide side for Computer Modern, which is wider than Times."""
    total = 0.0
    for character in text:
        usual = 0.78 if character.isupper() else 0.55
        total += next((em for characters, em in _EMS.items() if character in characters), usual)
    return total * size


class _Box(NamedTuple):
    """Some LaTeX, and the points that it takes."""

    code: str
    width: float
    height: float


def _text(text: str, size: int = _NORMAL) -> _Box:
    code = escape(text) if size == _NORMAL else rf"{{\tiny {escape(text)}}}"
    return _Box(code, _width(text, size), _NORMAL * _LINE_SPACING)


def _italic(box: _Box) -> _Box:
    return box._replace(code=rf"\textit{{{box.code}}}")


def _stack(boxes: Sequence[_Box], side: str, anchor: str) -> _Box:
    """Boxes above one another. `anchor` says which of them lines up with the row: the top or the bottom one."""
    if len(boxes) == 1:
        return boxes[0]
    lines = r"\\".join(box.code for box in boxes)
    code = rf"\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}{lines}\end{{tabular}}"
    return _Box(code, max(box.width for box in boxes), sum(box.height for box in boxes))


def _wrap(text: str, letters: int) -> list[str]:
    """Lines of about `letters`, broken after punctuation. Only a very long word is cut."""
    lines = [""]
    for word in re.split(r"(?<=[ +,/:(])|(?<=[-_])(?=\w{3})", one_line(text)):
        for piece in textwrap.wrap(word, letters + 6, drop_whitespace=False):
            if lines[-1] and len((lines[-1] + piece).strip()) > letters:
                lines.append("")
            lines[-1] += piece
    return [line.strip() for line in lines]


def _words(entry: Entry, letters: int, side: str, anchor: str) -> _Box:
    lines = [_text(line) for line in _wrap(entry.short or entry.text, letters)]
    if entry.style == "aside":
        lines = [_italic(line) for line in lines]
    for note in entry.note.splitlines():
        lines += [_text(line, _SMALL) for line in _wrap(note, letters + 5)]
    return _stack(lines, side, anchor)


def _figure(entry: Entry, intervals: bool) -> _Box:
    code, width, height = _text(entry.text)
    if entry.best:
        code = rf"\textbf{{{code}}}"
        width *= 1.15
    if entry.mark:
        raised = "$^{" + entry.mark.replace("†", r"\dagger") + "}$"
        # It hangs into the gap, so that the digits of a column stay in line.
        code += raised if entry.deviation else rf"\rlap{{{raised}}}"
    if entry.deviation:
        deviation = _text(entry.deviation.replace(" ", ""), _SMALL)
        code += deviation.code
        width += deviation.width + _width(entry.mark, _NORMAL)

    small_print = entry.note.splitlines()
    if intervals and entry.interval:
        small_print.append(entry.interval)
    return _stack([_Box(code, width, height), *(_text(line, _SMALL) for line in small_print)], "r", "t")


class _Line(NamedTuple):
    heading: str  # of its section, as LaTeX
    boxes: list[_Box]

    @property
    def height(self) -> float:
        return max(box.height for box in self.boxes)


@dataclass(frozen=True)
class _Grid:
    """A table's boxes, or some of them."""

    sides: list[str]  # "l" or "r" for each column
    header: list[_Box]
    lines: list[_Line]

    @property
    def width(self) -> float:
        """With the columns as close as they may be."""
        columns = zip(self.header, *(line.boxes for line in self.lines), strict=True)
        return sum(max(box.width for box in column) for column in columns) + _LEAST_GAP * (len(self.header) - 1)

    @property
    def room(self) -> int:
        """One column of the page, or both."""
        return _COLUMN_WIDTH if self.width <= _COLUMN_WIDTH else _PAGE_WIDTH

    def only(self, columns: Sequence[int]) -> "_Grid":
        lines = [line._replace(boxes=[line.boxes[column] for column in columns]) for line in self.lines]
        return _Grid([self.sides[column] for column in columns], [self.header[column] for column in columns], lines)

    def blocks(self) -> list["_Grid"]:
        """The fewest grids that each fit across the page, with the first column repeated in each."""
        others = range(1, len(self.header))
        for count in range(1, len(others)):
            size = math.ceil(len(others) / count)
            blocks = [self.only([0, *others[start : start + size]]) for start in range(0, len(others), size)]
            if all(block.width <= _PAGE_WIDTH for block in blocks):
                return blocks
        return [self.only([0, column]) for column in others]

    def pages(self) -> list["_Grid"]:
        """Grids that each fit down a page. A section is split only if it is too long by itself."""
        sections: dict[str, list[_Line]] = {}
        for line in self.lines:
            sections.setdefault(line.heading, []).append(line)
        pages: list[list[_Line]] = [[]]
        for section in sections.values():
            pieces = [section] if self._fits(section) else [[line] for line in section]
            for piece in pieces:
                if pages[-1] and not self._fits(pages[-1] + piece):
                    pages.append([])
                pages[-1] += piece
        return [replace(self, lines=lines) for lines in pages]

    def _fits(self, lines: list[_Line]) -> bool:
        headings = len({line.heading for line in lines}) * 2 * _NORMAL
        header = max(box.height for box in self.header)
        return header + headings + sum(line.height for line in lines) <= _PAGE_HEIGHT

    def tabular(self, room: int) -> str:
        def row(boxes: list[_Box]) -> str:
            return " & ".join(box.code for box in boxes) + r" \\"

        code = [rf"\begin{{tabular}}{{@{{}}{''.join(self.sides)}@{{}}}}", r"\toprule", row(self.header)]
        heading = None
        for line in self.lines:
            if line.heading != heading:
                heading = line.heading
                code += [r"\midrule", rf"\multicolumn{{{len(self.header)}}}{{@{{}}l@{{}}}}{{{heading}}} \\"]
            code.append(row(line.boxes))
        code += [r"\bottomrule", r"\end{tabular}"]

        spare = max(0, room - self.width) / (len(self.header) - 1)
        gap = math.floor(min(_LEAST_GAP + spare, _MOST_GAP))
        size = rf"\fontsize{{{_NORMAL}}}{{{_NORMAL * _LINE_SPACING:g}}}\selectfont"
        spacing = rf"\setlength{{\tabcolsep}}{{{gap / 2:g}pt}}"
        return "\n".join(["{" + size + spacing + "%", *code]) + "}"


def _heading(section: Section) -> str:
    entry = section.heading
    text = entry.short or entry.text
    lines = _wrap(f"{text} ({entry.note})" if entry.note else text, _NAME_LETTERS + 10)
    return _stack([_italic(_text(line)) for line in lines], "l", "t").code


def _grid(table: Table, intervals: bool, distortion: bool) -> _Grid:
    sides = ["l"] + ["l" if entry.style == "words" else "r" for entry in table.header[1:]]
    header = [
        _words(entry, _NAME_LETTERS if side == "l" else _HEADER_LETTERS, side, "b")
        for entry, side in zip(table.header, sides, strict=True)
    ]
    lines = []
    for section in table.sections:
        heading = _heading(section)
        for entries in section.lines:
            boxes = [
                _words(entry, _NAME_LETTERS, "l", "t") if side == "l" else _figure(entry, intervals)
                for entry, side in zip(entries, sides, strict=True)
            ]
            lines.append(_Line(heading, boxes))
    shown = [column for column, entry in enumerate(table.header) if distortion or "distortion" not in entry.style]
    return _Grid(sides, header, lines).only(shown)


def _caption(table: Table, intervals: bool) -> str:
    return f"{table.caption} {table.key(intervals)}".strip()


def _comments(table: Table) -> list[str]:
    """What the author needs and the reader does not: the package, and what each short name stands for."""
    shortened = [entry for entry in table.header if entry.short not in ("", entry.text)]
    return [r"% Needs \usepackage{booktabs}.", *(one_line(f"% {entry.short}: {entry.text}") for entry in shortened)]


def to_tabular(table: Table) -> str:
    """The table alone, to go inside a float of the author's."""
    grid = _grid(table, intervals=False, distortion=False)
    comments = [*_comments(table), f"% {one_line(_caption(table, intervals=False))}"]
    if grid.room == _PAGE_WIDTH:
        comments.append("% It is wider than one of two columns, so put it in a table*.")
    blocks = "\n\\par\\medskip\n".join(block.tabular(grid.room) for block in grid.blocks())
    return "\n".join([*comments, blocks, ""])


def to_float(table: Table, folder: str, intervals: bool = False, distortion: bool = False) -> str:
    """The table as a float with a caption. What does not fit on one page continues in further floats.

    Its label has the name of the results' `folder`, as a paper may hold the same table of several.
    """
    label = re.sub(r"[^a-zA-Z0-9]+", "-", f"{folder}-{table.name}")
    grid = _grid(table, intervals, distortion)
    kind = "table" if grid.room == _COLUMN_WIDTH else "table*"
    pages = [page for block in grid.blocks() for page in block.pages()]
    code = _comments(table)
    for page in pages:
        if page is pages[0]:
            caption = rf"\caption{{{escape(_caption(table, intervals))}}}\label{{tab:{label}}}"
        else:
            caption = rf"\caption{{Continued from Table~\ref{{tab:{label}}}.}}"
        code += [rf"\begin{{{kind}}}[tp]", r"\centering", caption, r"\smallskip"]
        code += [page.tabular(grid.room), rf"\end{{{kind}}}"]
    return "\n".join([*code, ""])
