"""Per-image geometry as batched resampling. Coordinates are in pixels from the image's centre, as (x, y)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from carom.tensors import axis, sample


def resample(images: Tensor, x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    """Read each image bilinearly at (x, y) and scale by `weight`. All three broadcast to (rows, height, width)."""
    return sample(images, x, y, within=True) * weight[:, None]


def coverage(position: Tensor, length: Tensor | int) -> Tensor:
    """How much of a bilinear sample falls on a centred stretch of `length` pixels, and not on the black around it."""
    return ((length + 1) / 2 - position.abs()).clamp_(0, 1)


@dataclass(frozen=True)
class Warp:
    """For each row, an affine map from a place in the output to the place in the input that it shows."""

    matrix: Tensor
    """(rows, 2, 3)."""
    cyclic: Tensor
    """Whether the row wraps around at the edges, instead of turning black."""

    @classmethod
    def of(
        cls,
        like: Tensor,
        *,
        angle: Tensor | float = 0,
        scale: tuple[Tensor | float, Tensor | float] = (1, 1),
        shift: tuple[Tensor | float, Tensor | float] = (0, 0),
        cyclic: bool = False,
    ) -> Self:
        """Scale, turn by `angle` degrees, then shift. A negative scale mirrors, and one above 1 shrinks the picture."""
        zero = like.new_zeros(len(like))
        turn = torch.deg2rad(zero + angle)
        cos, sin = turn.cos(), turn.sin()
        entries = [cos * scale[0], -sin * scale[1], zero + shift[0], sin * scale[0], cos * scale[1], zero + shift[1]]
        return cls(torch.stack(entries, 1).view(-1, 2, 3), torch.full_like(zero, cyclic, dtype=torch.bool))

    @classmethod
    def choose(cls, choice: Tensor, options: Sequence[Self]) -> Self:
        """Each row's warp from `options[choice[row]]`."""
        rows = torch.arange(len(choice), device=choice.device)
        matrices, cyclic = torch.stack([o.matrix for o in options]), torch.stack([o.cyclic for o in options])
        return cls(matrices[choice, rows], cyclic[choice, rows])


def warp(images: Tensor, warps: Sequence[Warp]) -> Tensor:
    """Apply warps in order, with a single resampling."""
    height, width = images.shape[2:]
    x, y, weight = axis(width, images)[None, None], axis(height, images)[None, :, None], images.new_ones(1, 1, 1)
    for step in reversed(warps):
        (a, b, c), (d, e, f) = step.matrix.permute(1, 2, 0)[..., None, None]
        x, y = torch.addcmul(torch.addcmul(c, a, x), b, y), torch.addcmul(torch.addcmul(f, d, x), e, y)
        cyclic = step.cyclic.to(images.dtype)[:, None, None]
        weight = weight * torch.maximum(coverage(x, width).mul_(coverage(y, height)), cyclic)
        x.addcmul_((x / width).round_(), cyclic, value=-width)
        y.addcmul_((y / height).round_(), cyclic, value=-height)
    return resample(images, x, y, weight)


@lru_cache(maxsize=8)
def _bulge_field(height: int, width: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The identity grid, and the thin-plate spline on a 3×3 mesh that is 1 at the centre and 0 at the other knots."""

    def lattice(rows: int, columns: int) -> Tensor:
        return torch.cartesian_prod(*(torch.linspace(-1, 1, n, dtype=torch.float64) for n in (rows, columns))).flip(1)

    def basis(points: Tensor) -> Tensor:
        squared = (points[:, None] - knots).square().sum(2)
        return torch.cat([torch.xlogy(squared, squared), torch.ones_like(points[:, :1]), points], 1)

    knots, pixels = lattice(3, 3), lattice(height, width)
    at_knots = basis(knots)
    system = torch.cat([at_knots, torch.cat([at_knots[:, 9:].T, at_knots.new_zeros(3, 3)], 1)])
    field = basis(pixels) @ torch.linalg.solve(system, torch.eye(12, dtype=torch.float64)[4])
    return pixels.view(height, width, 2).to(device, dtype), field.view(height, width, 1).to(device, dtype)


def bulge(images: Tensor, centre: Tensor) -> Tensor:
    """Warp each image smoothly so that its middle shows `centre`, given in half-widths. Corners and edges stay."""
    identity, field = _bulge_field(*images.shape[2:], images.dtype, images.device)
    return grid_sample(images, torch.addcmul(identity, field, centre[:, None, None]), align_corners=True)
