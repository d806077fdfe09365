"""The one loop. It runs attacks, LFF's roll-outs, GI's warm-up and RAP's inner search."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.estimators.base import State
from carom.attacks.rules.base import Move, Rule
from carom.draws import to_device

Watch = Callable[[int, Tensor], None]
"""Is told how many steps have been taken, and where they led."""


class Step(NamedTuple):
    """Where a step ended, the move that led there, and the rule's state afterwards."""

    x: Tensor
    move: Move
    state: State


class End(NamedTuple):
    x: Tensor
    state: State


def walk(rule: Rule, origin: Tensor, steps: int, context: Context, planned: int | None = None) -> Iterator[Step]:
    """Take up to `steps` steps from `origin` with fresh state. It ends early once the rule is done with every row.

    `planned` is the length that the rule is told, for a caller that takes the remaining steps itself.
    """
    context = replace(context, steps=planned or steps, depth=context.depth + 1)
    x = rule.start(origin, context)
    state = None
    for step in range(steps):
        # Step 0 keeps the caller's draws, so that a roll-out of one step is exactly its base.
        here = context.at("step", context.depth, step) if step else context
        move, state = rule.step(x, state, replace(here, step=step))
        if move.done is not None:
            context = context.among(~move.done)
        start = origin if move.restart else x
        moved = context.project(start.add(move.direction, alpha=context.alpha))
        if context.active is None:
            x = moved
        else:
            x = torch.where(to_device(context.active, x.device).view(-1, 1, 1, 1), moved, x)
        yield Step(x, move, state)
        if context.active is not None and not context.active.any():
            return


def finish(
    rule: Rule, origin: Tensor, steps: int, context: Context, planned: int | None = None, watch: Watch | None = None
) -> End:
    """Where a walk ends, and its last state."""
    end = End(origin, None)
    for taken, step in enumerate(walk(rule, origin, steps, context, planned), 1):
        end = End(step.x, step.state)
        if watch:
            watch(taken, step.x)
    return end


def solve(rule: Rule, origin: Tensor, steps: int, context: Context, watch: Watch | None = None) -> Tensor:
    """The point that the rule chooses after its walk."""
    end = finish(rule, origin, steps, context, watch=watch)
    return rule.answer(end.x, end.state, replace(context.at("answer"), step=steps, steps=steps))


def walk_cost(rule: Rule, steps: int, planned: int | None = None) -> int:
    """The gradients that a walk takes for each image, if it does not end early."""
    return sum(rule.cost(step, planned or steps) for step in range(steps))
