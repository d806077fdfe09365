"""What `carom list` and the methods page say about each part."""

from pathlib import Path
from typing import TypedDict

STORED = Path(__file__).with_name("catalogue.json")


class Entry(TypedDict):
    name: str
    summary: str
    arguments: dict[str, str]
    cost: int | None
    paper: str


Catalogue = dict[str, list[Entry]]
