"""Keeping the image itself out of half precision. Rounding it is bf16's largest single error."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

PIXEL_CHANNELS = 4
"""A tensor with no more channels than this is taken to be the image, or a filtered form of it."""


def reads_pixels(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) and layer.in_channels <= PIXEL_CHANNELS


class PixelsInFp32(TorchFunctionMode):
    """Under autocast, runs each convolution of pixels in fp32, whether a layer or the model's own code calls it."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.conv2d or len(args) < 2 or args[0].shape[-3] > PIXEL_CHANNELS:
            return func(*args, **kwargs)
        images, weight, *others = args
        with torch.autocast(images.device.type, enabled=False):
            result = func(images.to(weight.dtype), weight, *others, **kwargs)
        still_pixels = result.shape[-3] <= PIXEL_CHANNELS
        return result if still_pixels else result.to(torch.get_autocast_dtype(images.device.type))
