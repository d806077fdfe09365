"""A direct attack for the images on which an attack made for transfer does not even fool its surrogate."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.direct import directly, logits_at, where_rows
from carom.attacks.estimators.base import State
from carom.attacks.part import register
from carom.attacks.rules.base import Move, Wrapper
from carom.draws import to_device
from carom.syntax import argument


class Progress(NamedTuple):
    """Where each row stands."""

    base: State
    """The base's own state."""
    rescued: Tensor
    """The rows that have left the base."""
    has_fooled: Tensor
    fooling: Tensor
    """The latest point that was seen to fool the surrogate, for the rows that have one."""


@register
@dataclass(frozen=True)
class Rescue(Wrapper):
    """Late in the walk, an image that does not fool the surrogate spends its gradients on plain steps up the margin."""

    after: float = argument(0.7, "share of the steps that is left to the base", high=1)
    size: float = argument(0.3, "first plain step, as a multiple of ε; it falls to 0 on a cosine")

    def cost(self, step: int, steps: int) -> int:
        return self.base.cost(step, steps)

    def step(self, x: Tensor, state: State, context: Context) -> tuple[Move, State]:
        nobody = torch.zeros(len(x), dtype=torch.bool, device=x.device)
        progress = state or Progress(None, nobody, nobody, x)
        if context.step < self._first_step(context) or not context.alpha:
            move, below = self.base.step(x, progress.base, context)
            return move, progress._replace(base=below)

        progress = _judged(x, progress, context)
        staying = context.among(~progress.rescued)
        leaving = context.among(progress.rescued)
        still = torch.zeros_like(x)
        move = Move(still, still, still)
        if staying.has_work:
            move, below = self.base.step(x, progress.base, staying)
            progress = progress._replace(base=below)
        if leaving.has_work:
            direction = (self._climb(x, leaving) - x) / context.alpha
            done = None if move.done is None else move.done & ~progress.rescued
            move = move._replace(direction=where_rows(progress.rescued, direction, move.direction), done=done)
        return move, progress

    def answer(self, x: Tensor, state: State, context: Context) -> Tensor:
        """The base's answer or, if that does not fool the surrogate, the latest point that did."""
        last = x
        if not state.rescued.all():
            last = where_rows(state.rescued, x, self.base.answer(x, state.base, context))
        progress = _judged(last, state, context)
        context.report("rescued", state.rescued.tolist())
        return where_rows(progress.has_fooled, progress.fooling, last)

    def _first_step(self, context: Context) -> int:
        return round(self.after * context.steps)

    def _climb(self, x: Tensor, context: Context) -> Tensor:
        """One plain step for each gradient that the base would have taken."""
        first = self._first_step(context)
        gradients = self.cost(context.step, context.steps)
        for number in range(gradients):
            elapsed = (context.step - first + number / gradients) / (context.steps - first)
            size = self.size * context.eps * (1 + math.cos(math.pi * elapsed)) / 2
            gradient = directly(context.at("rescue", number)).gradient(x)
            x = context.project(x + size * context.direction(gradient))
        return x


def _judged(x: Tensor, progress: Progress, context: Context) -> Progress:
    """The engine's copy decides, since the user's module may be far slower."""
    predicted = logits_at(x, context).argmax(1)
    fools = predicted != context.labels if context.targets is None else predicted == context.targets
    resists = ~fools
    if context.active is not None:  # The engine skipped the rows that the base is done with.
        active = to_device(context.active, x.device)
        fools = fools & active
        resists = resists & active
    return progress._replace(
        rescued=progress.rescued | resists,
        has_fooled=progress.has_fooled | fools,
        fooling=where_rows(fools, x, progress.fooling),
    )
