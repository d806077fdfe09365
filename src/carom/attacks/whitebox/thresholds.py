"""Spending an L2 budget on a model that rounds its input.

A gradient step spreads the budget over all pixels, and most of them do not reach their next level. It is better to
measure how far each pixel is from that level, and to move only the best bargains, just far enough.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from carom.attacks.context import Context
from carom.draws import Indices
from carom.engine.query import take

_BITS = 8


class Crossing(NamedTuple):
    """For each pixel, the least move in one direction that the first layer sees, and what it then sees change."""

    move: Tensor
    jump: Tensor


@dataclass(frozen=True)
class Thresholds:
    images: Indices
    """The engine's images that were measured, in rising order."""
    up: Crossing
    down: Crossing

    @classmethod
    def measure(cls, context: Context) -> Self | None:
        """None if the first layer does not see one value for each pixel."""
        clean = context.clean
        shown = context.engine.preprocessed(clean)
        if shown is None:
            return None
        return cls(context.images, _crossing(clean, shown, 1, context), _crossing(clean, shown, -1, context))

    def coarse(self) -> Tensor:
        """The images in which most pixels can move by a grey level unseen."""
        unseen = (self.up.move - self.down.move) > 2.5 / 255
        return unseen.float().mean((1, 2, 3)) > 0.5

    def best_for(self, gradient: Tensor, context: Context) -> Tensor:
        """The image within the budget that crosses the thresholds with most gain for their squared length."""
        up, down = take((self.up, self.down), np.searchsorted(self.images, context.images))
        rises = gradient * up.jump > gradient * down.jump
        moves = torch.where(rises, up.move, down.move).flatten(1)
        gains = (gradient * torch.where(rises, up.jump, down.jump)).flatten(1)
        budget = context.eps**2 * moves.shape[1]
        prices = moves.square()
        bargains = torch.where((gains > 0) & (prices <= budget), gains / prices, 0)
        bargains, order = bargains.sort(dim=1, descending=True, stable=True)
        affordable = (prices.gather(1, order).cumsum(1) <= budget) & (bargains > 0)
        chosen = torch.zeros_like(affordable).scatter_(1, order, affordable)
        return context.clean + (moves * chosen).view_as(gradient)


def _crossing(clean: Tensor, shown: Tensor, sign: int, context: Context) -> Crossing:
    """Bisect on whole grey levels, for all pixels at once."""

    def moved(levels: Tensor) -> Tensor:
        return (clean + sign * levels / 255).clamp(0, 1)

    def jump(levels: Tensor) -> Tensor:
        seen = context.engine.preprocessed(moved(levels))
        assert seen is not None
        return seen - shown

    unseen = torch.zeros_like(clean)
    for bit in reversed(range(_BITS)):
        further = unseen + 2**bit
        unseen = further.where(jump(further) == 0, unseen)
    return Crossing(moved(unseen + 1) - clean, jump(unseen + 1))
