"""FAB: short moves across the boundary to one rival."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from carom.attacks.budget import masked
from carom.attacks.context import Context
from carom.attacks.estimators.base import State
from carom.attacks.rules.base import Move, Update
from carom.attacks.whitebox.apgd import choose
from carom.attacks.whitebox.geometry import length, move_to_plane
from carom.attacks.whitebox.margins import margin, value_of
from carom.attacks.whitebox.stages import move_to

_OVERSHOOT = 1.05
_MOST_PULL = 0.1  # The largest weight of the move from the clean image.
_RETREAT = 0.9


class Found(NamedTuple):
    x: Tensor
    """A point within the budget that fools the model. Until there is one, the clean image."""
    fooled: Tensor
    below: State = None


@dataclass(frozen=True)
class FAB(Update):
    """Steps to where the objective, taken as linear, is zero, with a pull towards the clean image.

    The walk may leave the budget, so it needs a context without a ball.
    """

    def step(self, x: Tensor, state: Found | None, context: Context) -> tuple[Move, Found]:
        clean = context.clean
        found = state or Found(clean, x.new_zeros(len(x), dtype=torch.bool))
        reading, below = self.base.read(x, found.below, context)
        goal = self._across(x, clean, reading.value, masked(reading.gradient, context.mask), context)

        crossed = value_of(margin, goal, context) > 0
        fooled = context.among(crossed & (length(goal - clean, context.norm) <= context.eps)).fools(goal)
        found = Found(choose(fooled, goal, found.x), found.fooled | fooled, below)
        goal = choose(crossed, torch.lerp(clean, goal, _RETREAT), goal)
        return move_to(goal, x, context, found.fooled), found

    @staticmethod
    def _across(x: Tensor, clean: Tensor, value: Tensor, gradient: Tensor, context: Context) -> Tensor:
        size = length(gradient, "linf").clamp_min(torch.finfo(x.dtype).tiny)  # Its square must not underflow.
        slope = gradient / size.view(-1, 1, 1, 1)
        height = (value / size).nan_to_num().clamp(-x[0].numel(), x[0].numel())
        from_x = move_to_plane(x, slope, height, context.norm)
        from_clean = move_to_plane(clean, slope, height + (slope * (clean - x)).sum((1, 2, 3)), context.norm)
        near, far = (length(move, context.norm).clamp_min(1e-8) for move in (from_x, from_clean))
        pull = (near / (near + far)).clamp_max(_MOST_PULL).view(-1, 1, 1, 1)
        return torch.lerp(x + _OVERSHOOT * from_x, clean + _OVERSHOOT * from_clean, pull).clamp_(0, 1)

    def answer(self, x: Tensor, state: Found, context: Context) -> Tensor:
        return state.x
