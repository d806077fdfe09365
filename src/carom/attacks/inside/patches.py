"""Attacks that show the model only some patches of the perturbation."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from carom.attacks.budget import unit
from carom.attacks.context import Context
from carom.attacks.estimators.base import Estimator, State
from carom.attacks.part import INSIDE, register
from carom.syntax import argument


def as_pixels(patches: Tensor, x: Tensor) -> Tensor:
    """A (rows, height, width) grid of patches, stretched over the images."""
    return interpolate(patches[:, None].to(x.dtype), x.shape[2:], mode="nearest-exact")


@register
@dataclass(frozen=True)
class PatchOut(Estimator):
    """Keep the perturbation δ on a random set of patches at each step, and add λ‖δ‖₂ to the loss."""

    paper = "Wei et al. 2022, arXiv 2109.04176"
    stage = INSIDE - 1
    grid: int = argument(14, "patches along each side", 1, 1024)
    share: float = argument(0.663, "share of the patches to keep, which makes 130 of 196", high=1)
    weight: float = argument(0.1, "λ")

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        patches = self.grid**2
        order = context.draws.uniform("patches", (patches,)).argsort(dim=1, stable=True)
        kept = order < max(1, round(self.share * patches))
        mask = as_pixels(kept.view(-1, self.grid, self.grid), x)
        delta = x - context.clean
        gradient, state = self.base.estimate(torch.lerp(context.clean, x, mask), state, context)
        outwards = unit(delta, "l2") / delta[0].numel() ** 0.5
        return mask * gradient + self.weight * outwards, state
