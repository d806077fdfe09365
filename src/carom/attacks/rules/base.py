"""The protocol of update rules."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from torch import Tensor

from carom.attacks.budget import masked, normalise
from carom.attacks.context import Context
from carom.attacks.estimators.base import Estimator, Plain, State
from carom.attacks.part import Part


class Move(NamedTuple):
    """The outcome of one step."""

    direction: Tensor
    """In units of α."""
    gradient: Tensor
    """Normalised, and before momentum. LFF collects it."""
    momentum: Tensor
    restart: bool = False
    """Whether to return to the starting point before moving."""
    done: Tensor | None = None
    """True for each row that needs no more work. It stays at the x that this step was given."""


@dataclass(frozen=True)
class Rule(Part):
    """Decides each move. State is any value that is never changed in place, and None when fresh."""

    single_step: ClassVar[bool] = False
    """Whether it takes one step, whatever `steps` says."""
    stands_alone: ClassVar[bool] = False
    """Whether it runs whole walks with losses of its own, so that no wrapper or loss can join it."""

    def start(self, origin: Tensor, context: Context) -> Tensor:
        return origin

    def answer(self, x: Tensor, state: State, context: Context) -> Tensor:
        """The point to return, given where the walk ended."""
        return x

    def step(self, x: Tensor, state: State, context: Context) -> tuple[Move, State]:
        raise NotImplementedError

    def cost(self, step: int, steps: int) -> int:
        """Gradients per image at this step."""
        raise NotImplementedError


@dataclass(frozen=True)
class Update(Rule):
    """A rule that takes one gradient estimate a step. Subclasses give `update`."""

    base: Estimator | Plain = field(default=Plain(), kw_only=True, repr=False)

    def look_ahead(self, state: State, context: Context) -> Tensor | None:
        """How far in front of x to take the gradient."""
        return None

    def update(self, gradient: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        """Turn the normalised gradient into a direction in units of α, and the next state."""
        raise NotImplementedError

    def move(self, estimate: Tensor, state: State, context: Context) -> tuple[Move, State]:
        """Override this for the raw gradient, or to report a momentum."""
        gradient = normalise(estimate)
        direction, state = self.update(gradient, state, context)
        return Move(direction, gradient, gradient), state

    def step(self, x: Tensor, state: State, context: Context) -> tuple[Move, State]:
        own, below = state or (None, None)
        ahead = self.look_ahead(own, context)
        if ahead is not None:
            x = x + ahead
            context = replace(context, look_ahead=ahead)
        estimate, below = self.base.estimate(x, below, context)
        move, own = self.move(masked(estimate, context.mask), own, context)
        return move, (own, below)

    def cost(self, step: int, steps: int) -> int:
        return self.base.cost(step, steps)


@dataclass(frozen=True)
class Wrapper(Rule):
    """A rule around another rule. Wrappers nest from left to right in a name."""

    base: Rule = field(default=Update(), kw_only=True, repr=False)

    def start(self, origin: Tensor, context: Context) -> Tensor:
        return self.base.start(origin, context)


def accumulate(momentum: Tensor | None, decay: float, gradient: Tensor) -> Tensor:
    """decay·momentum + gradient, where a fresh momentum is 0."""
    return gradient if momentum is None else gradient.add(momentum, alpha=decay)
