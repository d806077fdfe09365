"""Attacks that disturb features without asking what class they stand for."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.estimators.base import State
from carom.attacks.inside.at_layer import AtLayer
from carom.attacks.inside.layout import measure_layouts
from carom.attacks.part import LAYER, Part, register
from carom.attacks.rules.signed import PGD, Iterative
from carom.engine.query import Reading
from carom.errors import CaromError
from carom.sites.site import Site
from carom.sites.survey import Survey
from carom.syntax import argument


def _refuse_targets(part: Part, context: Context) -> None:
    if context.targets is not None:
        raise CaromError(f"{part.name} reads no class, so it cannot aim at a target. Drop the targets, or use ILPD.")


def _share(site: Site, context: Context) -> float:
    """The weight of the site's member. Members that lie inside a defence or another ensemble count equally."""
    return context.members[site.member] if len(context.members) == context.survey.members else 1.0


@dataclass(frozen=True)
class _LongSignSteps(AtLayer):
    """100 steps without momentum, on an objective that needs no set-up."""

    default_steps = 100

    def implies(self) -> tuple[Part, ...]:
        return (Iterative(),)

    def prepare(self, clean: Tensor, context: Context) -> dict[Site, float]:
        _refuse_targets(self, context)
        return {site: _share(site, context) for site in context.sites(self.layer)}


@register
@dataclass(frozen=True)
class DR(_LongSignSteps):
    """Lower the standard deviation of F(x), with no label. Runs 100 steps of ε/16, and its rule is I."""

    paper = "Lu et al. 2020, arXiv 1911.11616"
    tied_to_positions = False

    def default_alpha(self, eps: float, steps: int) -> float:
        return eps / min(steps, 16)

    def score(self, reading: Reading, site: Site, share: float) -> Tensor:
        return -share * reading.by_site[site].flatten(1).std(1)


@register
@dataclass(frozen=True)
class SSP(_LongSignSteps):
    """Raise the mean square of F(x) − F(x₀), with no label. Runs 100 steps of 0.16ε, and its rule is I."""

    paper = "Naseer et al. 2020, arXiv 2006.04924"

    def default_alpha(self, eps: float, steps: int) -> float:
        return eps * max(0.01 / (16 / 255), 1 / steps)

    def asking(self, context: Context) -> Context:
        return context.pursuing(self).comparing(context.clean, self.layer)

    def score(self, reading: Reading, site: Site, share: float) -> Tensor:
        return share * (reading.by_site[site] - reading.baseline[site]).square().flatten(1).mean(1)

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return super().estimate(self._off_the_minimum(x, context), state, context)

    def read(self, x: Tensor, state: State, context: Context) -> tuple[Reading, State]:
        return super().read(self._off_the_minimum(x, context), state, context)

    def _off_the_minimum(self, x: Tensor, context: Context) -> Tensor:
        """The gradient is zero at x₀, where NGI and GI return after any random start. So ask at a random neighbour."""
        at_clean = (x == context.clean).flatten(1).all(1).view(-1, 1, 1, 1)
        neighbour = (x + context.at(self.name).noise(x, 1)).clamp(0, 1)
        return torch.where(at_clean, neighbour, x)


class _Disrupted(NamedTuple):
    share: float
    channel_axis: int


class _Blocks(NamedTuple):
    layers: tuple[str, ...]
    sites: dict[Site, _Disrupted]


def _log_energy(features: Tensor) -> Tensor:
    energy = features.square().flatten(1).sum(1)
    return energy.clamp_min(torch.finfo(energy.dtype).tiny).log()


@register
@dataclass(frozen=True)
class FDA(AtLayer):
    """In each block, raise log‖F(x)‖² where F(x₀) is below its mean over channels, and lower it elsewhere. Runs PGD."""

    paper = "Ganeshan et al. 2019, arXiv 1909.04385"
    layer: str = argument("all", f"all for every block's output, or {LAYER}")

    def implies(self) -> tuple[Part, ...]:
        return (PGD(stride=0.5),)  # Ten steps are then of ε/8.

    @property
    def layers(self) -> tuple[str, ...]:
        return () if self.layer == "all" else (self.layer,)

    def _layers_in(self, survey: Survey) -> tuple[str, ...]:
        """Its one layer, or a depth for each block."""
        depths = (f"{percent}%" for percent in range(1, 101))
        return self.layers or tuple({survey.find(depth): depth for depth in depths}.values())

    def sites(self, survey: Survey) -> list[Site]:
        return list(dict.fromkeys(site for layer in self._layers_in(survey) for site in survey.find(layer)))

    def prepare(self, clean: Tensor, context: Context) -> _Blocks:
        _refuse_targets(self, context)
        layers = self._layers_in(context.survey)
        layouts = measure_layouts(context, *layers)
        sites = {}
        for site, layout in layouts.items():
            blocks = sum(other.member == site.member for other in layouts)
            sites[site] = _Disrupted(_share(site, context) / blocks, layout.channel_axis)
        return _Blocks(layers, sites)

    def asking(self, context: Context) -> Context:
        blocks = context.prepared(self)
        raising = context.raising(lambda reading: self.objective(reading, blocks.sites), blocks.layers, logits=False)
        return raising.comparing(context.clean, blocks.layers)

    def score(self, reading: Reading, site: Site, block: _Disrupted) -> Tensor:
        features = reading.by_site[site]
        clean = reading.baseline[site]
        weak = clean < clean.mean(block.channel_axis, keepdim=True)
        return block.share * (_log_energy(features * weak) - _log_energy(features * ~weak))
