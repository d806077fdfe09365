"""Errors that are the user's to fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class CaromError(ValueError):
    """Bad input. The message names the cause and the fix, and the command prints it without a traceback."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" for the known words nearest to `word`, or nothing if none is near."""
    spellings = {name.lower(): name for name in known}
    matches = get_close_matches(word.lower(), spellings, n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(spellings[match] for match in matches)}?" if matches else ""


def describe(error: BaseException) -> str:
    """Another program's error as part of a message: its kind and its text, on one line."""
    if isinstance(error, CaromError):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
