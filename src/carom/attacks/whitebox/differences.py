"""A gradient from scores alone, by differences along random directions."""

import math

from torch import Tensor
from torch.nn.functional import interpolate

from carom.attacks.context import Context
from carom.attacks.estimators.base import State, average
from carom.draws import Indices

_DIRECTIONS = 16
_CELLS = 16  # Along a side. The fewer values there are to estimate, the fewer directions it takes.


def estimated_gradient(x: Tensor, context: Context) -> Tensor:
    """Up to a factor, the gradient of the context's objective, as averaged over changes of ±ε."""
    return average(_along_one_direction, _DIRECTIONS, x, None, context)[0]


def _along_one_direction(x: Tensor, _: Indices, state: State, context: Context) -> tuple[Tensor, State]:
    channels, height, width = x.shape[1:]
    cell = math.ceil(max(height, width) / _CELLS)
    grid = (channels, math.ceil(height / cell), math.ceil(width / cell))
    direction = interpolate(context.draws.uniform("direction", grid, -1, 1).sign(), (height, width))
    behind, ahead = (context.read((x + side * context.eps * direction).clamp_(0, 1), wrt=None) for side in (-1, 1))
    return (ahead.value - behind.value).nan_to_num(0, 0, 0).view(-1, 1, 1, 1) * direction, state
