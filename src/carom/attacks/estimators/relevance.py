"""The gradient relevance attack, whose two halves act at different places of a step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from carom.attacks.budget import unit
from carom.attacks.context import Context
from carom.attacks.estimators.base import Estimator, State, average
from carom.attacks.part import Part, count, register
from carom.attacks.rules.base import Move, Wrapper
from carom.draws import Indices
from carom.syntax import argument

_PAPER = "Zhu et al. 2023, Boosting Adversarial Transferability via Gradient Relevance Attack"
_RADIUS = "radius of the neighbourhood, as a multiple of ε"


@register
@dataclass(frozen=True)
class Relevance(Estimator):
    """GRA's gradient by itself: s·g + (1 − s)·ḡ, with ḡ the mean gradient at x + U(βε) and s = cos(g, ḡ)."""

    paper = _PAPER
    stage = 20
    n: int = count(20, "neighbours")
    beta: float = argument(3.5, _RADIUS)

    def cost(self, step: int, steps: int) -> int:
        return (1 + self.n) * self.base.cost(step, steps)

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        at_centre, around = state or (None, None)
        gradient, at_centre = self.base.estimate(x, at_centre, context)
        mean, around = average(self._neighbour, self.n, x, around, context.at(self.name))
        cosine = (unit(gradient, "l2") * unit(mean, "l2")).mean((1, 2, 3), keepdim=True)
        return mean.lerp(gradient, cosine), (at_centre, around)

    def _neighbour(self, x: Tensor, numbers: Indices, state: State, context: Context) -> tuple[Tensor, State]:
        return self.base.estimate(x + context.noise(x, self.beta), state, context)


@register
@dataclass(frozen=True)
class GRA(Wrapper):
    """Follow `Relevance`'s gradient, and shorten a value's step by η each time that its momentum changes sign."""

    paper = _PAPER
    stage = 90  # It belongs to the update rule, so every other wrapper goes around it.
    n: int = count(20, "neighbours")
    beta: float = argument(3.5, _RADIUS)
    eta: float = argument(0.94, "share of the step that a change of sign leaves", low=1e-3, high=1)

    def implies(self) -> tuple[Part, ...]:
        return (Relevance(self.n, self.beta),)

    def cost(self, step: int, steps: int) -> int:
        return self.base.cost(step, steps)

    def step(self, x: Tensor, state: State, context: Context) -> tuple[Move, State]:
        # The first sign counts as a change, which makes the first step a whole one.
        lengths, last_signs, below = state or (torch.full_like(x, 1 / self.eta), 0, None)
        move, below = self.base.step(x, below, context)
        signs = move.momentum.sign()
        lengths = torch.where(signs == last_signs, lengths, self.eta * lengths)
        return move._replace(direction=lengths * move.direction), (lengths, signs, below)
