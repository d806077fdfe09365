"""Gradients of models that draw at random, or that hide their gradient."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.estimators.base import Estimator, State
from carom.attacks.part import INSIDE, count, register
from carom.engine.query import Reading
from carom.syntax import argument

_PAPER = "Athalye et al. 2018, arXiv 1802.00420"


@dataclass(frozen=True)
class _Asking(Estimator):
    """An estimator that only changes how its base asks the engine."""

    stage = INSIDE - 1

    def asking(self, context: Context) -> Context:
        raise NotImplementedError

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return self.base.estimate(x, state, self.asking(context))

    def read(self, x: Tensor, state: State, context: Context) -> tuple[Reading, State]:
        return self.base.read(x, state, self.asking(context))


@register
@dataclass(frozen=True)
class EOT(_Asking):
    """Expectation over transformation: average the gradient over n calls of a random model."""

    paper = _PAPER
    n: int = count(20, "calls")

    def cost(self, step: int, steps: int) -> int:
        return self.n * self.base.cost(step, steps)

    def asking(self, context: Context) -> Context:
        return context.repeated(self.n)


@register
@dataclass(frozen=True)
class BPDA(_Asking):
    """Run the model as it is, and differentiate stand-ins for its rounding, saturation, ripples and NumPy steps."""

    paper = _PAPER
    runs_untuned = True
    through: Literal["steps", "detach", "preprocessing"] = argument(
        "steps",
        "detach also ignores detach and no_grad; preprocessing takes all before the first layer as the identity",
    )

    def asking(self, context: Context) -> Context:
        return context.unmasked(self.through)
