"""Square: a random search that needs only the model's scores."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from carom.attacks.budget import unit
from carom.attacks.context import Context
from carom.attacks.part import register
from carom.attacks.rules.base import Move, Rule
from carom.attacks.whitebox.apgd import choose
from carom.attacks.whitebox.margins import confirmed, margin, value_of
from carom.attacks.whitebox.stages import move_to
from carom.syntax import argument

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_TILES = 5  # Along the height of the L2 start.


class Best(NamedTuple):
    x: Tensor
    margin: Tensor
    fooled: Tensor


@register
@dataclass(frozen=True)
class Square(Rule):
    """Change one random square at a time, and keep what raises the margin. It takes no gradient, and 5,000 steps."""

    paper = "Andriushchenko et al. 2020, arXiv 1912.00049"
    default_steps = 5000
    stops_early = True
    p: float = argument(0.8, "share of the image that the first squares cover", high=1)
    resumed_at: int = field(default=0, kw_only=True, repr=False)
    """If not 0, go on from the given point as after so many queries."""

    def cost(self, step: int, steps: int) -> int:
        return 0

    def start(self, origin: Tensor, context: Context) -> Tensor:
        if self.resumed_at:
            return origin
        context = context.at("start")
        pattern = _stripes(origin, context) if context.norm == "linf" else _tiles(origin, context)
        return choose(context.fools(origin), origin, context.project(origin + context.eps * pattern))

    def step(self, x: Tensor, state: Best | None, context: Context) -> tuple[Move, Best]:
        margins = value_of(margin, x, context)
        fooled = confirmed(x, margins, context)
        if state is None:
            best = Best(x, margins, fooled)
        else:
            # A tie counts, so that the search can cross the flats that rounding makes.
            better = (margins >= state.margin) & ~state.fooled | fooled
            best = Best(choose(better, x, state.x), margins.where(better, state.margin), state.fooled | fooled)
        share = self.p / 2 ** bisect_left(_HALVINGS, self.resumed_at + context.step)
        side = round(math.sqrt(share * x.shape[2] * x.shape[3]))
        propose = _recoloured if context.norm == "linf" else _rearranged
        return move_to(propose(best.x, side, context), x, context, best.fooled), best

    def answer(self, x: Tensor, state: Best, context: Context) -> Tensor:
        return state.x


def _signs(name: str, shape: tuple[int, ...], context: Context) -> Tensor:
    return context.draws.uniform(name, shape, -1, 1).sign()


def _stripes(x: Tensor, context: Context) -> Tensor:
    return _signs("stripes", (x.shape[1], 1, x.shape[3]), context)


def _tiles(x: Tensor, context: Context) -> Tensor:
    """A grid of bumps, each with its own orientation and signs, with a root mean square of 1."""
    count, channels, height, width = x.shape
    side = min(max(height // _TILES, 1), width)
    down = height // side
    across = width // side
    bump = _bump(side, x.device, x.dtype)
    turned = context.draws.coin("turned", 0.5, (1, down, across, 1, 1))
    tiles = torch.where(turned, bump.T, bump) * _signs("signs", (channels, down, across, 1, 1), context)
    grid = tiles.transpose(3, 4).reshape(count, channels, down * side, across * side)
    spare_rows = height - down * side
    spare_columns = width - across * side
    padding = (spare_columns // 2, (spare_columns + 1) // 2, spare_rows // 2, (spare_rows + 1) // 2)
    return unit(torch.nn.functional.pad(grid, padding), "l2")


def _peak(height: int, width: int) -> Tensor:
    """Nested rectangles around the middle, of which the k-th adds 1/k². Its norm is 1."""
    rows = (torch.arange(height) - height // 2).abs()
    columns = (torch.arange(width) - width // 2).abs()
    rings = max(height, width) // 2 + 1
    added = 1 / torch.arange(1, rings + 1, dtype=torch.float64).square()
    peak = added.flip(0).cumsum(0).flip(0)[rows[:, None].maximum(columns)]
    return peak / peak.norm()


@lru_cache(maxsize=32)
def _bump(side: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A peak above a trough, with the norm 1."""
    bump = torch.cat([_peak(side // 2, side), -_peak(side - side // 2, side)])
    return (bump / bump.norm()).to(device, dtype)


def _window(name: str, x: Tensor, side: int, context: Context) -> Tensor:
    """The places of a random square in `x.flatten(2)`, for each image and channel."""
    _, channels, height, width = x.shape
    across = width - side + 1
    place = context.draws.integers(name, (height - side + 1) * across, (1, 1))
    corner = place // across * width + place % across
    span = torch.arange(side, device=x.device)
    return (corner + (span[:, None] * width + span).flatten()).expand(-1, channels, -1)


def _recoloured(x: Tensor, side: int, context: Context) -> Tensor:
    """Set a square to ±ε, with one sign for each channel."""
    window = _window("window", x, min(max(side, 1), *x.shape[2:]), context)
    clean = context.clean.flatten(2).gather(2, window)
    change = context.eps * _signs("signs", (x.shape[1], 1), context)
    patch = (clean + change).clamp_(0, 1)
    # A query that changes nothing would be wasted.
    unchanged = (patch - x.flatten(2).gather(2, window)).abs().amax((1, 2)) <= 1e-3 * context.eps
    patch = choose(unchanged, (clean - change).clamp_(0, 1), patch)
    return x.flatten(2).scatter(2, window, patch).view_as(x)


def _rearranged(x: Tensor, side: int, context: Context) -> Tensor:
    """Empty one square, and move its share of the budget, with any that is unspent, into a bump in another."""
    side = min(max(side, 3) | 1, *x.shape[2:])
    channels = x.shape[1]
    clean = context.clean
    filled = _window("filled", x, side, context)
    emptied = _window("emptied", x, side, context)
    change = (x - clean).flatten(2)
    rest = change.scatter(2, emptied, 0).scatter_(2, filled, 0)

    energy = change.square().sum(2, keepdim=True)
    unspent = (context.eps**2 * x[0].numel() - energy.sum(1, keepdim=True)).clamp_min(0)
    freed = (energy - rest.square().sum(2, keepdim=True)).clamp_min(0)
    bump = _bump(side, x.device, x.dtype)
    turned = context.draws.coin("turned", 0.5, (1, 1))
    patch = torch.where(turned, bump.T.flatten(), bump.flatten()) * _signs("signs", (channels, 1), context)
    patch = _unit_length(patch + _unit_length(change.gather(2, filled))) * (unspent / channels + freed).sqrt()
    return clean + rest.scatter_(2, filled, patch).view_as(x)


def _unit_length(patch: Tensor) -> Tensor:
    return patch / (patch.norm(dim=2, keepdim=True) + 1e-12)
