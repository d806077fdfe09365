"""A table, and how it is written as CSV and Markdown so that every name in it stays text."""

import csv
import html
import io
import re
from dataclasses import dataclass, field
from typing import NamedTuple

Record = dict[str, str | float | bool | None]


@dataclass(frozen=True)
class Entry:
    """One place in a table."""

    text: str
    note: str = ""  # small print
    deviation: str = ""  # over seeds, as "± 1.2"
    interval: str = ""  # on the page, and in LaTeX on request
    short: str = ""  # stands for `text` in print
    mark: str = ""  # a footnote's sign, such as the star of a white box
    best: bool = False  # of its column, among the rows that it can be ranked with
    shade: float | None = None  # 0..1 on the heat map's scale
    style: str = ""  # a CSS class

    @property
    def marked(self) -> str:
        return self.text + self.mark


class Section(NamedTuple):
    heading: Entry
    lines: list[list[Entry]]


@dataclass
class Table:
    name: str  # of its files
    caption: str
    header: list[Entry]
    sections: list[Section] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)  # the same figures for CSV: unrounded, one rate a line

    def key(self, intervals: bool = False, bold: bool = True) -> str:
        """What bold type and the small print mean, as far as the table has them and they are shown."""
        entries = [entry for section in self.sections for line in section.lines for entry in line]
        sentences = []
        if bold and any(entry.best for entry in entries):
            sentences.append("The best for each surrogate and budget is in bold.")
        if any(entry.deviation for entry in entries):
            sentences.append("± is the standard deviation over seeds.")
        if intervals and any(entry.interval for entry in entries):
            sentences.append("Ranges are 95% intervals over images.")
        return " ".join(sentences)


def one_line(text: str) -> str:
    """Line breaks would end a table's row, and control characters are illegal in SVG and LaTeX."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def _not_a_formula(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def to_csv(table: Table) -> str:
    file = io.StringIO()
    file.write("\ufeff")  # the byte-order mark makes Excel read UTF-8
    writer = csv.writer(file)
    writer.writerow(table.records[0])
    for record in table.records:
        writer.writerow(map(_not_a_formula, record.values()))
    return file.getvalue()


def _escape(text: str) -> str:
    without_tags = html.escape(one_line(text), quote=False)
    return re.sub(r"[\\`*_\[\]|$~]", r"\\\g<0>", without_tags)


def _markdown(entry: Entry) -> str:
    small_print = "; ".join(filter(None, [entry.deviation, *entry.note.splitlines()]))
    return _escape(f"{entry.marked} ({small_print})" if small_print else entry.marked)


def to_markdown(table: Table) -> str:
    figures = len(table.header) - 1
    lines = [[_markdown(entry) for entry in table.header], [":--"] + ["--:"] * figures]
    for section in table.sections:
        lines.append([f"**{_markdown(section.heading)}**"] + [""] * figures)
        lines += [[_markdown(entry) for entry in line] for line in section.lines]
    grid = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    caption = f"{table.caption} {table.key(bold=False)}".strip()
    return f"{grid}\n{_escape(caption)}\n"
