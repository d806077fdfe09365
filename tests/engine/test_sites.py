"""Finding sites in any architecture, and reading and editing them on the tuned path."""

import copy
from dataclasses import dataclass

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

import carom
import tiny
from carom.sites.survey import survey
from engine.support import IMAGES, LABELS, close


def resnet():
    return torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [2, 2, 2, 2], 10)


def vit():
    return timm.create_model("test_vit", img_size=32, patch_size=8, depth=3, num_classes=10, init_values=None)


def swin():
    sizes = {"embed_dim": 8, "depths": (2, 1), "num_heads": (2, 2), "window_size": 4}
    return timm.models.SwinTransformer(img_size=32, num_classes=10, **sizes)


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Conv2d(3, 8, 8, 8), nn.Linear(8, 10)
        self.block = nn.TransformerEncoderLayer(8, 2, 16)

    def forward(self, x):
        return self.head(self.block(self.embed(x).flatten(2).permute(2, 0, 1)).mean(0))


def sites_of(make):
    return survey(carom.Model(make().eval().requires_grad_(False)), IMAGES)


@pytest.mark.parametrize(
    ("make", "layer", "name", "shape"),
    [
        (resnet, "40%", "layer2", (128, 4, 4)),
        (resnet, "50%", "layer3.0", (256, 2, 2)),
        (resnet, "70%", "layer3", (256, 2, 2)),
        (resnet, "layer1.0.relu#2", "layer1.0.relu#2", (64, 8, 8)),
        (tiny.cnn, "0%", "2", (8, 32, 32)),
        (vit, "40%", "blocks.1", (17, 64)),
        (vit, "blocks.0.attn:attention", "blocks.0.attn:attention", (2, 17, 17)),
        (swin, "layers.0.blocks.0.attn:attention", "layers.0.blocks.0.attn:attention", (4, 2, 16, 16)),
        (SequenceFirst, "block.norm1:input", "block.norm1:input", (16, 8)),
        (SequenceFirst, "block.self_attn:attention", "block.self_attn:attention", (2, 16, 16)),
    ],
)
def test_a_name_or_a_depth_finds_its_site(make, layer, name, shape):
    (site,) = sites_of(make).find(layer)
    assert (site.name, site.shape) == (name, shape)


def test_a_layer_that_runs_twice_must_be_told_apart():
    with pytest.raises(carom.CaromError, match=r"runs 2 times.*relu#1 to .*relu#2"):
        sites_of(resnet).find("layer1.0.relu")


@dataclass(frozen=True)
class Probe(carom.Estimator):
    """Shifts one layer by a number for each image, squashes the gradient at another, and keeps what it read."""

    layer: str
    shifted: str
    squashed: str
    readings: tuple = ()

    def sites(self, survey):
        return [site for name in (self.layer, self.shifted, self.squashed) for site in survey.find(name)]

    def estimate(self, x, state, context):
        def shift(values, passing):
            return values + 0.1 * passing.of(context.labels).view(-1, *[1] * (values.dim() - 1))

        edits = [
            carom.Edit(*context.sites(self.shifted), forward=shift),
            carom.Edit(*context.sites(self.squashed), backward=lambda gradient, _: gradient.clamp(max=1e-4)),
        ]
        reading = context.editing(*edits).read(x, keep=self.layer, wrt=["input", self.layer])
        READINGS.append(reading)
        return reading.gradients["input"], None


READINGS = []


@pytest.mark.parametrize(
    ("make", "names", "hooked"),
    [
        (resnet, ("layer2.0.bn1", "layer1", "layer3.1.conv1"), None),
        (vit, ("blocks.2.mlp.fc1", "blocks.0.mlp", "blocks.1.attn:attention"), "blocks.1.attn.attn_drop"),
    ],
)
def test_reads_and_edits_on_the_tuned_path_equal_plain_hooks(make, names, hooked):
    torch.manual_seed(0)
    model = make().eval()
    crafted = carom.attack([Probe(*names)], steps=1).craft(model, IMAGES, LABELS, precision="full")
    assert crafted.tuning[:2] == ("folded norms", "channels last")
    assert not crafted.notes

    plain, kept = copy.deepcopy(model).double(), []
    for layer in plain.modules():
        layer.fused_attn = False
    read, shifted, squashed = (plain.get_submodule(name) for name in (*names[:2], hooked or names[2]))
    read.register_forward_hook(lambda _, __, out: kept.append(out) or out.clone())
    shifted.register_forward_hook(lambda _, __, out: out + 0.1 * LABELS.view(-1, *[1] * (out.dim() - 1)))
    squashed.register_forward_hook(lambda _, __, out: out.register_hook(lambda g: g.clamp(max=1e-4)) and None)
    x = IMAGES.double().requires_grad_()
    values = F.cross_entropy(plain(x), LABELS, reduction="none")
    at_input, at_layer = torch.autograd.grad(values.sum(), [x, *kept])
    reading = READINGS.pop()
    assert close(reading.value, values, 1e-4)
    assert close(reading.features[names[0]], kept[0], 1e-4)
    assert close(reading.gradients[names[0]], at_layer, 0.02)
    assert close(reading.gradients["input"], at_input, 0.02)


def test_each_convolution_is_paired_with_the_batch_norm_that_reads_it():
    (structure,) = sites_of(tiny.cnn).structures
    assert [(product.name, norm.name) for product, norm in structure.norms] == [("0", "1"), ("3", "4")]
