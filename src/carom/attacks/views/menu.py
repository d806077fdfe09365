"""The 98 operations from which L2T chooses: ten kinds at nine or ten levels each, and the identity.

The authors' operations each make several copies. Here a row becomes one of those copies, drawn at random.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from carom.attacks.views.base import Copies
from carom.attacks.views.blocks import Strips
from carom.attacks.views.geometry import Warp, warp
from carom.attacks.views.operators import shrink
from carom.draws import Draws, to_device
from carom.engine.query import along_rows, take
from carom.tensors import dct_entries

_MOST_BLOCKS = 12
# For each level, the tenths of the values that its copies drop.
_DROPPED = ("1", "12", "123", "1234", "12345", "2345", "1345", "1245", "1235", "1234")


def _halving(x: Tensor, copies: Copies, count: int | Tensor) -> Tensor:
    """1/2ⁱ, for some i below `count`."""
    return 0.5 ** copies.draws.integers("halvings", count).to(x.dtype)


def _fifths(x: Tensor, copies: Copies) -> Tensor:
    """One of 1/5, 2/5, …, 1."""
    return (1 + copies.draws.integers("fifths", 5)).to(x.dtype) / 5


def _keep(x: Tensor, level: Tensor, copies: Copies) -> Tensor:
    return x


def _turn(x: Tensor, level: Tensor, copies: Copies) -> Tensor:
    return warp(x, [Warp.of(x, angle=30 * level * _halving(x, copies, 5))])


def _darken(x: Tensor, level: Tensor, copies: Copies) -> Tensor:
    return x * along_rows(_halving(x, copies, level.long()), x)


def _shrink(x: Tensor, level: Tensor, copies: Copies) -> Tensor:
    return warp(x, [shrink(x, copies.draws, 1.05 + 0.05 * level)])


def _shuffled_axis(draws: Draws, blocks: Tensor, ways: int, length: int) -> tuple[Tensor, Tensor]:
    """Cut an axis and shuffle its strips, in several ways for each row: each position's source, and its strip."""
    in_use = torch.arange(_MOST_BLOCKS, device=blocks.device) < blocks[:, None, None]
    shares = (draws.uniform("shares", (ways, _MOST_BLOCKS)) * in_use).flatten(0, 1).cumsum(1)
    edges = pad((shares / shares[:, -1:] * length).round().long(), (1, 0))
    order = draws.uniform("order", (ways, _MOST_BLOCKS)).flatten(0, 1).argsort(dim=1, stable=True)
    strips = Strips.between(pad(edges.diff().gather(1, order).cumsum(1), (1, 0)), length)
    source = edges.gather(1, order).gather(1, strips.number) + strips.offset
    return source.view(-1, ways, length), strips.number.view(-1, ways, length)


def _shuffled_plane(draws: Draws, blocks: Tensor, first: int, second: int) -> tuple[Tensor, Tensor]:
    """Shuffle strips along the first axis, then each by itself along the second. Gives each pixel's source on both."""
    along_first, strip = _shuffled_axis(draws.at("first"), blocks, 1, first)
    along_second, _ = _shuffled_axis(draws.at("second"), blocks, _MOST_BLOCKS, second)
    return along_first.mT, along_second.gather(1, strip.mT.expand(-1, -1, second))


def _shuffle(x: Tensor, level: Tensor, copies: Copies) -> Tensor:
    channels, height, width = x.shape[1:]
    down, across = _shuffled_plane(copies.draws, level + 2, height, width)
    by_rows = down * width + across
    across, down = _shuffled_plane(copies.draws, level + 2, width, height)
    by_columns = (down * width + across).mT
    source = torch.where(copies.draws.coin("rows first", 0.5, (1, 1)), by_rows, by_columns)
    return x.flatten(2).gather(2, source.flatten(1)[:, None].expand(-1, channels, -1)).view(x.shape)


def _admix(x: Tensor, level: Tensor, copies: Copies) -> Tensor:
    weight = 0.2 * (level / 5).ceil()
    return (x + along_rows(weight, x) * copies.partner()) * along_rows(_halving(x, copies, 3), x)


def _drop(x: Tensor, level: Tensor, copies: Copies) -> Tensor:
    counts = to_device(np.array([len(tenths) for tenths in _DROPPED]), x.device)
    table = to_device(np.array([list(tenths.ljust(5, "0")) for tenths in _DROPPED]).astype(np.int64), x.device)
    entry = level.long() - 1
    tenths = table[entry, copies.draws.integers("share", counts[entry])]
    return x * (copies.draws.uniform("drop", x.shape[1:], 0, 10) > along_rows(tenths, x))


def _blank(x: Tensor, level: Tensor, copies: Copies) -> Tensor:
    blocks = level[:, None] + 1

    def strip(name: str, length: int) -> Tensor:
        chosen = copies.draws.integers(name, blocks.long(), (1,))
        centres = torch.arange(length, dtype=x.dtype, device=x.device) + 0.5
        return (centres * blocks / length).long() == chosen

    block = strip("row", x.shape[2])[:, None, :, None] & strip("column", x.shape[3])[:, None, None]
    return x.masked_fill(block, 0)


def _distort_spectrum(x: Tensor, level: Tensor, copies: Copies) -> Tensor:
    def dct(length: int) -> Tensor:
        steps = torch.arange(length, dtype=x.dtype, device=x.device)
        return dct_entries(steps[:, None], steps, length)

    rows, columns = map(dct, x.shape[2:])
    noisy = x + copies.draws.normal("noise", x.shape[1:], copies.eps)
    mask = 1 + along_rows(level / 10, x) * copies.draws.uniform("mask", x.shape[1:], -1, 1)
    return rows.T @ (rows @ noisy @ columns.T * mask) @ columns


def _crop(x: Tensor, level: Tensor, copies: Copies) -> Tensor:
    side = (level / 10).lerp(torch.ones_like(level), _fifths(x, copies))
    return warp(x, [Warp.of(x, scale=(side, side))])


def _nudge(x: Tensor, level: Tensor, copies: Copies) -> Tensor:
    """The authors shift by under a pixel with nearest neighbours, which moves the image by one pixel or by none."""
    moves = (0.45 + 0.05 * level) * _fifths(x, copies) > 0.501
    return torch.where(along_rows(moves, x), pad(x, (1, -1, 1, -1)), x)


Kind = Callable[[Tensor, Tensor, Copies], Tensor]
"""Transforms each row at its own level, which counts from 1."""

_LEVELS: dict[Kind, int] = {_keep: 1}
_LEVELS |= dict.fromkeys((_turn, _darken, _shrink, _shuffle, _admix, _drop, _blank), 10)
_LEVELS |= dict.fromkeys((_distort_spectrum, _crop, _nudge), 9)

MENU = np.array([(kind, level) for kind, count in enumerate(_LEVELS.values()) for level in range(1, count + 1)])
"""Each operation's kind and level."""


def operate(x: Tensor, operations: Tensor, copies: Copies) -> Tensor:
    """Give each row the operation with its number in `MENU`."""
    kinds, levels = to_device(MENU, x.device)[operations].T
    levels = levels.to(x.dtype)
    if not x.is_cpu:  # Sorting the rows by kind would wait for the device.
        result = x
        for number, kind in enumerate(_LEVELS):
            result = torch.where(along_rows(kinds == number, x), kind(x, levels, copies), result)
        return result
    order = kinds.argsort(stable=True)
    sizes = kinds.bincount(minlength=len(_LEVELS)).tolist()
    pieces = []
    for kind, piece, members in zip(_LEVELS, x.index_select(0, order).split(sizes), order.split(sizes), strict=True):
        if len(piece):
            rows = members.numpy()
            labels = take(copies.labels, rows)
            theirs = replace(copies, numbers=copies.numbers[rows], shared=copies.shared.take(rows), labels=labels)
            pieces.append(kind(piece, levels[members], theirs))
    return torch.cat(pieces).index_select(0, order.argsort())
