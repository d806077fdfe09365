"""Convolution by Winograd's method, which needs a quarter of the multiplications for 3×3 (Lavin and Gray 2016).

Both of its transforms are sparse sums of pixels. With channels last a pixel is a row of a table, so `embedding_bag`
does each transform in one pass, with the padding, tiling and cropping written into its indices.
"""

import math
from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from carom.engine.kernels import onednn
from carom.engine.kernels.onednn import Pair

_TILE = {1: 1, 3: 4, 5: 4, 7: 3}  # Outputs in a tile, by the kernel's side. Larger ones lose more in their sums.
# The first point enters every output with weight 1, so it carries the bias.
_POINTS = (1, -1, 0, 2, -2, 1 / 2, -1 / 2, 3 / 2)
_CACHED_FLOATS = 2**22  # Images are transformed in groups of about this size, which stay in the CPU's cache.
_ENOUGH_TILES = 192  # Fewer make too thin a matrix product.
_MOST_TILES = 16384  # In one image, to bound the tables.


class _Matrices(NamedTuple):
    input: Tensor
    kernel: Tensor
    output: Tensor


def _along(sides: int) -> _Matrices:
    """Toom-Cook for one axis: evaluate at a few points and at infinity, multiply, and interpolate."""
    size = _TILE[sides] + sides - 1
    points = torch.tensor(_POINTS[: size - 1], dtype=torch.float64, device="cpu")

    def evaluate(terms: int) -> Tensor:
        powers = pad(torch.vander(points, terms, increasing=True), (0, 0, 0, 1))
        powers[-1, -1] = 1
        return powers

    return _Matrices(evaluate(size).inverse().T.round(decimals=12), evaluate(sides), evaluate(_TILE[sides]).T)


@cache
def _matrices(sides: Pair) -> _Matrices:
    pairs = zip(_along(sides[0]), _along(sides[1]), strict=True)
    return _Matrices(*(torch.kron(down.contiguous(), across.contiguous()).float() for down, across in pairs))


def _transformed(weight: Tensor, sides: Pair) -> Tensor:
    """(out, in, height, width) to (points · out, in, 1, 1)."""
    return (_matrices(sides).kernel @ weight.reshape(-1, math.prod(sides)).T).view(-1, weight.shape[1], 1, 1)


class _Sums(NamedTuple):
    rows: Tensor
    weights: Tensor
    offsets: Tensor

    def __call__(self, table: Tensor) -> Tensor:
        return embedding_bag(
            self.rows, table, self.offsets, mode="sum", per_sample_weights=self.weights, include_last_offset=True
        )


def _for_batch(rows: Tensor, weights: Tensor, images: int, stride: int) -> _Sums:
    """Repeat one image's sums, given densely along the last axis, for images that lie `stride` rows apart."""
    used = weights != 0
    rows = rows.expand_as(weights)[used] + stride * torch.arange(images)[:, None]
    offsets = pad(used.sum(-1).flatten().repeat(images).cumsum(0), (1, 0))
    return _Sums(rows.flatten().int(), weights[used].repeat(images), offsets.int())


@lru_cache(maxsize=96)
def _transforms(images: int, size: Pair, out: Pair, sides: Pair, padding: Pair) -> tuple[_Sums, _Sums]:
    matrices = _matrices(sides)
    high, wide = (_TILE[side] for side in sides)
    margins = (padding[1], padding[1] + -out[1] % wide, padding[0], padding[0] + -out[0] % high)
    pixels = pad(torch.arange(math.prod(size)).view(size), margins, value=-1)
    tiles = pixels.unfold(0, high + sides[0] - 1, high).unfold(1, wide + sides[1] - 1, wide).flatten(2)
    across, points = tiles.shape[1:]
    into = _for_batch(tiles[:, :, None], matrices.input * (tiles[:, :, None] >= 0), images, math.prod(size))
    y, x = torch.meshgrid(torch.arange(out[0]), torch.arange(out[1]), indexing="ij")
    products = (y // high * across + x // wide)[..., None] * points + torch.arange(points)
    return into, _for_batch(products, matrices.output[y % high * wide + x % wide], images, tiles.numel())


def _output(size: Pair, sides: Pair, padding: Pair) -> tuple[Pair, int]:
    """The height and width of the result, and the tiles that cover it."""
    height, width = (size[i] + 2 * padding[i] - sides[i] + 1 for i in (0, 1))
    return (height, width), math.ceil(height / _TILE[sides[0]]) * math.ceil(width / _TILE[sides[1]])


def fits(weight: Tensor) -> bool:
    sides = weight.shape[2:]
    return weight.dtype == torch.float32 and sides != (1, 1) and all(side in _TILE for side in sides)


@lru_cache(maxsize=1024)
def saves_work(images: int, size: Pair, kernel: tuple[int, int, int, int], padding: Pair) -> bool:
    """Whether it beats a direct convolution. That is counted and not timed, so that results repeat."""
    outputs, inputs = kernel[:2]
    out, tiles = _output(size, kernel[2:], padding)
    matrices = _matrices(kernel[2:])
    # In multiplications of a direct convolution, as measured: a term of a sparse sum costs 4 for each channel
    # and for 24 more, and fetching the larger kernel costs as much as 10 tiles.
    terms = matrices.input.count_nonzero() * (inputs + 24) + matrices.output.count_nonzero() * (outputs + 24)
    cost = 4 * images * tiles * int(terms) + (1.25 * images * tiles + 10) * len(matrices.kernel) * inputs * outputs
    return tiles <= _MOST_TILES and cost < images * math.prod(out) * math.prod(kernel)


class Winograd:
    """relu(conv(x) + skip) at stride 1, without groups, for a weight that `fits`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, padding: Pair) -> None:
        self.outputs = len(weight)
        self.padding = padding
        self.sides: Pair = (weight.shape[2], weight.shape[3])
        self.points = len(_matrices(self.sides).kernel)
        # One matrix product for each point of a tile is a 1×1 convolution in groups.
        bias = None if bias is None else pad(bias, (0, (self.points - 1) * self.outputs))
        self.products = onednn.Convolution(partial(_transformed, weight, self.sides), bias, groups=self.points)

    def __call__(self, x: Tensor, skip: Tensor | None = None, relu: bool = False) -> Tensor:
        images, inputs, height, width = x.shape
        out, tiles = _output((height, width), self.sides, self.padding)
        floats_per_image = tiles * self.points * (inputs + self.outputs)
        most = max(_CACHED_FLOATS // floats_per_image, math.ceil(_ENOUGH_TILES / tiles))
        together = math.ceil(images / math.ceil(images / most))
        y = torch.empty(images, self.outputs, *out, dtype=x.dtype, memory_format=torch.channels_last)
        for rows in (slice(start, start + together) for start in range(0, images, together)):
            group = x[rows].detach().permute(0, 2, 3, 1).contiguous()
            into, back = _transforms(len(group), (height, width), out, self.sides, self.padding)
            points = into(group.view(-1, inputs)).view(1, -1, 1, self.points * inputs)
            products = self.products(points.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            part = back(products.view(-1, self.outputs)).view(-1, *out, self.outputs).permute(0, 3, 1, 2)
            if skip is not None:
                part += skip[rows]
            torch.clamp_min(part, 0 if relu else -math.inf, out=y[rows])
        return y
