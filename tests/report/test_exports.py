import csv
import io
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from carom.report.exports import Entry, Section, Table, to_csv, to_markdown

NAMES = [
    "<script>alert(1)</script>",
    "=SUM(1)",
    "%_&",
    "$x$",
    "a|b\\|c",
    "[x](y) *a* `b` ~~c~~ &amp;",
    "* \\input{x} ^^5c #1 a--b",
]


def table(names):
    rows = [[Entry(name), Entry("50.0", deviation="± 1.0")] for name in names]
    records = [{"name": name, "difference": -0.5} for name in names]
    sections = [Section(Entry(name), rows) for name in names]
    return Table("t", f"About {names[0]}", [Entry(names[0]), Entry("L∞")], sections, records)


@pytest.mark.parametrize("formula", ["=SUM(1)", "+1", "-1+2", "@SUM(1)", "\t=1", " =1", "\r=1"])
def test_csv_holds_no_formula_and_numbers_stay_numbers(formula):
    text = to_csv(table([formula, 'a,"b"\nc']))
    assert text.startswith("\ufeff")
    rows = list(csv.reader(io.StringIO(text[1:], newline="")))
    assert rows == [["name", "difference"], ["'" + formula, "-0.5"], ['a,"b"\nc', "-0.5"]]


def test_markdown_renders_every_name_as_it_is():
    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(MarkdownIt().enable(["table", "strikethrough"]).render(to_markdown(table([*NAMES, "two\nlines"]))))
    assert tags == {"table", "thead", "tbody", "tr", "th", "td", "strong", "p"}
    assert {*NAMES, "two lines", "50.0 (± 1.0)"} <= set(texts)
    assert r"\$x\$" in to_markdown(table(["$x$"]))
