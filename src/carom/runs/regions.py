"""The part of each image that a run may change."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import torch
import xxhash
from torch import Tensor
from torch.nn.functional import interpolate

from carom.data.images import read_image
from carom.errors import CaromError
from carom.store.schema import MaskInfo

MaskSource = str | PathLike[str] | Tensor

_MOST_GREY = 0.2  # the share of its pixels that soft edges and JPEG's ringing may leave between black and white


@dataclass(frozen=True, eq=False)
class Region:
    """A mask of any size. Like the images, it is stretched to the size of the run."""

    inside: Tensor  # (height, width), true where a pixel may change
    info: MaskInfo

    def like(self, images: Tensor) -> Tensor:
        """The mask at the height and width of `images`."""
        stretched = interpolate(self.inside[None, None].byte(), images.shape[-2:], mode="nearest-exact")
        return stretched[0, 0].bool()

    def is_left_by(self, clean: Tensor, adversarial: Tensor) -> bool:
        return bool(((clean != adversarial) & ~self.like(clean)).any())


def open_region(source: MaskSource | None) -> Region | None:
    """`source` is an image that is white where the attack may act, or a (height, width) tensor that is 1 there."""
    if source is None:
        return None
    is_file = isinstance(source, str | PathLike)
    inside = _white_of(Path(source).expanduser()) if isinstance(source, str | PathLike) else _ones_of(source)
    if not inside.any():
        name = f"The mask {source}" if is_file else "The mask"
        raise CaromError(
            f"{name} is black everywhere, so nothing could change. Make it white where the attack may act."
        )
    digest = xxhash.xxh3_64_hexdigest(repr(tuple(inside.shape)).encode() + inside.numpy().tobytes())
    return Region(inside, MaskInfo(digest=digest, share=float(inside.float().mean())))


def _white_of(path: Path) -> Tensor:
    if not path.is_file():
        raise CaromError(f"There is no mask file {path}. Give one image, white where the attack may act.")
    grey = read_image(path, channels=1)[0].float()
    # Segmentation tools save masks as 0 and 1, so white is the brightest value that there is.
    brightness = grey / grey.max().clamp_min(1)
    between = ((brightness > 0.2) & (brightness < 0.8)).float().mean()
    if between > _MOST_GREY:
        raise CaromError(
            f"The mask {path} is {between:.0%} grey, so its region is unclear. Make it white where the attack may act, "
            "and black elsewhere."
        )
    return brightness > 0.5


def _ones_of(values: Tensor) -> Tensor:
    try:
        mask = torch.as_tensor(values).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise CaromError(f"A mask is an image file or a tensor, not {values!r:.60}.") from None
    is_one_plane = mask.dim() >= 2 and mask.shape[:-2].numel() == 1
    if not is_one_plane or not ((mask == 0) | (mask == 1)).all():
        raise CaromError(
            "A run has one mask for all its images: a (height, width) tensor of 0 and 1, or an image file."
        )
    return mask.reshape(mask.shape[-2:]).bool()
