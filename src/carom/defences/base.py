"""What a defence is, and the few operations that defences share.

Images that require grad mean that the defended model is a surrogate; any others, that it is a victim.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from carom.draws import Draws
from carom.models.model import Size, resize
from carom.syntax import argument, check_ranges, spell
from carom.tensors import straight_through

Step = Callable[[Tensor, Draws], Tensor]

MAX_DRAWS = 100_000
_ROWS = 16


class Stage(NamedTuple):
    """A defence's surroundings in a chain."""

    network: nn.Module  # what the defence's `network` returned
    classify: Step  # the rest of the chain, to logits
    size: Size | None  # the classifier's input size


@dataclass(frozen=True)
class Defence:
    """A subclass's fields are its arguments. It defines `purify`, or `once` if it asks the classifier itself."""

    name: ClassVar[str]

    def __post_init__(self) -> None:
        check_ranges(self.name, self)

    def __str__(self) -> str:
        return spell(self.name, self)

    @property
    def has_classifier(self) -> bool:
        """Whether the defence brings its own classifier, and so ends the chain."""
        return False

    def classifier(self) -> nn.Module:
        """Load that classifier."""
        raise NotImplementedError

    def network(self) -> nn.Module:
        """Load the defence's own network, if it has one."""
        return nn.Identity()

    def purify(self, images: Tensor, draws: Draws, stage: Stage) -> Tensor:
        """What the classifier is shown."""
        return images

    def once(self, images: Tensor, draws: Draws, stage: Stage) -> Tensor:
        """The logits for one draw."""
        return stage.classify(self.purify(images, draws, stage), draws)

    def logits(self, images: Tensor, draws: Draws, stage: Stage) -> Tensor:
        """The defended model's answer."""
        return self.once(images, draws, stage)


@dataclass(frozen=True)
class RandomDefence(Defence):
    """Takes one draw as a victim, and averages logits over `samples` draws as a surrogate."""

    seed: int = 0
    samples: int = argument(8, "draws to average as a surrogate", 1, MAX_DRAWS)

    def logits(self, images: Tensor, draws: Draws, stage: Stage) -> Tensor:
        count = self.samples if images.requires_grad else 1
        return reduce(torch.add, (group.sum(0) for group in self.repeated(images, draws, stage, count))) / count

    def mean_softmax(self, images: Tensor, draws: Draws, stage: Stage, count: int) -> Tensor:
        """The logarithm of the mean probabilities over `count` draws. A draw that abstains adds nothing."""
        groups = self.repeated(images, draws, stage, count)
        sums = (group.log_softmax(2).masked_fill(group.isneginf(), -math.inf).logsumexp(0) for group in groups)
        return reduce(torch.logaddexp, sums) - math.log(count)

    def repeated(self, images: Tensor, draws: Draws, stage: Stage, count: int) -> Iterator[Tensor]:
        """Yield the logits of `count` independent draws, in groups of shape (draws, images, classes).

        Memory does not grow with `count`: groups are small, and a surrogate's are recomputed in the backward pass.
        """
        rows, draws = len(images), draws.at(self.seed)
        group = 1 if images.requires_grad else max(1, _ROWS // rows)
        for start in range(0, count, group):
            copies = np.arange(start, min(start + group, count))
            streams = draws.take(np.tile(np.arange(rows), len(copies))).each(copies.repeat(rows))
            batch = images.repeat(len(copies), 1, 1, 1) if len(copies) > 1 else images
            logits = recomputed(self.once, batch, streams, stage) if count > 1 else self.once(batch, streams, stage)
            yield logits.to(draws.dtype).unflatten(0, (len(copies), rows))


def recomputed(function: Callable[..., Tensor], inputs: Tensor, *arguments: Any) -> Tensor:
    """Call `function`, keeping none of its activations for the backward pass."""
    if not inputs.requires_grad:
        return function(inputs, *arguments)
    return checkpoint(function, inputs, *arguments, use_reentrant=False, preserve_rng_state=False)


def as_identity(images: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """The value of `function(images)` with the gradient of the identity."""
    return straight_through(images, function(images.detach()).to(images.dtype))


def to_levels(images: Tensor) -> Tensor:
    """The nearest 8-bit picture, as floats in 0..255."""
    return (images.float() * 255).round().clamp(0, 255)


def fit(images: Tensor, stage: Stage, original: Tensor) -> Tensor:
    """Resize to the classifier's input or, if it states none, back to the size of `original`."""
    return resize(images, stage.size or (original.shape[2], original.shape[3]))
