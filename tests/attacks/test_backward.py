import copy

import pytest
import timm
import torch
from timm.models.densenet import DenseNet
from torch import nn
from torchvision import models

import carom
import naive
import tiny
from carom.attacks.backward import SGM, Damp, Smooth, Soften
from carom.engine.tuning import prepare
from spy import assert_same, problem

CPU = torch.device("cpu")

# Each network, the last layer of its residual branches, and the default γ.
NETWORKS = {
    "timm basic": (lambda: timm.create_model("test_resnet", num_classes=10, zero_init_last=False), None, 0.2),
    "torchvision bottleneck": (
        lambda: models.ResNet(models.resnet.Bottleneck, [1] * 4, 10, width_per_group=8),
        None,
        0.2,
    ),
    "timm dense": (lambda: DenseNet(4, (2, 2), num_classes=10), "conv2", 0.5),
    "torchvision dense": (lambda: models.DenseNet(4, (2, 2), 8, num_classes=10), "conv2", 0.5),
}


def gradient(model, images, edits=()):
    logits, pull_back = prepare(carom.Model(model), images.shape[1:], "full", CPU, edits).run(images)
    return logits, pull_back(torch.ones_like(logits).cumsum(1))


@pytest.mark.parametrize("name", NETWORKS)
def test_sgm_scales_each_branch_on_the_tuned_path(name):
    make, last, gamma = NETWORKS[name]
    torch.manual_seed(0)
    model, images = make().eval(), tiny.images(2)
    reference = copy.deepcopy(model).double()
    for block in reference.modules():
        if type(block).__name__.endswith(("BasicBlock", "Bottleneck", "DenseLayer")):
            layer = getattr(block, last or ("bn3" if hasattr(block, "bn3") else "bn2"))
            layer.register_forward_hook(lambda _, __, out: gamma * out + (1 - gamma) * out.detach())
    expected = naive.gradient_of(lambda x: (reference(x) * torch.arange(1, 11)).sum())(images.double())
    logits, actual = gradient(model, images, [SGM()])
    torch.testing.assert_close(logits, model(images), atol=1e-4, rtol=1e-4)
    assert (actual - expected).norm() < 0.01 * expected.norm()
    plain = gradient(model, images)[1]
    assert (plain - expected).norm() > 0.1 * expected.norm()
    assert (gradient(model, images, [SGM(1.0)])[1] - plain).norm() < 0.01 * plain.norm()


def test_sgm_names_a_model_that_it_cannot_serve():
    resnet = timm.create_model("test_resnet", num_classes=10)
    with pytest.raises(carom.CaromError, match=r"ResNet or a DenseNet.*which plain-cnn is not"):
        carom.attack("NGI-SGM")([resnet, carom.Model(tiny.cnn(), name="plain-cnn")], tiny.images(), [0, 1, 2, 3])


def test_optional_sgm_leaves_other_models_alone():
    assert_same(*(carom.attack(name)(*problem()) for name in ("SGM(optional=true)", "MI")))


@pytest.mark.parametrize(
    ("activation", "part"),
    [
        (nn.ReLU(inplace=True), Smooth(0.3, 1)),
        (nn.SiLU(inplace=True), Soften(0.3, 1)),
        (nn.Hardswish(), Soften(0.3, 1)),
        (nn.ReLU(), Soften(0.3, 1, limit=0.1)),
    ],
)
def test_smoothing_replaces_only_the_slopes(activation, part):
    _, images, _ = problem()
    torch.manual_seed(0)
    conv, head = nn.Conv2d(3, 4, 3).double(), nn.Sequential(nn.Flatten(), nn.Linear(4 * 7 * 9, 10)).double()
    model = nn.Sequential(conv, activation, nn.AvgPool2d(2), head)

    def smoothed(x):
        z = conv(x)
        whole, positive = (values.detach().square().mean((1, 2, 3), keepdim=True).sqrt() for values in (z, z.relu()))
        width = torch.minimum(0.3 * whole, getattr(part, "limit", torch.inf) * positive)
        return (head(nn.functional.avg_pool2d(width * (z / width).exp().log1p(), 2)) * torch.arange(1, 11)).sum()

    logits, actual = gradient(model, images, [part])
    assert_same(logits, model(images))
    assert_same(actual, naive.gradient_of(smoothed)(images))


@pytest.mark.parametrize("fused", [False, True])
def test_damp_scales_norms_and_attention_maps(fused):
    torch.manual_seed(0)
    model, images = timm.create_model("test_vit", img_size=32, patch_size=8, num_classes=10).eval(), tiny.images(2)
    for block in model.blocks:
        block.attn.qkv.weight.data *= 10
        block.attn.fused_attn, block.ls1, block.ls2 = fused, nn.Identity(), nn.Identity()
    reference = copy.deepcopy(model).double()
    for name, layer in reference.named_modules():
        if factor := 0.6 if isinstance(layer, nn.LayerNorm) else 0.2 * name.endswith(("q_norm", "k_norm")):
            layer.register_forward_hook(lambda _, __, out, factor=factor: factor * out + (1 - factor) * out.detach())
    expected = naive.gradient_of(lambda x: (reference(x) * torch.arange(1, 11)).sum())(images.double())
    logits, actual = gradient(model, images, [Damp(0.6, 0.2)])
    torch.testing.assert_close(logits, model(images), atol=1e-4, rtol=1e-4)
    assert (actual - expected).norm() < 1e-3 * expected.norm()
    assert (gradient(model, images, [Damp(0.6, 1)])[1] - expected).norm() > 0.1 * expected.norm()
