"""Views that draw whole-image geometric operators."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from carom.attacks.part import count, register
from carom.attacks.views.base import Copies, View, per_row
from carom.attacks.views.geometry import Warp, warp
from carom.draws import Draws, to_device
from carom.syntax import argument


def mirrors_and_rolls(x: Tensor, draws: Draws) -> list[Warp]:
    """A mirror and a random cyclic shift on each axis."""
    height, width = x.shape[2:]
    return [
        Warp.of(x, scale=(1, -1)),
        Warp.of(x, scale=(-1, 1)),
        Warp.of(x, shift=(0, draws.integers("down", height)), cyclic=True),
        Warp.of(x, shift=(draws.integers("across", width), 0), cyclic=True),
    ]


def shrink(x: Tensor, draws: Draws, rate: Tensor | float) -> Warp:
    """DI's geometry: a random size between 1/rate and 1, at a random place in the frame."""
    scale = rate / (1 + draws.uniform("size") * (rate - 1))
    slack = draws.uniform("place", (2,), -0.5, 0.5) * (scale - 1)[:, None]
    return Warp.of(x, scale=(scale, scale), shift=(slack[:, 0] * x.shape[3], slack[:, 1] * x.shape[2]))


# OPS's 31 operators, as (kind, angle, divisor, rate). Kinds 0 to 3 are mirrors and rolls, 4 turns and 5 shrinks.
_BASICS = np.array(
    [(kind, 0, 1, 1) for kind in range(4)]
    + [(4, angle, 1, 1) for angle in (0, 5, -5, 15, -15, 45, -45, 90, -90, 180)]
    + [(4, 0, divisor, 1) for divisor in range(2, 9)]
    + [(5, 0, 1, tenths / 10) for tenths in range(11, 30, 2)],
    dtype=np.float32,
)


@register
@dataclass(frozen=True)
class OPS(View):
    """x itself, and n noisy neighbours under m operators each. An operator chains 2 to 4 of 31 basic transforms."""

    paper = "Guo et al. 2025, Boosting Adversarial Transferability through Augmentation in Hypothesis Space"
    n: int = count(30, "neighbours", low=0)
    m: int = count(30, "operators for each neighbour")
    radius: float = argument(3.0, "the largest of six evenly spaced noise radii, as a multiple of ε")

    @property
    def copies(self) -> int:
        return 1 + self.n * self.m

    def __call__(self, x: Tensor, copies: Copies) -> Tensor:
        neighbour = copies.shared.at("neighbour").each((copies.numbers + self.m - 1) // self.m)
        radius = (1 + neighbour.integers("radius", 6, (1, 1, 1))).to(x.dtype) * (self.radius * copies.eps / 6)
        noisy = torch.addcmul(x, radius, neighbour.uniform("noise", x.shape[1:], -1, 1))
        basics, length = to_device(_BASICS, x.device).to(x.dtype), 2 + copies.draws.integers("length", 3)
        warps, divisors = [], x.new_ones(len(x))
        for link in range(4):
            draws = copies.draws.at(link)
            identity = 4
            kind, angle, divisor, rate = basics[draws.integers("basic", len(basics)).where(link < length, identity)].T
            options = [*mirrors_and_rolls(x, draws), Warp.of(x, angle=angle), shrink(x, draws, rate)]
            warps.append(Warp.choose(kind.long(), options))
            divisors = divisors * divisor
        return torch.where(per_row(copies.numbers, x) == 0, x, warp(noisy, warps) / divisors.view(-1, 1, 1, 1))


@register
@dataclass(frozen=True)
class Jitter(View):
    """Each copy gets a cyclic shift, one affine warp, Gaussian noise and a gain, all at random."""

    n: int = count(5, "copies")
    p: float = argument(1.0, "chance that a copy is transformed", high=1)
    roll: float = argument(0.5, "chance of a cyclic shift on each axis", high=1)
    mirror: float = argument(0.5, "chance of a left-right mirror", high=1)
    angle: float = argument(15.0, "largest turn, in degrees", high=180)
    zoom: float = argument(0.3, "largest zoom, as a logarithm", high=3)
    aspect: float = argument(0.2, "largest stretch, as a logarithm", high=3)
    pan: float = argument(0.15, "largest shift, as a share of the half-width")
    noise: float = argument(0.3, "deviation of the noise, as a multiple of ε")
    low: float = argument(0.55, "smallest gain")
    high: float = argument(1.1, "largest gain")

    def __call__(self, x: Tensor, copies: Copies) -> Tensor:
        draws = copies.draws
        strength = x.new_ones(len(x)) if copies.strength is None else copies.strength
        noise = draws.normal("noise", x.shape[1:], self.noise * copies.eps)
        gain = draws.uniform("gain", (1, 1, 1), self.low, self.high)
        weight = strength.view(-1, 1, 1, 1)
        noisy = warp(x, self._warps(x, draws, strength)) + weight * noise
        jittered = noisy * torch.lerp(torch.ones_like(gain), gain, weight)
        return torch.where(draws.coin("apply", self.p, (1, 1, 1)), jittered, x)

    def _warps(self, x: Tensor, draws: Draws, strength: Tensor) -> list[Warp]:
        """The cyclic shift and the affine warp. Shifts and mirrors have no mild form, so they need full strength."""
        height, width = x.shape[2:]
        full = strength == 1
        rolls = draws.uniform("roll", (2,)) * draws.coin("rolls", self.roll, (2,)) * full[:, None]
        roll = Warp.of(x, shift=((rolls[:, 0] * width).floor(), (rolls[:, 1] * height).floor()), cyclic=True)
        mirror = 1 - 2 * (draws.coin("mirror", self.mirror) & full)
        angle, zoom, aspect, across, down = draws.uniform("warp", (5,), -1, 1).T * strength
        zoom = zoom * self.zoom
        aspect = aspect * self.aspect
        scale = (mirror * (zoom + aspect).exp(), (zoom - aspect).exp())
        shift = (across * (self.pan * width / 2), down * (self.pan * height / 2))
        return [roll, Warp.of(x, angle=angle * self.angle, scale=scale, shift=shift)]
