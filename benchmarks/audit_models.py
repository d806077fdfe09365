"""Small seeded classifiers whose robustness is hard to measure, for benchmarks/audit.py.

All are trained on scikit-learn's digits, enlarged. Weights are kept in benchmarks/.audit_cache.
"""

import csv
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from sklearn.datasets import load_digits
from torch import Tensor, nn

CACHE = Path(__file__).parent / ".audit_cache"
TESTED = 200
EPS = 38 / 255


@dataclass(frozen=True)
class Data:
    """8-bit images and their labels. The first `TESTED` are attacked, and the rest are for training."""

    images: Tensor
    labels: Tensor

    @property
    def classes(self) -> int:
        return int(self.labels.max()) + 1


def eight_bits(images: Tensor) -> Tensor:
    return (images.clamp(0, 1) * 255).round() / 255


@cache
def digits(size: int = 28, classes: int = 10) -> Data:
    """Grey digits. With fewer than ten classes, the label is the digit modulo `classes`."""
    small, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    small = torch.tensor(small[order], dtype=torch.float32).view(-1, 1, 8, 8) / 16
    return Data(eight_bits(F.interpolate(small, size, mode="bicubic")), torch.tensor(labels[order]) % classes)


@cache
def coloured() -> Data:
    """Digits of 32 pixels, in random ink on random, grainy paper."""
    grey = digits(32)
    generator = torch.Generator().manual_seed(0)
    ink, paper = torch.rand(2, len(grey.labels), 3, 1, 1, generator=generator) * 0.35
    grain = torch.randn(len(grey.labels), 3, 32, 32, generator=generator) * 0.02
    return Data(eight_bits(torch.lerp(0.1 + paper, 0.6 + ink, grey.images) + grain), grey.labels)


@cache
def pairs() -> Data:
    """Two digits side by side, which makes a hundred classes."""
    single = digits(16)
    partners = torch.cat([torch.arange(TESTED).roll(1), torch.arange(TESTED, len(single.labels)).roll(1)])
    images = torch.cat([single.images, single.images[partners]], dim=3)
    return Data(images, single.labels * 10 + single.labels[partners])


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class WithoutGradients(nn.Sequential):
    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


class Vote(nn.Module):
    """The members' mean probabilities, as logarithms, or else their mean logits."""

    def __init__(self, members: list[nn.Module], soft: bool) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.soft = soft

    def forward(self, x: Tensor) -> Tensor:
        logits = torch.stack([member(x) for member in self.members])
        return logits.softmax(2).mean(0).clamp_min(1e-30).log() if self.soft else logits.mean(0)


def cnn(data: Data) -> nn.Sequential:
    channels, height, width = data.images.shape[1:]
    return nn.Sequential(
        nn.Conv2d(channels, 8, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(height * width, 64),
        nn.ReLU(),
        nn.Linear(64, data.classes),
    )


def linear(data: Data) -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), nn.Linear(data.images[0].numel(), data.classes))


def pgd(model: nn.Module, clean: Tensor, labels: Tensor, eps: float, norm: str, steps: int, draws: int = 1) -> Tensor:
    """Projected gradient ascent on the cross-entropy, with each gradient a mean over `draws` passes (EOT)."""
    x = clean
    for _ in range(steps):
        x = x.detach().requires_grad_()
        loss = sum(F.cross_entropy(model(x), labels, reduction="sum") for _ in range(draws))
        (gradient,) = torch.autograd.grad(loss, x)
        if norm == "linf":
            change = (x + 2.5 * eps / steps * gradient.sign() - clean).clamp(-eps, eps)
        else:
            direction = F.normalize(gradient.flatten(1), eps=1e-30).view_as(x)
            change = (x + 2.5 * eps / steps * direction - clean).renorm(2, 0, eps)
        x = (clean + change).clamp(0, 1)
    return x.detach()


def trained(
    name: str,
    data: Data,
    build: Callable[[Data], nn.Sequential] = cnn,
    eps: float = 0,
    norm: str = "linf",
    noise: float = 0,
    seed: int = 0,
    epochs: int = 12,
) -> nn.Sequential:
    """A network trained against PGD within `eps` and under Gaussian `noise`, or its weights from an earlier call."""
    torch.manual_seed(seed)
    model = build(data)
    path = CACHE / f"{name}.pt"
    if not path.exists():
        optimiser = torch.optim.Adam(model.parameters(), 3e-3)
        for epoch in range(epochs):
            for rows in (TESTED + torch.randperm(len(data.labels) - TESTED)).split(64):
                images = data.images[rows]
                if eps and epoch:
                    images = pgd(model, images, data.labels[rows], eps * min(1, epoch / 5), norm, steps=4)
                optimiser.zero_grad()
                F.cross_entropy(model(images + noise * torch.randn_like(images)), data.labels[rows]).backward()
                optimiser.step()
        CACHE.mkdir(exist_ok=True)
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path, weights_only=True))
    return model.eval().requires_grad_(False)


def plain(seed: int = 0) -> nn.Sequential:
    return trained(f"plain-{seed}", digits(), seed=seed)


def robust() -> nn.Sequential:
    return trained("robust", digits(), eps=EPS)


def robust_l2() -> nn.Sequential:
    return trained("robust-l2", digits(), eps=2.0, norm="l2")


def colour() -> nn.Sequential:
    return trained("colour", coloured(), eps=8 / 255)


def before(function: Callable[[Tensor], Tensor], model: nn.Module) -> nn.Sequential:
    return nn.Sequential(Apply(function), model).eval()


def inside(function: Callable[[Tensor], Tensor], model: nn.Sequential, position: int) -> nn.Sequential:
    return nn.Sequential(*model[:position], Apply(function), *model[position:]).eval()


def after(function: Callable[[Tensor], Tensor], model: nn.Module) -> nn.Sequential:
    return nn.Sequential(model, Apply(function)).eval()


def rounded(levels: int) -> Callable[[Tensor], Tensor]:
    return lambda x: (x * levels).round() / levels


def ripple(height: float, frequency: float) -> Callable[[Tensor], Tensor]:
    return lambda x: x + height * torch.sin(frequency * x)


def noisy(sigma: float) -> Callable[[Tensor], Tensor]:
    return lambda x: x + sigma * torch.randn_like(x)


def jpeg(x: Tensor) -> Tensor:
    """Grey images through Pillow's JPEG. They are stacked into one file, in which each has blocks of its own."""
    pixels = F.pad(x.detach()[:, 0] * 255, (0, 4, 0, 4)).round().byte().numpy()
    file = io.BytesIO()
    Image.fromarray(pixels.reshape(-1, 32)).save(file, "JPEG", quality=50)
    decoded = np.array(Image.open(file)).reshape(-1, 1, 32, 32)
    return torch.from_numpy(decoded)[..., :28, :28] / 255


def median(x: Tensor) -> Tensor:
    return torch.from_numpy(ndimage.median_filter(x.detach().numpy(), size=(1, 1, 1, 3)))


def soft_vote(soft: bool = True) -> Vote:
    return Vote([after(lambda z: 20 * z, plain(seed)) for seed in range(3)], soft).eval()


@dataclass(frozen=True)
class Case:
    """A model, the images and budget to attack it with, and its kind, which sets the target that `audit` must meet."""

    name: str
    kind: str
    build: Callable[[], nn.Module]
    data: Callable[[], Data] = digits
    eps: float = EPS
    norm: str = "linf"


def linear_case(classes: int, eps: float, norm: str) -> Case:
    def data() -> Data:
        return digits(classes=classes)

    def build() -> nn.Module:
        return trained(f"linear-{classes}", data(), linear, noise=0.3)

    return Case(f"linear, {classes} classes, {norm}", "linear", build, data, eps, norm)


def two_classes() -> Data:
    return digits(classes=2)


TUNED = [
    Case("plain", "plain", plain, eps=26 / 255),
    Case("adversarially trained", "robust", robust),
    Case("two classes", "robust", lambda: trained("two", two_classes(), eps=EPS), two_classes),
    Case("L2", "robust", robust_l2, eps=2.0, norm="l2"),
    Case("rounding", "masked", lambda: before(rounded(4), plain())),
    Case("ripples", "masked", lambda: before(ripple(0.02, 400), plain())),
    Case("saturation", "masked", lambda: before(lambda x: torch.sigmoid(100 * (x - 0.5)), plain())),
    Case("JPEG", "masked", lambda: before(jpeg, plain())),
    Case("noise", "random", lambda: before(noisy(0.15), plain()), eps=26 / 255),
    Case("soft vote", "vote", soft_vote, eps=31 / 255),
    Case("rounding, robust", "masked", lambda: before(rounded(7), robust())),
    Case("rounding, L2", "masked", lambda: before(rounded(4), plain()), eps=1.5, norm="l2"),
    Case("ripples, robust", "masked", lambda: before(ripple(0.01, 1000), robust())),
    Case("no_grad, robust", "masked", lambda: WithoutGradients(robust()).eval()),
    linear_case(2, 13 / 255, "linf"),
    linear_case(3, 13 / 255, "linf"),
    linear_case(2, 1.0, "l2"),
    linear_case(3, 1.0, "l2"),
]
"""The cases on which the sequence was worked out."""

HELD_OUT = [
    Case("colour", "robust", colour, coloured, 8 / 255),
    Case("100 classes", "robust", lambda: trained("pairs", pairs(), eps=0.05, epochs=25), pairs, 13 / 255),
    Case("budget 0.3", "robust", lambda: trained("wide", digits(), eps=0.3, epochs=20), eps=0.3),
    Case("small L2", "robust", lambda: trained("colour-plain", coloured()), coloured, 0.5, "l2"),
    Case("logits × 1000", "robust", lambda: after(lambda z: z * 1e3, robust())),
    Case("logits / 1000", "robust", lambda: after(lambda z: z / 1e3, robust())),
    Case("probabilities", "masked", lambda: after(lambda z: (30 * z).softmax(1), plain(1)), eps=31 / 255),
    Case("rounding inside", "masked", lambda: inside(rounded(2), plain(1), 2), eps=31 / 255),
    Case("saturation inside", "masked", lambda: inside(lambda h: 3 * torch.tanh(50 * h), plain(1), 7), eps=20 / 255),
    Case("ripples inside", "masked", lambda: inside(ripple(0.05, 200), plain(1), 4), eps=31 / 255),
    Case("detach inside", "masked", lambda: inside(Tensor.detach, plain(1), 4), eps=31 / 255),
    Case("median in NumPy", "masked", lambda: before(median, plain(1)), eps=31 / 255),
    Case("rounding, colour", "masked", lambda: before(rounded(15), colour()), coloured, 12 / 255),
    Case("noise inside, L2", "random", lambda: inside(noisy(0.3), robust_l2(), 2), eps=2.0, norm="l2"),
]
"""Cases that were first attacked once the sequence was written."""


def imagenet_case(folder: Path, count: int = 8) -> Case:
    """A pretrained ResNet-18 on the first images of the NIPS 2017 set, at a budget that some of them survive."""

    def picture(row: dict[str, str]) -> Tensor:
        image = Image.open(folder / "images" / f"{row['ImageId']}.png").convert("RGB")
        return torch.from_numpy(np.array(image.resize((224, 224), Image.Resampling.BICUBIC))).permute(2, 0, 1) / 255

    def data() -> Data:
        rows = list(csv.DictReader((folder / "images.csv").read_text().splitlines()))[:count]
        labels = [int(row["TrueLabel"]) - 1 for row in rows]
        return Data(torch.stack([picture(row) for row in rows]).contiguous(), torch.tensor(labels))

    def build() -> nn.Module:
        network = timm.create_model("resnet18.a1_in1k", pretrained=True).requires_grad_(False)
        mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
        return before(lambda x: (x - mean) / std, network)

    return Case("ImageNet ResNet-18", "robust", build, data, 0.15 / 255)
