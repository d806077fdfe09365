"""Checking a mean and a deviation, and noticing a module that applies its own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from carom.errors import CaromError
from carom.models.watching import operator_name

Statistic = float | Sequence[float] | Tensor
NEUTRAL = ((0.0,), (1.0,))


def as_normalisation(mean: Statistic | None, std: Statistic | None) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Check a mean and a deviation, and return them as plain numbers."""
    means = _numbers(0.0 if mean is None else mean)
    stds = _numbers(1.0 if std is None else std)
    if not means or not stds or len({len(means), len(stds)} - {1}) > 1:
        raise CaromError(f"mean has {len(means)} values and std has {len(stds)}. Give one, or one per channel.")
    if not all(map(math.isfinite, means + stds)) or min(stds) <= 0:
        raise CaromError(f"mean is {list(means)} and std is {list(stds)}. They must be finite, and std above 0.")
    if max(map(abs, means)) > 2 or max(stds) > 4:
        raise CaromError(f"mean is {list(means)} and std is {list(stds)}, but pixels are in [0,1]. Divide both by 255.")
    return means, stds


def _numbers(statistic: Statistic) -> tuple[float, ...]:
    return tuple(torch.as_tensor(statistic, dtype=torch.float64, device="cpu").flatten().tolist())


class OwnNormalisation(TorchFunctionMode):
    """Compares the images that a module is given with what it has made of them before its first layer."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.start = self.end = images.detach().clone()
        self.has_contrast = bool((self.start != self.start[:1, :, :1, :1]).any())
        self.done = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.done or not isinstance(result, Tensor):
            return result
        has_weights = any(isinstance(each, nn.Parameter) and each.numel() > 3 for each in args)
        if has_weights or operator_name(func).endswith("_norm"):  # a batch norm's statistics were learned
            self.done = True
        elif result.ndim == 4 and result.shape[:2] == self.end.shape[:2] and result.is_floating_point():
            latest = result.detach().clone()
            if latest.shape != self.end.shape:  # resized or pooled, so compare afresh unless it was found
                self.done = self.found()
                if self.done:
                    return result
                self.start = latest
            self.end = latest
        return result

    def found(self) -> bool:
        """Whether the module computed (x − mean) / std in each channel, with statistics of pixels in [0,1]."""
        if not self.has_contrast:
            return False
        before = self.start.transpose(0, 1).flatten(1).float()
        after = self.end.transpose(0, 1).flatten(1).float()
        std = before.std(1, correction=0, keepdim=True) / after.std(1, correction=0, keepdim=True)
        mean = before.mean(1, keepdim=True) - std * after.mean(1, keepdim=True)
        plausible = (mean > 0.05) & (mean < 0.95) & (std < 1.01)
        return bool(plausible.all()) and torch.allclose(after * std + mean, before, rtol=0.01, atol=0.01)
