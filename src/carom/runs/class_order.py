"""Refusing a victim whose outputs are the run's classes in another order."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from carom.errors import CaromError


def _spellings(name: str) -> set[str]:
    """Each synonym in a name, without case, accents, punctuation or a plural's s."""
    words = ("".join(filter(str.isalnum, unicodedata.normalize("NFKD", word).casefold())) for word in name.split(","))
    return {word.removesuffix("s") or word for word in words if word}


def check_class_order(victim: str, names: Sequence[str] | None, expected: Sequence[str] | None) -> None:
    """Names that mean nothing to the run, such as LABEL_0, say nothing about the order, and pass."""
    if not names or not expected or len(names) != len(expected):
        return
    given = [_spellings(name) for name in names]
    wanted = [_spellings(name) for name in expected]
    unmatched = [index for index in range(len(names)) if not given[index] & wanted[index]]
    places: dict[str, list[int]] = defaultdict(list)
    for index in unmatched:
        for spelling in wanted[index]:
            places[spelling].append(index)
    for index in unmatched:
        elsewhere = [place for spelling in given[index] for place in places[spelling]]
        if elsewhere:
            raise CaromError(
                f"{victim} has the run's classes in another order: {names[index]!r} is its class {index}, and the "
                f"run's class {min(elsewhere)}. Its predictions cannot be compared. Wrap it in a factory that "
                "reorders its logits."
            )
