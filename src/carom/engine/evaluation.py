"""One query on one chunk: a forward pass through the taps, the objective, and the backward pass."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from carom.draws import lending
from carom.engine.query import INPUT, REHEARSING, Batch, Edit, Passing, Query, Reading, along_rows, take
from carom.engine.surrogate import Surrogate
from carom.engine.unmasking import unmasked
from carom.errors import CaromError
from carom.models.ensemble import is_defended
from carom.sites.site import Site
from carom.sites.taps import Reached, Visit, visiting


class NoGradient(CaromError):
    """Autograd has no path from the objective to the place where the gradient is wanted."""


def evaluate(surrogate: Surrogate, batch: Batch, query: Query) -> Reading:
    """Answer `query`, which is lined up with the rows of `batch`."""
    if len(batch) == 1 and surrogate.habits.fails_alone:
        twice = np.zeros(2, dtype=np.int64)
        reading = evaluate(surrogate, batch.take(twice), query.take(twice))
        return Reading(**{name: take(value, twice[:1]) for name, value in vars(reading).items()})
    from_the_input = _needs_whole_graph(surrogate, query)
    with surrogate.one_pass(), torch.set_grad_enabled(bool(query.wrt) or from_the_input):
        return _Evaluation(surrogate, batch, query, from_the_input).run()


def _needs_whole_graph(surrogate: Surrogate, query: Query) -> bool:
    if INPUT in query.wrt or surrogate.habits.needs_autograd:
        return True
    # Without one a defence acts as a victim: it keeps no graph, and may show the taps several draws of each image.
    uses_taps = bool(query.keep or query.wrt or query.edits)
    return uses_taps and any(map(is_defended, surrogate.model.modules()))


def sites_of(surrogate: Surrogate, layer: str) -> tuple[Site, ...]:
    sites = surrogate.survey.find(layer) if surrogate.survey else ()
    if not sites or any((site.path, site.point) not in surrogate.taps for site in sites):
        raise CaromError(f"A part asks for the layer {layer}, but did not name it in its `layer` or its `sites`.")
    return sites


class _OnTheWayBack(torch.autograd.Function):
    """The identity, whose gradient passes through a function."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.function = function
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.function(gradient), None


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat([tensor.flatten(1) for tensor in tensors], 1)


class _Evaluation:
    """The objective is computed on detached logits and features, in the working dtype, and differentiated first.

    Each row's slope then enters the model at size 1, so that a confident prediction cannot underflow on its way
    back. `scale` turns any gradient inside the model into the true one again.
    """

    def __init__(self, surrogate: Surrogate, batch: Batch, query: Query, from_the_input: bool) -> None:
        self.surrogate = surrogate
        self.batch = batch
        self.query = query
        self.dtype = batch.inputs.dtype
        self.inputs = batch.inputs.detach().requires_grad_(from_the_input)
        self.sites = {layer: sites_of(surrogate, layer) for layer in (*query.keep, *query.wrt) if layer != INPUT}
        self.live: dict[Site, Tensor] = {}
        """The features at those sites, as nodes of the model's graph."""
        self.scale = _Scale()
        self.memo: dict[Any, Any] = {}

    def run(self) -> Reading:
        query = self.query
        logits = self._forward()
        kept = {site: self._leaf(self.live[site]) for site in self._reached(query.keep)}
        rows = query.objective.rows if query.objective else np.arange(len(self.batch))
        reading = Reading(
            self.batch.labels,
            self.batch.targets,
            self.batch.images,
            rows,
            outputs=None if logits is None else self._leaf(logits),
            features={layer: _joined([kept[site] for site in self._reached([layer])]) for layer in query.keep},
            by_site=kept,
            baseline=self.batch.baseline,
            origins=self.batch.origins,
        )
        if query.objective is None:
            return reading
        value = query.objective.function(reading)
        if (
            not isinstance(value, Tensor)
            or value.shape != (len(self.batch),)
            or (query.wrt and not value.requires_grad)
        ):
            raise CaromError('A loss must return one differentiable number per image, as with reduction="none".')
        if not query.wrt:
            return replace(reading, values=value)
        ends = [(self.live[site], leaf) for site, leaf in kept.items()]
        if logits is not None:
            ends.append((logits, reading.logits))
        return replace(reading, values=value.detach(), gradients=self._backward(value, ends))

    def _leaf(self, values: Tensor) -> Tensor:
        return values.detach().to(self.dtype).requires_grad_(bool(self.query.wrt))

    def _reached(self, layers: Iterable[str]) -> list[Site]:
        """The sites of these layers, but for those in members that were skipped."""
        reached = []
        for layer in layers:
            found = [site for site in self.sites[layer] if site in self.live]
            if not found:
                raise CaromError(f"This pass did not go through the layer {layer}. Choose one that always runs.")
            reached += found
        return reached

    def _forward(self) -> Tensor | None:
        query = self.query
        needed = {site for sites in self.sites.values() for site in sites}
        edits: dict[Site, list[tuple[Edit, Passing]]] = {site: [] for site in needed}
        for number, bound in enumerate(query.edits):
            site = bound.function.site
            sites_of(self.surrogate, site.name)
            draws = self.batch.draws.at("edit", number, site.name)
            passing = Passing(site, bound.rows, draws, self.memo, self.batch.baseline.get(site))
            edits.setdefault(site, []).append((bound.function, passing))
        actions = {site: partial(self._at_site, site, site in needed, edits[site]) for site in edits}
        visit = Visit(actions, until=() if query.logits else needed)
        with visiting(visit), lending(self.batch.draws), suppress(Reached):
            forward = partial(self.surrogate.forward, members=query.members)
            if query.unmasked and INPUT in query.wrt:
                return unmasked(forward, self.inputs, query.unmasked, cut=bool(self.surrogate.no_gradient))
            return forward(self.inputs)
        return None

    def _at_site(self, site: Site, needed: bool, edits: list[tuple[Edit, Passing]], values: Tensor) -> Tensor:
        for edit, passing in edits:
            if edit.forward:
                with torch.autocast(values.device.type, enabled=False):
                    values = edit.forward(values.to(self.dtype), passing).to(values.dtype)
            if edit.backward and values.requires_grad:
                values = _OnTheWayBack.apply(values, partial(self.scale.undone_for, edit.backward, passing))
        if not needed:
            return values
        # The view is a node of its own, so its gradient is only what comes through this site.
        values = values.view_as(values) if values.requires_grad else values.detach()
        wanted = any(site in self.sites[layer] for layer in self.query.wrt if layer != INPUT)
        self.live[site] = values.requires_grad_() if wanted else values
        return values.clone()  # The next layer may work in place.

    def _seeds(self, value: Tensor, ends: list[tuple[Tensor, Tensor]]) -> tuple[list[Tensor], list[Tensor]]:
        """Where the model's backward pass starts, and with which scaled slopes."""
        found = torch.autograd.grad(value.sum(), [leaf for _, leaf in ends], retain_graph=True, allow_unused=True)
        slopes = [(live, slope) for (live, _), slope in zip(ends, found, strict=True) if slope is not None]
        largest = [slope.abs().reshape(len(slope), -1).amax(1) for _, slope in slopes]
        size = torch.stack(largest).amax(0) if largest else torch.zeros_like(value)
        size = size.clamp_min(torch.finfo(self.dtype).tiny).where(size != 0, 1)
        lift = self.surrogate.lift
        self.scale.factors = size / lift

        starts = [live for live, _ in slopes if live.requires_grad]
        seeds = [
            (slope / along_rows(size, slope) * lift).to(live.dtype) for live, slope in slopes if live.requires_grad
        ]
        # The value itself leads into the model only if the loss took a feature from a hook of its own.
        return [value, *starts], [(lift / size).to(value.dtype), *seeds]

    def _backward(self, value: Tensor, ends: list[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        """`ends` pairs each tensor of the model that the objective saw with its detached twin."""
        starts, seeds = self._seeds(value, ends)
        gradients = {}
        places = {
            layer: [self.inputs] if layer == INPUT else [self.live[site] for site in self._reached([layer])]
            for layer in self.query.wrt
        }
        sources = [source for each in places.values() for source in each]
        if self.query.rehearsal:
            self.memo[REHEARSING] = True
            torch.autograd.grad(starts, sources, seeds, retain_graph=True, allow_unused=True)
            self.memo[REHEARSING] = False
        results = iter(torch.autograd.grad(starts, sources, seeds, allow_unused=True))
        for layer, each in places.items():
            parts = [next(results) for _ in each]
            if any(part is None for part in parts):
                place = "the images" if layer == INPUT else f"the layer {layer}"
                raise NoGradient(f"No gradient leads from the objective to {place}.")
            gradients[layer] = self.scale.undo(_joined(parts))
        return gradients


class _Scale:
    """What each row's gradient was divided by on its way into the model.

    It is apart from the evaluation so that the graph, which refers to it, does not keep itself alive.
    """

    factors: Tensor

    def undo(self, gradient: Tensor) -> Tensor:
        return gradient.to(self.factors.dtype).contiguous() * along_rows(self.factors, gradient)

    def undone_for(self, edit: Callable[[Tensor, Passing], Tensor], passing: Passing, gradient: Tensor) -> Tensor:
        """An edit sees the true gradient."""
        return (edit(self.undo(gradient), passing) / along_rows(self.factors, gradient)).to(gradient.dtype)
