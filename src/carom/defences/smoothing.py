"""Randomised smoothing."""

import math
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import torch
from torch import Tensor, nn

from carom.defences.base import MAX_DRAWS, RandomDefence, Stage
from carom.defences.weights import IMAGENET, filled, find_weights
from carom.draws import Draws
from carom.errors import CaromError
from carom.models.checkpoints import read_state_dict
from carom.models.model import Model, resize
from carom.syntax import argument

_PUBLISHED = (
    "imagenet/resnet50/noise_0.25/checkpoint.pth.tar (or the one for your sigma), from the archive at "
    "drive.google.com/file/d/1h_TpbXm5haY5f-l4--IKylmdz6tvPoR4 (github.com/locuslab/smoothing)"
)


@dataclass(frozen=True)
class Smoothing(RandomDefence):
    """Randomised smoothing: a vote under Gaussian noise, with abstention (Cohen et al., 2019).

    It abstains when a two-sided binomial test of the top two counts gives p > `alpha`. With `weights` it brings the
    published noise-trained ResNet-50. Votes have no gradient, so a surrogate averages probabilities instead.
    """

    name = "rs"

    sigma: float = argument(0.25, "deviation of the noise", 0, 4)
    votes: int = argument(100, "noisy copies that vote", 1, MAX_DRAWS)
    alpha: float = argument(0.001, "level of the test for abstaining", 1e-12, 1)
    weights: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.votes < (fewest := math.ceil(1 - math.log2(self.alpha))):
            raise CaromError(
                f"rs(votes={self.votes}) would abstain on every image at alpha={self.alpha:g}. "
                f"Give at least {fewest} votes, or alpha=1 never to abstain."
            )
        if self.has_classifier:
            self._file()

    def _file(self) -> Path:
        return find_weights(self.name, self.weights, _PUBLISHED)

    @property
    def has_classifier(self) -> bool:
        return self.weights is not None

    def classifier(self) -> nn.Module:
        from torchvision.models import resnet50

        file = self._file()
        resnet = filled(resnet50, read_state_dict(file), file, "the smoothed ImageNet ResNet-50")
        return Model(resnet, *IMAGENET, size=224, outputs="logits")

    def purify(self, images: Tensor, draws: Draws, stage: Stage) -> Tensor:
        return images + draws.normal("noise", images.shape[1:], self.sigma).to(images.dtype)

    def logits(self, images: Tensor, draws: Draws, stage: Stage) -> Tensor:
        # Resizing after the noise would average part of it away.
        images = resize(images, stage.size)
        if images.requires_grad:
            return self.mean_softmax(images, draws, stage, self.samples)
        counts = reduce(torch.add, map(_count_votes, self.repeated(images, draws, stage, self.votes)))
        # Half a vote each keeps the logits of classes with no votes finite.
        return ((counts + 0.5) / self.votes).log().masked_fill(self._undecided(counts), -math.inf)

    def _undecided(self, counts: Tensor) -> Tensor:
        from scipy.special import betainc

        first, second = counts.topk(2).values.cpu().double().numpy().T
        # With no votes p is 1. The beta function is not defined there, and scipy's versions differ.
        p = (2 * betainc(first.clip(min=1), second + 1, 0.5)).clip(max=1)
        return torch.from_numpy(p > self.alpha).to(counts.device)[:, None]


def _count_votes(group: Tensor) -> Tensor:
    """Votes per class. A draw that abstains casts none, and NaN logits stay NaN rather than pass for a vote."""
    best, choice = group.max(2, keepdim=True)
    vote = best.where(best.isnan(), ~best.isneginf())
    return torch.zeros_like(group).scatter_(2, choice, vote).sum(0)
