"""Attacks that are a sequence of walks, each on the images that the earlier ones left standing."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.estimators.base import State
from carom.attacks.loop import solve
from carom.attacks.rules.base import Move, Rule
from carom.attacks.whitebox.margins import margin, value_of
from carom.draws import Indices, to_device
from carom.engine.query import take
from carom.errors import CaromError

CLEAN = "clean"
"""The stage of an image that the model gets wrong without any attack."""

_COMPARED_DRAWS = 16


def move_to(goal: Tensor, x: Tensor, context: Context, done: Tensor | None = None) -> Move:
    """The move of a rule that works out its next point itself."""
    direction = (goal - x) / (context.alpha or 1)
    return Move(direction, direction, direction, done=done)


class Record:
    """Each image's worst point so far, and whether it still stands.

    A random model can be wrong more or less often. If `thorough`, an image stands until every draw is wrong.
    """

    def __init__(self, context: Context, thorough: bool = False) -> None:
        self.context = context
        self.points = context.clean
        self.margins = self.points.new_full((len(self.points),), -math.inf)
        self.stands = np.ones(len(self.points), dtype=np.bool_)
        self.stages = np.full(len(self.points), CLEAN, dtype=object)
        """The stage that found each point."""
        self._thorough = thorough and context.judge.random
        self._offers = np.zeros(len(self.points), dtype=np.int64)
        self.offer(CLEAN, self.standing(), context.clean)
        self.clean_margins = self.margins.clone()

    def standing(self, among: Indices | None = None) -> Indices:
        return np.flatnonzero(self.stands) if among is None else among[self.stands[among]]

    def offer(self, stage: str, rows: Indices, x: Tensor) -> None:
        """Keep each point that breaks its image, or comes nearer to it than any before."""
        context = self.context.take(rows).at("offer")
        context = replace(context, draws=context.draws.each(self._offers[rows]))
        self._offers[rows] += 1
        averaged = context.repeated(_COMPARED_DRAWS) if context.judge.random else context
        margins = value_of(margin, x, averaged)
        if self._thorough:
            always = context.among(~(margins < 0)).success(x) == 1
            broken = context.at("again").among(always).success(x) == 1
        else:
            broken = context.fools(x)
        index = to_device(rows, x.device)
        kept = broken | (margins > self.margins[index])
        self.points[index[kept]] = x[kept]
        self.margins[index[kept]] = margins[kept]
        self.stages[rows[kept.cpu().numpy()]] = stage
        self.stands[rows] = ~broken.cpu().numpy()

    def attempt(self, stage: str, rule: Rule, steps: int, rows: Indices, context: Context) -> None:
        """Walk from the clean images of these rows, in the context that belongs to them, and offer the answer."""
        context = context.at(stage)
        alpha = rule.default_alpha(context.eps, steps)
        answer = solve(rule, context.clean, steps, context if alpha is None else replace(context, alpha=alpha))
        self.offer(stage, rows, answer)

    def close(self) -> Tensor:
        """Report the verdicts, and return the points. A random model is judged on draws that chose nothing."""
        context = self.context.at("verdict")
        broken = ~self.stands
        if context.judge.random:
            broken = context.fools(self.points).cpu().numpy()
            self.stages[context.at("clean").fools(context.clean).cpu().numpy()] = CLEAN
        context.report("broken", broken.tolist())
        context.report("stage", [stage if broken[row] else None for row, stage in enumerate(self.stages)])
        context.engine.ledger.excuse(take(context.images, np.flatnonzero(broken)))
        return self.points


@dataclass(frozen=True)
class Staged(Rule):
    """A rule whose first step runs whole walks. Subclasses give `run`, and a `cost` that covers them all."""

    stops_early = True
    stands_alone = True

    def run(self, context: Context) -> Tensor:
        raise NotImplementedError

    def step(self, x: Tensor, state: State, context: Context) -> tuple[Move, State]:
        if context.targets is not None:
            raise CaromError(f"{self.name} seeks any wrong class, so it takes no targets. For those, use APGD.")
        done = torch.ones(len(x), dtype=torch.bool, device=x.device)
        return move_to(x, x, context, done), self.run(context)

    def answer(self, x: Tensor, state: State, context: Context) -> Tensor:
        return state
