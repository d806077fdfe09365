"""From a name such as NGI(k=3)-SI-TI-DIM to its parts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from carom.attacks.backward import Backward
from carom.attacks.estimators import neighbours, previous, reverse, smoothing  # noqa: F401  (they register parts)
from carom.attacks.estimators.base import Estimator, Plain
from carom.attacks.losses import CE, Loss
from carom.attacks.part import PARTS, Part
from carom.attacks.part import register as register  # Users take it from here, where the built-in names are taken.
from carom.attacks.presets import ABLATIONS, PRESETS
from carom.attacks.rules import adaptive, backtracking, future, repeat  # noqa: F401
from carom.attacks.rules.base import Rule, Update, Wrapper
from carom.attacks.rules.signed import MI, NI
from carom.attacks.views import basic, blocks, integrated, mixing, operators, spectrum  # noqa: F401
from carom.attacks.views.base import View
from carom.errors import CaromError, suggest
from carom.syntax import argument_fields, build, parse_call, split

PAIRS: dict[str, tuple[type[Part], type[Part]]] = {"VMI": (neighbours.VT, MI), "VNI": (neighbours.VT, NI)}
MAX_PARTS = 32

P = TypeVar("P", bound=Part)


@dataclass(frozen=True)
class Recipe:
    """An attack's parts, sorted by job. Each tuple runs from the outside in."""

    wrappers: tuple[Wrapper, ...]
    rule: Rule
    estimators: tuple[Estimator, ...]
    views: tuple[View, ...]
    backward: tuple[Backward, ...]
    loss: Loss

    def parts(self) -> tuple[Part, ...]:
        return (*self.wrappers, self.rule, *self.estimators, *self.views, *self.backward, self.loss)

    def assemble(self) -> Rule:
        """Nest the parts into the one rule that the loop runs."""
        source: Estimator | Plain = Plain(self.views)
        for estimator in reversed(self.estimators):
            source = replace(estimator, base=source)
        rule = replace(self.rule, base=source) if isinstance(self.rule, Update) else self.rule
        for wrapper in reversed(self.wrappers):
            rule = replace(wrapper, base=rule)
        return rule

    def __str__(self) -> str:
        return "-".join(map(str, self.parts()))


def read_parts(name: str) -> list[Part]:
    """The parts that a name spells out, in its order."""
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
        (word, arguments), (_, trailing) = calls[-2:]
        calls[-2:] = [(word, arguments | trailing)]
    parts: list[Part] = []
    while calls:
        word, arguments = calls.pop(0)
        if calls and not arguments and f"{word}-{calls[0][0]}".lower() in PARTS:
            tail, arguments = calls.pop(0)
            word = f"{word}-{tail}"
        parts += _expand(word, arguments)
    return parts


def _expand(word: str, arguments: dict[str, str]) -> Iterator[Part]:
    if word.lower() in PARTS:
        part = PARTS[word.lower()]
        yield build(part, part.name, arguments)
    elif word.upper() in PAIRS:
        estimator, rule = PAIRS[word.upper()]
        own = {field.name for field in argument_fields(rule)}
        theirs = {field.name for field in argument_fields(estimator)}
        for key in arguments.keys() - own - theirs:
            known = sorted(own | theirs)
            raise CaromError(f"{word} has no argument {key!r}.{suggest(key, known)} It takes {', '.join(known)}.")
        yield build(estimator, word, {key: value for key, value in arguments.items() if key in theirs})
        yield build(rule, word, {key: value for key, value in arguments.items() if key in own})
    elif word.lower() in PRESETS:
        if arguments:
            raise CaromError(f"The preset {word} takes no arguments. Edit what it stands for: {PRESETS[word.lower()]}")
        yield from read_parts(PRESETS[word.lower()])
    else:
        known = [*(name for part in PARTS.values() for name in (part.name, *part.aliases)), *PAIRS, *PRESETS]
        raise CaromError(f"No attack part is called {word!r}.{suggest(word, known)} See `carom list`.")


def _job(part: Part) -> object:
    """Two parts with the same job cannot share an attack. Wrappers can nest freely."""
    if isinstance(part, Wrapper):
        return object()
    return "update rule" if isinstance(part, Rule) else "loss" if isinstance(part, Loss) else type(part)


def arrange(typed: list[Part]) -> Recipe:
    """Sort parts into the order in which they act, and add the ones that are understood."""
    by_job: dict[object, Part] = {}
    for part in typed:
        job = _job(part)
        holder = by_job.setdefault(job, part)
        if isinstance(job, str) and holder != part:
            raise CaromError(f"An attack has one {job}, but this has both {holder} and {part}. Keep one.")
        if not isinstance(job, str) and holder is not part:
            raise CaromError(f"{part.name} is named twice. Name it once, and set its arguments to get more of it.")
    for implied in (*(each for part in typed for each in part.implies()), MI(), CE()):
        by_job.setdefault(_job(implied), implied)

    def of(kind: type[P]) -> tuple[P, ...]:
        return tuple(sorted((part for part in by_job.values() if isinstance(part, kind)), key=lambda part: part.stage))

    rule = next(rule for rule in of(Rule) if not isinstance(rule, Wrapper))
    if not isinstance(rule, Update) and len(typed) > 1:
        raise CaromError(f"{rule.name} takes no gradient estimate, so it cannot be combined with other parts.")
    return Recipe(of(Wrapper), rule, of(Estimator), of(View), of(Backward), of(Loss)[0])
