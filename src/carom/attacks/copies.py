"""Sending each row through a chain of views, a few copies at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from carom.attacks.partners import Partners
from carom.attacks.views.base import Copies, View
from carom.draws import Draws, Indices, to_device
from carom.engine.query import take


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
            labels = take(self.labels, numbers // per_row)
            draws = self._draws(position, numbers, per_row)
            x = view(x, Copies(numbers % view.copies, draws, self.eps, labels, self.partners))
        return x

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
                draws = draws.each(numbers // (per_row // earlier_per_row) % earlier_per_row)
        return draws
