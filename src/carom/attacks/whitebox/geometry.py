"""Shortest moves that respect [0,1]. A pixel that reaches its bound stops, and the others make up for it."""

import torch
from torch import Tensor

from carom.attacks.budget import Ball, Norm, masked

_MOST_ROUNDS = 50


def length(change: Tensor, norm: Norm) -> Tensor:
    """Each image's norm, in the unit of a ball's radius: under L2, a root mean square."""
    values = change.flatten(1)
    return values.abs().amax(1) if norm == "linf" else values.square().mean(1).sqrt()


def _room(x: Tensor, direction: Tensor) -> Tensor:
    """How far each pixel can go in that direction."""
    return torch.where(direction > 0, 1 - x, x)


def _fill(rates: Tensor, caps: Tensor, amount: Tensor | float, rounds: int = _MOST_ROUNDS) -> Tensor:
    """For each image, the time t at which Σ min(t·rate, cap) reaches `amount`. It is huge if that never happens.

    The sum is concave and piecewise linear in t, so Newton's method rises to it without overshooting, and ends
    once no further pixel reaches its cap.
    """
    pixels = (1, 2, 3)
    tiny = torch.finfo(rates.dtype).tiny ** 0.5
    time = amount / rates.sum(pixels, keepdim=True).clamp_min(tiny)
    for _ in range(rounds):
        full = time * rates >= caps
        left = amount - (caps * full).sum(pixels, keepdim=True)
        later = left / (rates * ~full).sum(pixels, keepdim=True).clamp_min(tiny)
        if not (later > time).any():
            break
        time = time.maximum(later)
    return time


def nearest_within(ball: Ball, x: Tensor) -> Tensor:
    """The valid image in the ball that is nearest to x.

    Under L2, `Ball.project` scales and then clips, which wastes the part of the budget that is clipped off.
    """
    if ball.norm == "linf":
        return ball.project(x)
    offset = masked(x - ball.centre, ball.mask)
    squared_scale = _fill(offset.square(), _room(ball.centre, offset).square(), ball.radius**2 * x[0].numel(), rounds=4)
    return (ball.centre + offset * squared_scale.clamp(0, 1).sqrt()).clamp_(0, 1)


def move_to_plane(x: Tensor, slope: Tensor, height: Tensor, norm: Norm) -> Tensor:
    """The shortest valid move that brings a linear function to zero, or else as near to zero as it can come.

    The function has this `slope`, and the value `height` at x.
    """
    height = height.view(-1, 1, 1, 1)
    downhill = -height.sign() * slope
    steepness = slope.abs()
    speeds = steepness.sign() if norm == "linf" else steepness
    room = _room(x, downhill)
    time = _fill(steepness * speeds, steepness * room, height.abs())
    return downhill.sign() * (time * speeds).minimum(room)
