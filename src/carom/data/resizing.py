"""The ways in which other tools resize an image before they attack it. They differ by more than an attack's budget."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from carom.data.images import to_pillow, to_tensor

Size = tuple[int, int]

_FILTERS = ("bilinear", "bicubic", "lanczos", "nearest", "box", "hamming")
_CROP_SHARES = (1.0, 0.875, 0.9, 0.95, 224 / 232)  # of the shorter side, in torchvision's and timm's recipes


@dataclass(frozen=True)
class Resizing:
    name: str
    apply: Callable[[Tensor, Size], Tensor]  # uint8 CHW to uint8 CHW


def usual_resizings() -> Iterator[Resizing]:
    for name in _FILTERS:
        yield Resizing(f"Pillow's {name} filter", partial(with_pillow, name=name))
    for name in ("bilinear", "bicubic", "nearest", "area"):  # the first three are also OpenCV's
        yield Resizing(f"torch's {name} filter", partial(_torch, name=name))
        yield Resizing(f"torch's {name} filter, rounded down", partial(_torch, name=name, to_whole=torch.floor))
    for name in ("bilinear", "bicubic"):
        yield Resizing(f"torch's antialiased {name} filter", partial(_torch, name=name, antialias=True))
        for share in _CROP_SHARES:
            yield Resizing(
                f"Pillow's {name} filter and a centre crop of {share:.3g}", partial(_crop, name=name, share=share)
            )


def with_pillow(image: Tensor, size: Size, name: str) -> Tensor:
    """Resize an 8-bit image with the filter of that name."""
    resized = to_pillow(image).resize((size[1], size[0]), Image.Resampling[name.upper()])
    return to_tensor(resized, None, len(image))


def _torch(
    image: Tensor, size: Size, name: str, antialias: bool = False, to_whole: Callable[[Tensor], Tensor] = torch.round
) -> Tensor:
    resized = interpolate(image[None].float(), size, mode=name, antialias=antialias)[0]
    return to_whole(resized).clamp(0, 255).to(torch.uint8)


def _crop(image: Tensor, size: Size, name: str, share: float) -> Tensor:
    """torchvision's `Resize` of the shorter side, then its `CenterCrop`."""
    from torchvision.transforms import InterpolationMode, functional

    shorter = int(max(size) / share + 1e-6)
    resized = functional.resize(to_pillow(image), [shorter], InterpolationMode(name))
    return to_tensor(functional.center_crop(resized, list(size)), None, len(image))
