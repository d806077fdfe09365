"""Attacks that fix a weight for each of a layer's features, and then lower the weighted sum."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from carom.attacks.budget import unit
from carom.attacks.context import Context
from carom.attacks.inside.at_layer import AtLayer
from carom.attacks.inside.layout import Layout, measure_layouts, split
from carom.attacks.loop import finish, walk_cost
from carom.attacks.losses import CE, Prob, class_logit
from carom.attacks.part import Part, count, register
from carom.attacks.rules.signed import MI, Iterative
from carom.attacks.views.basic import Mask
from carom.attacks.views.integrated import MIG
from carom.engine.query import INPUT, Reading
from carom.sites.site import Site
from carom.syntax import argument

_VALUES_AT_224 = 3 * 224 * 224


class Weights(NamedTuple):
    values: Tensor
    layout: Layout

    def lined_up(self, reading: Reading) -> Tensor:
        """The weights, moved as the views moved each copy."""
        return self.values if reading.origins is None else self.layout.moved(self.values, reading.origins)


@dataclass(frozen=True)
class Weighted(AtLayer):
    """Lower ⟨w, F(x)⟩. Subclasses give w as `importance`."""

    def importance(self, clean: Tensor, context: Context) -> Tensor:
        """A weight for each feature of each image. Only its direction matters."""
        raise NotImplementedError

    def prepare(self, clean: Tensor, context: Context) -> dict[Site, Weights]:
        importance = split(unit(self.importance(clean, context), "l2"), context.sites(self.layer))
        layouts = measure_layouts(context, self.layer)
        return {site: Weights(values, layouts[site]) for site, values in importance.items()}

    def asking(self, context: Context) -> Context:
        return context.pursuing(self).with_origins()

    def score(self, reading: Reading, site: Site, weights: Weights) -> Tensor:
        return -(reading.by_site[site] * weights.lined_up(reading)).flatten(1).sum(1)


def _class_probability(reading: Reading) -> Tensor:
    """What an attack must lower: the label's probability, or the negative of the target's."""
    return -Prob().objective(reading, None)


def _cross_entropy(reading: Reading) -> Tensor:
    return CE().objective(reading, None)


@register
@dataclass(frozen=True)
class FIA(Weighted):
    """Suppress the features that matter for the label: lower ⟨w, F(x)⟩, with w the mean ∇z_y at F over random masks."""

    paper = "Wang et al. 2021, arXiv 2107.14185"
    n: int = count(30, "masks")
    p: float = argument(0.7, "chance that a mask keeps a value", high=1)

    def set_up_cost(self, steps: int) -> int:
        return self.n

    def importance(self, clean: Tensor, context: Context) -> Tensor:
        masked = context.through(Mask(self.p, "element", self.n))
        return masked.read(clean, objective=class_logit, wrt=self.layer).gradient


@register
@dataclass(frozen=True)
class BFA(Weighted):
    """FIA with w = Σ ∇z_y at F over the probes uₖ = x₀ + η·∇CE(uₖ₋₁)/‖∇CE(uₖ₋₁)‖₂, which stand in for other models."""

    paper = "Wang et al. 2024, Improving the Transferability of Adversarial Examples through Black-Box Feature Attacks"
    n: int = count(30, "probes")
    eta: float = argument(28.0, "a probe's L2 distance at 3×224×224; other sizes keep the distance per pixel")

    def set_up_cost(self, steps: int) -> int:
        return 2 * self.n

    def importance(self, clean: Tensor, context: Context) -> Tensor:
        per_pixel = self.eta / math.sqrt(_VALUES_AT_224)
        probe = clean
        total = clean.new_zeros(())
        for number in range(self.n):
            here = context.at(number)
            ascent = here.read(probe, objective=_cross_entropy).gradient
            probe = clean + per_pixel * unit(ascent, "l2")
            total = total + here.read(probe, objective=class_logit, wrt=self.layer).gradient
        return total


@register
@dataclass(frozen=True)
class NAA(Weighted):
    """Lower ΣA⁺ − γ·ΣA⁻, for the attribution A = w ⊙ (F(x) − F(black)), with w the mean ∇p_y at F over (k/n)·x₀."""

    paper = "Zhang et al. 2022, arXiv 2204.00008"
    n: int = count(30, "points on the path from black")
    gamma: float = argument(1.0, "weight of the negative attributions")

    def set_up_cost(self, steps: int) -> int:
        return self.n

    def importance(self, clean: Tensor, context: Context) -> Tensor:
        path = context.through(MIG(self.n))
        return path.read(clean, objective=_class_probability, wrt=self.layer).gradient

    def asking(self, context: Context) -> Context:
        context = super().asking(context)
        # At γ = 1 the black image only adds a constant.
        return context if self.gamma == 1 else context.comparing(torch.zeros_like(context.clean), self.layer)

    def score(self, reading: Reading, site: Site, weights: Weights) -> Tensor:
        if self.gamma == 1:
            return super().score(reading, site, weights)
        attribution = weights.lined_up(reading) * (reading.by_site[site] - reading.baseline[site])
        return -attribution.where(attribution >= 0, self.gamma * attribution).flatten(1).sum(1)


@register
@dataclass(frozen=True)
class DANAA(Weighted):
    """NAA with w = Σ ∇p_y at F over noisy points of a path from x₀ that descends p_y by sign steps. Runs 15 steps."""

    paper = "Jin et al. 2023, arXiv 2310.10427"
    default_steps = 15
    n: int = count(30, "points on the path")
    sigma: float = argument(0.125, "deviation of the noise at each point")
    rate: float = argument(0.00125, "step along the path")

    def set_up_cost(self, steps: int) -> int:
        return self.n

    def importance(self, clean: Tensor, context: Context) -> Tensor:
        point = clean
        total = clean.new_zeros(())
        for number in range(self.n):
            here = context.at(number)
            noisy = point + here.draws.normal("noise", clean.shape[1:], self.sigma)
            gradients = here.read(noisy, objective=_class_probability, wrt=(INPUT, self.layer)).gradients
            point = point - self.rate * gradients[INPUT].sign()
            total = total + gradients[self.layer]
        return total


@register
@dataclass(frozen=True)
class ILA(Weighted):
    """Run MI to a guide x′, then from x₀ raise ⟨F(x) − F(x₀), F(x′) − F(x₀)⟩. Its rule is I."""

    paper = "Huang et al. 2019, arXiv 1907.10823"
    uses_loss = True
    n: int = count(10, "steps to the guide, of ε/n each")
    mu: float = argument(1.0, "decay of the guide's momentum", high=2)

    @property
    def _guide_rule(self) -> MI:
        return MI(self.mu, base=self.base)

    def implies(self) -> tuple[Part, ...]:
        return (Iterative(),)

    def set_up_cost(self, steps: int) -> int:
        return walk_cost(self._guide_rule, self.n)

    def importance(self, clean: Tensor, context: Context) -> Tensor:
        guide = finish(self._guide_rule, clean, self.n, replace(context, alpha=context.eps / self.n)).x
        return context.features(clean, self.layer)[self.layer] - context.features(guide, self.layer)[self.layer]
