"""Wrappers that warm up the base's state, then return to the clean image."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.estimators.base import State
from carom.attacks.loop import finish, walk_cost
from carom.attacks.part import count, register
from carom.attacks.rules.base import Move, Wrapper
from carom.attacks.views.basic import DI, Mask
from carom.errors import CaromError
from carom.syntax import argument


@register
@dataclass(frozen=True)
class NGI(Wrapper):
    """K base steps, back to x₀ with the base's state kept, then x ← x + αd₁ + αd₂ from a clean and a masked branch."""

    paper = "Guo et al. 2024, arXiv 2408.05745"
    k: int | None = argument(None, "warm-up steps; half of the steps if none")
    p: float = argument(0.9, "chance that the mask keeps a pixel", high=1)
    branches: Literal["clean+mask", "clean+clean", "clean+di", "clean", "mask"] = argument(
        "clean+mask", "clean+mask, clean+clean, clean+di, or clean or mask alone with a step of 2α"
    )
    mask: Literal["pixel", "element"] = argument("pixel", "one draw for each pixel, or for each element")
    listing: bool = argument(False, "follow Algorithm 1: branch from the first step, and reset after step K's gradient")

    @property
    def moves_pixels(self) -> bool:
        return self.branches == "clean+di"

    def _warm_up(self, steps: int) -> int:
        k = steps // 2 if self.k is None else self.k
        if k >= steps:
            raise CaromError(f"NGI(k={k}) has only {steps} steps, so none is left after the warm-up. Lower k.")
        return k

    def _branch(self, number: int, name: str, context: Context) -> Context:
        context = context.at("branch", number)
        if name == "clean":
            return context
        return context.through(Mask(self.p, self.mask) if name == "mask" else DI(p=1.0))

    def cost(self, step: int, steps: int) -> int:
        single = step < self._warm_up(steps) and not self.listing
        return self.base.cost(step, steps) * (1 if single else len(self.branches.split("+")))

    def step(self, x: Tensor, state: State, context: Context) -> tuple[Move, State]:
        k = self._warm_up(context.steps)
        names = self.branches.split("+")
        states = state or (None,) * len(names)
        if context.step < k and not self.listing:
            move, shared = self.base.step(x, states[0], context)
            if context.step == k - 1:
                move = move._replace(direction=torch.zeros_like(x), restart=True)
            return move, (shared,) * len(names)
        branches = [self._branch(number, name, context) for number, name in enumerate(names)]
        moves, states = zip(*map(self.base.step, [x] * len(names), states, branches), strict=True)
        # A single branch is both the first and the last, which doubles its step.
        first = moves[0]
        last = moves[-1]
        restart = first.restart or (self.listing and context.step == k)
        gradient = (first.gradient + last.gradient) / 2
        momentum = (first.momentum + last.momentum) / 2
        return Move(first.direction + last.direction, gradient, momentum, restart), states


@register
@dataclass(frozen=True)
class GI(Wrapper):
    """Extra warm-up rounds with a larger step, then back to x₀ with the base's state kept, for all T steps."""

    paper = "Wang et al. 2022, Boosting the Transferability of Adversarial Attacks with Global Momentum Initialization"
    rounds: int = count(5, "warm-up steps, on top of T", low=0)
    scale: float = argument(10.0, "their size, as a multiple of α")

    def cost(self, step: int, steps: int) -> int:
        planned = self.rounds + steps
        return self.base.cost(self.rounds + step, planned) + (0 if step else walk_cost(self.base, self.rounds, planned))

    def step(self, x: Tensor, state: State, context: Context) -> tuple[Move, State]:
        planned = self.rounds + context.steps
        if context.step == 0:
            warm_up = replace(context.at("warm-up"), alpha=self.scale * context.alpha)
            state = finish(self.base, x, self.rounds, warm_up, planned).state
        return self.base.step(x, state, replace(context, step=self.rounds + context.step, steps=planned))
