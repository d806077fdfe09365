"""Running an attack's parts on a group of images: the set-up, the walk, and the account of what it cost."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from carom.attacks.budget import Ball, Norm
from carom.attacks.context import Context
from carom.attacks.loop import solve
from carom.attacks.partners import Partners
from carom.attacks.recipe import Recipe
from carom.attacks.rounding import narrow, quantise
from carom.draws import Draws, Indices
from carom.engine.engine import OUTSIDE_THE_RANGE, Engine, Ledger
from carom.engine.forms import Forms
from carom.engine.judge import Judge
from carom.engine.query import Query, take
from carom.engine.surrogate import Surrogate


class Waypoint(NamedTuple):
    """The images after some number of steps, and each one's gradients until then."""

    images: Tensor
    spent: Tensor


@dataclass(frozen=True)
class Group:
    """What became of one group of images."""

    images: Tensor
    ledger: Ledger
    samples: int
    findings: dict[str, dict[int, Any]]
    waypoints: dict[int, Waypoint]

    def about(self, topic: str) -> list[Any]:
        return [self.findings.get(topic, {}).get(image) for image in range(len(self.images))]


@dataclass(frozen=True)
class Crafted:
    """Adversarial images, and how they came about."""

    images: Tensor
    spent: Tensor
    """Each image's gradients, as counted, per surrogate. Each draw of a random defence counts."""
    forwards: Tensor
    """Each image's passes without a gradient."""
    flagged: Tensor
    """True for an image whose gradient was always zero or ever not finite. Its failure says nothing of a victim."""
    gradients: int
    """The mean of `spent`, rounded."""
    precision: str = "full"
    tuning: tuple[str, ...] = ()
    """The engine's passes that ran."""
    notes: tuple[str, ...] = ()
    """What the engine tried and dropped, and why."""
    findings: dict[str, list[Any]] = field(default_factory=dict)
    """What parts reported, by topic: a value for each image, or None."""
    waypoints: dict[int, Waypoint] = field(default_factory=dict)
    """By the number of steps, for each of `keep_steps`."""

    @classmethod
    def of(cls, groups: Sequence[Group], surrogate: Surrogate) -> "Crafted":
        spent = torch.from_numpy(np.concatenate([group.ledger.gradients * group.samples for group in groups]))
        topics = dict.fromkeys(topic for group in groups for topic in group.findings)
        left_the_range = any(group.ledger.broken_outside.any() for group in groups)
        return cls(
            images=torch.cat([group.images for group in groups]),
            spent=spent,
            forwards=torch.from_numpy(np.concatenate([group.ledger.forwards for group in groups])),
            flagged=torch.cat([group.ledger.flagged() for group in groups]),
            gradients=round(float(spent.mean())),
            precision=surrogate.precision,
            tuning=surrogate.tuning,
            notes=surrogate.notes + ((OUTSIDE_THE_RANGE,) if left_the_range else ()),
            findings={topic: [value for group in groups for value in group.about(topic)] for topic in topics},
            waypoints={step: _joined([group.waypoints[step] for group in groups]) for step in groups[0].waypoints},
        )

    @classmethod
    def of_nothing(cls, images: Tensor, cost: int) -> "Crafted":
        return cls(images, torch.zeros(0), torch.zeros(0), torch.zeros(0, dtype=torch.bool), cost)


def _joined(waypoints: Sequence[Waypoint]) -> Waypoint:
    return Waypoint(torch.cat([each.images for each in waypoints]), torch.cat([each.spent for each in waypoints]))


def _within_mask(x: Tensor, clean: Tensor, mask: Tensor | None) -> Tensor:
    """x as the caller gets it. The mask holds even for a rule that answers with a point from outside the ball."""
    x = narrow(x, clean)
    return x if mask is None else x.where(mask, clean)


@dataclass(frozen=True)
class Crafter:
    """All that the groups of one call share."""

    recipe: Recipe
    forms: Forms
    eps: float
    alpha: float
    norm: Norm
    steps: int
    seed: int
    partners: Partners | None
    eight_bit: bool
    progress: Callable[[int], object] | None
    keep_steps: Collection[int] = ()

    def __call__(self, clean: Tensor, labels: Tensor, targets: Tensor | None, mask: Tensor | None = None) -> Group:
        engine = Engine(self.forms.surrogate, labels, targets, self.progress, self.forms.unrewritten)
        context = self._context(engine, clean, mask)
        rule = self.recipe.assemble()
        # From the inside out, since a part may run its base to prepare.
        for part in reversed(self.recipe.assembled_parts()):
            context.set_ups[part.name] = part.prepare(context.originals, context.at("set-up", part.name))
            if part is self.recipe.loss:
                context = context.pursuing(part)
        waypoints: dict[int, Waypoint] = {}

        def keep(step: int, x: Tensor) -> None:
            if step in self.keep_steps:
                spent = torch.from_numpy(engine.ledger.gradients * engine.samples)
                waypoints[step] = Waypoint(_within_mask(x, clean, mask), spent)

        adversarial = solve(rule, context.originals, self.steps, context, keep)
        for step in sorted(set(self.keep_steps) - waypoints.keys()):  # The walk ended before them.
            keep(step, adversarial)
        return Group(_within_mask(adversarial, clean, mask), engine.ledger, engine.samples, context.findings, waypoints)

    def _context(self, engine: Engine, clean: Tensor, mask: Tensor | None) -> Context:
        surrogate = self.forms.surrogate
        originals = clean.to(surrogate.device, surrogate.working_dtype(clean.dtype)).contiguous()
        per_pixel = 1 if self.norm == "linf" else 1 / math.sqrt(clean[0].numel())
        masks = None if mask is None else mask.to(surrogate.device)

        def deliver(x: Tensor, images: Indices) -> Tensor:
            theirs = take(clean, images)
            x = _within_mask(x, theirs, take(mask, images))
            if not self.eight_bit:
                return x
            return quantise((theirs * 255).round(), x, self.eps, self.norm) / 255

        return Context(
            engine=engine,
            judge=Judge(self.forms.reference, engine, deliver),
            query=Query.of(self.recipe.plain_objective, len(clean)),
            images=np.arange(len(clean)),
            draws=Draws.of(originals, self.seed),
            eps=self.eps * per_pixel,
            alpha=self.alpha * per_pixel,
            norm=self.norm,
            ball=Ball(originals, self.eps * per_pixel, self.norm, masks),
            originals=originals,
            masks=masks,
            partners=self.partners,
            steps=self.steps,
        )
