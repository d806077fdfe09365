"""Views that blend in clean images of other classes."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from carom.attacks.part import Part, count, register
from carom.attacks.views.base import Copies, View, per_row
from carom.attacks.views.basic import SI
from carom.syntax import argument
from carom.tensors import straight_through


@register
@dataclass(frozen=True)
class Admix(View):
    """The copies (x + ηx′)/2ⁱ for partners x′ of other classes. The scales are SI's, named or not."""

    paper = "Wang et al. 2021, Admix: Enhancing the Transferability of Adversarial Attacks"
    stage = 10
    needs_partners = True
    keeps_positions = True
    n: int = count(3, "partners")
    eta: float = argument(0.2, "weight of the partner")

    def implies(self) -> tuple[Part, ...]:
        return (SI(),)

    def __call__(self, x: Tensor, copies: Copies) -> Tensor:
        return x.add(copies.partner(), alpha=self.eta)


@register
@dataclass(frozen=True)
class USMM(View):
    """The copies clip(sᵢx ⊙ (1 − r + 2r·x′)) for evenly spaced sᵢ. Gradients are taken at the copies."""

    name = "US-MM"
    aliases = ("USMM",)
    paper = "Wang et al. 2023, arXiv 2311.12051"
    stage = 10
    needs_partners = True
    keeps_positions = True
    n: int = count(3, "partners for each scale")
    m: int = count(5, "scales")
    low: float = argument(0.1, "smallest scale")
    high: float = argument(0.75, "largest scale")
    r: float = argument(0.5, "range of the mask around 1", high=1)

    @property
    def copies(self) -> int:
        return self.n * self.m

    def __call__(self, x: Tensor, copies: Copies) -> Tensor:
        scale = per_row(np.linspace(self.high, self.low, self.m)[copies.numbers // self.n], x)
        mask = copies.partner().mul_(2 * self.r).add_(1 - self.r)
        return straight_through(x, mask.mul_(scale).mul_(x.detach()).clamp_(0, 1))
