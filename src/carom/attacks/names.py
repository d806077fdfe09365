"""From a name such as NGI(k=3)-SI-TI-DIM, or a list of parts, to a recipe."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from carom.attacks import builtin  # noqa: F401
from carom.attacks.estimators.neighbours import VT
from carom.attacks.losses import Loss
from carom.attacks.part import PARTS, Part
from carom.attacks.part import register as register  # Users take it from here, where the built-in names are taken.
from carom.attacks.presets import ABLATIONS, FORMER_NAMES, PRESETS
from carom.attacks.rules.signed import MI, NI
from carom.errors import CaromError, suggest
from carom.syntax import argument_fields, build, check_types, parse_call, spell, split

PAIRS: dict[str, tuple[type[Part], type[Part]]] = {"VMI": (VT, MI), "VNI": (VT, NI)}
MAX_PARTS = 32

Description = str | Part | Sequence[str | Part]
"""A name, a part, or a list of both."""


class Named(NamedTuple):
    part: Part
    replaceable: bool = False
    """True for a preset's loss, which gives way to any other."""


def name_of(description: Description) -> str:
    """The name as typed. A part shows only the arguments that differ from its defaults."""
    pieces = [description] if isinstance(description, str | Part) else description
    return "-".join(piece if isinstance(piece, str) else spell(piece.name, piece, briefly=True) for piece in pieces)


def read_parts(description: Description) -> list[Named]:
    """The parts that it spells out, in its order."""
    if isinstance(description, str):
        return _read_name(description)
    if isinstance(description, Part):
        if type(description).__module__.startswith("carom."):
            check_types(description.name, description)
        return [Named(description)]
    if isinstance(description, type) and issubclass(description, Part):
        raise CaromError(f"{description.__name__} is a class. Give a part, as in {description.__name__}().")
    if not isinstance(description, list | tuple) or not 1 <= len(description) <= MAX_PARTS:
        raise CaromError(f"An attack is a name or a list of 1 to {MAX_PARTS} parts, not {description!r:.80}.")
    return [named for piece in description for named in read_parts(piece)]


def _read_name(name: str) -> list[Named]:
    name = re.sub(r"\s*\(ours\)\s*$", "", name.strip(), flags=re.IGNORECASE).replace("–", "-").replace("‑", "-")
    labels = {"".join(label.lower().split()): meaning for label, meaning in ABLATIONS.items()}
    words = split(labels.get("".join(name.lower().split()), name), "-")
    if not all(words):
        raise CaromError(f"The attack name {name!r} has an empty part. Write one such as NGI-DI-MI; see `carom list`.")
    if len(words) > MAX_PARTS:
        raise CaromError(f"An attack can have at most {MAX_PARTS} parts.")
    calls = [parse_call(word) for word in words]
    if len(calls) > 1 and calls[-1][0].lower() == "fgsm":
        # Papers hang the arguments of a whole name on its last word: MI-FGSM(mu=0.9).
        _, trailing = calls.pop()
        calls[-1][1].update(trailing)
    parts: list[Named] = []
    while calls:
        word, arguments = calls.pop(0)
        if calls and not arguments and f"{word}-{calls[0][0]}".lower() in PARTS:
            tail, arguments = calls.pop(0)
            word = f"{word}-{tail}"
        parts += _expand(word, arguments)
    return parts


def _expand(word: str, arguments: dict[str, str]) -> Iterator[Named]:
    if word.lower() in PARTS:
        part = PARTS[word.lower()]
        yield Named(build(part, part.name, arguments))
    elif word.upper() in PAIRS:
        estimator, rule = PAIRS[word.upper()]
        own = {field.name for field in argument_fields(rule)}
        theirs = {field.name for field in argument_fields(estimator)}
        for key in arguments.keys() - own - theirs:
            known = sorted(own | theirs)
            raise CaromError(f"{word} has no argument {key!r}.{suggest(key, known)} It takes {', '.join(known)}.")
        yield Named(build(estimator, word, {key: value for key, value in arguments.items() if key in theirs}))
        yield Named(build(rule, word, {key: value for key, value in arguments.items() if key in own}))
    elif word.lower() in PRESETS:
        if arguments:
            raise CaromError(f"The preset {word} takes no arguments. Edit what it stands for: {PRESETS[word.lower()]}")
        yield from (Named(part, isinstance(part, Loss)) for part, _ in _read_name(PRESETS[word.lower()]))
    elif word.lower() in FORMER_NAMES:
        name, settled = FORMER_NAMES[word.lower()]
        yield from _expand(name, settled | arguments)
    else:
        known = [*(name for part in PARTS.values() for name in (part.name, *part.aliases)), *PAIRS, *PRESETS]
        raise CaromError(f"No attack part is called {word!r}.{suggest(word, known)} See `carom list`.")
