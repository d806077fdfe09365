"""Views whose mean gradient is an integrated gradient."""

from dataclasses import dataclass

import torch
from torch import Tensor

from carom.attacks.losses import Prob
from carom.attacks.part import Part, count, register
from carom.attacks.views.base import Copies, View, per_row
from carom.attacks.views.geometry import Warp, warp
from carom.attacks.views.operators import mirrors_and_rolls, shrink
from carom.syntax import argument


@register
@dataclass(frozen=True)
class MIG(View):
    """Integrated gradients from black: x ⊙ the mean gradient at (k/n)·x for k = 1..n. Its loss is Prob."""

    paper = "Ma et al. 2023, Transferable Adversarial Attack for Both Vision Transformers and Convolutional Networks"
    stage = 5
    keeps_positions = True
    n: int = count(20, "points on the path")

    def implies(self) -> tuple[Part, ...]:
        return (Prob(),)

    def __call__(self, x: Tensor, copies: Copies) -> Tensor:
        value = x.detach()
        return torch.addcmul(value * per_row((copies.numbers + 1) / self.n, x), value, x - value)


@register
@dataclass(frozen=True)
class MUMODIG(View):
    """For x and n warped copies c, with b = c floored to random levels: (c − b) ⊙ the gradient from b + λ(c − b)."""

    paper = "Ren et al. 2025, arXiv 2412.18844"
    stage = 5
    n: int = count(6, "warped copies", low=0)
    levels: int = argument(2, "levels in each channel of b", low=1, high=256)
    position: float = argument(0.65, "λ, the point on the path from b to c", low=1e-3, high=1)

    @property
    def copies(self) -> int:
        return 1 + self.n

    def __call__(self, x: Tensor, copies: Copies) -> Tensor:
        draws, x = copies.draws, x.view_as(x)
        options = [*mirrors_and_rolls(x, draws), Warp.of(x, angle=draws.uniform("angle", (), -45, 45))]
        choice = draws.integers("operator", 2 * len(options)).clamp_(max=len(options))
        warped = warp(x, [Warp.choose(choice, [*options, shrink(x, draws, 245 / 224)])])
        copy = torch.where(per_row(copies.numbers, x) == 0, x, warped)
        value = copy.detach()
        low, high = value.amin((2, 3), keepdim=True), value.amax((2, 3), keepdim=True)
        baseline = low
        for share in draws.uniform("levels", (self.levels - 1, x.shape[1], 1, 1)).sort(1).values.unbind(1):
            level = low.lerp(high, share)
            baseline = torch.where(value >= level, level, baseline)
        # The path weighs the gradient where it reaches x, after it has passed back through the warp.
        path = value - baseline
        x.register_hook(lambda gradient: gradient * path)
        return baseline + self.position * (copy - baseline)
