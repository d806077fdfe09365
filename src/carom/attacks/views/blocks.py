"""Views that cut an image into blocks at random places."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from carom.attacks.part import count, register
from carom.attacks.views.base import Copies, View
from carom.attacks.views.geometry import coverage, resample
from carom.draws import Draws, to_device
from carom.syntax import argument
from carom.tensors import dct_entries

Operation = Literal["vroll", "hroll", "vflip", "hflip", "turn", "scale", "noise", "resize", "dct", "dropout"]
OPERATIONS: tuple[Operation, ...] = get_args(Operation)


@dataclass(frozen=True)
class Strips:
    """One axis cut into strips. Each tensor is (rows, length) and describes the strip that a position lies in."""

    number: Tensor
    start: Tensor
    size: Tensor
    offset: Tensor

    @classmethod
    def between(cls, edges: Tensor, length: int) -> Self:
        """`edges` is (rows, strips + 1), rising from 0 to `length`."""
        position = torch.arange(length, device=edges.device)
        number = (position[:, None] >= edges[:, None, 1:]).sum(2)
        start = edges.gather(1, number)
        return cls(number, start, edges.diff().gather(1, number), position - start)

    def same(self) -> Tensor:
        """(rows, length, length): whether two positions share a strip."""
        return self.number[:, :, None] == self.number[:, None]


def _by_pixel(values: Tensor, rows: Strips, columns: Strips) -> Tensor:
    """Spread (..., blocks, blocks) values over the pixels of their blocks."""
    middle = (1,) * (values.dim() - 3)
    row, column = rows.number.view(len(values), *middle, -1, 1), columns.number.view(len(values), *middle, 1, -1)
    values = values.gather(-1, column.expand(*values.shape[:-1], -1))
    return values.gather(-2, row.expand(*values.shape[:-2], -1, values.shape[-1]))


@register
@dataclass(frozen=True)
class BSR(View):
    """Cut into blocks, shuffle their rows and their columns, and turn each block about its own centre."""

    paper = "Wang et al. 2024, Boosting Adversarial Transferability by Block Shuffle and Rotation"
    n: int = count(20, "copies")
    blocks: int = argument(2, "blocks along each side", low=1, high=64)
    angle: float = argument(24.0, "largest turn, in degrees", high=180)

    def _shuffle(self, draws: Draws, length: int) -> tuple[Strips, Tensor, Tensor]:
        """The output's strips, and for each position its distance from its strip's centre and that centre's source."""
        shares = draws.uniform("shares", (self.blocks,)).cumsum(1)
        edges = pad((shares / shares[:, -1:] * length).round().long(), (1, 0))
        order = draws.uniform("order", (self.blocks,)).argsort(dim=1, stable=True)
        strips = Strips.between(pad(edges.diff().gather(1, order).cumsum(1), (1, 0)), length)
        half = (strips.size - 1).to(draws.dtype) / 2
        return strips, strips.offset - half, edges.gather(1, order).gather(1, strips.number) + half - (length - 1) / 2

    def __call__(self, x: Tensor, copies: Copies) -> Tensor:
        rows, down, middle_y = self._shuffle(copies.draws.at("rows"), x.shape[2])
        columns, across, middle_x = self._shuffle(copies.draws.at("columns"), x.shape[3])
        turn = copies.draws.uniform("angle", (self.blocks, self.blocks), -1, 1) * math.radians(self.angle)
        cos, sin = _by_pixel(turn.cos(), rows, columns), _by_pixel(turn.sin(), rows, columns)
        down, across = down[:, :, None], across[:, None]
        u, v = (cos * across).addcmul_(sin, down, value=-1), (sin * across).addcmul_(cos, down)
        height, width = rows.size[:, :, None].to(x.dtype), columns.size[:, None].to(x.dtype)
        weight = coverage(u, width).mul_(coverage(v, height))
        u, v = u.clamp_((1 - width) / 2, (width - 1) / 2), v.clamp_((1 - height) / 2, (height - 1) / 2)
        return resample(x, u.add_(middle_x[:, None]), v.add_(middle_y[:, :, None]), weight)


def _low_pass(strips: Strips, dtype: torch.dtype) -> Tensor:
    """The block-diagonal matrix that zeroes the top 40% of each strip's DCT."""
    offset, size = strips.offset.to(dtype), strips.size.to(dtype)
    kept = strips.offset < strips.size - strips.size * 2 // 5
    dct = dct_entries(offset[:, :, None], offset[:, None], size[:, None]).mul_(strips.same() & kept[:, :, None])
    return dct.mT @ dct


def _blur(strips: Strips, dtype: torch.dtype) -> Tensor:
    """The block-diagonal matrix that resizes each strip bilinearly to 0.8 of its size and back."""
    size, small = strips.size.to(dtype), (strips.size * 4 // 5 + 1).to(dtype)
    position = torch.arange(strips.size.shape[1], dtype=dtype, device=size.device)

    def resize(before: Tensor, after: Tensor) -> Tensor:
        source = ((strips.offset.to(dtype) + 0.5) * before / after - 0.5).clamp_min(0).minimum(before - 1)
        return coverage((source + strips.start)[:, :, None] - position, 1)

    return resize(small, size) @ resize(size, small)


@register
@dataclass(frozen=True)
class SIA(View):
    """Cut into blocks, and give each one random operation of ten. The blocks keep their places."""

    paper = "Wang et al. 2023, Structure Invariant Transformation for better Adversarial Transferability"
    n: int = count(20, "copies")
    blocks: int = argument(3, "blocks along each side", low=1, high=64)
    p: float = argument(1.0, "chance that a block is transformed", high=1)
    ops: tuple[Operation, ...] = argument(OPERATIONS, "operations to draw from")

    def _cut(self, draws: Draws, name: str, length: int) -> Strips:
        cuts = 1 + draws.integers(name, max(length - 1, 1), (self.blocks - 1,)).sort(1).values
        return Strips.between(pad(pad(cuts, (1, 0)), (0, 1), value=length), length)

    def __call__(self, x: Tensor, copies: Copies) -> Tensor:
        draws, grid, (channels, height, width) = copies.draws, (self.blocks, self.blocks), x.shape[1:]
        rows, columns = self._cut(draws, "rows", height), self._cut(draws, "columns", width)
        menu = to_device(np.array([OPERATIONS.index(name) for name in self.ops]), x.device)
        chosen = torch.where(draws.coin("apply", self.p, grid), menu[draws.integers("op", len(menu), grid)], -1)
        does = {name: chosen == number for number, name in enumerate(OPERATIONS)}
        amount = draws.uniform("amount", grid)

        def spread(values: Tensor) -> Tensor:
            return _by_pixel(values, rows, columns)

        def source(strips: Strips, dim: int, rolls: Tensor, flips: Tensor) -> Tensor:
            start, size, offset = (t.unsqueeze(dim).to(x.dtype) for t in (strips.start, strips.size, strips.offset))
            rolled = offset - (spread(amount * rolls) * size).floor_()
            return start + torch.where(spread(flips), size - 1 - offset, rolled + size * (rolled < 0))

        down = source(rows, 2, does["vroll"], does["vflip"] | does["turn"])
        across = source(columns, 1, does["hroll"], does["hflip"] | does["turn"])
        index = (down.long() * width + across.long()).flatten(1)[:, None].expand(-1, channels, -1)
        dropout = draws.coin("dropout", 0.9, (channels, *grid)).to(x.dtype) / 0.9
        gain = torch.where(does["dropout"][:, None], dropout, torch.where(does["scale"], amount, 1)[:, None])
        result = x.flatten(2).gather(2, index).view(x.shape) * spread(gain)
        if "noise" in self.ops:
            noisy = (x + draws.uniform("noise", x.shape[1:], -copies.eps, copies.eps)).clamp(0, 1)
            result = torch.where(spread(does["noise"])[:, None], noisy, result)
        filters: dict[Operation, Callable[[Strips, torch.dtype], Tensor]] = {"resize": _blur, "dct": _low_pass}
        for name in sorted(filters.keys() & self.ops):
            filtered = filters[name](rows, x.dtype)[:, None] @ x @ filters[name](columns, x.dtype)[:, None].mT
            result = torch.where(spread(does[name])[:, None], filtered, result)
        return result
