"""The studies that come with carom: the NGI and LFF papers', TransferAttack's, and those behind its own findings."""

from functools import cache
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from carom.errors import CaromError, suggest

_FILES = Path(__file__).parent / "files"


class Printed(BaseModel):
    """What a paper prints besides success rates, by attack and then by victim's role."""

    deviation: dict[str, dict[str, float]] = {}  # in points
    p: dict[str, dict[str, float]] = {}
    seconds: dict[str, float] = {}  # per image


def names() -> list[str]:
    return sorted(file.stem for file in _FILES.glob("*.toml"))


def path(name: str) -> Path:
    if name not in names():
        raise CaromError(f"No shipped study is called {name}.{suggest(name, names())} `carom list` shows them.")
    return _FILES / f"{name}.toml"


@cache
def printed(title: str) -> Printed:
    """Nothing, unless `title` is a shipped study's."""
    by_title = TypeAdapter(dict[str, Printed]).validate_json((_FILES / "printed.json").read_bytes())
    return by_title.get(title, Printed())
