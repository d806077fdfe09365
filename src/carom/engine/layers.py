"""Layers with a changed backward pass."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from carom.sites.attention import Interceptor, is_attention_softmax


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


class _Unscaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: nn.Module) -> Tensor:
        return norm(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class ForwardNorm(nn.Module):
    """A frozen batch norm that passes the gradient on as it is, because a later convolution has scaled it."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        return _Unscaled.apply(x, self.norm)


class Damping(Interceptor):
    """Scales the gradient through layer norms and attention weights, whichever module computes them."""

    def __init__(self, norm: float, attention: float) -> None:
        super().__init__()
        self.norm = norm
        self.attention = attention

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        factors = []
        if function in (nn.functional.layer_norm, torch.layer_norm):
            factors = [self.norm]
        elif function is nn.functional.scaled_dot_product_attention:
            factors = [self.attention] * 2  # The queries and the keys.
        elif is_attention_softmax(function, args):
            factors = [self.attention]
        scaled = [_Scale.apply(x, factor) for x, factor in zip(args, factors, strict=False)]
        return function(*scaled, *args[len(scaled) :], **kwargs)


def _length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=tuple(range(1, x.dim())), keepdim=True).clamp_min(1e-3)


class _SigmoidSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "SigmoidSlope") -> Tensor:
        length = _length(x)
        if layer.limit is not None:
            length = length.minimum(_length(x.relu()) * (layer.limit / layer.width))
        ctx.save_for_backward((x * (math.sqrt(x.shape[1:].numel()) / layer.width / length)).sigmoid_())
        y = layer.activation(x)
        if y is x:
            ctx.mark_dirty(x)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * gradient, None


class SigmoidSlope(nn.Module):
    """An activation whose slope is sigmoid(x / s), where s = min(width · rms(x), limit · rms(relu(x))) for each image.

    Without the limit, the many silent units of a sparse layer can drown the gradient of the few active ones.
    """

    def __init__(self, activation: nn.Module, width: float, limit: float | None) -> None:
        super().__init__()
        self.activation = activation
        self.width = width
        self.limit = limit

    def forward(self, x: Tensor) -> Tensor:
        # With fewer axes there is no row of values for each image to take a width from.
        return _SigmoidSlope.apply(x, self) if x.dim() > 1 else self.activation(x)
