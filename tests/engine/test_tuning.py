"""The tuned copy computes what the user's model does."""

import copy
import threading

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval, prune
from torchvision.models import DenseNet

import carom
import tiny
from carom.engine.hardware import has_onednn, resolve_precision
from carom.engine.kernels.convolution import PackedConv
from carom.engine.layers import ForwardNorm, ScaleGradient
from carom.engine.surrogate import Surrogate
from engine.support import (
    ALL,
    CPU,
    FOLDED,
    HALVED,
    IMAGES,
    LABELS,
    LAST,
    PACKED,
    bf16_kernels,
    close,
    count,
    run,
    tuned,
    tuned_and_checked,
    wavy,
    x86,
)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_library_architectures_are_tuned(name):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=10, **({"img_size": 32} if "vit" in name else {}))
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)):
        nn.init.uniform_(norm.weight, 0.5, 1.5), nn.init.normal_(norm.running_mean, std=0.1)
    surrogate = tuned_and_checked(model.eval(), ALL + ("skipped tokens",) * ("vit" in name))
    assert count(surrogate, PackedConv) > 0 or not has_onednn(CPU) or "vit" in name


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "microsoft/resnet-50"])
def test_pretrained_models_are_folded_and_packed(name):
    surrogate = tuned_and_checked(carom.load_model(name), ALL, tiny.images(2, 224, 224))
    assert count(surrogate, PackedConv) >= 20 or not has_onednn(CPU)


@x86
@pytest.mark.parametrize("attack", ["MI", "SGM(first=true)", "SGM(first=true)-Soften"])
@pytest.mark.parametrize("dense", [False, True])
def test_scales_of_the_gradient_move_into_the_convolutions(attack, dense):
    torch.manual_seed(0)
    model = DenseNet(8, (2, 2), 8, num_classes=10) if dense else timm.create_model("test_resnet", num_classes=10)
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)):
        nn.init.normal_(norm.weight), nn.init.uniform_(norm.running_var, 0.5, 2)
    surrogate = tuned_and_checked(model.eval(), ALL, attack=attack)
    assert count(surrogate, ScaleGradient) == 0
    assert count(surrogate, ForwardNorm) == (5 if dense else 0)


def test_folding_without_onednn(monkeypatch):
    monkeypatch.setattr("carom.engine.passes.has_onednn", lambda device: False)
    surrogate = tuned_and_checked(tiny.cnn(), (FOLDED, LAST))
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
        return self.head((y if x.min() < 0 else y.tanh()).flatten(1))


class ViewsAcrossTheBatch(Own):
    def forward(self, x):
        y = self.norm(self.conv(x))
        return self.head(y.view(len(x) * 4, -1).tanh().view(len(x), -1))


class Registered(Own):
    """Like a spiking neuron, it is reset through a list that no copy is in."""

    everyone = []  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.potential = None
        self.everyone.append(self)

    def forward(self, x):
        for neuron in self.everyone:
            neuron.potential = x
        self.potential = self.potential + 1
        return self.head(self.conv(self.potential).tanh().flatten(1))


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


def compiled():
    return torch.compile(tiny.cnn(), backend="eager")


NEEDS_THE_USUAL_LAYOUT = ([FOLDED], ["without channels last", "without packed convolutions"][: 1 + has_onednn(CPU)])


@pytest.mark.parametrize(
    ("make", "passes", "dropped"),
    [
        (Own, ALL, []),
        (Views, *NEEDS_THE_USUAL_LAYOUT),
        (ViewsAcrossTheBatch, *NEEDS_THE_USUAL_LAYOUT),
        (SharesTheConvolution, ALL, []),
        (Branches, ALL, []),
        (AddsThroughAnAlias, ALL, []),
        (Broadcasts, ALL, []),
        (Locked, [], ["cannot pickle"]),
        (Registered, [], ["no copy"]),
        (hooked, ALL, []),
        (ReadsItsHook, [], ["no copy"]),
        (Squeezes, ALL, []),
        (pruned, ALL, []),
        (frozen_script, [], []),
        (compiled, ALL, []),
    ],
)
def test_awkward_models_give_the_right_result_on_the_expected_path(make, passes, dropped):
    torch.manual_seed(0)
    tuned_and_checked(make().eval(), passes, dropped=dropped)


@pytest.mark.parametrize(("make", "folded"), [(Own, True), (SharesTheConvolution, False)])
def test_a_norm_in_the_users_own_code_is_folded_only_if_it_alone_reads_its_convolution(make, folded):
    surrogate = tuned(make().eval())
    assert hasattr(surrogate.model.module.conv, "with_norm") == folded


@pytest.mark.parametrize("precision", ["full", "bf16"])
def test_a_wrong_pass_is_dropped_whatever_the_precision_and_the_logits_offset(precision, monkeypatch, caplog):
    def slightly_wrong(conv, norm):
        folded = fuse_conv_bn_eval(conv, norm)
        folded.weight.data *= 1.02
        return folded

    monkeypatch.setattr("carom.engine.fusion.fuse_conv_bn_eval", slightly_wrong)
    model = tiny.cnn()
    model[-1].bias.data += 3 if precision == "bf16" else 3000
    with bf16_kernels(), caplog.at_level("INFO", "carom"):
        surrogate = tuned(model, precision=precision)
    assert FOLDED not in surrogate.tuning
    assert surrogate.precision == precision
    assert "without folded norms. Its logits differ" in caplog.text


def test_half_precision_is_dropped_where_an_offset_swamps_the_logits():
    model = tiny.cnn()
    model[-1].bias.data += 3000
    with bf16_kernels():
        tuned_and_checked(model, ALL, precision="bf16", dropped=["not in bf16"])


@x86
def test_half_precision_keeps_a_faint_signal_that_a_functional_stem_reads():
    class HighPass(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("kernel", torch.tensor([[1.0, -1], [-1, 1]]).repeat(3, 1, 1, 1) * 64)
            self.rest = tiny.cnn()

        def forward(self, x):
            return self.rest(F.conv2d(x, self.kernel, groups=3) + 0.5)

    faint = 0.7 + torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0)) / 255
    with bf16_kernels():
        tuned_and_checked(HighPass(), HALVED, faint, "bf16", tolerances=(0.03, 0.3))


@pytest.mark.parametrize("make", [Views, Locked, hooked, lambda: timm.create_model("test_vit", img_size=32)])
def test_the_default_preset_takes_any_model(make):
    torch.manual_seed(0)
    model = make().eval()
    labels = model(IMAGES).argmax(1)
    adversarial = carom.attack("fast")(model, IMAGES, labels)
    before, after = (F.cross_entropy(model(images), labels, reduction="none") for images in (IMAGES, adversarial))
    assert (after > before).all()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_close_and_keeps_the_state_wide(precision, monkeypatch):
    monkeypatch.setattr("carom.engine.passes.has_onednn", lambda device: False)  # Its kernels differ between CPUs.
    model = tiny.cnn()
    assert (
        tuned_and_checked(model, (FOLDED, LAST, "half precision"), precision=precision, tolerances=(0.1, 0.3)).precision
        == precision
    )
    crafted = carom.attack("MI").craft(model, IMAGES, LABELS, precision=precision)
    steps = (crafted.images - IMAGES)[(crafted.images > 0.1) & (crafted.images < 0.9)] * 255 / 1.6
    assert (steps - steps.round()).abs().max() < 1e-3


@pytest.mark.parametrize("onednn", [False, pytest.param(True, marks=x86)])
def test_half_precision_sees_changes_under_one_level(onednn, monkeypatch):
    monkeypatch.setattr("carom.engine.passes.has_onednn", lambda device: onednn)
    torch.manual_seed(0)
    edges = nn.Conv2d(3, 10, 2, bias=False)
    edges.weight.data -= edges.weight.mean((2, 3), keepdim=True).detach()
    model = nn.Sequential(edges, nn.AdaptiveMaxPool2d(1), nn.Flatten())
    passes = [name for name in HALVED if onednn or name != PACKED]
    with bf16_kernels():
        surrogate = tuned_and_checked(model, passes, 0.7 + IMAGES / 255, "bf16", tolerances=(0.01, 2))
    assert surrogate.precision == "bf16"


@x86
@pytest.mark.parametrize("attack", ["MI", "fast"])
def test_bf16_keeps_the_packed_convolutions(attack):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=10, zero_init_last=False).eval()
    with bf16_kernels():
        surrogate = tuned(model, IMAGES, "bf16", attack)
        assert close(run(surrogate, IMAGES, wavy)[0], model(IMAGES), 0.05)
    assert surrogate.precision == "bf16"
    assert count(surrogate, PackedConv) == sum(isinstance(layer, nn.Conv2d) for layer in model.modules())


@x86
def test_int8_gives_a_transformers_gradient():
    torch.manual_seed(0)
    model = timm.create_model("test_vit", img_size=32, patch_size=8, embed_dim=128, depth=2, num_classes=10).eval()
    model.head.weight.data *= 1e-6  # Small gradients must survive the rounding.
    rounded = tuned_and_checked(model, (*ALL, "int8", "skipped tokens"), precision="int8", tolerances=(0.05, 0.05))
    assert rounded.precision == "int8"
    assert not close(run(rounded, IMAGES, wavy)[0], model(IMAGES), 1e-4)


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
    assert (crafted.precision, len(crafted.notes)) == ("full", 1)
    assert "not in fp16" in crafted.notes[0]
    assert not crafted.flagged.any()


def test_auto_precision_follows_the_hardware(monkeypatch):
    for capability, expected in (((9, 0), "bf16"), ((7, 5), "fp16"), ((6, 1), "full")):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device, capability=capability: capability)
        assert resolve_precision("auto", torch.device("cuda")) == expected
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert resolve_precision("auto", CPU) == "full"


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory")])
def test_running_out_of_memory_shrinks_the_chunk(error, monkeypatch):
    attack, model, images = carom.attack("VT(n=3)-SI-DI", steps=2), tiny.cnn().double(), IMAGES.double()
    expected, forward = attack(copy.deepcopy(model), images, LABELS), Surrogate.forward
    attack(model, images, LABELS)
    sizes = []

    def limited(self, batch, members):
        if len(batch) > 3:
            raise error
        sizes.append(len(batch))
        return forward(self, batch, members)

    monkeypatch.setattr(Surrogate, "forward", limited)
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
