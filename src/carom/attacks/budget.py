"""The set that an adversarial image must stay in, and the normalisations that go with it."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal

import torch
from torch import Tensor

from carom.draws import Indices
from carom.engine.query import take
from carom.errors import CaromError

Norm = Literal["linf", "l2"]


def default_eps(norm: str) -> float:
    if norm != "linf":
        raise CaromError("An L2 budget needs its own eps, which depends on the image size: 3 is usual at 224 pixels.")
    return 16 / 255


def check_length(role: str, size: float, norm: str) -> None:
    """Refuse what cannot be a budget or a step."""
    if not isinstance(size, Real) or not 0 <= float(size) < math.inf:
        raise CaromError(f"{role} must be a number that is not negative, not {size!r}.")
    if norm == "linf" and size > 1:
        raise CaromError(f"{role}={size:g} exceeds the pixel range [0,1]. Did you mean {size:g}/255?")


def _nonzero(size: Tensor) -> Tensor:
    return size.clamp_min(torch.finfo(size.dtype).tiny)


def _row_mean(tensor: Tensor) -> Tensor:
    return tensor.mean(tuple(range(1, tensor.dim())), keepdim=True)


def _rms(tensor: Tensor) -> Tensor:
    return _row_mean(tensor.square()).sqrt()


def normalise(gradient: Tensor) -> Tensor:
    """n(g) = g / mean|g| for each image. A zero gradient stays zero."""
    return gradient / _nonzero(_row_mean(gradient.abs()))


def unit(gradient: Tensor, norm: Norm) -> Tensor:
    """The steepest direction that moves a pixel by 1: its sign under L∞, a root mean square of 1 under L2."""
    if norm == "linf":
        return gradient.sign()
    gradient = normalise(gradient)  # The squares of a tiny gradient would underflow.
    return gradient / _nonzero(_rms(gradient))


def masked(change: Tensor, mask: Tensor | None) -> Tensor:
    """The change, with zeros outside the mask."""
    return change if mask is None else change.where(mask, 0)


def confined(change: Tensor, mask: Tensor | None, norm: Norm) -> Tensor:
    """A change of the same length that lies inside the mask. Under L2, what is left of it is stretched."""
    inside = masked(change, mask)
    if mask is None or norm == "linf":
        return inside
    return unit(inside, norm) * _rms(change)


@dataclass(frozen=True)
class Ball:
    """Valid images within `radius` of `centre`. An L2 radius is given per pixel, as a root mean square."""

    centre: Tensor
    radius: float
    norm: Norm
    mask: Tensor | None = None
    """True where a value may change, with a row for each of the centre's."""

    def take(self, rows: Indices) -> "Ball":
        return replace(self, centre=take(self.centre, rows), mask=take(self.mask, rows))

    def project(self, x: Tensor) -> Tensor:
        offset = masked(x - self.centre, self.mask)
        if self.norm == "linf":
            offset.clamp_(-self.radius, self.radius)
        else:
            offset *= (self.radius / _nonzero(_rms(offset))).clamp_(max=1)
        return offset.add_(self.centre).clamp_(0, 1)
