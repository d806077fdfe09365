"""Resizing, scaling and masking."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from carom.attacks.part import count, register
from carom.attacks.views.base import Copies, View, per_row
from carom.attacks.views.geometry import resample
from carom.syntax import argument
from carom.tensors import axis, straight_through


@register
@dataclass(frozen=True)
class DI(View):
    """With chance p: enlarge to a random size, pad with black at a random offset to `scale` times, and resize back."""

    aliases = ("DIM",)
    paper = "Xie et al. 2019, Improving Transferability of Adversarial Examples with Input Diversity"
    stage = 90
    p: float = argument(0.5, "chance of transforming", high=1)
    scale: float = argument(1.1, "side of the padded image, as a multiple of the input's", low=1, high=4)
    n: int = count(1, "draws to average")

    def __call__(self, x: Tensor, copies: Copies) -> Tensor:
        growth = copies.draws.uniform("growth")

        def place(name: str, length: int) -> tuple[Tensor, Tensor]:
            """Where each pixel of the padded image lies in the input, and whether it shows the picture."""
            padded = int(length * self.scale)
            side = length + (growth * (padded - length)).floor()
            before = copies.draws.integers(name, (padded - side).long() + 1)
            position = axis(padded, x) - (before + (side - padded) / 2)[:, None]
            return position * (length / side)[:, None], position.abs() < side[:, None] / 2

        (rows, in_rows), (columns, in_columns) = place("top", x.shape[2]), place("left", x.shape[3])
        padded = resample(x, columns[:, None], rows[:, :, None], in_rows[:, :, None] & in_columns[:, None])
        diverse = interpolate(padded, x.shape[2:], mode="bilinear")
        return torch.where(copies.draws.coin("apply", self.p, (1, 1, 1)), diverse, x)


@register
@dataclass(frozen=True)
class SI(View):
    """The copies x/2ⁱ for i = 0..m−1, differentiated through."""

    aliases = ("SIM",)
    paper = "Lin et al. 2020, Nesterov Accelerated Gradient and Scale Invariance"
    stage = 70
    keeps_positions = True
    m: int = count(5, "scales")

    @property
    def copies(self) -> int:
        return self.m

    def __call__(self, x: Tensor, copies: Copies) -> Tensor:
        return x * per_row(0.5**copies.numbers, x)


@register
@dataclass(frozen=True)
class Mask(View):
    """NGI's mask by itself: each pixel stays with chance p, and otherwise turns black."""

    paper = "Guo et al. 2024, arXiv 2408.05745"
    stage = 0
    keeps_positions = True
    p: float = argument(0.9, "chance of keeping a pixel", high=1)
    per: Literal["pixel", "element"] = argument("pixel", "one draw for each pixel, or for each element")
    n: int = count(1, "masks to average")

    def __call__(self, x: Tensor, copies: Copies) -> Tensor:
        return x * copies.draws.coin("keep", self.p, (1 if self.per == "pixel" else x.shape[1], *x.shape[2:]))


@register
@dataclass(frozen=True)
class Clip(View):
    """Clip each copy to [0,1], so that the model sees only valid pixels. Gradients are taken at the copies."""

    stage = 100
    keeps_positions = True

    def __call__(self, x: Tensor, copies: Copies) -> Tensor:
        return straight_through(x, x.detach().clamp(0, 1))
