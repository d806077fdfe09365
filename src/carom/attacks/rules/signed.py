"""Rules that step along the sign of the gradient or of its momentum."""

from dataclasses import dataclass

from torch import Tensor

from carom.attacks.budget import confined
from carom.attacks.context import Context
from carom.attacks.estimators.base import State
from carom.attacks.part import register
from carom.attacks.rules.base import Move, Rule, Update, accumulate
from carom.syntax import argument

STRIDE = "step, as a multiple of α"


@register
@dataclass(frozen=True)
class Iterative(Update):
    """x ← x + α·sign(g)."""

    name = "I"
    aliases = ("BIM", "IFGSM")
    paper = "Kurakin et al. 2017, Adversarial Examples in the Physical World"
    stride: float = argument(1.0, STRIDE)

    def update(self, gradient: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return self.stride * context.direction(gradient), None


@register
@dataclass(frozen=True)
class FGSM(Iterative):
    """One step of ε·sign(g), whatever `steps` says."""

    paper = "Goodfellow et al. 2015, Explaining and Harnessing Adversarial Examples"
    single_step = True


@register
@dataclass(frozen=True)
class PGD(Iterative):
    """I-FGSM from a uniformly random start, with α = 2.5ε/T."""

    paper = "Madry et al. 2018, Towards Deep Learning Models Resistant to Adversarial Attacks"
    radius: float = argument(1.0, "radius of the start, as a multiple of ε")

    def default_alpha(self, eps: float, steps: int) -> float:
        return 2.5 * eps / steps

    def start(self, origin: Tensor, context: Context) -> Tensor:
        noise = context.at("start").noise(origin, self.radius)
        return context.project(origin + confined(noise, context.mask, context.norm))


@register
@dataclass(frozen=True)
class MI(Update):
    """m ← μm + n(g), then x ← x + α·sign(m). The default rule."""

    aliases = ("MIM", "MIFGSM")
    paper = "Dong et al. 2018, Boosting Adversarial Attacks with Momentum"
    mu: float = argument(1.0, "decay of the momentum", high=2)
    stride: float = argument(1.0, STRIDE)

    def update(self, gradient: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        momentum = accumulate(state, self.mu, gradient)
        return self.stride * context.direction(momentum), momentum

    def move(self, estimate: Tensor, state: State, context: Context) -> tuple[Move, State]:
        move, momentum = super().move(estimate, state, context)
        return move._replace(momentum=momentum), momentum


@register
@dataclass(frozen=True)
class NI(MI):
    """MI with the gradient taken at x + αμm."""

    aliases = ("NIM", "NIFGSM")
    paper = "Lin et al. 2020, Nesterov Accelerated Gradient and Scale Invariance"

    def look_ahead(self, state: State, context: Context) -> Tensor | None:
        return None if state is None else (context.alpha * self.stride * self.mu) * state


@register
@dataclass(frozen=True)
class Noise(Rule):
    """A control that asks no model: every value moves by ±ε at random."""

    single_step = True

    def step(self, x: Tensor, state: State, context: Context) -> tuple[Move, State]:
        signs = context.draws.uniform("signs", x.shape[1:], -1, 1).sign()
        return Move(confined(signs, context.mask, context.norm), signs, signs), None

    def cost(self, step: int, steps: int) -> int:
        return 0
