"""Networks as TensorFlow-Slim defines them, where PyTorch's versions differ."""

from torch import Tensor, nn
from torch.nn import functional

RESNET_UNITS = {"resnet_v2_101": (3, 4, 23, 3), "resnet_v2_152": (3, 8, 36, 3)}


class IgnorePadding(nn.Module):
    """Turns a 3×3 average that counted its zero padding into one that did not."""

    def forward(self, pooled: Tensor) -> Tensor:
        return pooled / functional.avg_pool2d(pooled.new_ones(1, 1, *pooled.shape[2:]), 3, stride=1, padding=1)


def with_tensorflow_pooling(inception: nn.Module) -> nn.Module:
    """Make the average pools of timm's Inception-v3 leave out their padding."""
    for block in inception.children():
        after_pool = getattr(block, "branch_pool", None)
        if after_pool is not None:
            block.branch_pool = nn.Sequential(IgnorePadding(), after_pool)
    return inception


def _norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1.001e-5)


class Bottleneck(nn.Module):
    """A pre-activation unit. One that keeps its width subsamples its input for the shortcut."""

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.preact = _norm(channels)
        self.shortcut = nn.Conv2d(channels, 4 * width, 1) if channels != 4 * width else None
        self.conv1, self.norm1 = nn.Conv2d(channels, width, 1, bias=False), _norm(width)
        self.conv2, self.norm2 = nn.Conv2d(width, width, 3, stride, padding=1, bias=False), _norm(width)
        self.conv3 = nn.Conv2d(width, 4 * width, 1)

    def forward(self, features: Tensor) -> Tensor:
        active = self.preact(features).relu_()
        if self.shortcut is not None:
            features = self.shortcut(active)
        elif self.stride > 1:
            features = features[:, :, :: self.stride, :: self.stride]
        active = self.norm1(self.conv1(active)).relu_()
        return features + self.conv3(self.norm2(self.conv2(active)).relu_())


class ResNetV2(nn.Module):
    """Unlike timm's, it strides in the last unit of a block, and its stem pads only to the right and below."""

    def __init__(self, units: tuple[int, ...]) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3)
        self.blocks = nn.Sequential()
        channels = 64
        for index, count in enumerate(units):
            block, width = nn.Sequential(), 64 << index
            for unit in range(1, count + 1):
                stride = 2 if unit == count and index < len(units) - 1 else 1
                block.add_module(f"unit_{unit}", Bottleneck(channels, width, stride))
                channels = 4 * width
            self.blocks.add_module(f"block{index + 1}", block)
        self.postnorm = _norm(channels)
        self.logits = nn.Conv2d(channels, 1001, 1)

    def forward(self, images: Tensor) -> Tensor:
        features = functional.pad(self.conv1(images), (0, 1, 0, 1), value=float("-inf"))
        features = self.blocks(functional.max_pool2d(features, 3, stride=2))
        return self.logits(self.postnorm(features).relu_().mean((2, 3), keepdim=True)).flatten(1)
