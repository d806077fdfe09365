"""From real-valued perturbations to the caller's dtype, or to the 8 bits of a file, within the budget."""

import math

import torch
from torch import Tensor

from carom.attacks.budget import Norm


def grey_levels(eps: float) -> float:
    """The budget in grey levels. The slack is for 16/255 that was rounded to just under 16 levels."""
    return eps * 255 * (1 + 1e-6)


def narrow(adversarial: Tensor, clean: Tensor) -> Tensor:
    """Cast to the caller's dtype, rounding towards the clean image so that the budget survives."""
    adversarial = adversarial.to(clean.device)
    if adversarial.dtype == clean.dtype:
        return adversarial
    rounded = adversarial.to(clean.dtype)
    overshoots = (rounded.to(adversarial.dtype) - clean).abs() > (adversarial - clean).abs()
    return torch.where(overshoots, rounded.nextafter(clean), rounded)


def whole_levels(eps: float) -> float:
    """An L∞ budget such as 0.0078 is 2/255 with its digits cut. Rounded down, it would be half of that."""
    levels = round(eps * 255)
    return levels / 255 if 0 < levels - grey_levels(eps) < 0.025 else eps


def quantise(clean: Tensor, adversarial: Tensor, eps: float, norm: Norm) -> Tensor:
    """The 8-bit images nearest to `adversarial` that are within the budget of the 8-bit `clean` ones."""
    change = adversarial * 255 - clean
    if norm == "linf":
        limit = math.floor(grey_levels(eps))
        change = change.round_().clamp_(-limit, limit)
    else:
        change = torch.stack([_round_within(one.flatten(), grey_levels(eps)) for one in change]).view_as(change)
    return change.add_(clean).clamp_(0, 255).to(torch.uint8)


def _round_within(change: Tensor, radius: float) -> Tensor:
    """Round to integers with the same L2 norm, or just under. Plain rounding could break the budget or erase it."""
    sizes = change.double().abs()
    squared = float(sizes.square().sum())
    if squared > radius**2:
        sizes *= radius / math.sqrt(squared)
    whole = sizes.floor()
    # Rounding a value up adds 2·whole + 1 to the squared norm. Spend what is left where it gains the most.
    prices = 2 * whole + 1
    order = (sizes / prices).masked_fill_(sizes == whole, 0).argsort(descending=True, stable=True)
    left = min(round(squared), radius**2) - float(whole.square().sum())
    chosen = order[(prices[order].cumsum(0) <= left) & (sizes > whole)[order]]
    whole[chosen] += 1
    return (whole * change.sign()).to(change.dtype)
