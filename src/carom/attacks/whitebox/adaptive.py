"""Gradients of models that draw at random, or that hide their gradient."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.estimators.base import Estimator, State
from carom.attacks.part import INSIDE, count, register
from carom.attacks.views.base import Copies, View
from carom.engine.query import Reading
from carom.syntax import argument

_PAPER = "Athalye et al. 2018, arXiv 1802.00420"


@register
@dataclass(frozen=True)
class EOT(View):
    """Expectation over transformation: average the gradient over n draws of a random model."""

    paper = _PAPER
    stage = 100
    keeps_positions = True
    n: int = count(20, "draws")

    def __call__(self, x: Tensor, copies: Copies) -> Tensor:
        return x


@register
@dataclass(frozen=True)
class BPDA(Estimator):
    """Run the model as it is, and differentiate stand-ins for its rounding, saturation, ripples and NumPy steps."""

    paper = _PAPER
    stage = INSIDE - 1
    runs_untuned = True
    through: Literal["steps", "detach", "preprocessing"] = argument(
        "steps",
        "detach also ignores detach and no_grad; preprocessing takes all before the first layer as the identity",
    )

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return self.base.estimate(x, state, context.unmasked(self.through))

    def read(self, x: Tensor, state: State, context: Context) -> tuple[Reading, State]:
        return self.base.read(x, state, context.unmasked(self.through))

    def viewing(self, context: Context) -> Context:
        return self.base.viewing(context.unmasked(self.through))
