"""An attack with all its settings, ready to be called."""

import math
import warnings
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from carom.attacks.budget import Ball, Norm, default_eps
from carom.attacks.context import Context
from carom.attacks.inputs import Classes, checked_classes, checked_images
from carom.attacks.loop import finish, walk_cost
from carom.attacks.losses import Function, Loss
from carom.attacks.names import Recipe, arrange, read_parts
from carom.attacks.part import MAX_COST
from carom.attacks.partners import Partners
from carom.attacks.rules.base import Rule
from carom.attacks.rules.repeat import Repeat
from carom.attacks.rules.signed import FGSM, Noise
from carom.draws import Draws
from carom.engine.gradients import Engine
from carom.engine.hardware import reusing_memory
from carom.engine.isolation import isolated, preserved
from carom.engine.tuning import device_for, prepare
from carom.errors import CaromError
from carom.models.ensemble import as_model

Models = nn.Module | Sequence[nn.Module]


@dataclass(frozen=True)
class Crafted:
    """Adversarial images, and how they came about."""

    images: Tensor
    gradients: int
    """Counted, per image and per surrogate."""
    flagged: Tensor
    """True for an image whose gradient was always zero or ever not finite. Its failure says nothing of a victim."""
    precision: str
    tuning: tuple[str, ...] = ()
    """The engine's passes that ran."""
    notes: tuple[str, ...] = ()
    """What the engine tried and dropped, and why."""


@dataclass(frozen=True)
class Attack:
    """Made by `carom.attack`. It holds no state, so one attack serves any number of models and batches."""

    name: str
    parts: Recipe
    eps: float
    norm: Norm
    given_steps: int | None
    given_alpha: float | None

    @cached_property
    def _rule(self) -> Rule:
        return self.parts.assemble()

    @property
    def _single_step(self) -> bool:
        return isinstance(self.parts.rule, FGSM | Noise)

    @property
    def steps(self) -> int:
        if self._single_step:
            return 1
        return self.given_steps or max(part.default_steps or 0 for part in self.parts.parts()) or 10

    @property
    def _repeats(self) -> int:
        return math.prod(part.n for part in self.parts.wrappers if isinstance(part, Repeat))

    @property
    def alpha(self) -> float:
        wishes = (self.given_alpha, *(part.default_alpha(self.eps, self.steps) for part in self.parts.parts()))
        return next((alpha for alpha in wishes if alpha is not None), self.eps / self.steps)

    @cached_property
    def cost(self) -> int:
        """Gradients per image, per surrogate."""
        if self.steps * self._repeats > MAX_COST:
            raise CaromError(f"{self.name} would take more steps than the limit of {MAX_COST:,}.")
        return walk_cost(self._rule, self.steps * self._repeats)

    @property
    def recipe(self) -> str:
        """A name that spells out every part and argument, in the order in which the parts nest."""
        return str(self.parts)

    @property
    def needs_partners(self) -> bool:
        return any(view.needs_partners for view in self.parts.views)

    def settings(self) -> dict[str, Any]:
        """All that decides the result, as JSON values."""
        return {key: getattr(self, key) for key in ("recipe", "eps", "steps", "alpha", "norm", "cost")}

    def with_cost(self, gradients: int) -> "Attack":
        """The same attack with as many steps as fit in `gradients`."""

        def cost(steps: int) -> int:
            try:
                return replace(self, given_steps=steps).cost
            except CaromError:  # Too few steps for a warm-up.
                return 0

        if gradients > MAX_COST:
            raise CaromError(f"{gradients:,} gradients per image are over the limit of {MAX_COST:,}.")
        steps = bisect_right(range(1, gradients // self._repeats + 1), gradients, key=cost)
        if self.cost and not (steps and cost(steps)):
            raise CaromError(f"{self.name} cannot run on {gradients} gradients. Allow more, or lower its arguments.")
        return replace(self, given_steps=steps or 1)

    def __repr__(self) -> str:
        budget = f"{self.norm} ≤ {self.eps:.4g}, {self.steps} steps of {self.alpha:.4g}"
        return f"{self.name}: {' → '.join(map(str, self.parts.parts()))}; {budget}; {self.cost} gradients per image"

    def __call__(self, surrogate: Models, images: Tensor, labels: Classes, **options: Any) -> Tensor:
        """Adversarial images of the same shape, dtype and device. The options are those of `craft`."""
        crafted = self.craft(surrogate, images, labels, **options)
        if flagged := crafted.flagged.nonzero()[:, 0].tolist():
            warnings.warn(
                f"The surrogate gave a zero or non-finite gradient for images {flagged}, so they were not properly "
                "attacked. That is no sign of robustness.",
                RuntimeWarning,
                stacklevel=2,
            )
        return crafted.images

    def craft(
        self,
        surrogate: Models,
        images: Tensor,
        labels: Classes,
        *,
        targets: Classes | None = None,
        seed: int = 0,
        precision: str = "auto",
        device: str | torch.device | None = None,
        partners: Partners | None = None,
        progress: Callable[[int], object] | None = None,
    ) -> Crafted:
        """Attack `images`, away from `labels` or towards `targets`.

        `partners` is the pool for Admix and US-MM, by default the images themselves.
        `progress` is told of every batch of gradients.
        """
        if not isinstance(seed, Integral):
            raise CaromError(f"The seed must be a whole number, not {seed!r}.")
        given = as_model(surrogate)
        place = device_for(given, images, device)
        with isolated(place, seed), preserved(given), reusing_memory():
            clean = checked_images(images)
            labels = checked_classes(labels, len(clean), "labels")
            targets = None if targets is None else checked_classes(targets, len(clean), "targets")
            flagged = torch.zeros_like(labels, dtype=torch.bool)
            if not len(clean):
                return Crafted(clean, self.cost, flagged, "full")
            model = prepare(given, clean.shape[1:], precision, place, self.parts.backward)
            like = torch.empty(0, *clean.shape[1:], dtype=model.working_dtype(clean.dtype), device=model.device)
            pool = self._pool(partners or Partners(clean, labels), like, labels) if self.needs_partners else None
            adversarial, counted = torch.empty_like(clean), 0
            # One chunk of images at a time keeps the state of the parts small, whatever the batch.
            together = model.chunk
            for rows in (slice(start, start + together) for start in range(0, len(clean), together)):
                aims = None if targets is None else targets[rows]
                engine = Engine(model, self.parts.loss, labels[rows], aims, progress)
                adversarial[rows] = _narrow(self._run(engine, clean[rows].to(like), seed, pool), clean[rows])
                flagged[rows], counted = engine.flagged(), counted + engine.counted
            return Crafted(adversarial, counted // len(clean), flagged, model.precision)

    @staticmethod
    def _pool(partners: Partners, like: Tensor, labels: Tensor) -> Partners:
        images = checked_images(partners.images, "partners")
        return Partners(images, checked_classes(partners.labels, len(images), "partners")).arranged_for(like, labels)

    def _run(self, engine: Engine, clean: Tensor, seed: int, pool: Partners | None) -> Tensor:
        clean = clean.contiguous()
        per_pixel = 1 if self.norm == "linf" else 1 / math.sqrt(clean[0].numel())
        eps, alpha = self.eps * per_pixel, self.alpha * per_pixel
        ball = Ball(clean, eps, self.norm)
        context = Context(engine, np.arange(len(clean)), Draws.of(clean, seed), eps, alpha, self.norm, ball, pool)
        return finish(self._rule, clean, self.steps * self._repeats, context)[0]


def _narrow(adversarial: Tensor, clean: Tensor) -> Tensor:
    """Cast to the caller's dtype, rounding towards the clean image so that the budget survives."""
    adversarial = adversarial.to(clean.device)
    if adversarial.dtype == clean.dtype:
        return adversarial
    rounded = adversarial.to(clean.dtype)
    overshoots = (rounded.to(adversarial.dtype) - clean).abs() > (adversarial - clean).abs()
    return torch.where(overshoots, rounded.nextafter(clean), rounded)


def attack(
    name: str,
    eps: float | None = None,
    steps: int | None = None,
    alpha: float | None = None,
    norm: str = "linf",
    loss: str | Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Attack:
    """Build an attack from its name, such as "NGI(k=3)-SI-TI-DIM" or "fast".

    `eps` and `alpha` are on the [0,1] pixel scale, in the given `norm`: "linf" or "l2". Under L∞, `eps` is 16/255.
    `steps` is 10 and `alpha` is eps / steps, unless the method has its own.
    `loss` is the name of one, or a function of (logits, classes) that gives one number for each image.
    """
    if (norm := str(norm).lower()) not in ("linf", "l2"):
        raise CaromError(f'The norm must be "linf" or "l2", not {norm!r}.')
    eps = default_eps(norm) if eps is None else eps
    for role, size in (("eps", eps), ("alpha", 0 if alpha is None else alpha)):
        if not isinstance(size, Real) or not 0 <= float(size) < math.inf:
            raise CaromError(f"{role} must be a number that is not negative, not {size!r}.")
        if norm == "linf" and size > 1:
            raise CaromError(f"{role}={size:g} exceeds the pixel range [0,1]. Did you mean {size:g}/255?")
    if alpha == 0 and eps > 0:
        raise CaromError("With alpha=0 the attack would never move. Leave alpha out to get eps / steps.")
    if steps is not None and not (isinstance(steps, Integral) and 1 <= steps <= MAX_COST):
        raise CaromError(f"steps must be a whole number from 1 to {MAX_COST:,}, not {steps!r}.")
    parts = read_parts(name)
    if loss is not None:
        parts += [Function(function=loss)] if callable(loss) else read_parts(loss)
        if not isinstance(parts[-1], Loss):
            raise CaromError(f"{loss!r} is not a loss. See `carom list`.")
    built = Attack(name, arrange(parts), float(eps), cast(Norm, norm), steps and int(steps), alpha and float(alpha))
    if built.cost > MAX_COST:
        raise CaromError(f"{name} would cost {built.cost:,} gradients per image, and the limit is {MAX_COST:,}.")
    return built
