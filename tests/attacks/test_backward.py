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
from carom.attacks.backward import SGM, Damp, Soften
from carom.engine.layers import SigmoidSlope
from engine.support import run, tuned
from spy import assert_same, problem

# Each network, the last layer of its residual branches, and the default γ.
NETWORKS = {
    "timm basic": (
        lambda: timm.create_model("test_resnet", num_classes=10, zero_init_last=False, layers=(2, 1, 3, 1)),
        None,
        0.2,
    ),
    "torchvision bottleneck": (
        lambda: models.ResNet(models.resnet.Bottleneck, [2, 1, 2, 1], 10, width_per_group=8),
        None,
        0.2,
    ),
    "timm dense": (lambda: DenseNet(4, (2, 2), num_classes=10), "conv2", 0.5),
    "torchvision dense": (lambda: models.DenseNet(4, (2, 2), 8, num_classes=10), "conv2", 0.5),
}


def gradient(model, images, edits=()):
    surrogate = tuned(model, images, "full", [*edits, "MI"])
    assert not surrogate.notes
    return run(surrogate, images, lambda logits: torch.ones_like(logits).cumsum(1))


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("first", [False, True])
def test_sgm_scales_each_branch_but_a_stages_first_on_the_tuned_path(name, first):
    make, last, gamma = NETWORKS[name]
    torch.manual_seed(0)
    model, images = make().eval(), tiny.images(2)
    reference = copy.deepcopy(model).double()
    for path, block in reference.named_modules():
        if type(block).__name__.endswith(("BasicBlock", "Bottleneck", "DenseLayer")) and (first or path[-2:] != ".0"):
            layer = getattr(block, last or ("bn3" if hasattr(block, "bn3") else "bn2"))
            layer.register_forward_hook(lambda _, __, out: gamma * out + (1 - gamma) * out.detach())
    expected = naive.gradient_of(lambda x: (reference(x) * torch.arange(1, 11)).sum())(images.double())
    logits, actual = gradient(model, images, [SGM(first=first)])
    torch.testing.assert_close(logits, model(images), atol=1e-4, rtol=1e-4)
    assert (actual - expected).norm() < 0.01 * expected.norm()
    plain = gradient(model, images)[1]
    assert (plain - expected).norm() > 0.1 * expected.norm()
    assert (gradient(model, images, [SGM(1.0)])[1] - plain).norm() < 0.01 * plain.norm()


def test_sgm_names_a_model_that_it_cannot_serve():
    resnet = timm.create_model("test_resnet", num_classes=10, layers=(2, 1, 1, 1))
    with pytest.raises(carom.CaromError, match=r"ResNet or a DenseNet.*which plain-cnn is not"):
        carom.attack("NGI-SGM")([resnet, carom.Model(tiny.cnn(), name="plain-cnn")], tiny.images(), [0, 1, 2, 3])


def test_optional_sgm_leaves_other_models_alone():
    assert_same(*(carom.attack(name)(*problem()) for name in ("SGM(optional=true)", "MI")))


@pytest.mark.parametrize(
    ("activation", "part"),
    [
        (nn.ReLU(inplace=True), Soften(0.3, 1, limit=None)),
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
        width = torch.minimum(0.3 * whole, (part.limit or torch.inf) * positive)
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


def test_damp_reaches_the_attention_inside_multi_head_attention():
    torch.manual_seed(0)
    model = models.VisionTransformer(32, 8, num_layers=1, num_heads=2, hidden_dim=16, mlp_dim=16, num_classes=10)
    nn.init.normal_(model.heads.head.weight)
    model, images = model.double().eval(), tiny.images(2).double()
    reference = copy.deepcopy(model)
    attention = reference.encoder.layers[0].self_attention
    attention.register_forward_pre_hook(lambda _, inputs: (inputs[0].detach(), inputs[1].detach(), inputs[2]))
    expected = naive.gradient_of(lambda x: (reference(x) * torch.arange(1, 11)).sum())(images)
    assert_same(gradient(model, images, [Damp(norm=1, attention=0)])[1], expected)


def test_soften_takes_activations_with_no_rows_or_no_axes():
    layer = SigmoidSlope(nn.ReLU(), 0.25, 4)
    for x in (torch.zeros(0, 4), torch.tensor(2.0)):
        assert torch.equal(naive.gradient_of(lambda x: layer(x).sum())(x), torch.ones_like(x))


def test_stored_recipes_that_name_smooth_keep_their_meaning():
    assert carom.attack("Smooth(width=0.3)") == carom.attack([Soften(0.3, limit=None, only_relu=True)])


def test_sgm_warns_where_each_stage_has_only_the_block_that_it_spares():
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=10, zero_init_last=False).eval().double()
    images = tiny.images(2).double()
    with pytest.warns(UserWarning, match=r"Use SGM\(first=true\)"):
        adversarial = carom.attack("SGM", steps=1)(model, images, [0, 1])
    assert torch.equal(adversarial, carom.attack("MI", steps=1)(model, images, [0, 1]))
