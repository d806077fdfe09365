"""Ordinary but awkward calls end in the right result or a clear error, and leave no trace."""

import contextlib
import copy
import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import carom
import tiny
from engine.support import tuned

IMAGES, LABELS = tiny.images(), torch.arange(4)
ATTACK = carom.attack("NGI-DI", steps=4)


def craft(model, images=IMAGES, labels=LABELS, **options):
    return ATTACK(model, images, labels, **{"precision": "full", "device": "cpu"} | options)


class Then(nn.Module):
    def __init__(self, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.before, self.model, self.after = before, tiny.cnn(), after

    def forward(self, x):
        return self.after(self.model(self.before(x)))


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES * 255, LABELS, "Divide them by 255"),
        ((IMAGES - 0.45) / 0.22, LABELS, "normalised"),
        ((IMAGES * 255).byte(), LABELS, "floats"),
        (IMAGES / 0, LABELS, "NaN or infinite"),
        (IMAGES[0], LABELS[:1], r"image\[None\]"),
        (IMAGES.permute(0, 2, 3, 1), LABELS, "permute"),
        (IMAGES[:, :2], LABELS, "channel"),
        (IMAGES.numpy(), LABELS, "torch tensor"),
        (IMAGES, LABELS[:3], "4 class indices"),
        (IMAGES, torch.eye(4), "4 class indices"),
        (IMAGES, LABELS - 1, "numbered from 0"),
        (IMAGES, LABELS + 7, "classes are 0 to 9"),
        (IMAGES, LABELS / 3, "whole"),
        (IMAGES, ["cat"] * 4, "class indices"),
    ],
)
def test_bad_input_is_named(images, labels, message):
    with pytest.raises(ValueError, match=message):
        craft(tiny.cnn(), images, labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "bf61"}, "bf16"),
        ({"device": "gpu"}, "not a device"),
        ({"device": "cuda:99"}, "no device"),
        ({"targets": LABELS + 7}, "classes are 0 to 9"),
        ({"seed": 0.5}, "whole number"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        craft(tiny.cnn(), **options)


def test_harmless_forms_give_the_same_result():
    model = tiny.cnn()
    expected = craft(model)
    overshoot = torch.where(IMAGES == 1, 1 + 1e-6, torch.where(IMAGES == 0, -1e-6, IMAGES))
    for images in (overshoot, IMAGES.clone().requires_grad_(), IMAGES.contiguous(memory_format=torch.channels_last)):
        assert torch.equal(craft(model, images), expected)
    for labels in ([0, 1, 2, 3], np.arange(4), LABELS.int(), LABELS.float()):
        assert torch.equal(craft(model, labels=labels), expected)
    assert not expected.requires_grad


def test_an_empty_batch_and_a_zero_budget():
    assert craft(tiny.cnn(), IMAGES[:0], []).shape == (0, 3, 32, 32)
    for norm in ("linf", "l2"):
        assert torch.equal(carom.attack("fast", eps=0, norm=norm)(tiny.cnn(), IMAGES, LABELS), IMAGES)


@pytest.mark.parametrize("images_dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("model_dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_any_dtype_comes_back_within_the_budget(images_dtype, model_dtype):
    images = IMAGES.to(images_dtype)
    adversarial = craft(tiny.cnn().to(model_dtype), images)
    assert adversarial.dtype == images_dtype
    assert 15 / 255 < (adversarial.double() - images.double()).abs().max() <= 16 / 255 + 1e-7


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(mode):
    expected = craft(tiny.cnn())
    model = tiny.cnn()
    with mode():
        assert torch.equal(craft(copy.deepcopy(model), IMAGES.clone(), LABELS.clone()), expected)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_global_state_are_left_as_they_were(fails):
    model = Then(before=lambda x: x + 0.01 * torch.randn_like(x) * random.random() * np.random.rand()).train()
    model.model[4].eval()
    model.model[0].weight.grad = torch.ones_like(model.model[0].weight)
    model.model[3].weight.requires_grad = False

    def snapshot():
        tensors = [*model.state_dict().values(), torch.get_rng_state(), model.model[0].weight.grad]
        layers = [(layer.training, len(layer._forward_hooks), set(vars(layer))) for layer in model.modules()]
        flags = [(weight.requires_grad, weight.grad is None, weight.stride()) for weight in model.parameters()]
        return [tensor.tolist() for tensor in tensors], layers, flags, random.getstate(), np.random.get_state()[1].sum()

    before = snapshot()
    with pytest.raises(ValueError, match="classes are") if fails else contextlib.nullcontext():
        first = craft(model, labels=LABELS + 7 * fails)
        assert torch.equal(craft(model), first), "a model that draws is seeded"
    assert snapshot() == before


def test_a_model_in_training_mode_is_attacked_in_eval_mode():
    class Switches(Then):
        def train(self, mode=True):
            self.before = torch.sin if mode else torch.clone
            return super().train(mode)

    assert torch.equal(craft(tiny.cnn().train()), craft(tiny.cnn()))
    assert torch.equal(craft(Switches().train()), craft(Then()))


def test_a_change_to_an_array_or_a_helper_object_is_used():
    class Shift:
        def __call__(self, x):
            return x - torch.from_numpy(self.by)

    model = Then(before=Shift())
    model.before.by = np.zeros(1, np.float32)
    before = craft(model)
    model.before.by += 0.2
    assert not torch.equal(craft(model), before)
    assert torch.equal(craft(model), craft(copy.deepcopy(model)))


def test_tuning_is_repeated_only_after_a_change_however_deep():
    model = tiny.cnn()
    model.config = SimpleNamespace(labels={0: {"names": ["cat"]}})
    model.config.labels[1] = model.config.labels

    first = tuned(model)
    assert tuned(model) is first
    model.config.labels[0]["names"][0] = "dog"
    assert tuned(model) is not first


def test_labels_index_a_plain_modules_own_1001_outputs():
    model, labels = tiny.cnn(classes=1001), torch.tensor([0, 1, 500, 1000])
    adversarial = carom.attack("Logit")(model, IMAGES, labels)
    assert (model(adversarial) - model(IMAGES))[range(4), labels].max() < -0.5


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(tiny.other_cnn().state_dict()),
        lambda model: model[0].weight.data.neg_(),
        lambda model: model[1].running_mean.add_(0.1),
        lambda model: setattr(model[1], "eps", 1.0),
        lambda model: model.__setitem__(2, nn.Tanh()),
        lambda model: model[0].register_forward_hook(lambda _, __, output: -output),
    ],
)
def test_a_change_between_calls_is_used(change):
    model = tiny.cnn()
    before = craft(model)
    change(model)
    assert not torch.equal(craft(model), before)
    assert torch.equal(craft(model), craft(copy.deepcopy(model)))


@pytest.mark.parametrize("name", ["MI", "SI-VMI(n=2)", "AI-FGTM", "Adam", "MIG(n=2)"])
@pytest.mark.parametrize("model", [Then(after=lambda z: 1e4 * z), Then(after=lambda z: (1e4 * z).softmax(1))])
def test_a_very_confident_model_is_attacked(model, name):
    labels = model(IMAGES).argmax(1)
    crafted = carom.attack(name).craft(model, IMAGES, labels)
    assert not crafted.flagged.any()
    assert (model(crafted.images).argmax(1) != labels).all()


@pytest.mark.parametrize("poison", [0.0, float("nan"), float("inf")])
def test_a_bad_gradient_is_flagged_and_does_not_spread(poison):
    def before(x):
        dark = (x.amax((1, 2, 3), keepdim=True) < 0.2).detach()
        x = x.clone()
        x.register_hook(lambda gradient: torch.where(dark, poison, gradient))
        return x

    images = torch.cat([IMAGES[:3], IMAGES[3:] / 10])
    with pytest.warns(RuntimeWarning, match=r"images \[3\].*no sign of robustness"):
        adversarial = craft(Then(before), images)
    assert torch.equal(adversarial[3], images[3])
    assert torch.equal(adversarial[:3], craft(Then(), images)[:3])


@pytest.mark.parametrize(
    "model",
    [Then(before=torch.Tensor.detach), Then(after=torch.Tensor.detach), Then(lambda x: torch.tensor(x.numpy()))],
)
def test_a_model_without_gradients_is_named(model):
    with pytest.raises(ValueError, match="not differentiable"):
        craft(model)
    with pytest.raises(ValueError, match="not differentiable"):
        craft([tiny.cnn(), model])


def test_a_model_that_normalises_in_place_does_not_touch_the_iterate():
    expected = craft(Then(before=lambda x: (x - 0.5) / 0.5))
    assert torch.equal(craft(Then(before=lambda x: x.sub_(0.5).div_(0.5))), expected)


def test_crafting_imports_no_command_plotting_or_transformers_code():
    script = (
        "import sys, torch, carom; model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 8), torch.nn.Flatten());"
        "carom.attack('fast')(model, torch.rand(1, 3, 8, 8), [0]);"
        "print({'typer', 'matplotlib', 'transformers', 'timm', 'scipy', 'carom.runs'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
