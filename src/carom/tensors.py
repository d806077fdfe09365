"""Operations on images that attacks and defences share."""

import math

import torch
from torch import Tensor


def straight_through(x: Tensor, value: Tensor) -> Tensor:
    """`value`, with the gradient that it receives handed to x as it is."""
    return value.detach() + (x - x.detach()) if x.requires_grad else value.detach()


def dct_entries(frequency: Tensor, position: Tensor, length: Tensor | int) -> Tensor:
    """Entries of the orthonormal DCT-II matrix."""
    amplitude = ((1 + frequency.sign()) / length).sqrt()
    return amplitude * torch.cos(frequency * ((position + 0.5) * math.pi / length))


def dct_matrix(length: int) -> Tensor:
    """In float64, on the CPU."""
    steps = torch.arange(length, dtype=torch.float64)
    return dct_entries(steps[:, None], steps, length)


def axis(length: int, like: Tensor) -> Tensor:
    """Pixel centres along one axis, measured from the image's centre."""
    return torch.arange(length, dtype=like.dtype, device=like.device) - (length - 1) / 2


def sample(images: Tensor, x: Tensor, y: Tensor, mode: str = "bilinear", within: bool = False) -> Tensor:
    """Read each image at (x, y), in pixels from its centre. Both broadcast to (rows, height, width).

    Beyond the image it reads 0, or with `within` the nearest pixel.
    """
    coordinates = []
    for position, length in ((x, images.shape[3]), (y, images.shape[2])):
        scaled = position * (2 / length)
        coordinates.append(scaled.clamp_(1 / length - 1, 1 - 1 / length) if within else scaled)
    grid = torch.stack(torch.broadcast_tensors(*coordinates), -1)
    return torch.nn.functional.grid_sample(images, grid.to(images.dtype), mode, align_corners=False)
