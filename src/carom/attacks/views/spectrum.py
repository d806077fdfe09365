"""Views in the frequency domain."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from carom.attacks.part import count, register
from carom.attacks.views.base import Copies, View
from carom.syntax import argument
from carom.tensors import dct_matrix, straight_through


@lru_cache(maxsize=8)
def _dct(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return dct_matrix(length).to(device, dtype)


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
        return straight_through(x, rows.T @ spectrum @ columns)
