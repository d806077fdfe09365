"""The protocol of gradient estimators, and the plain one that they all end in."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.copies import Drawn
from carom.attacks.part import Part
from carom.attacks.views.base import View
from carom.draws import Indices
from carom.engine.query import INPUT, Reading

State = Any
"""Any value that is never changed in place, so that keeping a reference forks it. None is fresh state."""


@dataclass(frozen=True)
class Plain:
    """The mean gradient over all the copies that a chain of views makes."""

    views: tuple[View, ...] = ()

    def cost(self, step: int, steps: int) -> int:
        return math.prod(view.copies for view in self.views)

    def viewing(self, context: Context) -> Context:
        """The context with these views added, drawn as they are for this step's gradient."""
        drawn = [Drawn(view, context.draws.at("view")) for view in self.views]
        return replace(context, views=(*context.views, *drawn))

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return self.viewing(context).gradient(x), None

    def read(self, x: Tensor, state: State, context: Context) -> tuple[Reading, State]:
        return self.viewing(context).read(x), None


@dataclass(frozen=True)
class Estimator(Part):
    """Asks its base for gradients at points of its choice, and combines them.

    Subclasses give `estimate`. One that only changes what is raised gives `objective` instead.
    """

    needs_logits: ClassVar[bool] = False
    """Whether its `objective` reads the logits. If not, each pass stops at its layer."""
    uses_loss: ClassVar[bool] = True
    """Whether the attack's loss still plays a role beside it."""

    base: "Estimator | Plain" = field(default=Plain(), kw_only=True, repr=False)

    @property
    def has_objective(self) -> bool:
        return type(self).objective is not Estimator.objective

    def objective(self, reading: Reading, prepared: Any) -> Tensor:
        """One number for each row, to raise in place of the loss. `prepared` is what `prepare` gave for those rows."""
        raise NotImplementedError

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        """The gradient to follow at x, and the next state."""
        return self.base.estimate(x, state, context.pursuing(self))

    def read(self, x: Tensor, state: State, context: Context) -> tuple[Reading, State]:
        """The estimate, for a rule that also needs the value at x. That takes one more forward pass."""
        if type(self).estimate is Estimator.estimate:
            return self.base.read(x, state, context.pursuing(self))
        gradient, state = self.estimate(x, state, context)
        return replace(context.read(x, wrt=None), gradients={INPUT: gradient}), state

    def viewing(self, context: Context) -> Context:
        return self.base.viewing(context)

    def cost(self, step: int, steps: int) -> int:
        """Gradients per image at this step."""
        return self.base.cost(step, steps)


Sample = Callable[[Tensor, Indices, State, Context], tuple[Tensor, State]]


def average(sample: Sample, count: int, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
    """The mean of `count` samples, each with its own draws and state.

    `sample(x, numbers, state, context)` gets x stacked often enough to fill a chunk, and each row's sample number.
    """
    together = max(1, context.engine.planned_chunk // len(x))
    total = torch.zeros_like(x)
    states = []
    for group, first in enumerate(range(0, count, together)):
        numbers = np.arange(first, min(first + together, count))
        stack = x.repeat(len(numbers), 1, 1, 1)
        before = state[group] if state else None
        gradient, after = sample(stack, numbers.repeat(len(x)), before, context.stacked(numbers))
        total += gradient.unflatten(0, (len(numbers), len(x))).sum(0)
        states.append(after)
    return total / count, tuple(states)
