"""Views in the frequency domain."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from carom.attacks.part import count, register
from carom.attacks.views.base import Copies, View, in_place_of
from carom.syntax import argument


def dct_entries(frequency: Tensor, position: Tensor, length: Tensor | int) -> Tensor:
    """Entries of the orthonormal DCT-II matrix."""
    amplitude = ((1 + frequency.sign()) / length).sqrt()
    return amplitude * torch.cos(frequency * ((position + 0.5) * math.pi / length))


@lru_cache(maxsize=8)
def _dct(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    steps = torch.arange(length, dtype=torch.float64)
    return dct_entries(steps[:, None], steps, length).to(device, dtype)


@register
@dataclass(frozen=True)
class SSA(View):
    """The copies IDCT(DCT(x + ξ) ⊙ M), with ξ Gaussian and M uniform in 1 ± ρ. Gradients are taken at the copies."""

    aliases = ("S2I", "SSM")
    paper = "Long et al. 2022, Frequency Domain Model Augmentation for Adversarial Attack"
    stage = 20
    keeps_positions = True
    n: int = count(20, "copies")
    rho: float = argument(0.5, "range of the spectrum's mask around 1")
    sigma: float = argument(1.0, "deviation of ξ, as a multiple of ε")

    def __call__(self, x: Tensor, copies: Copies) -> Tensor:
        rows, columns = (_dct(length, x.dtype, x.device) for length in x.shape[2:])
        noisy = copies.draws.normal("noise", x.shape[1:], self.sigma * copies.eps).add_(x.detach())
        spectrum = (rows @ noisy @ columns.T).mul_(
            copies.draws.uniform("mask", x.shape[1:], 1 - self.rho, 1 + self.rho)
        )
        return in_place_of(x, rows.T @ spectrum @ columns)
