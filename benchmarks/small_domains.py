"""Small seeded image domains for benchmarks/presets_small.py, each with a surrogate and a victim of another build.

Weights are kept beside those of audit_models.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock

from audit_models import Data, cnn, coloured, digits, eight_bits, pairs, trained

COUNT = 1400
Build = Callable[[Data], nn.Sequential]


@cache
def patterns() -> Data:
    """Five faint patterns of 8 pixels under noise. Only the place of a pixel gives it meaning."""
    generator = torch.Generator().manual_seed(0)
    signs = torch.randn(5, 3, 8, 8, generator=generator).sign()
    labels = torch.arange(COUNT) % 5
    noise = torch.randn(COUNT, 3, 8, 8, generator=generator)
    return Data(eight_bits(0.5 + 0.05 * signs[labels] + 0.08 * noise), labels)


@cache
def shapes() -> Data:
    """Faint, grainy circles, squares and triangles, anywhere on a grey 24×32 sheet."""
    random = np.random.default_rng(0)
    labels = torch.arange(COUNT) % 3
    sheets = []
    for label in labels.tolist():
        paper = int(random.integers(80, 140))
        sheet = Image.new("L", (32, 24), paper)
        circle = random.integers((10, 10, 7), (23, 15, 10)).tolist()
        ImageDraw.Draw(sheet).regular_polygon(circle, (32, 4, 3)[label], fill=paper + int(random.integers(35, 55)))
        sheets.append(np.array(sheet) / 255 + random.normal(0, 0.06, (24, 32)))
    return Data(eight_bits(torch.tensor(np.array(sheets), dtype=torch.float32)[:, None]), labels)


@cache
def crops(height: int = 32, width: int = 32, mode: str = "RGB") -> Data:
    """Crops of the demo's photographs. The class is the photograph."""
    random = np.random.default_rng(0)
    paths = sorted(str(path) for path in (files("carom.demo") / "photos").iterdir() if path.name.endswith(".jpg"))
    photographs = [np.atleast_3d(Image.open(path).convert(mode).resize((80, 80))) for path in paths]
    labels = torch.arange(COUNT) % len(photographs)
    pieces = []
    for label in labels.tolist():
        top, left = random.integers((80 - height, 80 - width))
        pieces.append(photographs[label][top : top + height, left : left + width])
    return Data(torch.tensor(np.array(pieces)).permute(0, 3, 1, 2).contiguous() / 255, labels)


@cache
def stripes() -> Data:
    """Noisy stripes on a 16×48 strip, which lean either left or right."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(COUNT) % 2
    lean, frequency, phase = torch.rand(3, COUNT, 1, 1, 1, generator=generator)
    angle = (0.15 + 0.5 * lean) * (2 * labels - 1).view(-1, 1, 1, 1)
    position = angle.cos() * torch.arange(48) + angle.sin() * torch.arange(16)[:, None]
    wave = torch.sin((0.5 + 0.5 * frequency) * position + 2 * torch.pi * phase)
    return Data(eight_bits(0.5 + 0.08 * wave + 0.05 * torch.randn(wave.shape, generator=generator)), labels)


class Augment(nn.Module):
    """While training, shift each batch by up to three pixels and perhaps mirror it."""

    def __init__(self, mirror: bool) -> None:
        super().__init__()
        self.mirror = mirror

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        top, left = torch.randint(7, (2,)).tolist()
        shifted = F.pad(x, (3, 3, 3, 3))[..., top : top + x.shape[2], left : left + x.shape[3]]
        return shifted.flip(3) if self.mirror and torch.rand(()) < 0.5 else shifted


def augmented(build: Build, mirror: bool = False) -> Build:
    return lambda data: nn.Sequential(Augment(mirror), build(data))


def block(inputs: int, outputs: int, stride: int = 2, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), activation())


def mlp(data: Data) -> nn.Sequential:
    hidden = nn.Linear(data.images[0].numel(), 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(32, data.classes))


def shallow(data: Data) -> nn.Sequential:
    channels, height, width = data.images.shape[1:]
    return nn.Sequential(block(channels, 8, stride=1), nn.Flatten(), nn.Linear(8 * height * width, data.classes))


def lenet(data: Data) -> nn.Sequential:
    channels, height, width = data.images.shape[1:]
    first = nn.Conv2d(channels, 6, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()
    second = nn.Conv2d(6, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()
    head = nn.Flatten(), nn.Linear(height * width, 48), nn.ReLU(), nn.Linear(48, data.classes)
    return nn.Sequential(*first, *second, *head)


def max_pooled(data: Data, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    body = block(data.images.shape[1], 8, 2, activation), block(8, 16, 2, activation), block(16, 32, 1, activation)
    return nn.Sequential(*body, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, data.classes))


def mean_pooled(data: Data, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    body = block(data.images.shape[1], 12, 2, activation), block(12, 24, 2, activation), block(24, 32, 2, activation)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, data.classes))


def residual(data: Data) -> nn.Sequential:
    body = block(data.images.shape[1], 8), block(8, 16), BasicBlock(16, 16), block(16, 24), BasicBlock(24, 24)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, data.classes))


def transformer(data: Data) -> nn.Sequential:
    channels, height, width = data.images.shape[1:]
    sizes = {"embed_dim": 32, "depth": 2, "num_heads": 2, "mlp_ratio": 2}
    return nn.Sequential(VisionTransformer((height, width), height // 4, channels, data.classes, **sizes))


@dataclass(frozen=True)
class Domain:
    """Images, two ways to build a classifier for them, and two budgets in grey levels.

    At the smaller budget the surrogate itself resists on some images. At the larger the victim does.
    """

    name: str
    data: Callable[[], Data]
    surrogate: Build
    victim: Build
    budgets: tuple[int, int]
    trained_against: int = 0
    """The budget of adversarial training, in grey levels."""
    epochs: int = 10

    def models(self) -> list[nn.Sequential]:
        """The surrogate, the victim, and the surrogate's twin, which differs from it only in its seed."""
        train = partial(trained, data=self.data(), eps=self.trained_against / 255, epochs=self.epochs)
        builds = (self.surrogate, self.victim, self.surrogate)
        return [train(f"small {self.name} {seed}", build=build, seed=seed) for seed, build in enumerate(builds)]


TUNED = [
    Domain("digits", digits, cnn, lenet, (20, 38)),
    Domain("robust digits", digits, cnn, mlp, (38, 56), trained_against=38),
    Domain("odd or even", partial(digits, classes=2), mlp, cnn, (13, 26)),
    Domain("patterns", patterns, shallow, mlp, (10, 13), epochs=4),
    Domain("shapes", shapes, max_pooled, mean_pooled, (4, 8)),
    Domain("crops", crops, augmented(residual, mirror=True), augmented(mean_pooled, mirror=True), (6, 12)),
    Domain("robust crops", crops, mean_pooled, cnn, (12, 24), trained_against=8, epochs=7),
    Domain("digits, transformer", partial(digits, 16), transformer, cnn, (16, 32), epochs=15),
    Domain("stripes", stripes, partial(mean_pooled, activation=nn.SiLU), max_pooled, (8, 12), epochs=5),
]
"""The domains on which the presets were worked out."""

HELD_OUT = [
    Domain("100 classes", pairs, lenet, cnn, (13, 26), epochs=15),
    Domain("coloured digits", coloured, residual, lenet, (6, 16)),
    Domain("robust coloured digits", coloured, cnn, mlp, (12, 24), trained_against=8),
    Domain("shifted digits", partial(digits, 20), augmented(lenet), augmented(residual), (16, 32), epochs=15),
    Domain("grey crops", partial(crops, 24, 40, "L"), max_pooled, residual, (4, 10)),
    Domain("robust three classes", partial(digits, 16, 3), residual, lenet, (26, 44), trained_against=26, epochs=8),
]
"""Domains on which nothing was tuned."""
