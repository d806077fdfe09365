"""Whether an image fools the model: the verdict of the user's own module, on the image as it will be handed over."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from carom.draws import Draws, Indices, lending
from carom.engine.engine import Engine
from carom.engine.reference import Reference
from carom.sites.members import has_random_defence

DRAWS = 15
"""How often a random model is asked."""


class Judge:
    """`deliver(x, images)` turns iterates into what the caller gets for those images: rounded to 8 bits, in a run."""

    def __init__(self, reference: Reference, engine: Engine, deliver: Callable[[Tensor, Indices], Tensor]) -> None:
        self.random = reference.random or has_random_defence(reference.model)
        self._reference = reference
        self._engine = engine
        self._deliver = deliver

    def success(self, x: Tensor, images: Indices, draws: Draws) -> Tensor:
        """For each row, the share of fresh draws on which it is misclassified, or is given its target."""
        engine = self._engine
        delivered = self._deliver(x, images)
        goal = (engine.labels if engine.targets is None else engine.targets).cpu()[images]
        count = DRAWS if self.random else 1
        successes = torch.zeros(len(x))
        for number in range(count):
            fresh = draws.at("verdict", number)
            with lending(fresh):
                best, predicted = self._reference.logits(delivered, int(fresh.keys[0])).max(1)
            reached = (predicted == goal) & (best > -torch.inf)  # A row of −inf abstains.
            # An abstention is not the label, so it counts. NaN is no answer at all, so it does not.
            successes += (~reached if engine.targets is None else reached) & ~best.isnan()
        np.add.at(engine.ledger.forwards, images, count)
        return (successes / count).to(x.device)
