"""Fitting an attack to each image, since what helps on a photograph can ruin the attack on a digit."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.direct import directly, logits_at, where_rows
from carom.attacks.estimators.base import Estimator, State
from carom.attacks.part import Part, register
from carom.attacks.views.operators import Jitter
from carom.engine.query import Reading
from carom.syntax import argument


class Tolerance(NamedTuple):
    """How much of the views each image stands."""

    strength: Tensor
    weakened: Tensor
    """Whether that is less than all. It is on the CPU, so that no step waits for the device."""


class Branches(NamedTuple):
    """The base's state for the rows at full strength, and for the weakened ones."""

    full: State = None
    weakened: State = None


@register
@dataclass(frozen=True)
class Temper(Estimator):
    """Weaken Jitter for each image until the surrogate's prediction survives it; attack such images more directly."""

    stage = 0
    strengths: tuple[float, ...] = argument((1.0, 0.25), "strengths to try in turn; if all fail, it is 0", high=1)
    slip: float = argument(0.1, "share of the other classes that may overtake the prediction, on average", high=1)
    bits: int = argument(36, "length of a trial, which takes bits / log₂(classes) forward passes", 1, 1000)
    direct: float = argument(0.6, "share of a weakened image's steps that take the margin's true gradient", high=1)

    def implies(self) -> tuple[Part, ...]:
        return (Jitter(),)

    def prepare(self, clean: Tensor, context: Context) -> Tolerance:
        logits = logits_at(clean, context)
        chosen = clean.new_zeros(len(clean))
        undecided = torch.ones_like(chosen, dtype=torch.bool)
        for strength in self.strengths:
            trial = replace(context, strength=torch.full_like(chosen, strength))
            passed = self._survivors(clean, logits, undecided, trial)
            if strength == 1 and passed.any():
                passed = passed & (self._class_of_blanks(clean, logits, trial.among(passed)) != logits.argmax(1))
            chosen = chosen.masked_fill(passed, strength)
            undecided = undecided & ~passed
        context.report("strength", chosen.tolist())
        return Tolerance(chosen, (chosen < 1).cpu())

    def _passes(self, classes: int) -> int:
        return math.ceil(self.bits / math.log2(classes))

    def _class_of_blanks(self, clean: Tensor, logits: Tensor, context: Context) -> Tensor:
        """What the surrogate makes of the copies of a blank in each image's mean colour.

        Rough copies can send every image to one class. A prediction of that class survives them and proves nothing.
        """
        blanks = clean.mean((2, 3), keepdim=True).expand_as(clean).contiguous()
        total = torch.zeros_like(logits)
        for number in range(math.ceil(self._passes(logits.shape[1]) / 4)):
            total += logits_at(blanks, self.base.viewing(context.at("blank", number)))
        return total.argmax(1)

    def _survivors(self, clean: Tensor, logits: Tensor, candidates: Tensor, context: Context) -> Tensor:
        """The candidates whose prediction slips little enough. Each leaves the trial as soon as it has failed.

        Its rank counts, and not whether it stays first: a warped dog often turns into another breed, and is still
        worth attacking. With few classes a prediction often stays first by luck, so the trial is longer.
        """
        classes = logits.shape[1]
        predicted = logits.argmax(1, keepdim=True)

        def overtaking(reading: Reading) -> Tensor:
            ahead = reading.logits > reading.logits.gather(1, reading.of(predicted))
            return ahead.sum(1).to(clean.dtype)

        passes = self._passes(classes)
        allowed = self.slip * passes * (classes - 1)
        overtaken = clean.new_zeros(len(clean))
        for number in range(passes):
            if not candidates.any():
                break
            viewing = self.base.viewing(context.at("trial", number).among(candidates))
            overtaken = overtaken + viewing.read(clean, overtaking, wrt=None).value
            candidates = candidates & (overtaken <= allowed)
        return candidates

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        branches = state or Branches()
        tolerance = context.prepared(self)
        context = replace(context, strength=tolerance.strength)
        full = context.among(~tolerance.weakened)
        weakened = context.among(tolerance.weakened)
        gradient = torch.zeros_like(x)
        if full.has_work:
            gradient, below = self.base.estimate(x, branches.full, full)
            branches = branches._replace(full=below)
        if weakened.has_work:
            asked = directly(weakened) if self._is_direct(context.step) else weakened
            estimate, below = self.base.estimate(x, branches.weakened, asked)
            branches = branches._replace(weakened=below)
            gradient = where_rows(tolerance.strength < 1, estimate, gradient)
        return gradient, branches

    def _is_direct(self, step: int) -> bool:
        """Spread the direct steps evenly, beginning with the first."""
        return math.ceil((step + 1) * self.direct) > math.ceil(step * self.direct)

    def viewing(self, context: Context) -> Context:
        return self.base.viewing(replace(context, strength=context.prepared(self).strength))
