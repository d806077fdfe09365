"""Layers with a changed backward pass. The tracer keeps them whole."""

import math
from typing import Any

import torch
from torch import Tensor, nn


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None


class ScaleGradient(nn.Module):
    """The identity, whose gradient is multiplied by `factor`."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return _Scale.apply(x, self.factor)


class _SmoothReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, width: float, inplace: bool) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=tuple(range(1, x.dim())), keepdim=True)
        sharpness = math.sqrt(x[0].numel()) / width / length.clamp_min(1e-3)
        ctx.save_for_backward((x * sharpness).sigmoid_())
        if inplace:
            ctx.mark_dirty(x)
        return nn.functional.relu(x, inplace)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0].mul_(gradient), None, None  # The engine goes back only once.


class SmoothReLU(nn.Module):
    """A ReLU whose slope is sigmoid(x / (width · rms(x))), with the root mean square taken for each image."""

    def __init__(self, width: float, inplace: bool) -> None:
        super().__init__()
        self.width, self.inplace = width, inplace

    def forward(self, x: Tensor) -> Tensor:
        return _SmoothReLU.apply(x, self.width, self.inplace)
