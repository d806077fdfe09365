"""A longer walk at the same step size, as a part, so that a name can ask for it."""

from dataclasses import dataclass

from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.estimators.base import State
from carom.attacks.part import count, register
from carom.attacks.rules.base import Move, Wrapper


@register
@dataclass(frozen=True)
class Repeat(Wrapper):
    """The whole attack takes n·T steps, with the α that it has for T."""

    n: int = count(2, "multiple of the steps")

    def step(self, x: Tensor, state: State, context: Context) -> tuple[Move, State]:
        return self.base.step(x, state, context)

    def answer(self, x: Tensor, state: State, context: Context) -> Tensor:
        return self.base.answer(x, state, context)

    def cost(self, step: int, steps: int) -> int:
        return self.base.cost(step, steps)
