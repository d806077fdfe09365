"""Estimators that first search against the attack, and take the gradient at the worst case they find."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from carom.attacks.budget import Ball
from carom.attacks.context import Context
from carom.attacks.estimators.base import Estimator, State, average
from carom.attacks.loop import finish
from carom.attacks.part import count, register
from carom.attacks.rules.signed import PGD
from carom.attacks.views.geometry import bulge
from carom.draws import Indices
from carom.syntax import argument


@register
@dataclass(frozen=True)
class RAP(Estimator):
    """After a late start, g at x + r, where PGD against the attack's goal finds r. Runs 400 steps of ε/8."""

    paper = "Qin et al. 2022, Boosting the Transferability of Adversarial Attacks with Reverse Adversarial Perturbation"
    stage = 10
    default_steps = 400
    late: float = argument(0.25, "share of the steps taken before the search starts", high=1)
    n: int = count(8, "steps of the search")
    radius: float = argument(1.0, "bound on r, as a multiple of ε")
    size: float = argument(0.125, "step of the search, as a multiple of ε")

    def default_alpha(self, eps: float, steps: int) -> float:
        return eps / min(steps, 8)

    def _searches(self, step: int, steps: int) -> bool:
        return step >= int(self.late * steps)

    def cost(self, step: int, steps: int) -> int:
        return self.base.cost(step, steps) + self.n * self._searches(step, steps)

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        if self._searches(context.step, context.steps):
            ball = Ball(x, self.radius * context.eps, context.norm)
            search = replace(
                context.at(self.name), alpha=-self.size * context.eps, ball=ball, views=(), look_ahead=None
            )
            x = finish(PGD(radius=self.radius), x, self.n, search).x
        return self.base.estimate(x, state, context)


@register
@dataclass(frozen=True)
class DeCoWA(Estimator):
    """The mean gradient through thin-plate warps. Each moves the centre at random, then one step down the loss."""

    paper = "Lin et al. 2024, arXiv 2402.03951"
    stage = 60
    n: int = count(20, "warps")
    radius: float = argument(1.0, "how far the centre moves, as a share of the half-width")
    rho: float = argument(0.01, "rate of the step down the loss")

    @property
    def moves_pixels(self) -> bool:
        return True

    def cost(self, step: int, steps: int) -> int:
        return 2 * self.n * self.base.cost(step, steps)

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return average(self._warp, self.n, x, state, context.at(self.name))

    def _warp(self, x: Tensor, numbers: Indices, state: State, context: Context) -> tuple[Tensor, State]:
        at_first, at_second = state or (None, None)
        centre = context.draws.uniform("centre", (2,), -self.radius, self.radius).requires_grad_()
        slope, at_first = self._pull_back(bulge(x, centre), centre, at_first, context)
        x = x.detach().requires_grad_()
        gradient, at_second = self._pull_back(bulge(x, centre.detach() - self.rho * slope), x, at_second, context)
        return gradient, (at_first, at_second)

    def _pull_back(self, warped: Tensor, source: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        gradient, state = self.base.estimate(warped.detach(), state, context)
        return torch.autograd.grad(warped, source, gradient)[0], state
