"""Looking From the Future: each step follows the gradients that the base would meet on its next Q steps."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from carom.attacks.budget import normalise
from carom.attacks.context import Context
from carom.attacks.estimators.base import State
from carom.attacks.loop import walk, walk_cost
from carom.attacks.part import count, register
from carom.attacks.rules.base import Move, Rule, Wrapper, accumulate
from carom.attacks.rules.signed import STRIDE
from carom.errors import CaromError
from carom.syntax import argument


@register
@dataclass(frozen=True)
class LFF(Wrapper):
    """Run the base Q steps from x with fresh state; d = Σ βᵠ·G_q over its normalised gradients; x ← x + α·sign(d)."""

    paper = "Ying et al. 2024, arXiv 2407.01925"
    q: int = count(5, "steps to look ahead")
    beta: float = argument(1.0, "penalty on later gradients")
    order: int = argument(1, "how many times the method wraps itself", high=16)
    stride: float = argument(1.0, STRIDE)
    momenta: bool = argument(False, "sum the base's normalised momenta, the form that the paper rejects")
    clip: bool = argument(False, "keep the roll-out within the budget")

    @cached_property
    def _lower(self) -> Rule:
        return replace(self, order=self.order - 1) if self.order > 1 else self.base

    @cached_property
    def _roll_out_cost(self) -> int:
        return walk_cost(self._lower, self.q)

    def _decay(self) -> float:
        return 0.0

    def cost(self, step: int, steps: int) -> int:
        return self._roll_out_cost if self.order else self.base.cost(step, steps)

    def start(self, origin: Tensor, context: Context) -> Tensor:
        # A base's random start belongs to each roll-out.
        return origin if self.order else super().start(origin, context)

    def step(self, x: Tensor, state: State, context: Context) -> tuple[Move, State]:
        if not self.order:
            return self.base.step(x, state, context)
        ahead = torch.zeros_like(x)
        heaviest = self.q - 1 if self.beta > 1 else 0  # Only ratios matter, and these cannot overflow.
        roll_out = walk(self._lower, x, self.q, context if self.clip else replace(context, ball=None))
        for number, step in enumerate(roll_out):
            met = normalise(step.move.momentum) if self.momenta else step.move.gradient
            ahead.add_(met, alpha=self.beta ** (number - heaviest))
        gradient = normalise(ahead)
        momentum = accumulate(state, self._decay(), gradient)
        return Move(self.stride * context.direction(momentum), gradient, momentum), momentum


@register
@dataclass(frozen=True)
class MLFF(LFF):
    """LFF with momentum: M ← ηM + n(d), then x ← x + α·sign(M)."""

    eta: float | tuple[float, ...] = argument(1.0, "decay of M; a list gives one for each order, from 1 up", high=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.eta, tuple) and len(self.eta) < self.order:
            raise CaromError(f"MLFF(order={self.order}) needs one eta for all orders, or a list of {self.order}.")

    def _decay(self) -> float:
        return self.eta[self.order - 1] if isinstance(self.eta, tuple) else self.eta
