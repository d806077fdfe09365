"""Measuring, for each image, whether the model's gradient can be trusted."""

import torch
from torch import Tensor

from carom.attacks.budget import unit
from carom.attacks.context import Context
from carom.attacks.whitebox.margins import value_of
from carom.engine.isolation import seeded
from carom.engine.query import Objective

RANDOM = "random"
NO_GRADIENT = "no gradient"
ZERO_GRADIENT = "zero gradient"
MISLEADING = "misleading gradient"
OUTDONE = "hidden gradient"

SIGNS = {
    RANDOM: "The model's answer changes from call to call.",
    NO_GRADIENT: "No gradient leads from the model's answer to the image.",
    ZERO_GRADIENT: "The gradient is zero or not finite, as after rounding or saturation.",
    MISLEADING: "Small changes to the image do not have the effect that the gradient predicts.",
    OUTDONE: "A gradient that skips rounding, saturation or a vote got further than the model's own.",
}
"""Each sign of masked gradients, and a sentence that explains it."""

_DIRECTIONS = 8
_RADIUS = 0.25  # In ε.
# The mismatch is about 0.1 on ReLU networks, and about 1 behind ripples.
_MISMATCH = 0.55
_ALIKE = 0.9


def gradient_at(x: Tensor, objective: Objective, context: Context) -> Tensor:
    """A random model makes the same draws for each of this module's questions, so that its answers compare."""
    with seeded(x.device, 0):
        return context.read(x, objective).gradient


def is_zero(gradient: Tensor) -> Tensor:
    """The engine has turned what was not finite into zeros."""
    return ~gradient.flatten(1).any(1)


def are_alike(one: Tensor, other: Tensor) -> Tensor:
    """Whether two gradients point the same way."""
    return (unit(one, "l2") * unit(other, "l2")).mean((1, 2, 3)) > _ALIKE


def inner_point(x: Tensor, context: Context) -> Tensor:
    """A point near x that leaves room for `misleads` to stay within [0,1]."""
    room = min(_RADIUS * context.eps, 0.5)
    return x.clamp(room, 1 - room)


def misleads(x: Tensor, gradient: Tensor, objective: Objective, context: Context) -> Tensor:
    """Whether the objective's changes along a few random directions are far from what the gradient predicts."""

    def value(point: Tensor) -> Tensor:
        with seeded(x.device, 0):
            return value_of(objective, point.clamp(0, 1), context)

    found = []
    predicted = []
    for number in range(_DIRECTIONS):
        change = _RADIUS * context.eps * context.at(number).noise(x, 1).sign()
        found.append(value(x + change) - value(x - change))
        predicted.append(2 * (gradient * change).sum((1, 2, 3)))
    changes = torch.stack(found).double()
    predictions = torch.stack(predicted).double()
    size = changes.norm(dim=0).maximum(predictions.norm(dim=0))
    return (changes - predictions).norm(dim=0) > _MISMATCH * size
