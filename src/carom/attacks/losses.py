"""Losses. Each gives one number per row, and the attack raises it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, one_hot

from carom.attacks.part import Part, register
from carom.engine.query import Reading
from carom.errors import CaromError
from carom.syntax import argument

_PO_TRIP_CLASSES = 10


@dataclass(frozen=True)
class Loss(Part):
    """Subclasses give `against`. An attack raises it for the label, or lowers it for the target.

    A loss that needs features or a set-up gives `objective` instead.
    """

    needs_logits: ClassVar[bool] = True
    """If false, each pass stops at the loss's layer."""

    def objective(self, reading: Reading, prepared: Any) -> Tensor:
        """One number for each row, to raise. `prepared` is what `prepare` gave for those rows."""
        return self(reading.logits, reading.labels, reading.targets)

    def against(self, logits: Tensor, classes: Tensor) -> Tensor:
        raise NotImplementedError

    def __call__(self, logits: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        return self.against(logits, labels) if targets is None else -self.against(logits, targets)


def logit_of(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def rival_logit(logits: Tensor, classes: Tensor) -> Tensor:
    """The largest logit of any other class."""
    return logits.scatter(1, classes[:, None], -math.inf).amax(1)


def class_logit(reading: Reading) -> Tensor:
    """What an attack must lower: the label's logit, or the negative of the target's."""
    return -Logit().objective(reading, None)


def _log_odds_against(logits: Tensor, classes: Tensor) -> Tensor:
    """log((1 − p) / p), which stays exact where p rounds to 1."""
    return logits.scatter(1, classes[:, None], -math.inf).logsumexp(1) - logit_of(logits, classes)


def _unsaturated(odds: Tensor, both_ends: bool) -> Tensor:
    """Limit the odds without touching their gradient, so that a certain model still shows a direction."""
    limit = -math.log(torch.finfo(odds.dtype).tiny) / 2
    value = odds.detach()
    return value.clamp(-limit, limit if both_ends else None) + (odds - value)


@register
@dataclass(frozen=True)
class CE(Loss):
    """Cross-entropy, −log p_y. The default."""

    def against(self, logits: Tensor, classes: Tensor) -> Tensor:
        return -logsigmoid(-_unsaturated(_log_odds_against(logits, classes), both_ends=False))


@register
@dataclass(frozen=True)
class Prob(Loss):
    """The class's probability, −p_y, which integrated gradients attribute."""

    def against(self, logits: Tensor, classes: Tensor) -> Tensor:
        return -logsigmoid(-_unsaturated(_log_odds_against(logits, classes), both_ends=True)).exp()


@register
@dataclass(frozen=True)
class Logit(Loss):
    """The class's logit, −z_y."""

    paper = "Zhao et al. 2021, On Success and Simplicity"

    def against(self, logits: Tensor, classes: Tensor) -> Tensor:
        return -logit_of(logits, classes)


@register
@dataclass(frozen=True)
class RCE(Loss):
    """Relative cross-entropy, CE(y) − mean over k of CE(k), which equals mean(z) − z_y."""

    paper = "Zhang et al. 2022, arXiv 2204.00089"

    def against(self, logits: Tensor, classes: Tensor) -> Tensor:
        return logits.mean(1) - logit_of(logits, classes)


@register
@dataclass(frozen=True)
class Rival(Loss):
    """RCE that also raises the strongest other classes: w·logsumexp(z without y) + (1 − w)·mean(z) − z_y."""

    w: float = argument(0.5, "weight of the strongest other classes", high=1)

    def against(self, logits: Tensor, classes: Tensor) -> Tensor:
        return self.w * _log_odds_against(logits, classes) + (1 - self.w) * RCE().against(logits, classes)


@register
@dataclass(frozen=True)
class PoTrip(Loss):
    """Poincaré distance from z/‖z‖₁ to the target, plus a triplet term on cosines. Targeted only."""

    name = "Po+Trip"
    aliases = ("PoTrip", "Po-Trip")
    paper = "Li et al. 2020, Towards Transferable Targeted Attack"
    weight: float = argument(0.01, "weight of the triplet term")
    margin: float = argument(0.007, "margin of the triplet term")

    def __call__(self, logits: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        if targets is None:
            raise CaromError("Po+Trip is a targeted loss. Give targets, or choose another loss.")
        if logits.shape[1] < _PO_TRIP_CLASSES:
            raise CaromError(
                f"Po+Trip needs at least {_PO_TRIP_CLASSES} classes, and the surrogate has {logits.shape[1]}. With so "
                "few, its distance falls as the other logits near zero, whichever class leads. Use CE or Logit."
            )
        point = logits / logits.abs().sum(1, keepdim=True)
        goal = one_hot(targets, logits.shape[1]).to(logits) * (1 - 1e-5)
        room = (1 - point.square().sum(1)) * (1 - (1 - 1e-5) ** 2)
        distance = torch.acosh(1 + 2 * (point - goal).square().sum(1) / room)
        cosines = logits.abs() / logits.norm(dim=1, keepdim=True)
        triplet = (logit_of(cosines, labels) - logit_of(cosines, targets) + self.margin).relu()
        return -(distance + self.weight * triplet)


@dataclass(frozen=True)
class Function(Loss):
    """The user's own `function(logits, classes)`."""

    function: Callable[[Tensor, Tensor], Tensor] = field(kw_only=True)

    def against(self, logits: Tensor, classes: Tensor) -> Tensor:
        return torch.as_tensor(self.function(logits, classes))

    def __str__(self) -> str:
        return f"loss:{getattr(self.function, '__qualname__', type(self.function).__name__)}"
