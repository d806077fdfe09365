"""Auto-PGD: steps that halve by themselves, and a memory of the best point."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from carom.attacks.budget import normalise
from carom.attacks.context import Context
from carom.attacks.estimators.base import State
from carom.attacks.losses import Loss, logit_of, rival_logit
from carom.attacks.part import register
from carom.attacks.rules.base import Move, Update
from carom.attacks.whitebox.margins import lead_of
from carom.engine.query import Objective, Reading, along_rows
from carom.syntax import argument

_PAPER = "Croce and Hein 2020, arXiv 2003.01690"


@register
@dataclass(frozen=True)
class DLR(Loss):
    """The margin, scaled so that the logits' size does not matter: (max other z − z_y)/(z₍₁₎ − z₍₃₎)."""

    paper = _PAPER

    def against(self, logits: Tensor, classes: Tensor) -> Tensor:
        return (rival_logit(logits, classes) - logit_of(logits, classes)) / _spread(logits, 3)


def _spread(logits: Tensor, depth: int) -> Tensor | float:
    """z₍₁₎ minus the mean of z₍₃₎ to z₍depth₎, or 1 if there are too few classes for that."""
    if logits.shape[1] < depth:
        return 1.0
    top = logits.topk(depth).values
    return top[:, 0] - top[:, 2:].mean(1) + 1e-12


def targeted_dlr(rivals: Tensor) -> Objective:
    """(z_t − z_y)/(z₍₁₎ − (z₍₃₎ + z₍₄₎)/2), with one rival t for each row."""
    lead = lead_of(rivals)
    return lambda reading: lead(reading) / _spread(reading.logits, 4)


class Point(NamedTuple):
    x: Tensor
    value: Tensor
    gradient: Tensor

    def where(self, rows: Tensor, other: "Point") -> "Point":
        """This point in the given rows, and the other one elsewhere."""
        return Point(*(choose(rows, ours, theirs) for ours, theirs in zip(self, other, strict=True)))


class Progress(NamedTuple):
    """APGD's state. Each tensor has one row for each image."""

    best: Point
    previous: Tensor
    """Where the last step began."""
    value: Tensor
    """The loss after the last step."""
    size: Tensor
    """η, in units of α."""
    rises: Tensor
    """How often the loss has risen since the last checkpoint."""
    halved: Tensor
    """Whether η was halved at the last checkpoint."""
    checkpoint_value: Tensor
    """The best loss at the last checkpoint."""
    fooled: Tensor
    below: State = None


def choose(rows: Tensor, ours: Tensor, theirs: Tensor) -> Tensor:
    return torch.where(along_rows(rows, ours), ours, theirs)


@cache
def _checkpoints(steps: int) -> dict[int, int]:
    """After which steps to judge the progress, and how many steps each looks back over."""
    gap, shortest, shortening = (max(int(share * steps), 1) for share in (0.22, 0.06, 0.03))
    gaps = {}
    step = gap
    while step < steps:
        gaps[step] = gap
        gap = max(gap - shortening, shortest)
        step += gap
    return gaps


def looks_fooled(reading: Reading) -> Tensor:
    """What the tuned surrogate's logits suggest. Only `context.fools` gives a verdict."""
    predicted = reading.logits.argmax(1)
    return predicted != reading.labels if reading.targets is None else predicted == reading.targets


@register
@dataclass(frozen=True)
class APGD(Update):
    """PGD with momentum, from η = 2ε. Where progress stalls, halve η and go back to the best point. Runs 100 steps."""

    paper = _PAPER
    default_steps = 100
    stops_early = True
    momentum: float = argument(0.25, "weight of the last move", high=1)
    rho: float = argument(0.75, "η is halved unless the loss rose on more than this share of steps", high=1)
    stop: bool = argument(True, "return the first point that fools the model, and not the one with the highest loss")

    def default_alpha(self, eps: float, steps: int) -> float:
        return 2 * eps

    def start(self, origin: Tensor, context: Context) -> Tensor:
        draws = context.draws.at("start")
        if context.norm == "linf":
            noise = draws.uniform("noise", origin.shape[1:], -1, 1)
            noise = noise / noise.abs().amax((1, 2, 3), keepdim=True)
        else:
            noise = context.direction(draws.normal("noise", origin.shape[1:]))
        start = context.project(origin + context.eps * noise)
        return choose(context.fools(origin), origin, start) if self._stops(context) else start

    def _stops(self, context: Context) -> bool:
        """A roll-out may leave the budget, so nothing that it finds is an answer."""
        return self.stop and context.ball is not None

    def step(self, x: Tensor, state: Progress | None, context: Context) -> tuple[Move, Progress]:
        reading, below = self.base.read(x, state and state.below, context)
        here = Point(x, reading.value, reading.gradient)
        progress = self._first(here) if state is None else self._after(here, state)
        gap = _checkpoints(context.steps).get(context.step)
        if gap:
            progress = self._at_checkpoint(progress, gap)
            here = progress.best.where(progress.halved, here)
        if self._stops(context):
            suspects = context if reading.outputs is None else context.among(looks_fooled(reading))
            progress = progress._replace(fooled=progress.fooled | suspects.fools(x))

        stride = context.alpha * progress.size.view(-1, 1, 1, 1)
        goal = context.project(here.x + stride * context.direction(here.gradient))
        if state is not None:
            goal = here.x + (1 - self.momentum) * (goal - here.x) + self.momentum * (here.x - progress.previous)
        gradient = normalise(reading.gradient)
        direction = (goal - x) / (context.alpha or 1)
        return Move(direction, gradient, gradient, done=progress.fooled), progress._replace(
            previous=here.x, below=below
        )

    @staticmethod
    def _first(start: Point) -> Progress:
        zeros = torch.zeros_like(start.value)
        nobody = zeros.bool()
        # As in the authors' code, the first step's loss is compared with 0, and not with the start's.
        return Progress(start, start.x, zeros, zeros + 1, zeros, ~nobody, start.value, nobody)

    @staticmethod
    def _after(here: Point, progress: Progress) -> Progress:
        best = here.where(here.value > progress.best.value, progress.best)
        return progress._replace(best=best, value=here.value, rises=progress.rises + (here.value > progress.value))

    def _at_checkpoint(self, progress: Progress, gap: int) -> Progress:
        oscillates = progress.rises <= self.rho * gap
        stalls = ~progress.halved & (progress.best.value <= progress.checkpoint_value)
        halved = oscillates | stalls
        return progress._replace(
            size=torch.where(halved, progress.size / 2, progress.size),
            rises=torch.zeros_like(progress.rises),
            halved=halved,
            checkpoint_value=progress.best.value,
        )

    def answer(self, x: Tensor, state: Progress, context: Context) -> Tensor:
        """The last point needs no gradient, so it is judged here."""
        if state.fooled.all():
            return x
        standing = context.among(~state.fooled)
        value = standing.read(x, wrt=None).value
        keep = state.fooled | (value > state.best.value)
        if self._stops(context):
            keep |= standing.fools(x)
        return choose(keep, x, state.best.x)
