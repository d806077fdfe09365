"""What the attacks on a layer's features share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.estimators.base import Estimator, State
from carom.attacks.part import INSIDE, LAYER
from carom.engine.query import Reading
from carom.sites.site import Site
from carom.syntax import argument


@dataclass(frozen=True)
class AtLayer(Estimator):
    """An objective on a layer's features, which follows the views wherever they move the pixels.

    Subclasses give a `prepare` that returns something for each site, and a `score`. The sites' scores add up, so an
    ensemble's members need not be alike, and need not all run.
    """

    stage = INSIDE
    tied_to_positions = True
    uses_loss = False
    layer: str = argument("40%", LAYER)

    def score(self, reading: Reading, site: Site, prepared: Any) -> Tensor:
        """One number for each row, to raise. `prepared` is what `prepare` gave for this site."""
        raise NotImplementedError

    def objective(self, reading: Reading, prepared: dict[Site, Any]) -> Tensor:
        scores = [self.score(reading, site, own) for site, own in prepared.items() if site in reading.by_site]
        return torch.stack(scores).sum(0)

    def asking(self, context: Context) -> Context:
        """The context that the base gets."""
        return context.pursuing(self)

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return self.base.estimate(x, state, self.asking(context))

    def read(self, x: Tensor, state: State, context: Context) -> tuple[Reading, State]:
        return self.base.read(x, state, self.asking(context))
