"""An estimator that learns, for each image, which transforms to take its gradients through."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.estimators.base import Estimator, State, average
from carom.attacks.part import count, register
from carom.attacks.views.base import Copies
from carom.attacks.views.menu import MENU, operate
from carom.draws import Indices, to_device
from carom.syntax import argument


@register
@dataclass(frozen=True)
class L2T(Estimator):
    """The mean gradient through n pairs of 98 operations, drawn from a softmax policy that ascends chance × loss."""

    paper = "Zhu et al. 2024, arXiv 2405.14077"
    stage = 60
    needs_partners = True
    n: int = count(3, "pairs of operations")
    m: int = count(32, "copies that each pair makes")
    lr: float = argument(0.01, "learning rate of the policy")

    @property
    def moves_pixels(self) -> bool:
        return True

    def cost(self, step: int, steps: int) -> int:
        return self.n * self.m * self.base.cost(step, steps)

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        policy, below = state or (x.new_zeros(len(x), len(MENU)), None)
        context = context.at(self.name)
        chances = policy.softmax(1)
        thresholds = chances.cumsum(1)[:, None, None, :-1]
        pairs = (context.draws.uniform("pairs", (self.n, 2, 1)) > thresholds).sum(3)
        losses = x.new_zeros(len(x) * self.n)

        def sample(stack: Tensor, numbers: Indices, state: State, context: Context) -> tuple[Tensor, State]:
            pair = to_device(np.arange(len(stack)) % len(x) * self.n + numbers // self.m, x.device)
            stack = stack.detach().requires_grad_()
            transformed = stack
            for link, operations in enumerate(pairs.flatten(0, 1)[pair].T):
                copies = Copies(numbers, context.draws.at("link", link), context.eps, context.labels, context.partners)
                transformed = operate(transformed, operations, copies)
            reading, state = self.base.read(transformed.detach(), state, context)
            losses.index_add_(0, pair, reading.value.nan_to_num(0, 0, 0), alpha=1 / self.m)
            return torch.autograd.grad(transformed, stack, reading.gradient)[0], state

        gradient, below = average(sample, self.n * self.m, x, below, context)
        return gradient, (policy + self.lr * _slope(policy, pairs, losses.view(len(x), self.n)), below)


def _slope(policy: Tensor, pairs: Tensor, losses: Tensor) -> Tensor:
    """The gradient, for each row's policy, of the mean over its pairs of the pair's chance times its loss."""
    policy = policy.detach().requires_grad_()
    each = policy.softmax(1).gather(1, pairs.flatten(1)).view(pairs.shape)
    expected = (each[..., 0] * each[..., 1] * losses).mean(1)
    return torch.autograd.grad(expected.sum(), policy)[0]
