"""carom's own sequence for robust accuracy: cheap attacks first, and others only where signs call for them."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.loop import finish
from carom.attacks.part import register
from carom.attacks.views.base import Copies, View
from carom.attacks.whitebox import signs
from carom.attacks.whitebox.climbing import Climb, Guide, Search, most_steps
from carom.attacks.whitebox.differences import estimated_gradient
from carom.attacks.whitebox.margins import lead_of, likeliest_rivals, margin, random_direction
from carom.attacks.whitebox.square import Square
from carom.attacks.whitebox.stages import CLEAN, Record, Staged
from carom.attacks.whitebox.thresholds import Thresholds
from carom.draws import Indices
from carom.engine.hardware import is_out_of_memory
from carom.engine.query import Objective, take
from carom.engine.unmasking import Through
from carom.errors import describe
from carom.syntax import argument
from carom.tensors import straight_through

_log = logging.getLogger(__name__)

MARGIN = "margin"
AVERAGED = "EOT"
STRAIGHT_THROUGH = "straight-through"
SMOOTHED = "smoothed gradient"
GRADIENT_FREE = "gradient-free"

STAGES = {
    CLEAN: "The model is wrong without any attack.",
    MARGIN: "Following the model's gradient.",
    AVERAGED: "Following the gradient, averaged over the model's random draws.",
    STRAIGHT_THROUGH: "Following a gradient that skips rounding, saturation, a vote or preprocessing (BPDA).",
    SMOOTHED: "Following the gradient, averaged over nearby images.",
    GRADIENT_FREE: "Searching with the model's scores alone (Square, and gradients estimated from differences).",
}
"""The stages in their order, and a sentence that explains each."""

_STAND_INS: tuple[Through, ...] = ("steps", "detach", "preprocessing", "vote")
_DRAWS = 8
_NEIGHBOURS = 4
_MASKED_REACH = 2.0
_CLEARLY = 0.05  # Of the clean margin: by how much a stand-in must get further for that to be a sign.
_QUERIES = (500, 1000, 2000, 3500, 5000)
_ESTIMATED_STEPS = 50
_HOPES = (4, 3, 2, 0)  # After each round, a search goes on if it lacks less than so many times that round's gain.


@register
@dataclass(frozen=True)
class Audit(Staged):
    """Each image's worst case. Margin attacks come first; EOT, BPDA and Square follow where gradients are masked."""

    name = "audit"
    single_step = True
    runs_untuned = True
    effort: int = argument(1, "multiplies the length of every search", 1, 5)

    def cost(self, step: int, steps: int) -> int:
        """A loose bound, for an image on which every search runs in full."""
        probes = 3 + len(_STAND_INS)
        searches = 1 + len(_STAND_INS)
        if_random = searches * _DRAWS * most_steps(is_random=True)
        otherwise = (searches + 1 + _NEIGHBOURS) * most_steps(is_random=False)
        return probes + max(if_random, otherwise) * self.effort

    def run(self, context: Context) -> Tensor:
        return _Auditor(replace(context, alpha=context.eps), self.effort).run()


@dataclass(frozen=True)
class _Neighbours(View):
    """Noisy copies. The gradient passes the clipping, so that black and white pixels keep theirs."""

    n: int

    def __call__(self, x: Tensor, copies: Copies) -> Tensor:
        shaken = x + copies.draws.uniform("noise", x.shape[1:], -copies.eps / 2, copies.eps / 2)
        return straight_through(x, shaken.clamp(0, 1))


class _Auditor:
    """Every decision is made for each image from its own measurements, so no result depends on the batch."""

    def __init__(self, context: Context, effort: int) -> None:
        self.context = context
        self.effort = effort
        self.random = context.judge.random
        self.has_gradient = not context.engine.no_gradient
        self.record = Record(context, thorough=True)
        self.signs = {sign: np.zeros(len(context.images), dtype=np.bool_) for sign in signs.SIGNS}
        self.signs[signs.RANDOM][:] = self.random
        self.signs[signs.NO_GRADIENT][:] = not self.has_gradient
        self.has_stand_in = np.zeros(len(context.images), dtype=np.bool_)
        self.failed_stand_ins: set[Through] = set()

    def run(self) -> Tensor:
        record = self.record
        if self.context.eps > 0:
            self._attack()
        images = range(len(self.context.images))
        self.context.report("signs", [tuple(sign for sign in self.signs if self.signs[sign][row]) for row in images])
        margin_left = (record.margins.clamp_max(0) / record.clean_margins).nan_to_num(0).abs().clamp_max(1)
        self.context.report("margin left", margin_left.tolist())
        # A useless gradient was not the end of the attack on any image.
        self.context.engine.ledger.excuse(self.context.images)
        return record.close()

    def _attack(self) -> None:
        record = self.record
        if self.has_gradient:
            self._search(Guide(AVERAGED if self.random else MARGIN, self._averaged), record.standing())
        if not record.stands.any():
            return
        self._unmask(record.standing())
        masked = np.flatnonzero(self._masked())
        self._cross_thresholds(record.standing(masked))
        self._smooth(record.standing(np.flatnonzero(self.signs[signs.MISLEADING])))
        self._search_without_gradients(record.standing(masked))

    def _masked(self) -> NDArray[np.bool_]:
        return np.any([found for sign, found in self.signs.items() if sign != signs.RANDOM], axis=0)

    def _averaged(self, context: Context, through: Through | None = None) -> Context:
        """carom's own random defences already average some draws."""
        context = context.unmasked(through) if through else context
        return context.repeated(max(_DRAWS // context.engine.samples, 1)) if self.random else context

    def _search(self, guide: Guide, rows: Indices) -> None:
        if len(rows):
            Search(self.record, guide, rows, self.effort).run()

    def _note(self, sign: str, rows: Indices, found: Tensor) -> None:
        self.signs[sign][rows] |= found.cpu().numpy()

    def _unmask(self, rows: Indices) -> None:
        """Test the gradient near the clean image and near the worst point, and follow each stand-in that differs."""
        record = self.record
        context = self.context.take(rows).at("signs")
        worst = signs.near(take(record.points, rows), context)
        reading = context.read(worst, wrt=None)
        # Gradients are compared on all classes at once, since any of them may be the one that is saturated.
        objective = random_direction(reading.logits.shape[1], context)
        followed = []
        if self.has_gradient:
            followed.append(signs.gradient_at(worst, objective, context))
            lead = lead_of(likeliest_rivals(reading, 1)[:, 0])
            self._test_gradient(rows, signs.near(context.clean, context), lead, context)
            self._test_gradient(rows, worst, lead, context)

        for through in _STAND_INS:
            try:
                gradient = signs.gradient_at(worst, objective, context.unmasked(through))
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                _log.info("The model fails under BPDA through %s, so that is left out. %s", through, describe(error))
                self.failed_stand_ins.add(through)
                continue
            differs = signs.is_new(gradient, followed).cpu().numpy()
            if through == "preprocessing":  # Skipping a blur or a crop changes the gradient too, to no purpose.
                differs &= self._masked()[rows]
            followed.append(gradient)
            self._follow_stand_in(through, record.standing(rows[differs]))

    def _test_gradient(self, rows: Indices, x: Tensor, lead: Objective, context: Context) -> None:
        gradient = signs.gradient_at(x, lead, context)
        is_zero = signs.is_zero(gradient)
        self._note(signs.ZERO_GRADIENT, rows, is_zero)
        if not self.random:  # Its noise would look like a wrong prediction.
            self._note(signs.MISLEADING, rows, signs.misleads(x, gradient, lead, context) & ~is_zero)

    def _follow_stand_in(self, through: Through, rows: Indices) -> None:
        record = self.record
        before = take(record.margins, rows)
        self.has_stand_in[rows] = True
        asking = partial(self._averaged, through=through)
        self._search(Guide(STRAIGHT_THROUGH, asking, exact=through != "vote", reach=_MASKED_REACH), rows)
        if self.has_gradient:
            gains = take(record.margins, rows) - before
            self._note(signs.OUTDONE, rows, gains > _CLEARLY * take(record.clean_margins, rows).abs())
            self.signs[signs.OUTDONE][rows] |= ~record.stands[rows]

    def _cross_thresholds(self, rows: Indices) -> None:
        if self.context.norm != "l2" or self.random or "preprocessing" in self.failed_stand_ins or not len(rows):
            return
        thresholds = Thresholds.measure(self.context.take(rows))
        if thresholds:
            asking = partial(self._averaged, through="preprocessing")
            guide = Guide(STRAIGHT_THROUGH, asking, momentum=0.8, jump=thresholds.best_for)
            self._search(guide, rows[thresholds.coarse().cpu().numpy()])

    def _smooth(self, rows: Indices) -> None:
        def asking(context: Context) -> Context:
            return context.through(_Neighbours(_NEIGHBOURS))

        self._search(Guide(SMOOTHED, asking, exact=False, momentum=0.9), rows)

    def _search_without_gradients(self, rows: Indices) -> None:
        """Square from its own start, and then in rounds from each image's worst point, whichever stage found that."""
        record = self.record
        if self.random:  # Each query costs several draws, and noise drowns the effect of the later, small squares.
            self._square(rows[~self.has_stand_in[rows]], 0, _QUERIES[0])
            return
        rows = self._square(rows, 0, _QUERIES[0])
        # Where no gradient, even an estimated one, does better than a short search, the search is all that there is.
        unguided = (record.stages == GRADIENT_FREE) | ((record.stages == CLEAN) & ~self.has_stand_in)
        before = record.margins.clone()
        self._estimate(rows[unguided[rows]])
        unguided &= ~(record.margins > before).cpu().numpy()
        rows = record.standing(rows)
        for (first, last), hope in zip(pairwise(_QUERIES), _HOPES, strict=False):
            before = record.margins.clone()
            rows = self._square(rows, first, last)
            hopeful = (-record.margins < hope * (record.margins - before)).cpu().numpy()
            rows = rows[(hopeful | unguided)[rows]]

    def _estimate(self, rows: Indices) -> None:
        if len(rows):
            guide = Guide(GRADIENT_FREE, self._averaged, momentum=0.9, estimate=estimated_gradient)
            context = self.context.take(rows).at("estimated").raising(margin)
            height = finish(Climb(guide, stride=1.0), context.clean, _ESTIMATED_STEPS * self.effort, context).state
            self.record.offer(GRADIENT_FREE, rows, height.x)

    def _square(self, rows: Indices, first: int, last: int) -> Indices:
        """Spend the queries `first` to `last` on these rows, and return those that still stand."""
        if len(rows):
            context = self._averaged(self.context.take(rows).at(GRADIENT_FREE, first))
            origin = take(self.record.points, rows) if first else context.clean
            best = finish(Square(resumed_at=first), origin, (last - first) * self.effort, context).state
            self.record.offer(GRADIENT_FREE, rows, best.x)
        return self.record.standing(rows)
