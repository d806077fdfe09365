"""Rules for combining the members of an ensemble."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations

import torch
from torch import Tensor

from carom.attacks.budget import Ball, normalise, unit
from carom.attacks.context import Context
from carom.attacks.estimators.base import Estimator, State
from carom.attacks.loop import finish
from carom.attacks.part import count, register
from carom.attacks.rules.base import Move, Rule, accumulate
from carom.errors import CaromError
from carom.syntax import argument


@dataclass(frozen=True)
class _ByMember(Estimator):
    """An estimator that asks an ensemble's members one at a time."""

    stage = 70

    def __post_init__(self) -> None:
        super().__post_init__()
        inner = self.base
        while isinstance(inner, Estimator):
            if isinstance(inner, _ByMember):
                raise CaromError(f"{self.name} and {inner.name} each combine the members in their own way. Keep one.")
            inner = inner.base

    def prepare(self, clean: Tensor, context: Context) -> None:
        if len(context.members) < 2:
            raise CaromError(f"{self.name} combines the members of an ensemble. Give several surrogates.")
        if not all(context.members):
            raise CaromError(f"{self.name} asks every member, even one of weight 0. Take that one out of the ensemble.")


@dataclass(frozen=True)
class _Visits(Rule):
    """An inner walk, which adds up what it meets: m ← m + term(x), then x ← x + α·heading(m)."""

    term: Callable[[Tensor, Context], Tensor]
    heading: Callable[[Tensor], Tensor]
    carried: Tensor | None = None
    """The m to start from."""

    def step(self, x: Tensor, state: State, context: Context) -> tuple[Move, State]:
        term = self.term(x, context)
        momentum = accumulate(self.carried if state is None else state, 1, term)
        return Move(self.heading(momentum), term, momentum), momentum


def _bounded(x: Tensor, context: Context) -> Context:
    """The context for an inner walk. Roll-outs and neighbours have no ball, so there it keeps within ε of x."""
    return replace(context.at("visits"), ball=context.ball or Ball(x, context.eps, context.norm, context.mask))


def _at_step_of(outer: Context, inner: Context) -> Context:
    """Parts that follow a schedule must see the attack's step, and not the visit's."""
    return replace(inner, step=outer.step, steps=outer.steps)


@register
@dataclass(frozen=True)
class SVRE(_ByMember):
    """The momentum of an inner MI walk along gₖ(x̃) − gₖ(x) + ḡ(x), with the member k drawn at each visit."""

    paper = "Xiong et al. 2022, arXiv 2111.10752"
    rounds: int = count(4, "visits, as a multiple of the number of members")

    def cost(self, step: int, steps: int) -> int:
        return (2 + self.rounds) * self.base.cost(step, steps)

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        size = len(context.members)
        joint, next_state = self.base.estimate(x, state, context)
        at_x = torch.stack([self.base.estimate(x, state, context.member(number))[0] for number in range(size)])
        rows = torch.arange(len(x), device=x.device)

        def corrected(point: Tensor, visit: Context) -> Tensor:
            drawn = visit.draws.integers("member", size)
            gradient, _ = self.base.estimate(point, state, _at_step_of(context, visit).member(drawn))
            return normalise(gradient - at_x[drawn, rows] + joint)

        end = finish(_Visits(corrected, context.direction), x, self.rounds * size, _bounded(x, context))
        return end.state, next_state


@register
@dataclass(frozen=True)
class CWA(_ByMember):
    """Step back along ḡ, then follow each member in turn with a lasting momentum. The way from x is the gradient."""

    paper = "Chen et al. 2024, arXiv 2303.09105"
    back: float = argument(1 / 15, "the step back, as a multiple of ε")
    length: float = argument(250.0, "L2 length of a member's step, on [0,1] pixels", low=1e-6)

    def default_alpha(self, eps: float, steps: int) -> float:
        return eps / min(steps, 5)

    def cost(self, step: int, steps: int) -> int:
        return 2 * self.base.cost(step, steps)

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        momentum, below = state or (None, None)
        joint, next_below = self.base.estimate(x, below, context)
        inner = replace(_bounded(x, context), alpha=self.length / math.sqrt(x[0].numel()))
        behind = inner.project(x - self.back * context.eps * context.direction(joint))

        def in_turn(point: Tensor, visit: Context) -> Tensor:
            gradient, _ = self.base.estimate(point, below, _at_step_of(context, visit).member(visit.step))
            return unit(gradient, "l2")

        end = finish(_Visits(in_turn, lambda momentum: momentum, momentum), behind, len(context.members), inner)
        return end.x - x, (end.state, next_below)


@register
@dataclass(frozen=True)
class AdaEA(_ByMember):
    """Weigh each member by how well its step transfers to the others, and drop pixels where the members disagree."""

    paper = "Chen et al. 2023, arXiv 2308.02897"
    beta: float = argument(10.0, "sharpness of the softmax over the members")
    threshold: float = argument(-0.3, "least mean cosine between the members' gradients at a pixel", -1, 1)

    def cost(self, step: int, steps: int) -> int:
        return 2 * self.base.cost(step, steps)

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        members = [context.member(number) for number in range(len(context.members))]
        *states, joint_state = state or [None] * (len(members) + 1)
        gradients, states = zip(*map(self.base.estimate, [x] * len(members), states, members), strict=True)
        stepped = [context.project(x + context.alpha * context.direction(gradient)) for gradient in gradients]
        # losses[row, i, k] is member i's loss after member k's step.
        losses = torch.stack([torch.stack([m.read(point, wrt=None).value for point in stepped], 1) for m in members], 1)
        weights = self._weights(losses.abs(), context)
        gradient, joint_state = self.base.estimate(x, joint_state, context.weighing(weights))
        cosines = [torch.cosine_similarity(a, b, dim=1, eps=1e-30) for a, b in combinations(gradients, 2)]
        agreement = torch.stack(cosines).mean(0)[:, None]
        return gradient * (agreement >= self.threshold), (*states, joint_state)

    def _weights(self, losses: Tensor, context: Context) -> Tensor:
        tiny = torch.finfo(losses.dtype).tiny
        ratios = losses.clamp_min(tiny) / losses.diagonal(dim1=1, dim2=2).clamp_min(tiny)[:, :, None]
        if context.targets is not None:  # A step towards a target makes the loss smaller.
            ratios = 1 / ratios
        # Each member's ratio with itself adds the same 1 to every score, which the softmax ignores.
        scores = (self.beta * ratios.sum(1)).nan_to_num()
        # A weight that underflows to zero would skip a pass, and the cost would no longer be known.
        return scores.softmax(1).clamp_min(tiny)
