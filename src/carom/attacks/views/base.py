"""The protocol of views."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from carom.attacks.part import Part
from carom.attacks.partners import Partners
from carom.draws import Draws, Indices, to_device
from carom.errors import CaromError


@dataclass(frozen=True)
class Copies:
    """What a view knows about the rows that it is given."""

    numbers: Indices
    """Which of the view's copies each row is to become."""
    shared: Draws
    """Draws that all copies of one image share."""
    eps: float
    labels: Tensor
    partners: Partners | None
    strength: Tensor | None = None
    """For each row, how much of its full range a view that can be weakened is to use. None is all of it."""

    @cached_property
    def draws(self) -> Draws:
        """Each copy's own draws."""
        return self.shared.each(self.numbers)

    def partner(self) -> Tensor:
        """A clean image of another class for each row."""
        if self.partners is None:
            raise CaromError("A view that asks for partners must set needs_partners = True.")
        return self.partners.pick(self.labels, self.draws)


@dataclass(frozen=True)
class View(Part):
    """A batched transform that the gradient passes through. It must not change x in place."""

    keeps_positions: ClassVar[bool] = False
    """Set it for a view that changes values but moves none, so that it can be combined with FIA and its kin."""

    @property
    def copies(self) -> int:
        """How many copies it makes of each image: its argument `n`, if it has one."""
        return getattr(self, "n", 1)

    @property
    def moves_pixels(self) -> bool:
        return not self.keeps_positions

    def __call__(self, x: Tensor, copies: Copies) -> Tensor:
        raise NotImplementedError


def per_row(values: ArrayLike, like: Tensor) -> Tensor:
    """One host number for each row, shaped to scale images."""
    array = np.array(values, dtype=np.float64 if like.dtype == torch.float64 else np.float32)
    return to_device(array, like.device).view(-1, 1, 1, 1)
