"""Measuring, for each image, whether the model's gradient can be trusted."""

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

_RADIUS = 0.25  # In ε.
_DIRECTIONS = 3
# Along its gradient, a ReLU network gains 0.6 to 1.3 times what is predicted. Behind ripples it gains 0 to 0.4.
_TOO_LITTLE = 0.5
_TOO_MUCH = 2.5
_TOO_MUCH_AT_RANDOM = 4.0
_ALIKE = 0.9  # A cosine.


def gradient_at(x: Tensor, objective: Objective, context: Context) -> Tensor:
    """A random model makes the same draws at each call, so that its gradients compare."""
    with seeded(x.device, 0):
        return context.read(x, objective).gradient


def is_zero(gradient: Tensor) -> Tensor:
    """The engine has turned what was not finite into zeros."""
    return ~gradient.flatten(1).any(1)


def is_new(gradient: Tensor, known: list[Tensor]) -> Tensor:
    """Whether it points somewhere, and not the same way as any known one."""
    direction = unit(gradient, "l2")
    new = ~is_zero(gradient)
    for other in known:
        new &= (direction * unit(other, "l2")).mean((1, 2, 3)) < _ALIKE
    return new


def near(x: Tensor, context: Context) -> Tensor:
    """A point near x, off the kinks that flat backgrounds lie on, with room for `misleads` to stay within [0,1]."""
    room = min(_RADIUS * context.eps, 0.25)
    return x.clamp(2 * room, 1 - 2 * room) + context.draws.uniform("noise", x.shape[1:], -room, room)


def misleads(x: Tensor, gradient: Tensor, objective: Objective, context: Context) -> Tensor:
    """Whether the objective changes by far less or more than the gradient predicts."""

    def change_along(direction: Tensor) -> tuple[Tensor, Tensor]:
        """The step across x, and the change in the objective."""
        ends = [x.add(direction, alpha=side * _RADIUS * context.eps).clamp_(0, 1) for side in (-1, 1)]
        values = [value_of(objective, end, context).double() for end in ends]
        return (ends[1] - ends[0]).double(), values[1] - values[0]

    step, gain = change_along(context.direction(gradient))
    predicted = (gradient * step).sum((1, 2, 3))
    is_wrong = (gain < _TOO_LITTLE * predicted) | (gain > _TOO_MUCH * predicted)

    # A gradient can be right along itself, and miss a branch that matters more.
    noises = [change_along(context.at(number).noise(x, 1).sign()) for number in range(_DIRECTIONS)]
    found = sum(change.square() for _, change in noises)
    expected = sum((gradient * step).square().sum((1, 2, 3)) for step, _ in noises)
    return is_wrong | (found > _TOO_MUCH_AT_RANDOM**2 * expected)
