"""Attacks that weigh a layer's features by their importance for the class, and suppress them."""

from dataclasses import dataclass

from torch import Tensor

from carom.attacks.budget import unit
from carom.attacks.context import Context
from carom.attacks.estimators.base import Estimator
from carom.attacks.losses import class_logit
from carom.attacks.part import INSIDE, LAYER, count, register
from carom.attacks.views.basic import Mask
from carom.engine.query import Reading
from carom.syntax import argument


@register
@dataclass(frozen=True)
class FIA(Estimator):
    """Suppress the features that matter for the label: lower ⟨w, F(x)⟩, with w the mean ∇z_y at F over random masks."""

    paper = "Wang et al. 2021, arXiv 2107.14185"
    stage = INSIDE
    tied_to_positions = True
    uses_loss = False
    layer: str = argument("40%", LAYER)
    n: int = count(30, "masks")
    p: float = argument(0.7, "chance that a mask keeps a value", high=1)

    def set_up_cost(self, steps: int) -> int:
        return self.n

    def prepare(self, clean: Tensor, context: Context) -> Tensor:
        masked = context.through(Mask(self.p, "element", self.n))
        return unit(masked.read(clean, objective=class_logit, wrt=self.layer).gradient, "l2")

    def objective(self, reading: Reading, importance: Tensor) -> Tensor:
        return -(reading.features[self.layer] * importance).flatten(1).sum(1)
