"""Frozen matrix products in 8-bit integers, which an x86 CPU computes at least twice as fast as fp32.

Each row (a token or a pixel) is rounded on its own scale, so nothing is calibrated and no image affects another.
"""

from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

_LEVELS = 63  # Without VNNI, two products of up to 255 · 63 are added in 16 bits, and larger ones would saturate.
_TRAILER = 8  # Each rounded row ends with its step and its minimum, as two floats.


def suits(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether it is a plain linear layer, wide enough to earn back the rounding."""
    if type(layer) is not nn.Linear or "forward" in vars(layer):
        return False
    return layer.weight.dtype == torch.float32 and min(layer.weight.shape) >= 128


class Matrix:
    """x ↦ x·weightᵀ + bias, along the last axis."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.steps = (weight.abs().amax(1) / _LEVELS).clamp_min(torch.finfo(weight.dtype).tiny)
        self.zeros = torch.zeros_like(self.steps, dtype=torch.long)
        levels = (weight / self.steps[:, None]).round()
        self.packed = torch.ops.onednn.qlinear_prepack(pad(levels, (0, _TRAILER)).to(torch.int8).contiguous(), None)
        # Times a row's minimum and 1, these restore what rounding from the minimum up leaves out.
        self.offsets = torch.stack([levels.sum(1) * self.steps, self.zeros.float() if bias is None else bias])

    def __call__(self, x: Tensor) -> Tensor:
        rows = torch.ops.quantized.embedding_bag_byte_prepack(x.reshape(-1, x.shape[-1]).contiguous())
        step, minimum = rows[:, -_TRAILER:].clone(memory_format=torch.contiguous_format).view(torch.float32).split(1, 1)
        y = torch.ops.onednn.qlinear_pointwise(
            rows, 1.0, 0, self.packed, self.steps, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        y.mul_(step).addmm_(pad(minimum, (0, 1), value=1.0), self.offsets)
        # Autograd forbids in-place changes to a view made inside a custom function; detaching ends the view.
        return y.view(*x.shape[:-1], -1).detach()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Matrix, transposed: Matrix) -> Tensor:
        ctx.transposed = transposed
        return matrix(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(gradient), None, None


def _linear(matrix: Matrix, transposed: Matrix, x: Tensor) -> Tensor:
    return _Product.apply(x, matrix, transposed)


def round_linear(layer: nn.Module) -> None:
    """Make the layer compute in int8, in place. It keeps its weights for any code that reads them."""
    assert suits(layer)
    weight = layer.weight.detach()
    bias = None if layer.bias is None else layer.bias.detach()
    vars(layer)["forward"] = partial(_linear, Matrix(weight, bias), Matrix(weight.T, None))
