"""A frozen convolution for x86 CPUs: weights packed once, the skip and ReLU fused in, and only the input's gradient."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle

from carom.engine.kernels import onednn, winograd
from carom.engine.kernels.onednn import Pair
from carom.engine.kernels.pixels import PIXEL_CHANNELS, reads_pixels


def _kernel(
    weight: Tensor, bias: Tensor | None, padding: Pair, stride: Pair = (1, 1), groups: int = 1
) -> Callable[..., Tensor]:
    """One convolution, run by Winograd's method where that is faster."""
    direct = onednn.Convolution(lambda: weight, bias, padding, stride, groups)
    if stride != (1, 1) or groups > 1 or not winograd.fits(weight):
        return direct
    tiled = winograd.Winograd(weight, bias, padding)

    def convolve(x: Tensor, skip: Tensor | None = None, relu: bool = False) -> Tensor:
        method = tiled if winograd.saves_work(len(x), x.shape[2:], weight.shape, padding) else direct
        return method(x, skip, relu)

    return convolve


class PackedConv(nn.Module):
    """relu(conv(x) + skip), where the skip and the ReLU are optional.

    The gradient at x is multiplied by `gain`, a number or one for each channel, at no cost.
    """

    def __init__(self, conv: nn.Conv2d, relu: bool, dtype: torch.dtype, gain: Tensor | None = None) -> None:
        super().__init__()
        self.relu = relu
        self.groups = conv.groups
        self.dtype = dtype
        self.gain = gain
        self.padding: Pair = (int(conv.padding[0]), int(conv.padding[1]))
        self.stride: Pair = (conv.stride[0], conv.stride[1])
        self.sides: Pair = (conv.kernel_size[0], conv.kernel_size[1])
        self._stem = reads_pixels(conv)
        self.output_dtype = torch.float32 if self._stem and conv.out_channels <= PIXEL_CHANNELS else dtype
        self._weight = conv.weight.detach().to(torch.float32 if self._stem else dtype)
        bias = None if conv.bias is None else conv.bias.detach().to(self._weight)
        self.kernel = _kernel(self._weight, bias, self.padding, self.stride, self.groups)

    @staticmethod
    def accepts(conv: nn.Conv2d) -> bool:
        if isinstance(conv.padding, str) or conv.padding_mode != "zeros" or conv.dilation != (1, 1):
            return False
        return all(padding < side for padding, side in zip(conv.padding, conv.kernel_size, strict=True))

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        return _Apply.apply(x.to(self._weight), None if skip is None else skip.to(self._weight), self)

    @cached_property
    def pull_back(self) -> Callable[[Tensor, Pair], Tensor]:
        """From the gradient at the output, and the input's height and width, to the gradient at the input."""
        grouped = self._weight.to(self.dtype).unflatten(0, (self.groups, -1))
        if self.gain is not None:
            gain = self.gain.expand(self.groups * grouped.shape[2]).reshape(self.groups, 1, -1, 1, 1)
            grouped = (grouped * gain).to(self.dtype)
        weight = grouped.flatten(0, 1)
        # For a depthwise layer in bf16, oneDNN's transposed kernel takes 35 times the instructions of this one.
        if self.stride == (1, 1) or (self.groups > 1 and weight.shape[1] == 1):
            padding = (self.sides[0] - 1 - self.padding[0], self.sides[1] - 1 - self.padding[1])
            mirrored = _kernel(grouped.transpose(1, 2).flatten(0, 1).flip(2, 3), None, padding, groups=self.groups)
            return lambda gradient, size: mirrored(self._at_stride_one(gradient, size))
        if self._stem and self.groups == 1 and self.stride[0] == self.stride[1]:
            return _by_phases(weight, self.stride[0], *self.padding)
        return onednn.Transposed(weight, self.padding, self.stride, self.groups)

    def _at_stride_one(self, gradient: Tensor, size: Pair) -> Tensor:
        """The gradient with zeros at the outputs that the stride left out."""
        if self.stride == (1, 1):
            return gradient
        height, width = (size[i] + 2 * self.padding[i] - self.sides[i] + 1 for i in (0, 1))
        spread = gradient.new_zeros(len(gradient), height, width, gradient.shape[1]).permute(0, 3, 1, 2)
        spread[:, :, :: self.stride[0], :: self.stride[1]] = gradient
        return spread


def _by_phases(weight: Tensor, stride: int, top: int, left: int) -> Callable[[Tensor, Pair], Tensor]:
    """At stride s the gradient is s² convolutions, one for each phase, which fill a vector register that RGB cannot."""
    weight = pad(weight, (0, -weight.shape[3] % stride, 0, -weight.shape[2] % stride))
    weight = pixel_unshuffle(weight, stride).transpose(0, 1).flip(2, 3)
    phases = _kernel(weight, None, (weight.shape[2] - 1, weight.shape[3] - 1))

    def pull_back(gradient: Tensor, size: Pair) -> Tensor:
        padded = pixel_shuffle(phases(gradient), stride)
        return pad(padded, (-left, size[1] + left - padded.shape[3], -top, size[0] + top - padded.shape[2]))

    return pull_back


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, skip: Tensor | None, conv: PackedConv) -> Tensor:
        y = conv.kernel(x, skip, conv.relu).to(conv.output_dtype)
        ctx.conv = conv
        ctx.size = x.shape[2:]
        if conv.relu:
            ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        if ctx.conv.relu:
            gradient = torch.ops.aten.threshold_backward(onednn.channels_last(gradient), *ctx.saved_tensors, 0)
        at_input = ctx.conv.pull_back(gradient.to(ctx.conv.dtype), ctx.size) if ctx.needs_input_grad[0] else None
        return at_input, gradient if ctx.needs_input_grad[1] else None, None
