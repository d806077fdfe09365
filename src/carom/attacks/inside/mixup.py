"""Mixing clean images' features into the surrogate's, so that an attack must win against them."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from carom.attacks.context import Context
from carom.attacks.estimators.base import State
from carom.attacks.inside.editing import Editor
from carom.attacks.part import register
from carom.draws import Draws, to_device
from carom.engine.query import Edit, Passing
from carom.sites.site import Site
from carom.sites.survey import Survey
from carom.syntax import argument


@dataclass(frozen=True)
class _Store:
    """The partners' features. All images share them, so memory does not grow with the batch."""

    features: dict[Site, Tensor]
    channels: dict[Site, tuple[int, ...]]
    """The shape of one number for each channel."""


@register
@dataclass(frozen=True)
class CFM(Editor):
    """With chance p at each linear layer and small convolution: F ← (1 − a)F + aC, with C from a clean partner."""

    paper = "Byun et al. 2023, arXiv 2305.14846"
    needs = "a linear layer, or a convolution at most a quarter as wide as the image"
    needs_partners = True
    p: float = argument(0.1, "chance of mixing at a layer", high=1)
    high: float = argument(0.75, "largest a, which is drawn for each channel", high=1)
    partners: int = argument(8, "clean images whose features are stored", low=1, high=64)

    def edits_in(self, survey: Survey, member: int) -> list[Edit]:
        """Only the places. `estimate` says what happens at each."""
        return [Edit(site) for site in _mixing_sites(survey) if site.member == member]

    def prepare(self, clean: Tensor, context: Context) -> _Store:
        assert context.partners is not None
        channels = _mixing_sites(context.survey)
        pool = context.partners.images
        # The pool is sorted by class, so even spacing spreads the partners over the classes.
        images = pool[np.linspace(0, len(pool) - 1, min(self.partners, len(pool))).round().astype(np.int64)]
        theirs = replace(context.take(np.arange(len(images)) % len(clean)), draws=Draws.of(images, 0).at(self.name))
        features = theirs.features(images, *(site.name for site in channels))
        return _Store({site: features[site.name] for site in channels}, channels)

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        store = context.prepared(self)
        # Drawn on the host, so that a layer at which no row mixes costs nothing.
        draws = replace(context.draws.at(self.name), device=torch.device("cpu"))
        chosen = draws.coin("mix", self.p, (len(store.features),)).numpy().T
        edits = [
            Edit(site, partial(self._mix, store, rows) if rows.any() else None)
            for site, rows in zip(store.features, chosen, strict=True)
        ]
        return self.base.estimate(x, state, self.editing(context, edits))

    def _mix(self, store: _Store, chosen: NDArray[np.bool_], values: Tensor, passing: Passing) -> Tensor:
        rows = np.flatnonzero(passing.of(chosen))
        if not len(rows):
            return values
        draws = passing.draws.take(rows)
        stored = store.features[passing.site]
        shares = draws.uniform("share", store.channels[passing.site], 0, self.high)
        mixed_in = shares * stored[draws.integers("partner", len(stored))]
        index = to_device(rows, values.device)
        kept = shares.new_ones(len(values), *shares.shape[1:]).index_copy_(0, index, 1 - shares)
        return (values * kept).index_put_((index,), mixed_in, accumulate=True)


def _mixing_sites(survey: Survey) -> dict[Site, tuple[int, ...]]:
    """Each linear layer, and each convolution at most a quarter as wide as the image, with its channels' shape."""
    found = {}
    for member in range(survey.members):
        sites = survey.of(member)
        # A batch norm is affine in each channel, so mixing after it gives the same, and lets it be folded.
        normalised = dict(survey.structures[member].norms)
        image_width = max((site.shape[-1] for site in sites if issubclass(site.kind, nn.Conv2d)), default=0)
        for site in sites:
            if site.point != "output":
                continue
            if issubclass(site.kind, nn.Linear):
                found[site] = _along(site, -1)
            elif issubclass(site.kind, nn.Conv2d) and 4 * site.shape[-1] <= image_width:
                found[normalised.get(site, site)] = _along(site, -3)
    return found


def _along(site: Site, axis: int) -> tuple[int, ...]:
    shape = [1] * len(site.shape)
    shape[axis] = site.shape[axis]
    return tuple(shape)
