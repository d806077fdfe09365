"""An attack's parts, sorted into the order in which they act."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from torch import Tensor

from carom.attacks.backward import Backward
from carom.attacks.estimators.base import Estimator, Plain
from carom.attacks.inside.at_layer import AtLayer
from carom.attacks.losses import CE, Loss
from carom.attacks.part import Part
from carom.attacks.rules.base import Rule, Update, Wrapper
from carom.attacks.rules.signed import MI
from carom.attacks.views.base import View
from carom.engine.query import Reading
from carom.errors import CaromError

P = TypeVar("P", bound=Part)


@dataclass(frozen=True)
class Recipe:
    """Each tuple runs from the outside in."""

    wrappers: tuple[Wrapper, ...]
    rule: Rule
    estimators: tuple[Estimator, ...]
    views: tuple[View, ...]
    backward: tuple[Backward, ...]
    loss: Loss

    def parts(self) -> tuple[Part, ...]:
        return (*self.wrappers, self.rule, *self.estimators, *self.views, *self.backward, self.loss)

    @cached_property
    def _nested(self) -> list[Part]:
        """The wrappers, the rule and the estimators, each with the next one as its base."""
        nested: list[Part] = []
        base: Part | Plain = Plain(self.views)
        for part in reversed((*self.wrappers, self.rule, *self.estimators)):
            base = replace(part, base=base) if hasattr(part, "base") else part  # type: ignore[call-arg]
            nested.insert(0, base)
        return nested

    def assemble(self) -> Rule:
        """The one rule that the loop runs, with all the others inside it."""
        outermost = self._nested[0]
        assert isinstance(outermost, Rule)
        return outermost

    def assembled_parts(self) -> list[Part]:
        """`parts()`, each holding its base."""
        return [*self._nested, *self.views, *self.backward, self.loss]

    def plain_objective(self, reading: Reading) -> Tensor:
        """The loss or, if that needs a set-up or a layer, cross-entropy. Tuning is checked on its gradient."""
        on_logits = type(self.loss).objective is Loss.objective
        return (self.loss if on_logits else CE()).objective(reading, None)

    def __str__(self) -> str:
        return "-".join(map(str, self.parts()))


def _job(part: Part) -> object:
    """Two parts with the same job cannot share an attack. Wrappers can nest freely."""
    if isinstance(part, Wrapper):
        return object()
    if isinstance(part, Rule):
        return "update rule"
    if isinstance(part, Loss):
        return "loss"
    return "objective" if isinstance(part, Estimator) and part.has_objective else type(part)


def arrange(typed: Sequence[Part], fallbacks: Sequence[Part] = ()) -> Recipe:
    """Sort parts, and add the ones that are understood. A fallback counts only if nothing typed has its job."""
    by_job: dict[object, Part] = {}
    for part in typed:
        job = _job(part)
        if job not in by_job:
            by_job[job] = part
        elif not isinstance(job, str):
            raise CaromError(f"{part.name} is named twice. Name it once, and set its arguments to get more of it.")
        elif by_job[job] != part:
            raise CaromError(f"An attack has one {job}, but this has both {by_job[job]} and {part}. Keep one.")
    implied = [each for part in typed for each in part.implies()]
    for part in (*fallbacks, *implied, MI(), CE()):
        by_job.setdefault(_job(part), part)

    def of(kind: type[P]) -> tuple[P, ...]:
        return tuple(sorted((part for part in by_job.values() if isinstance(part, kind)), key=lambda part: part.stage))

    rule = next(rule for rule in of(Rule) if not isinstance(rule, Wrapper))
    if not isinstance(rule, Update) and len(typed) > 1:
        raise CaromError(f"{rule.name} takes no gradient estimate, so it cannot be combined with other parts.")
    recipe = Recipe(of(Wrapper), rule, of(Estimator), of(View), of(Backward), of(Loss)[0])
    _check_combination(recipe, typed)
    return recipe


def _check_combination(recipe: Recipe, typed: Sequence[Part]) -> None:
    parts = recipe.parts()
    for aligned in (part for part in parts if part.tied_to_positions):
        # Views can be followed, but an estimator that warps x itself leaves no trace of it.
        unfollowed = recipe.estimators if isinstance(aligned, AtLayer) else parts
        moving = next((part for part in unfollowed if part.moves_pixels), None)
        if moving:
            raise CaromError(
                f"{aligned.name} weighs each position of a layer as it is on the clean image, and {moving.name} moves "
                "the pixels, so the two would not line up. Leave one out."
            )
    unwanted = [part for part in typed if isinstance(part, Wrapper | Loss)]
    if recipe.rule.stands_alone and unwanted:
        raise CaromError(f"{recipe.rule.name} runs its own walks with its own losses. Leave {unwanted[0].name} out.")
    ignoring = next((part for part in recipe.estimators if not part.uses_loss), None)
    if ignoring and recipe.loss in typed and not isinstance(recipe.loss, CE):
        raise CaromError(f"{ignoring.name} has its own objective, so {recipe.loss.name} would do nothing. Drop it.")
