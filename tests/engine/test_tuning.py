"""The tuned copy computes what the user's model does."""

import copy
import threading

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torchvision.models import DenseNet

import carom
import tiny
from carom.engine.convolution import PackedConv
from carom.engine.hardware import has_onednn, resolve_precision
from carom.engine.layers import ForwardNorm, ScaleGradient
from carom.engine.surrogate import Surrogate
from carom.engine.tuning import prepare
from engine.support import CPU, IMAGES, LABELS, bf16_kernels, close, count, tuned_and_checked, x86


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_library_architectures_are_tuned(name):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=10, **({"img_size": 32} if "vit" in name else {}))
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)):
        nn.init.uniform_(norm.weight, 0.5, 1.5), nn.init.normal_(norm.running_mean, std=0.1)
    surrogate = tuned_and_checked(model.eval())
    assert surrogate.channels_last
    assert count(surrogate, PackedConv) > 0 or not has_onednn(CPU)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "microsoft/resnet-50"])
def test_pretrained_models_are_folded_and_packed(name):
    surrogate = tuned_and_checked(carom.load_model(name), tiny.images(2, 224, 224))
    assert count(surrogate, PackedConv) >= 20 or not has_onednn(CPU)


@x86
@pytest.mark.parametrize("attack", ["MI", "SGM", "SGM-Soften"])
@pytest.mark.parametrize("dense", [False, True])
def test_scales_of_the_gradient_move_into_the_convolutions(attack, dense):
    torch.manual_seed(0)
    model = DenseNet(8, (2, 2), 8, num_classes=10) if dense else timm.create_model("test_resnet", num_classes=10)
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)):
        nn.init.normal_(norm.weight), nn.init.uniform_(norm.running_var, 0.5, 2)
    surrogate = tuned_and_checked(model.eval(), edits=carom.attack(attack).parts.backward)
    assert count(surrogate, ScaleGradient) == 0
    assert count(surrogate, ForwardNorm) == (5 if dense else 0)


def test_folding_without_onednn(monkeypatch):
    monkeypatch.setattr("carom.engine.tuning.has_onednn", lambda device: False)
    surrogate = tuned_and_checked(tiny.cnn())
    assert surrogate.channels_last
    assert (count(surrogate, nn.Conv2d), count(surrogate, nn.BatchNorm2d)) == (2, 0)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = tiny.cnn()[:2]
        self.again, self.head = nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8 * 32 * 32, 10)

    def forward(self, x):
        x = F.relu(self.norm(self.conv(x)))
        return self.head(torch.relu(self.again(x) + x).flatten(1))


class Views(Own):
    def forward(self, x):
        return self.head(self.norm(self.conv(x)).view(x.size(0), -1))


class SharesTheConvolution(Own):
    def forward(self, x):
        x = self.conv(x)
        return self.head((self.again(self.norm(x)) * self.norm(self.again(x)) + x).flatten(1))


class Branches(Own):
    def forward(self, x):
        y = self.norm(self.conv(x))
        return self.head((y if len(x) == 1 else y.tanh()).flatten(1))


class AddsThroughAnAlias(Own):
    def forward(self, x):
        x = self.conv(x)
        alias = x
        alias += 1
        return self.head((x * alias).flatten(1))


class Broadcasts(Own):
    def forward(self, x):
        x = self.conv(x)
        mean = x.mean((2, 3), keepdim=True)
        return self.head((self.again(x) + mean).flatten(1))


class Locked(Own):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class ReadsItsHook(Own):
    def __init__(self):
        super().__init__()
        self.kept = {}
        self.again.register_forward_hook(lambda _, __, output: self.kept.update(features=output))

    def forward(self, x):
        self.again(self.conv(x))
        return self.head(self.kept["features"].flatten(1))


class Squeezes(Own):
    def forward(self, x):
        return self.head(self.conv(x).flatten(1).squeeze()).log_softmax(1)


def pruned():
    model = tiny.cnn()
    prune.l1_unstructured(model[0], "weight", 0.5)
    return model


def frozen_script():
    return torch.jit.freeze(torch.jit.script(tiny.cnn()))


def hooked():
    model = tiny.cnn()
    model[0].register_forward_hook(lambda _, __, output: output.abs())
    return model


@pytest.mark.parametrize(
    "make",
    [
        Own,
        Views,
        SharesTheConvolution,
        Branches,
        AddsThroughAnAlias,
        Broadcasts,
        Locked,
        hooked,
        ReadsItsHook,
        Squeezes,
        pruned,
        frozen_script,
    ],
)
def test_awkward_models_give_the_right_result(make):
    torch.manual_seed(0)
    surrogate = tuned_and_checked(make().eval())
    assert make is not Own or count(surrogate, PackedConv) == 2 or not has_onednn(CPU)


@pytest.mark.filterwarnings("ignore:The surrogate cannot be copied")
@pytest.mark.parametrize("make", [Views, Locked, hooked, lambda: timm.create_model("test_vit", img_size=32)])
def test_the_default_preset_takes_any_model(make):
    torch.manual_seed(0)
    model = make().eval()
    labels = model(IMAGES).argmax(1)
    adversarial = carom.attack("fast")(model, IMAGES, labels)
    before, after = (F.cross_entropy(model(images), labels, reduction="none") for images in (IMAGES, adversarial))
    assert (after > before).all()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_close_and_keeps_the_state_wide(precision):
    model = tiny.cnn()
    assert tuned_and_checked(model, precision=precision, tolerances=(0.1, 0.3)).precision == precision
    crafted = carom.attack("MI").craft(model, IMAGES, LABELS, precision=precision)
    steps = (crafted.images - IMAGES)[(crafted.images > 0.1) & (crafted.images < 0.9)] * 255 / 1.6
    assert (steps - steps.round()).abs().max() < 1e-3


@pytest.mark.parametrize("onednn", [False, pytest.param(True, marks=x86)])
def test_half_precision_sees_changes_under_one_level(onednn, monkeypatch):
    monkeypatch.setattr("carom.engine.tuning.has_onednn", lambda device: onednn)
    torch.manual_seed(0)
    edges = nn.Conv2d(3, 10, 2, bias=False)
    edges.weight.data -= edges.weight.mean((2, 3), keepdim=True).detach()
    model = nn.Sequential(edges, nn.AdaptiveMaxPool2d(1), nn.Flatten())
    with bf16_kernels():
        surrogate = tuned_and_checked(model, 0.7 + IMAGES / 255, "bf16", tolerances=(0.01, 2))
    assert surrogate.precision == "bf16"


@x86
@pytest.mark.parametrize("attack", ["MI", "fast"])
def test_bf16_keeps_the_packed_convolutions(attack):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=10, zero_init_last=False).eval()
    with bf16_kernels():
        surrogate = prepare(carom.Model(model), IMAGES.shape[1:], "bf16", CPU, carom.attack(attack).parts.backward)
        assert close(surrogate.run(IMAGES)[0], model(IMAGES), 0.05)
    assert surrogate.precision == "bf16"
    assert count(surrogate, PackedConv) == sum(isinstance(layer, nn.Conv2d) for layer in model.modules())


@x86
def test_int8_gives_a_transformers_gradient():
    torch.manual_seed(0)
    model = timm.create_model("test_vit", img_size=32, patch_size=8, embed_dim=128, depth=2, num_classes=10).eval()
    model.head.weight.data *= 1e-6  # Small gradients must survive the rounding.
    rounded = tuned_and_checked(model, precision="int8", tolerances=(0.05, 0.05))
    assert rounded.precision == "int8"
    assert not close(rounded.run(IMAGES)[0], model(IMAGES), 1e-4)


@x86
def test_int8_is_refused_where_it_would_change_nothing():
    with pytest.raises(carom.CaromError, match=r"nn\.Linear"):
        carom.attack("MI")(tiny.cnn(), IMAGES, LABELS, precision="int8")


@x86
def test_int8_is_not_claimed_for_a_wide_head_alone():
    model = nn.Sequential(tiny.cnn(classes=128), nn.Linear(128, 128))
    assert carom.attack("MI").craft(model, IMAGES, LABELS, precision="int8").precision == "full"


def test_a_model_that_overflows_in_half_precision_runs_in_full():
    model = tiny.cnn()
    model[0].weight.data *= 1e6
    model[1].running_var *= 1e12
    model[0].register_forward_hook(lambda *_: None)  # Folding would cancel the two.
    crafted = carom.attack("MI").craft(model, IMAGES, LABELS, precision="fp16")
    assert crafted.precision == "full"
    assert not crafted.flagged.any()


def test_auto_precision_follows_the_hardware(monkeypatch):
    for capability, expected in (((9, 0), "bf16"), ((7, 5), "fp16"), ((6, 1), "full")):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device, capability=capability: capability)
        assert resolve_precision("auto", torch.device("cuda")) == expected
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert resolve_precision("auto", CPU) == "full"


def test_running_out_of_memory_shrinks_the_chunk(monkeypatch):
    attack, model, images = carom.attack("VT(n=3)-SI-DI", steps=2), tiny.cnn().double(), IMAGES.double()
    expected, run, sizes = attack(copy.deepcopy(model), images, LABELS), Surrogate.run, []

    def limited(self, batch):
        if len(batch) > 3:
            raise torch.OutOfMemoryError
        sizes.append(len(batch))
        return run(self, batch)

    monkeypatch.setattr(Surrogate, "run", limited)
    crafted = attack.craft(model, images, LABELS)
    assert crafted.gradients == attack.cost == sum(sizes) / 4
    torch.testing.assert_close(crafted.images, expected)


def test_an_ensemble_averages_logits_of_members_with_different_sizes():
    first, second = tiny.cnn().double(), tiny.other_cnn().double()
    ensemble = carom.Ensemble([first, carom.Model(second, size=40)], weights=[3, 1])
    x = IMAGES.double().requires_grad_()
    logits = 0.75 * first(x) + 0.25 * second(F.interpolate(x, 40, mode="bilinear"))
    (gradient,) = torch.autograd.grad(F.cross_entropy(logits, LABELS), x)
    torch.testing.assert_close(carom.attack("FGSM")(ensemble, x, LABELS), (x + 16 / 255 * gradient.sign()).clamp(0, 1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["NGI-SSA(n=2)-SI-TI-DIM", "VMI(n=2)-Admix", "SIA(n=2)", "BSR(n=2)", "fast"])
def test_a_gpu_agrees_with_the_cpu(name):
    attack, model, images = carom.attack(name, steps=2), tiny.cnn().double(), IMAGES.double()
    on_cpu, on_gpu = (attack(model, images, LABELS, device=device) for device in ("cpu", "cuda"))
    assert ((on_cpu - on_gpu).abs() > 1e-9).double().mean() < 0.005
    assert attack.craft(tiny.cnn(), IMAGES, LABELS).precision == resolve_precision("auto", torch.device("cuda"))
