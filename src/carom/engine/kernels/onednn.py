"""oneDNN's x86 convolutions, on weights that are packed once."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

Pair = tuple[int, int]
_ops = torch.ops.mkldnn


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _packer(reorder: Callable[..., Tensor], weight: Callable[[], Tensor]) -> Callable[..., Tensor]:
    """The weight in oneDNN's layout for a geometry and an input shape.

    A wrong layout is converted slowly on every call. Many shapes share one, and then share one copy.
    """
    layouts: dict[bytes, Tensor] = {}

    @cache
    def packed(*geometry: object) -> Tensor:
        made = reorder(weight().contiguous(), *geometry)
        return layouts.setdefault(_ops._get_mkldnn_serialized_md(made).numpy().tobytes(), made)

    return packed


class Convolution:
    """relu(conv(x) + skip). `weight` is a function, so that a derived weight is kept only in packed form."""

    def __init__(
        self,
        weight: Callable[[], Tensor],
        bias: Tensor | None,
        padding: Pair = (0, 0),
        stride: Pair = (1, 1),
        groups: int = 1,
    ) -> None:
        self.bias = bias
        self.groups = groups
        self.geometry = (padding, stride, (1, 1), groups)
        self.packed = _packer(_ops._reorder_convolution_weight, weight)

    def __call__(self, x: Tensor, skip: Tensor | None = None, relu: bool = False) -> Tensor:
        x = channels_last(x)
        operands = (self.packed(*self.geometry, x.shape), self.bias, *self.geometry)
        if skip is None:
            return _ops._convolution_pointwise(x, *operands, "relu" if relu else "none", [], "")
        if self.groups > 1:  # torch does not fuse a skip there, and its substitute fails in bf16.
            y = self(x).add_(skip)
            return y.relu_() if relu else y
        after = "relu" if relu else None
        return _ops._convolution_pointwise.binary(x, channels_last(skip), *operands, "add", None, after, [], None)


class Transposed:
    """The gradient at the input of a convolution with any stride."""

    def __init__(self, weight: Tensor, padding: Pair, stride: Pair, groups: int) -> None:
        self.sides = weight.shape[2:]
        self.padding = padding
        self.stride = stride
        self.groups = groups
        self.packed = _packer(_ops._reorder_convolution_transpose_weight, lambda: weight)

    def __call__(self, gradient: Tensor, size: Pair) -> Tensor:
        unread = tuple((size[i] + 2 * self.padding[i] - self.sides[i]) % self.stride[i] for i in (0, 1))
        geometry = (self.padding, unread, self.stride, (1, 1), self.groups)
        packed = self.packed(*geometry, gradient.shape)
        return _ops._convolution_transpose_pointwise(channels_last(gradient), packed, None, *geometry, "none", [], "")
