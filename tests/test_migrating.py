"""The migration page names every attack of the installed peers, and what it offers in their place exists."""

import re
from pathlib import Path

import pytest

import carom

PAGE = (Path(__file__).parents[1] / "docs/migrating.md").read_text(encoding="utf-8")


def column(heading):
    """The cells under this heading, in all the tables that have it."""
    for table in re.findall(r"(?:^\|.*\n)+", PAGE.partition("## The same attack")[2], re.MULTILINE):
        headings, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
        if heading in headings:
            yield from (row[headings.index(heading)] for row in rows)


def names_in(cell):
    return re.findall(r"`([^`]+)`", cell)


@pytest.mark.parametrize("package", ["torchattack", "torchattacks"])
def test_each_attack_of_a_peer_has_one_row(package):
    peer = pytest.importorskip(package, reason="`make test` installs this peer")
    classes = {name for name in peer.__all__ if isinstance(getattr(peer, name), type)} - {"Attack", "AttackModel"}
    assert sorted(name for cell in column(package) for name in names_in(cell)) == sorted(classes)


def test_each_row_gives_an_attack_that_builds_or_says_that_it_is_absent():
    offered = [cell for cell in column("In carom") if cell != "Absent"]
    assert offered
    for cell in offered:
        assert [carom.attack(name).name for name in names_in(cell)] == names_in(cell) != []
