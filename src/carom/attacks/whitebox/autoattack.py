"""AutoAttack, and the two of its members that aim at each likely rival in turn."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.estimators.base import Estimator, Plain
from carom.attacks.losses import CE, Loss
from carom.attacks.part import count, register
from carom.attacks.rules.base import Rule, Update
from carom.attacks.whitebox.apgd import APGD, DLR, targeted_dlr
from carom.attacks.whitebox.fab import FAB
from carom.attacks.whitebox.margins import lead_of, likeliest_rivals
from carom.attacks.whitebox.square import Square
from carom.attacks.whitebox.stages import Record, Staged
from carom.engine.query import take
from carom.syntax import argument

_RIVALS = 9
_DRAWS = 20
_RIVALS_MEANING = "how many of the likeliest wrong classes to aim at"


@dataclass(frozen=True)
class _Sequence(Staged, Update):
    """`steps` is the length of each walk. They all take their gradients from this rule's base."""

    default_steps = 100

    def attack(self, record: Record, steps: int) -> None:
        raise NotImplementedError

    def run(self, context: Context) -> Tensor:
        record = Record(context)
        self.attack(record, context.steps)
        return record.close()


def _each_rival(
    record: Record, stage: str, rule: Rule, steps: int, rivals: int, aim: Callable[[Context, Tensor], Context]
) -> None:
    if not record.stands.any():
        return
    context = record.context
    ranked = likeliest_rivals(context.read(context.clean, wrt=None), rivals)
    for rank, classes in enumerate(ranked.T):
        rows = record.standing()
        if len(rows):
            record.attempt(stage, rule, steps, rows, aim(context.take(rows).at(rank), take(classes, rows)))


@register
@dataclass(frozen=True)
class APGDT(_Sequence):
    """APGD on the targeted DLR loss, towards each likely rival in turn. Any wrong class counts."""

    name = "APGD-T"
    aliases = ("APGDT",)
    paper = APGD.paper
    rivals: int = count(_RIVALS, _RIVALS_MEANING)

    def cost(self, step: int, steps: int) -> int:
        return self.rivals * self.base.cost(step, steps)

    def attack(self, record: Record, steps: int) -> None:
        def aim(context: Context, classes: Tensor) -> Context:
            return context.raising(targeted_dlr(classes))

        _each_rival(record, self.name, APGD(base=self.base), steps, self.rivals, aim)


@register
@dataclass(frozen=True)
class FABT(_Sequence):
    """Step to the linearised boundary of each likely rival in turn, until a point across it is within ε."""

    name = "FAB-T"
    aliases = ("FABT",)
    paper = "Croce and Hein 2020, arXiv 1907.02044"
    rivals: int = count(_RIVALS, _RIVALS_MEANING)

    def cost(self, step: int, steps: int) -> int:
        return self.rivals * self.base.cost(step, steps)

    def attack(self, record: Record, steps: int) -> None:
        def aim(context: Context, classes: Tensor) -> Context:
            return replace(context.raising(lead_of(classes)), ball=None)

        _each_rival(record, self.name, FAB(base=self.base), steps, self.rivals, aim)


@register
@dataclass(frozen=True)
class AutoAttack(_Sequence):
    """RobustBench's sequence: APGD-CE, APGD-T, FAB-T and Square, each on the images that are left."""

    paper = APGD.paper
    runs_untuned = True
    version: Literal["standard", "rand"] = argument(
        "standard", "rand is for random models: APGD-CE and APGD-DLR, with each gradient a mean of 20"
    )
    queries: int = count(5000, "Square's forward passes")

    def cost(self, step: int, steps: int) -> int:
        walks = 2 * _DRAWS if self.version == "rand" else 1 + 2 * _RIVALS
        return walks * self.base.cost(step, steps)

    def attack(self, record: Record, steps: int) -> None:
        if self.version == "rand":
            _apgd(record, CE(), self.base, steps, _DRAWS)
            _apgd(record, DLR(), self.base, steps, _DRAWS)
            return
        _apgd(record, CE(), self.base, steps, draws=1)
        APGDT(base=self.base).attack(record, steps)
        FABT(base=self.base).attack(record, steps)
        rows = record.standing()
        if len(rows):
            record.attempt(Square.name, Square(), self.queries, rows, record.context.take(rows))


def _apgd(record: Record, loss: Loss, base: Estimator | Plain, steps: int, draws: int) -> None:
    rows = record.standing()
    if len(rows):
        context = record.context.take(rows).pursuing(loss).repeated(draws)
        record.attempt(f"APGD-{loss.name}", APGD(base=base), steps, rows, context)
