"""What the parts that edit each pass through the network share."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.estimators.base import Estimator, State
from carom.attacks.part import INSIDE
from carom.engine.query import Edit
from carom.errors import CaromError
from carom.sites.site import Site
from carom.sites.survey import Survey

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Editor(Estimator):
    """Takes its base's gradient through an edited network. Subclasses give `edits_in`."""

    stage = INSIDE + 5  # Within a part that has an objective, so that it knows where the pass will stop.
    needs: ClassVar[str] = ""

    def edits_in(self, survey: Survey, member: int) -> list[Edit]:
        """Its edits to one network, or none if that lacks what it needs."""
        raise NotImplementedError

    def edits(self, survey: Survey) -> list[Edit]:
        return [edit for member in range(survey.members) for edit in self.edits_in(survey, member)]

    def sites(self, survey: Survey) -> Sequence[Site]:
        sites = [edit.site for edit in self.edits(survey)]
        if not sites:
            raise CaromError(f"{self.name} needs {self.needs}, and finds none in the surrogate. Leave it out.")
        for member in sorted(set(range(survey.members)) - {site.member for site in sites}):
            _log.info("%s finds nothing to change in the ensemble's model %d.", self.name, member + 1)
        return sites

    def editing(self, context: Context, edits: Sequence[Edit]) -> Context:
        if not context.query.logits:
            ends = [site for layer in context.query.keep for site in context.sites(layer)]
            if not any(context.survey.is_after(end, edit.site) for end in ends for edit in edits):
                raise CaromError(
                    f"Each pass stops at the layer {context.query.keep[-1]}, before all that {self.name} would "
                    f"change. Choose a later layer, or leave {self.name} out."
                )
        return context.editing(*edits)

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return self.base.estimate(x, state, self.editing(context, self.edits(context.survey)))
