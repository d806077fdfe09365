"""What `audit` is held against: the original AutoAttack, PGD with EOT, and the closed form for linear models."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

from audit_models import CACHE, pgd

DRAWS = 100
"""The passes over which a random model's accuracy is averaged."""


@dataclass(frozen=True)
class Measured:
    survivors: float
    seconds: float


def measure(model: nn.Module, clean: Tensor, labels: Tensor, attack: Callable[[], Tensor], random: bool) -> Measured:
    """Time `attack`, and count the images that are right both clean and attacked.

    For a random model, the count is the mean number of attacked images that are right, over fresh draws.
    """
    start = time.process_time()
    adversarial = attack()
    seconds = time.process_time() - start
    torch.manual_seed(1)
    with torch.no_grad():
        if random:
            right = torch.stack([model(adversarial).argmax(1) == labels for _ in range(DRAWS)]).float().mean(0)
        else:
            right = (model(adversarial).argmax(1) == labels) & (model(clean).argmax(1) == labels)
    return Measured(round(float(right.sum()), 1), seconds)


def remembered(name: str, work: Callable[[], Measured]) -> Measured:
    """The result of `work`, which is done once and kept."""
    path = CACHE / ("".join(letter if letter.isalnum() else f"_{ord(letter)}" for letter in name) + ".json")
    if not path.exists():
        path.write_text(json.dumps(asdict(work())))
    return Measured(**json.loads(path.read_text()))


class Connected(nn.Module):
    """Gives a zero gradient where the model gives none, on which the original AutoAttack would stop with an error."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        logits = self.model(x)
        return logits + 0 * x.flatten(1)[:, :1] if x.requires_grad and not logits.requires_grad else logits


def original(model: nn.Module, clean: Tensor, labels: Tensor, eps: float, norm: str, random: bool) -> Tensor:
    """Standard AutoAttack, or its `rand` version. Below four classes, APGD-T is left out: its loss needs them."""
    version = "rand" if random else "standard"
    attack = AutoAttack(Connected(model), eps=eps, norm={"linf": "Linf", "l2": "L2"}[norm], seed=0, version=version)
    classes = model(clean[:1]).shape[1]
    if classes < 4:
        attack.attacks_to_run.remove("apgd-t")
        attack.fab.n_target_classes = classes - 1
    return attack.run_standard_evaluation(clean, labels)[0]


def pgd_eot(model: nn.Module, clean: Tensor, labels: Tensor, eps: float, norm: str) -> Tensor:
    torch.manual_seed(0)
    return pgd(model, clean, labels, eps, norm, steps=50, draws=20)


def closed_form(layer: nn.Linear, clean: Tensor, labels: Tensor, eps: float, norm: str) -> int:
    """The images that no change within the budget and within [0,1] can make a linear model get wrong.

    Against one rival the margin has a fixed slope w. Under L∞ each pixel goes as far along sign(w) as it can. Under
    L2 the best change is λw, cut off by the box, with λ such that its length is eps.
    """
    x = clean.flatten(1).double()[:, None]
    weight = layer.weight.double()
    bias = layer.bias.double()
    slopes = weight - weight[labels, None]
    if norm == "linf":
        worst = (x + eps * slopes.sign()).clamp(0, 1)
    else:
        low = torch.zeros_like(slopes[..., :1])
        high = low + 1e9
        for _ in range(100):
            middle = (low + high) / 2
            too_long = ((x + middle * slopes).clamp(0, 1) - x).norm(dim=2, keepdim=True) > eps
            low = torch.where(too_long, low, middle)
            high = torch.where(too_long, middle, high)
        worst = (x + low * slopes).clamp(0, 1)
    margins = (worst * slopes).sum(2) + bias - bias[labels, None]
    return int((margins.amax(1) <= 0).sum())
