"""Estimators that sample random neighbours of x."""

from dataclasses import dataclass

from torch import Tensor

from carom.attacks.budget import normalise
from carom.attacks.context import Context
from carom.attacks.estimators.base import Estimator, State, average
from carom.attacks.part import Part, count, register
from carom.attacks.rules.base import accumulate
from carom.attacks.rules.signed import MI
from carom.draws import Indices
from carom.syntax import argument

_RADIUS = "radius of the neighbourhood, as a multiple of ε"


@register
@dataclass(frozen=True)
class VT(Estimator):
    """Variance tuning: g + v, where v = (mean gradient at x + U(βε)) − g comes from the step before."""

    paper = "Wang and He 2021, Enhancing the Transferability of Adversarial Attacks through Variance Tuning"
    stage = 20
    n: int = count(20, "neighbours")
    beta: float = argument(1.5, _RADIUS)

    def cost(self, step: int, steps: int) -> int:
        # Nothing would use the last step's v.
        return self.base.cost(step, steps) * (1 + self.n * (step < steps - 1))

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        variance, at_centre, around = state or (None, None, None)
        gradient, at_centre = self.base.estimate(x, at_centre, context)
        tuned = accumulate(variance, 1, gradient)
        if context.step < context.steps - 1:
            iterate = x if context.look_ahead is None else x - context.look_ahead
            mean, around = average(self._neighbour, self.n, iterate, around, context.at(self.name))
            variance = mean - gradient
        return tuned, (variance, at_centre, around)

    def _neighbour(self, x: Tensor, numbers: Indices, state: State, context: Context) -> tuple[Tensor, State]:
        return self.base.estimate(x + context.noise(x, self.beta), state, context)


@register
@dataclass(frozen=True)
class PGN(Estimator):
    """The mean of (1 − δ)g₁ + δg₂, with g₁ at x′ = x + U(ζε) and g₂ at x′ − α·n(g₁)."""

    paper = "Ge et al. 2023, Boosting Adversarial Transferability by Achieving Flat Local Maxima"
    n: int = count(20, "neighbours")
    zeta: float = argument(3.0, _RADIUS)
    delta: float = argument(0.5, "weight of the second gradient", high=1)

    def cost(self, step: int, steps: int) -> int:
        return 2 * self.n * self.base.cost(step, steps)

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return average(self._neighbour, self.n, x, state, context.at(self.name))

    def _neighbour(self, x: Tensor, numbers: Indices, state: State, context: Context) -> tuple[Tensor, State]:
        at_first, at_second = state or (None, None)
        x = x + context.noise(x, self.zeta)
        first, at_first = self.base.estimate(x, at_first, context)
        second, at_second = self.base.estimate(x - context.alpha * normalise(first), at_second, context.at("second"))
        return first.lerp(second, self.delta), (at_first, at_second)


@register
@dataclass(frozen=True)
class MEF(Estimator):
    """The mean of gᵢ at x + U(γε) + ξε·hᵢ, where hᵢ ← n(gᵢ) − decay·hᵢ. Runs 20 steps of ε/10 with MI(mu=0.5)."""

    paper = "Qiu et al. 2024, arXiv 2405.16181"
    default_steps = 20
    n: int = count(20, "neighbours")
    gamma: float = argument(2.0, _RADIUS)
    xi: float = argument(0.15, "weight of hᵢ, as a multiple of ε")
    decay: float = argument(0.9, "decay of hᵢ", high=1)

    def implies(self) -> tuple[Part, ...]:
        return (MI(mu=0.5),)

    def default_alpha(self, eps: float, steps: int) -> float:
        return eps / min(steps, 10)

    def cost(self, step: int, steps: int) -> int:
        return self.n * self.base.cost(step, steps)

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return average(self._neighbour, self.n, x, state, context.at(self.name))

    def _neighbour(self, x: Tensor, numbers: Indices, state: State, context: Context) -> tuple[Tensor, State]:
        history, below = state or (None, None)
        x = accumulate(history, self.xi * context.eps, x + context.noise(x, self.gamma))
        gradient, below = self.base.estimate(x, below, context)
        return gradient, (accumulate(history, -self.decay, normalise(gradient)), below)
