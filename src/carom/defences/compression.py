"""Defences that discard detail. They have no useful gradient, so a surrogate passes it straight through."""

import io
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from carom.defences.base import Defence, Stage, as_identity, to_levels
from carom.draws import Draws
from carom.errors import CaromError
from carom.syntax import argument
from carom.tensors import dct_matrix

_BLOCK = 8
# Many DCT values are exact ties. This keeps rounding error, which varies with device and batch, from deciding them.
_TIE_BREAK = 1e-9


def jpeg(images: Tensor, quality: int) -> Tensor:
    """Encode and decode each image with Pillow (chroma 4:2:0)."""
    if images.shape[1] not in (1, 3):
        raise CaromError(f"JPEG needs grayscale or RGB images, but these have {images.shape[1]} channels.")

    def round_trip(images: Tensor) -> Tensor:
        pixels = to_levels(images).byte().permute(0, 2, 3, 1).contiguous().cpu()
        for picture in pixels.squeeze(3).numpy():
            file = io.BytesIO()
            Image.fromarray(picture).save(file, "JPEG", quality=quality)
            picture[...] = np.asarray(Image.open(file))
        return pixels.permute(0, 3, 1, 2).contiguous().to(images.device).to(images.dtype) / 255

    return as_identity(images, round_trip)


@dataclass(frozen=True)
class Jpeg(Defence):
    """JPEG compression (Guo et al., 2018)."""

    name = "jpeg"

    quality: int = argument(95, "JPEG quality", 1, 100)

    def purify(self, images: Tensor, draws: Draws, stage: Stage) -> Tensor:
        return jpeg(images, self.quality)


@dataclass(frozen=True)
class BitReduction(Defence):
    """Bit-depth reduction to a few levels per channel (Xu et al., 2018).

    y = Σ sigmoid(sharpness·(x − k/levels)) / (levels − 1), for k = 1..levels − 1.
    """

    name = "bit-red"

    levels: int = argument(4, "levels in each channel", 2, 256)
    sharpness: float = argument(200.0, "steepness of each step", 1, 1_000_000)

    def purify(self, images: Tensor, draws: Draws, stage: Stage) -> Tensor:
        return as_identity(images, self._staircase)

    def _staircase(self, images: Tensor) -> Tensor:
        total = torch.zeros_like(images)
        for step in range(1, self.levels):
            total += (images - step / self.levels).mul_(self.sharpness).sigmoid_()
        return total / (self.levels - 1)


@dataclass(frozen=True)
class FeatureDistillation(Defence):
    """Feature distillation: quantised 8×8 DCT blocks (Liu et al., 2019).

    The 4×4 lowest frequencies are rounded to multiples of `low` and the rest to multiples of `high`, on 0..255.
    """

    name = "fd"

    low: int = argument(25, "quantisation step of the low frequencies", 1, 255)
    high: int = argument(30, "quantisation step of the others", 1, 255)

    def purify(self, images: Tensor, draws: Draws, stage: Stage) -> Tensor:
        return as_identity(images, self._distil)

    def _distil(self, images: Tensor) -> Tensor:
        # Rounding amplifies small errors, so this takes float64, which MPS lacks.
        device = "cpu" if images.is_mps else images.device
        dct = dct_matrix(_BLOCK).to(device)
        table = torch.full_like(dct, self.high)
        table[:4, :4] = self.low

        padded = tuple(side + -side % _BLOCK for side in images.shape[2:])
        pixels = _bicubic(to_levels(images).to(device).double(), padded)
        blocks = pixels.unfold(2, _BLOCK, _BLOCK).unfold(3, _BLOCK, _BLOCK)
        spectrum = (dct @ blocks @ dct.T / table + _TIE_BREAK).round() * table
        blocks = (dct.T @ spectrum @ dct + _TIE_BREAK).floor().clamp(0, 255)
        pixels = _bicubic(blocks.transpose(3, 4).reshape(pixels.shape), images.shape[2:])
        return pixels.to(images.dtype).to(images.device) / 255


def _bicubic(pixels: Tensor, size: tuple[int, ...]) -> Tensor:
    """Pillow's default resize: across, then down, with 8 bits after each pass."""
    for shape in ((pixels.shape[2], size[1]), size):
        if pixels.shape[2:] != shape:
            pixels = nn.functional.interpolate(pixels, shape, mode="bicubic", antialias=True)
            pixels = (pixels + _TIE_BREAK).round().clamp(0, 255)
    return pixels
