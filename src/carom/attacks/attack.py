"""An attack with all its settings, ready to be called."""

import logging
import math
import warnings
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from carom.attacks.budget import Norm, check_length, default_eps
from carom.attacks.crafting import Crafted, Crafter, Group
from carom.attacks.identity import code_digest
from carom.attacks.inputs import Classes, check_targets, checked_classes, checked_images, checked_mask
from carom.attacks.loop import walk_cost
from carom.attacks.losses import Function, Loss
from carom.attacks.names import Description, name_of, read_parts
from carom.attacks.part import MAX_COST, Part
from carom.attacks.partners import Partners
from carom.attacks.recipe import Recipe, arrange
from carom.attacks.rounding import whole_levels
from carom.attacks.rules.repeat import Repeat
from carom.engine.engine import TuningFailed
from carom.engine.forms import Forms, Workload, device_for, forms_of
from carom.engine.hardware import reusing_memory
from carom.engine.isolation import isolated, preserved
from carom.engine.surrogate import Surrogate
from carom.errors import CaromError
from carom.models.ensemble import as_model

_log = logging.getLogger(__name__)

Models = nn.Module | Sequence[nn.Module]


@dataclass(frozen=True)
class Attack:
    """Made by `carom.attack`. It holds no state, so one attack serves any number of models and batches."""

    name: str = field(compare=False)
    parts: Recipe
    eps: float
    norm: Norm
    given_steps: int | None
    given_alpha: float | None
    has_default_eps: bool = field(default=False, compare=False)

    @property
    def steps(self) -> int:
        if self.parts.rule.single_step:
            return 1
        return self.given_steps or max(part.default_steps or 0 for part in self.parts.parts()) or 10

    @property
    def _repeats(self) -> int:
        return math.prod(part.n for part in self.parts.wrappers if isinstance(part, Repeat))

    @property
    def total_steps(self) -> int:
        """The length of the walk, which `Repeat` multiplies."""
        return self.steps * self._repeats

    @property
    def alpha(self) -> float:
        wishes = (self.given_alpha, *(part.default_alpha(self.eps, self.steps) for part in self.parts.parts()))
        return next((alpha for alpha in wishes if alpha is not None), self.eps / self.steps)

    @cached_property
    def cost(self) -> int:
        """Gradients per image, per surrogate. For an attack that stops early, the most that it can take."""
        steps = self.total_steps
        if steps > MAX_COST:
            raise CaromError(f"{self.name} would take more steps than the limit of {MAX_COST:,}.")
        set_up = sum(part.set_up_cost(steps) for part in self.parts.assembled_parts())
        return set_up + walk_cost(self.parts.assemble(), steps)

    @property
    def recipe(self) -> str:
        """A name that spells out every part and argument, in the order in which the parts nest."""
        return str(self.parts)

    @property
    def needs_partners(self) -> bool:
        return any(part.needs_partners for part in self.parts.parts())

    def settings(self) -> dict[str, Any]:
        """All that decides the result, as JSON values."""
        settings = {key: getattr(self, key) for key in ("recipe", "eps", "steps", "alpha", "norm", "cost")}
        own_code = [_code_of(part) for part in self.parts.parts() if _code_of(part)]
        return settings | ({"code": code_digest(*own_code)} if own_code else {})

    @cached_property
    def _loss_code(self) -> str:
        code = _code_of(self.parts.loss)
        return code_digest(code) if code else ""

    def for_files(self) -> "Attack":
        """The attack for images that are saved in 8 bits: a budget a hair under a whole grey level is that level."""
        return replace(self, eps=whole_levels(self.eps)) if self.norm == "linf" else self

    def with_cost(self, gradients: int, keep_step: bool = True) -> "Attack":
        """The same attack with as many steps as fit in `gradients`, each of the size that it has now.

        Smaller steps would weaken a longer attack. A shorter one's grow only as far as it needs to reach ε, unless
        `alpha` was given. Without `keep_step`, the size is the default for the new length, which is usually ε / steps.
        """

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
        fitted = replace(self, given_steps=steps or 1)
        if not keep_step or self.given_alpha is not None:
            return fitted
        reaching = min(fitted.alpha, self.eps / fitted.total_steps)
        return replace(fitted, given_alpha=max(self.alpha, reaching))

    def __repr__(self) -> str:
        budget = f"{self.norm} ≤ {self.eps:.4g}, {self.steps} steps of {self.alpha:.4g}"
        return f"{self.name}: {' → '.join(map(str, self.parts.parts()))}; {budget}; {self.cost} gradients per image"

    def __call__(self, surrogate: Models, images: Tensor, labels: Classes, **options: Any) -> Tensor:
        """Adversarial images of the same shape, dtype and device. The options are those of `craft`."""
        crafted = self.craft(surrogate, images, labels, **options)
        flagged = crafted.flagged.nonzero()[:, 0].tolist()
        if flagged:
            warnings.warn(
                f"The surrogate gave a zero or non-finite gradient for images {flagged}, so they were not properly "
                f"attacked. That is no sign of robustness. {' '.join(crafted.notes)}".strip(),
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
        eight_bit: bool = False,
        mask: Tensor | None = None,
        keep_steps: Sequence[int] = (),
    ) -> Crafted:
        """Attack `images`, away from `labels` or towards `targets`.

        `partners` is the pool for Admix, US-MM, CFM and L2T, by default the images themselves.
        `progress` is told of every batch of gradients.
        `eight_bit` says that the images will be saved, so that an attack that keeps a best point judges it rounded.
        `mask` is 1 where the images may change: (height, width) for all, or (batch, 1, height, width) for each.
        `keep_steps` are the numbers of steps after which the images are kept too, as `waypoints`.
        """
        if not isinstance(seed, Integral):
            raise CaromError(f"The seed must be a whole number, not {seed!r}.")
        model = as_model(surrogate)
        place = device_for(model, images, device)
        with isolated(place, seed), reusing_memory():
            clean = checked_images(images)
            labels = checked_classes(labels, len(clean), "labels")
            if targets is not None:
                targets = checked_classes(targets, len(clean), "targets")
                check_targets(labels, targets)
            if not len(clean):
                return Crafted.of_nothing(clean, self.cost)
            mask = None if mask is None else checked_mask(mask, clean)
            work = self._workload(clean, labels, targets)

            def craft_on(forms: Forms) -> Crafted:
                crafter = Crafter(
                    recipe=self.parts,
                    forms=forms,
                    eps=self.eps,
                    alpha=self.alpha,
                    norm=self.norm,
                    steps=self.total_steps,
                    seed=seed,
                    partners=self._pool(partners, clean, labels, forms.surrogate),
                    eight_bit=eight_bit,
                    progress=progress,
                    keep_steps=keep_steps,
                )
                with preserved(model, forms.reference.habits.learns):
                    return self._in_groups(crafter, work, mask)

            try:
                return craft_on(forms_of(model, work, precision, place))
            except TuningFailed as error:
                note = f"The surrogate runs untuned, because its tuned form failed during the attack. {error}"
            _log.info("%s", note)
            crafted = craft_on(forms_of(model, replace(work, untuned=True), precision, place))
            return replace(crafted, notes=(note, *crafted.notes))

    def _in_groups(self, crafter: Crafter, work: Workload, mask: Tensor | None) -> Crafted:
        """One chunk of images at a time keeps the state of the parts small, whatever the batch."""
        together = crafter.forms.surrogate.chunk
        groups = []
        for start in range(0, len(work.images), together):
            rows = slice(start, start + together)
            given = [None if each is None else each[rows] for each in (work.targets, mask)]
            groups.append(crafter(work.images[rows], work.labels[rows], *given))
            self._check_cost(groups[-1])
        return Crafted.of(groups, crafter.forms.surrogate)

    def _workload(self, clean: Tensor, labels: Tensor, targets: Tensor | None) -> Workload:
        parts = self.parts
        # No query has more copies of an image than the whole attack has gradients.
        one_copy = self.cost <= self.total_steps
        return Workload(
            clean,
            labels,
            targets,
            parts.plain_objective,
            rows=len(clean) * (1 if one_copy else self.cost),
            code=self._loss_code,
            rewrites=parts.backward,
            tapping=[part for part in parts.parts() if part.has_sites],
            untuned=any(part.runs_untuned for part in parts.parts()),
        )

    def _pool(self, partners: Partners | None, clean: Tensor, labels: Tensor, model: Surrogate) -> Partners | None:
        if not self.needs_partners:
            return None
        partners = partners or Partners(clean, labels)
        images = checked_images(partners.images, "partners")
        like = torch.empty(0, *clean.shape[1:], dtype=model.working_dtype(clean.dtype), device=model.device)
        return Partners(images, checked_classes(partners.labels, len(images), "partners")).arranged_for(like, labels)

    def _check_cost(self, group: Group) -> None:
        """Comparisons at equal cost rest on what the parts say that they cost."""
        spent = group.ledger.gradients
        may_spend_less = any(part.stops_early for part in self.parts.parts())
        wrong = spent > self.cost + 1e-6 if may_spend_less else ~np.isclose(spent, self.cost)
        if wrong.any():
            raise CaromError(
                f"{self.name} took {spent[wrong][0]:g} gradients for an image, but its parts say that it costs "
                f"{self.cost}. Correct the `cost` or `set_up_cost` of the part that you wrote, or set its stops_early."
            )


def _code_of(part: Part) -> object:
    """What the user wrote of a part, if anything."""
    if isinstance(part, Function):
        return part.function
    return None if type(part).__module__.startswith("carom.") else part


def attack(
    name: Description,
    eps: float | None = None,
    steps: int | None = None,
    alpha: float | None = None,
    norm: str = "linf",
    loss: str | Loss | Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Attack:
    """Build an attack from its name, such as "NGI(k=3)-SI-TI-DIM" or "fast", or from a list of parts and names.

    `eps` and `alpha` are on the [0,1] pixel scale, in the given `norm`: "linf" or "l2". Under L∞, `eps` is 16/255.
    `steps` is 10 and `alpha` is eps / steps, unless the method has its own.
    `loss` is a loss, its name, or a function of (logits, classes) that gives one number for each image.
    """
    norm = str(norm).lower()
    if norm not in ("linf", "l2"):
        raise CaromError(f'The norm must be "linf" or "l2", not {norm!r}.')
    has_default_eps = eps is None
    eps = default_eps(norm) if eps is None else eps
    check_length("eps", eps, norm)
    if alpha is not None:
        check_length("alpha", alpha, norm)
    if alpha == 0 and eps > 0:
        raise CaromError("With alpha=0 the attack would never move. Leave alpha out to get eps / steps.")
    if steps is not None and not (isinstance(steps, Integral) and 1 <= steps <= MAX_COST):
        raise CaromError(f"steps must be a whole number from 1 to {MAX_COST:,}, not {steps!r}.")
    named = read_parts(name)
    if loss is not None:
        is_function = callable(loss) and not isinstance(loss, Part | type)
        named += read_parts(Function(function=loss) if is_function else loss)  # type: ignore[arg-type]
        if not isinstance(named[-1].part, Loss):
            raise CaromError(f"{loss!r} is not a loss. See `carom list`.")
    typed = [part for part, replaceable in named if not replaceable]
    recipe = arrange(typed, [part for part, replaceable in named if replaceable])
    built = Attack(name_of(name), recipe, float(eps), cast(Norm, norm), steps and int(steps), alpha and float(alpha))
    if built.cost > MAX_COST:
        raise CaromError(f"{built.name} would cost {built.cost:,} gradients per image, and the limit is {MAX_COST:,}.")
    return replace(built, has_default_eps=has_default_eps)
