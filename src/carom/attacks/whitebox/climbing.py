"""The audit's gradient search: short climbs of the margin, repeated only where one came near."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from carom.attacks.budget import masked, normalise
from carom.attacks.context import Context
from carom.attacks.loop import finish
from carom.attacks.rules.base import Move, Rule, accumulate
from carom.attacks.whitebox.apgd import choose
from carom.attacks.whitebox.geometry import nearest_within
from carom.attacks.whitebox.margins import (
    confirmed,
    lead_of,
    leads,
    likeliest_rivals,
    margin,
    random_direction,
    value_of,
)
from carom.attacks.whitebox.signs import is_zero
from carom.attacks.whitebox.stages import Record, move_to
from carom.draws import Indices, to_device
from carom.engine.query import INPUT, Reading, take

Start = Literal["clean", "corner", "detour", "best"]
"""The clean image, a random point on the budget's edge, a few steps on from one, or the record's point."""


class Retry(NamedTuple):
    """One more climb towards the rival that is `rank`-th nearest to winning, if its shortfall is within `reach`."""

    rank: int
    reach: float


class Round(NamedTuple):
    """Retries that run side by side. A step has a fixed cost, which matters when few images are near."""

    steps: int
    start: Start
    retries: tuple[Retry, ...]


class Aim(NamedTuple):
    """Which of a search's images make a climb, and towards which class each. With none, they climb the margin."""

    wanted: NDArray[np.bool_]
    rivals: Tensor | None


_FIRST_STEPS = 10
_RIVALS = 9
_RIVALS_TOGETHER = 3
_RIVAL_STEPS = 5
_DETOUR_STEPS = 3
_ROUNDS = (
    Round(15, "corner", (Retry(0, 0.7), Retry(1, 0.5), Retry(2, 0.4), Retry(3, 0.3))),
    Round(15, "detour", (Retry(0, 0.5), Retry(0, 0.35), Retry(1, 0.35), Retry(0, 0.2), Retry(2, 0.2))),
    Round(20, "detour", (Retry(0, 0.3), Retry(0, 0.15), Retry(1, 0.15), Retry(0, 0.1), Retry(0, 0.05))),
    Round(50, "corner", (Retry(0, 0.12), Retry(0, 0.05), Retry(1, 0.05))),
)
# A random model's noise hides the small differences that more retries would look for.
_ROUNDS_IF_RANDOM = (Round(15, "corner", (Retry(0, 0.6), Retry(1, 0.5))),)
_POLISH_STEPS = 30
_POLISH_STRIDE = 0.5


def most_steps(is_random: bool) -> int:
    """The gradients that one search can take of its guide, with its look at the clean image."""
    rounds = _ROUNDS_IF_RANDOM if is_random else _ROUNDS
    retries = sum((each.steps + _DETOUR_STEPS) * len(each.retries) for each in rounds)
    return 1 + _FIRST_STEPS + _RIVALS * _RIVAL_STEPS + retries + (_POLISH_STEPS if is_random else 0)


@dataclass(frozen=True)
class Guide:
    """A way to ask for gradients, and the name of the stage that follows them."""

    stage: str
    asking: Callable[[Context], Context]
    exact: bool = True
    """Whether its logits are the model's own at x. If not, each step also asks the model."""
    momentum: float = 0.5
    reach: float = 1.0
    """Widens every retry's reach, for a guide whose first climbs say less of what later ones will find."""
    jump: Callable[[Tensor, Context], Tensor] | None = None
    """In place of a step: the best point for a given gradient."""
    estimate: Callable[[Tensor, Context], Tensor] | None = None
    """In place of the model's gradient at a point."""


class Height(NamedTuple):
    """A climb's state."""

    x: Tensor
    """The highest point so far."""
    value: Tensor
    leads: Tensor
    """The highest lead that each class has had."""
    done: Tensor
    """The row fools the model, or has no gradient to follow."""
    momentum: Tensor | None = None


@dataclass(frozen=True)
class Climb(Rule):
    """Steps with momentum, whose size falls from `stride`·ε to 0 on a cosine. The last step only looks."""

    guide: Guide
    stride: float = 2.0

    def step(self, x: Tensor, state: Height | None, context: Context) -> tuple[Move, Height]:
        guide = self.guide
        is_last = context.step == context.steps - 1
        looks_only = guide.exact and (is_last or guide.estimate)
        reading = guide.asking(context).read(x, wrt=None if looks_only else INPUT)
        height = self._after(x, reading, state, context)
        if is_last:
            return move_to(x, x, context), height
        gradient = guide.estimate(x, context) if guide.estimate else reading.gradient
        momentum = accumulate(height.momentum, guide.momentum, normalise(masked(gradient, context.mask)))
        done = height.done | is_zero(momentum)
        move = move_to(self._next(x, momentum, context), x, context, done)
        return move, height._replace(momentum=momentum, done=done)

    def _next(self, x: Tensor, momentum: Tensor, context: Context) -> Tensor:
        assert context.ball is not None
        if self.guide.jump:
            return self.guide.jump(momentum, context)
        size = self.stride * context.eps * (1 + math.cos(math.pi * context.step / (context.steps - 1))) / 2
        return nearest_within(context.ball, x.add(context.direction(momentum), alpha=size))

    def _after(self, x: Tensor, reading: Reading, state: Height | None, context: Context) -> Height:
        here = Height(x, reading.value, leads(reading), x.new_zeros(len(x), dtype=torch.bool))
        if not context.judge.random:
            margins = here.leads.amax(1) if self.guide.exact else value_of(margin, x, context)
            here = here._replace(done=confirmed(x, margins, context))
        if state is None:
            return here
        # On a random model the highest value may be luck, so the last point counts.
        higher = ((here.value > state.value) | here.done | context.judge.random) & ~state.done
        highest_leads = here.leads if context.judge.random else state.leads.maximum(here.leads)
        return state._replace(
            x=choose(higher, x, state.x),
            value=here.value.where(higher, state.value),
            leads=choose(state.done, state.leads, highest_leads),
            done=state.done | here.done,
        )


class Search:
    """All the climbs of one guide, on some of a record's images.

    A rival's shortfall is the margin that it still lacks, divided by the margin that it has gained since the clean
    image. It has no unit, and depends on no other image. Climbs from other starts seldom gain more than a quarter
    as much again, so the effort goes to small shortfalls.
    """

    def __init__(self, record: Record, guide: Guide, rows: Indices, effort: int) -> None:
        self._record = record
        self._guide = guide
        self._rows = rows
        self._effort = effort
        self._climbs = 0
        context = guide.asking(record.context.take(rows).at(guide.stage))
        # A stand-in's logits exist only in a pass that takes its gradient.
        clean = context.read(context.clean, margin, wrt=None if guide.exact else INPUT)
        self._rivals = likeliest_rivals(clean, _RIVALS)
        self._clean_leads = leads(clean)
        self._best_leads = self._clean_leads.clone()

    def run(self) -> None:
        is_random = self._record.context.judge.random
        everyone = np.ones(len(self._rows), dtype=np.bool_)
        self._climb([Aim(everyone, None)], _FIRST_STEPS, "corner")
        for some in self._rivals.T.split(_RIVALS_TOGETHER):
            self._climb([Aim(everyone, rivals) for rivals in some], _RIVAL_STEPS, "clean")
        for each in _ROUNDS_IF_RANDOM if is_random else _ROUNDS:
            self._climb(self._aims(each.retries), each.steps, each.start)
        if is_random:
            self._climb([Aim(everyone, None)], _POLISH_STEPS, "best")

    def _aims(self, retries: Sequence[Retry]) -> list[Aim]:
        gains = self._best_leads - self._clean_leads
        shortfalls, rivals = torch.where(gains > 0, -self._best_leads / gains, math.inf).sort(dim=1, stable=True)
        return [
            Aim((shortfalls[:, rank] < reach * self._guide.reach).cpu().numpy(), rivals[:, rank])
            for rank, reach in retries
            if rank < self._rivals.shape[1]
        ]

    def _climb(self, aims: Sequence[Aim], steps: int, start: Start) -> None:
        """One walk, in which an image has a row for each aim that wants it."""
        record = self._record
        self._climbs += 1  # Also for a climb that nobody needs, so that no image's draws depend on the others.
        numbers, chosen = np.nonzero(np.stack([aim.wanted for aim in aims]) & record.stands[self._rows])
        if not len(chosen):
            return
        rows = self._rows[chosen]
        context = record.context.take(rows).at(self._guide.stage, self._climbs)
        context = replace(context, draws=context.draws.each(numbers))
        rivals = [aim.rivals[chosen[numbers == n]] for n, aim in enumerate(aims) if aim.rivals is not None]
        objective = lead_of(torch.cat(rivals)) if rivals else margin
        rule = Climb(self._guide, _POLISH_STRIDE) if start == "best" else Climb(self._guide)
        origin = self._origin(start, rows, context.at("start"))
        height = finish(rule, origin, steps * self._effort, context.raising(objective)).state

        for number in range(len(aims)):
            own = np.flatnonzero((numbers == number) & record.stands[rows])
            if len(own):
                index = to_device(chosen[own], origin.device)
                self._best_leads[index] = self._best_leads[index].maximum(take(height.leads, own))
                record.offer(self._guide.stage, rows[own], take(height.x, own))

    def _origin(self, start: Start, rows: Indices, context: Context) -> Tensor:
        clean = context.clean
        if start == "clean":
            return clean
        if start == "best":
            return take(self._record.points, rows)
        corner = context.project(clean + context.eps * context.direction(context.noise(clean, 1)))
        if start == "corner":
            return corner
        # Random pixels all give much the same logits. A random direction among the logits leads somewhere else.
        objective = random_direction(self._clean_leads.shape[1], context)
        return finish(Climb(self._guide), corner, _DETOUR_STEPS, context.raising(objective)).state.x
