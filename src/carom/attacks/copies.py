"""Sending each row through a chain of views, a few copies at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from carom.attacks.partners import Partners
from carom.attacks.views.base import Copies, View
from carom.draws import Draws, Indices, to_device
from carom.engine.query import take
from carom.errors import CaromError
from carom.tensors import axis

_SWING = 0.2
"""How far the probes of `Chain.origins` stray from grey: little enough that a view's clipping leaves them alone."""


class Drawn(NamedTuple):
    """A view, with the draws of the place in the attack that added it."""

    view: View
    draws: Draws


@dataclass(frozen=True)
class Chain:
    """The views multiply: after Admix(n=2) and SI(m=3), each row has six copies.

    Copies are numbered like digits, the last view's changing fastest:

        row of x        0           1
        after Admix     0     1     2     3
        after SI        0 1 2 3 4 5 6 7 8 9 10 11

    For the copies 4 to 7, Admix makes only its 1 and 2. SI makes 4 and 5 from the first, and 6 and 7 from the other.
    """

    views: Sequence[Drawn]
    eps: float
    labels: Tensor
    """Of each row."""
    partners: Partners | None
    strength: Tensor | None = None
    """Of each row, for the views that can be weakened."""
    only_moving: bool = False
    """Whether to skip the views that move no pixels. Their copies still count."""

    @property
    def count(self) -> int:
        return math.prod(view.copies for view, _ in self.views)

    def __call__(self, x: Tensor, start: int, stop: int) -> Tensor:
        """The copies start..stop-1, given only the rows that they stem from."""
        per_row = 1
        for position, (view, _) in enumerate(self.views):
            first_input = self._ancestor(start, per_row)
            per_row *= view.copies
            numbers = np.arange(self._ancestor(start, per_row), self._ancestor(stop - 1, per_row) + 1)
            if view.copies > 1:
                x = x.index_select(0, to_device(numbers // view.copies - first_input, x.device))
            if self.only_moving and not view.moves_pixels:
                continue
            labels, strength = take((self.labels, self.strength), numbers // per_row)
            draws = self._draws(position, numbers, per_row)
            x = view(x, Copies(numbers % view.copies, draws, self.eps, labels, self.partners, strength))
        return x

    def origins(self, x: Tensor, start: int, stop: int) -> Tensor | None:
        """Where each pixel of the copies start..stop-1 came from, or None if no view moves any.

        It is measured: ramps go through the views with the same draws. The three channels are g·across, g·down and g,
        for coordinates from −1 to 1 and the views' gain g, which is 0 where a copy shows nothing of the image.
        """
        moving = [view.name for view, _ in self.views if view.moves_pixels]
        if not moving:
            return None
        height, width = x.shape[2:]
        across = axis(width, x) * (2 / width)
        down = axis(height, x)[:, None] * (2 / height)

        @torch.enable_grad()  # A view may put hooks on its input.
        def shown(pattern: Tensor | float) -> Tensor:
            probe = (torch.full_like(x, 0.5) + _SWING * pattern).requires_grad_()
            return replace(self, only_moving=True)(probe, start, stop).detach().mean(1) / _SWING

        # Taking away what becomes of plain grey cancels any noise or partner that a view adds.
        grey = shown(0.0)
        origins = torch.stack([shown(pattern) - grey for pattern in (across, down, 1.0)], 1)
        nonlinearity = shown(-(across + down) / 2) - grey + origins[:, :2].mean(1)
        if grey.shape[1:] != x.shape[2:] or nonlinearity.abs().amax() > 0.05:
            raise CaromError(
                f"Weights on a layer's positions would not line up with the copies of {'-'.join(moving)}. carom can "
                "follow only a view that keeps the size and is linear in the pixels. Leave it out or, if it moves no "
                "pixels, give it keeps_positions = True."
            )
        return origins

    def _ancestor(self, number: int, per_row: int) -> int:
        """The copy that a final copy stems from, at the stage where each row has `per_row` of them."""
        return number // (self.count // per_row)

    def _draws(self, position: int, numbers: Indices, per_row: int) -> Draws:
        """Keyed by the row, the view's name and the earlier views' copies, so another view leaves them alone."""
        view, draws = self.views[position]
        draws = draws.take(numbers // per_row).at(view.name)
        earlier_per_row = 1
        for earlier, _ in self.views[:position]:
            if earlier.copies > 1:
                earlier_per_row *= earlier.copies
                ancestors = numbers // (per_row // earlier_per_row)
                draws = draws.each(ancestors % earlier_per_row)
        return draws
