"""Measuring and grouping 8-bit images."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor

from carom.attacks.rounding import grey_levels
from carom.errors import CaromError
from carom.store.schema import Distortion, Norm

_SSIM_WINDOW = 7


def check_budget(eps: float) -> None:
    if eps > 0 and grey_levels(eps) < 1:
        raise CaromError(
            f"eps={eps:g} is less than one grey level, so saving 8-bit images would erase the perturbation. "
            "Use at least 1/255."
        )


def breaks_budget(distortion: Distortion, eps: float, norm: Norm) -> bool:
    return getattr(distortion, norm) * 255 > grey_levels(eps)


def measure(clean: Tensor, adversarial: Tensor) -> Distortion:
    """Compare two 8-bit CHW images."""
    from skimage.metrics import structural_similarity

    before, after = clean.numpy().astype(np.float32), adversarial.numpy().astype(np.float32)
    change = after - before
    l2 = math.sqrt(np.square(change).sum(dtype=np.float64)) / 255
    rms = l2 / math.sqrt(change.size)
    ssim = None
    if min(change.shape[1:]) >= _SSIM_WINDOW:
        ssim = float(structural_similarity(before, after, data_range=255, channel_axis=0, win_size=_SSIM_WINDOW))
    psnr = -20 * math.log10(rms) if rms else None
    return Distortion(linf=float(np.abs(change).max()) / 255, l2=l2, rms=rms, psnr=psnr, ssim=ssim)


def digest(image: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(image.numpy().tobytes())


def batches(images: Sequence[Tensor], size: int) -> Iterator[list[int]]:
    """Positions in `images`, in groups of at most `size` that have one shape."""
    by_shape: dict[torch.Size, list[int]] = {}
    for position, image in enumerate(images):
        by_shape.setdefault(image.shape, []).append(position)
    for positions in by_shape.values():
        yield from (positions[start : start + size] for start in range(0, len(positions), size))
