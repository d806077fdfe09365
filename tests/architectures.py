"""Tiny networks of many builds, for the parts that edit them."""

import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional as F

import tiny
from carom.draws import Draws

X = 0.1 + 0.8 * tiny.images(3).double()
Y = torch.arange(3)


def seeded(make):
    torch.manual_seed(0)
    return make().eval()


def resnet():
    return torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [1, 2, 2, 1], 10)


def small_resnet():
    return timm.create_model("test_resnet", num_classes=10, zero_init_last=False)


def vit(depth=3):
    model = timm.models.VisionTransformer(32, 8, num_classes=10, embed_dim=16, depth=depth, num_heads=2)
    for layer in model.blocks.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=0.3)
    return model


def swin():
    sizes = {"embed_dim": 8, "depths": (2, 2), "num_heads": (2, 2), "window_size": 4}
    return timm.models.SwinTransformer(img_size=32, num_classes=10, **sizes)


def torchvision_swin():
    return torchvision.models.SwinTransformer([4, 4], 8, [2, 1], [2, 2], [4, 4], num_classes=10)


def distilled():
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
    return timm.models.VisionTransformerDistilled(num_classes=10, **sizes)


def separate_qkv():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(image_size=32, patch_size=8, num_labels=10, **sizes)
    return transformers.ViTForImageClassification(config)


class MultiHead(nn.Module):
    """Tokens first, norms last, and a functional ReLU."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(3, 8, 8, 8)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2)))
        self.head = nn.Linear(8, 10)

    def forward(self, x):
        return self.head(self.blocks(self.embed(x).flatten(2).permute(2, 0, 1)).mean(0))


class Functional(nn.Module):
    """No module for any ReLU, pool or sum."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 6, 3)
        self.convs = nn.ModuleList(nn.Conv2d(6, 6, 3, padding=1) for _ in range(4))
        self.head = nn.Linear(6, 10)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x).relu(), 3, 2, ceil_mode=True)
        for first, second in (self.convs[:2], self.convs[2:]):
            branch = first(F.relu(x))
            branch.relu_()
            x += 0.5 * F.relu6(20 * second(branch))
        return self.head(x.mean((2, 3)))


def recorded_draws(monkeypatch, wanted):
    """A list that gets each uniform draw of this name."""
    drawn = []
    uniform = Draws.uniform

    def recording(self, name, *args):
        numbers = uniform(self, name, *args)
        if name == wanted:
            drawn.append(numbers.clone())
        return numbers

    monkeypatch.setattr(Draws, "uniform", recording)
    return drawn
