"""Attacking through a layer whose perturbation is damped, so that it has to grow large there."""

from dataclasses import dataclass

from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.inside.at_layer import AtLayer
from carom.attacks.part import Part, register
from carom.attacks.rules.signed import Iterative
from carom.engine.query import Edit, Passing
from carom.syntax import argument


@register
@dataclass(frozen=True)
class ILPD(AtLayer):
    """Raise the loss with F(x) replaced by γF(x) + (1 − γ)F(x₀ + noise). Runs 100 steps of ε/8, and its rule is I."""

    paper = "Li et al. 2023, arXiv 2304.13410"
    default_steps = 100
    uses_loss = True
    gamma: float = argument(0.1, "share of F(x) that is kept; the paper's γ is its reciprocal", low=1e-3, high=1)
    sigma: float = argument(0.05, "deviation of the noise")

    def implies(self) -> tuple[Part, ...]:
        return (Iterative(),)

    def default_alpha(self, eps: float, steps: int) -> float:
        return eps / min(steps, 8)

    def asking(self, context: Context) -> Context:
        clean = context.clean
        noisy = clean + context.draws.at(self.name).normal("noise", clean.shape[1:], self.sigma)
        edits = [Edit(site, forward=self._decayed) for site in context.sites(self.layer)]
        return context.comparing(noisy, self.layer).editing(*edits)

    def _decayed(self, features: Tensor, passing: Passing) -> Tensor:
        assert passing.baseline is not None
        return passing.baseline.lerp(features, self.gamma)
