"""Rules for combining the members of an ensemble."""

from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.estimators.base import Estimator, State
from carom.attacks.part import register
from carom.syntax import argument


@register
@dataclass(frozen=True)
class AdaEA(Estimator):
    """Weigh each member by how well its step transfers to the others, and drop pixels where the members disagree."""

    paper = "Chen et al. 2023, arXiv 2308.02897"
    stage = 70
    beta: float = argument(10.0, "sharpness of the softmax over the members")
    threshold: float = argument(-0.3, "least mean cosine between the members' gradients at a pixel", -1, 1)

    def cost(self, step: int, steps: int) -> int:
        return 2 * self.base.cost(step, steps)

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        members = [context.member(number) for number in range(len(context.members))]
        *states, joint_state = state or [None] * (len(members) + 1)
        gradients, states = zip(*map(self.base.estimate, [x] * len(members), states, members), strict=True)
        stepped = [context.project(x + context.alpha * context.direction(gradient)) for gradient in gradients]
        # losses[row, i, k] is member i's loss after member k's step.
        losses = torch.stack([torch.stack([m.read(point, wrt=None).value for point in stepped], 1) for m in members], 1)
        weights = self._weights(losses.abs(), context)
        gradient, joint_state = self.base.estimate(x, joint_state, context.weighing(weights))
        cosines = [torch.cosine_similarity(a, b, dim=1, eps=1e-30) for a, b in combinations(gradients, 2)]
        agreement = torch.stack(cosines).mean(0)[:, None]
        return gradient * (agreement >= self.threshold), (*states, joint_state)

    def _weights(self, losses: Tensor, context: Context) -> Tensor:
        tiny = torch.finfo(losses.dtype).tiny
        ratios = losses.clamp_min(tiny) / losses.diagonal(dim1=1, dim2=2).clamp_min(tiny)[:, :, None]
        if context.targets is not None:  # A step towards a target makes the loss smaller.
            ratios = 1 / ratios
        # Each member's ratio with itself adds the same 1 to every score, which the softmax ignores.
        scores = (self.beta * ratios.sum(1)).nan_to_num()
        # A weight that underflows to zero would skip a pass, and the cost would no longer be known.
        return scores.softmax(1).clamp_min(tiny)
