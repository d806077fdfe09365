"""Ghost networks: a slightly different surrogate in each pass."""

import math
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from carom.attacks.inside.editing import Editor
from carom.attacks.part import register
from carom.engine.query import Edit, Passing
from carom.sites.survey import Survey
from carom.syntax import argument


@register
@dataclass(frozen=True)
class Ghost(Editor):
    """In each pass, scale each channel of each skip at random. Without skips, apply dropout after each block."""

    paper = "Li et al. 2020, arXiv 1812.03413"
    needs = "a skip connection or a hidden layer"
    spread: float | None = argument(None, "Λ, for factors in 1 ± Λ; if none, 0.22, and less beyond 16 skips", high=1)
    dropout: float = argument(0.006, "chance of dropping a value, in a network without skips", high=0.9)

    def edits_in(self, survey: Survey, member: int) -> list[Edit]:
        residuals = survey.structures[member].residuals
        if not residuals:
            hidden = [site for site in survey.of(member) if site.trunk and site.point == "output" and site.depth < 1]
            block_ends = {site.depth: site for site in hidden if site.depth > 0}
            return [Edit(site, forward=self._drop) for site in block_ends.values()]
        # The paper has 0.22, 0.16 and 0.12 for 16, 33 and 50 skips, which keeps the total variance about level.
        spread = 0.22 * math.sqrt(min(1, 16 / len(residuals))) if self.spread is None else self.spread
        return [Edit(each.skip, forward=partial(_scale, spread, each.channel_axis)) for each in residuals]

    def _drop(self, values: Tensor, passing: Passing) -> Tensor:
        return values * passing.draws.coin("keep", 1 - self.dropout, values.shape[1:]) / (1 - self.dropout)


def _scale(spread: float, channel_axis: int, values: Tensor, passing: Passing) -> Tensor:
    shape = [1] * (values.dim() - 1)
    shape[channel_axis] = values.shape[1:][channel_axis]
    return values * passing.draws.uniform("factor", tuple(shape), 1 - spread, 1 + spread)
