"""On awkward models built at random, carom's gradient and verdict are those of the module called plainly."""

import copy
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import carom
import tiny
from engine.support import close

IMAGES = tiny.images(5, 12, 12)


def alias(block, x):
    y = block.conv(x)
    same = y
    same += x
    return y.relu() + same.tanh()


def remembers(block, x):
    block.calls += 1
    block.trace += 0.1
    return block.conv(x) * block.calls + block.trace


STEPS = {
    "plain": lambda block, x: block.norm(block.conv(x)).relu(),
    "alias": alias,
    "in place": lambda block, x: F.relu(block.conv(x).mul_(2).add_(x), inplace=True),
    "norm and skip": lambda block, x: block.norm(y := block.conv(x)) + y,
    "twice": lambda block, x: block.conv(block.norm(block.conv(x))),
    "view": lambda block, x: block.conv(x).view(len(x) * 2, -1).tanh().view_as(x),
    "branch": lambda block, x: block.conv(x) if x.abs().sum() > 0 else x,
    "checkpoint": lambda block, x: checkpoint(block.conv, x, use_reentrant=False),
    "state": remembers,
    "library": lambda block, x: block.library(x),
}
ENDINGS = {
    "logits": lambda z: z,
    "offset": lambda z: z + 100,
    "softmax": lambda z: z.softmax(1),
    "squeeze": lambda z: z.squeeze().log_softmax(1),
}


class Block(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.calls, self.conv, self.norm = step, 0, nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.library = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.register_buffer("trace", torch.zeros(()))
        nn.init.uniform_(self.norm.running_var, 0.1, 0.5), nn.init.uniform_(self.library[1].running_var, 0.1, 0.5)

    def forward(self, x):
        return STEPS[self.step](self, x)


class Awkward(nn.Module):
    def __init__(self, steps, ending, extra):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), *map(Block, steps), nn.Flatten(), nn.Linear(400, 6))
        self.ending = ending
        if extra == "hook":
            self.body[0].register_forward_hook(lambda _, __, out: out.sin())
        if extra == "closure":
            self.body[0].forward = lambda x: F.conv2d(x, self.body[0].weight.flip(0))

    def forward(self, x):
        return ENDINGS[self.ending](self.body(x))


class Records(carom.Estimator):
    def estimate(self, x, state, context):
        gradient, state = self.base.estimate(x, state, context)
        context.report("gradient", list(gradient))
        context.report("fooled", context.fools(x).tolist())
        return gradient, state


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    steps=st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=3),
    ending=st.sampled_from(sorted(ENDINGS)),
    extra=st.sampled_from(["", "hook", "closure", "lock", "train"]),
)
def test_the_gradient_and_the_verdict_are_plain_autograds(steps, ending, extra):
    torch.manual_seed(0)
    model = Awkward(steps, ending, extra).train(extra == "train")
    before, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model).eval()
    model.lock = threading.Lock() if extra == "lock" else None
    x = IMAGES.clone().requires_grad_()
    scores = twin(x)
    labels = (scores.argmax(1) + torch.arange(5) % 2) % 6
    logits = scores.log() if ending == "softmax" else scores
    (expected,) = torch.autograd.grad(F.cross_entropy(logits, labels, reduction="sum"), x)

    crafted = carom.attack([Records(), "FGSM"]).craft(model, IMAGES, labels, precision="full")
    assert close(torch.stack(crafted.findings["gradient"]), expected, 0.02)
    assert crafted.findings["fooled"] == [False, True, False, True, False]
    assert ("folded norms" in crafted.tuning) == (extra != "lock"), crafted.notes
    assert bool(crafted.notes) == (extra == "lock" or "view" in steps), crafted.notes
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert (model.training, model.body[1].calls) == (extra == "train", 0)


class Spike(nn.Module):
    def forward(self, x):
        fired = (x > 0).to(x.dtype)
        return fired + x - x.detach() if self.training else fired


class Reentrant(nn.Module):
    def forward(self, x):
        return checkpoint(torch.tanh, x, use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(("layer", "cause"), [(Spike(), "in eval mode"), (Reentrant(), "use_reentrant")])
def test_a_missing_gradient_is_refused_with_its_real_cause(layer, cause):
    with pytest.raises(carom.CaromError, match=cause):
        carom.attack("MI")(nn.Sequential(layer, tiny.cnn()), IMAGES, torch.arange(5))


@pytest.mark.parametrize("through_an_object", [False, True])
def test_a_feature_that_a_loss_takes_from_its_own_hook_counts(through_an_object):
    class Catcher:
        def catch(self, layer, inputs, output):
            self.features = output

    model, catcher, labels = tiny.cnn(), Catcher(), torch.arange(5)
    model[3].register_forward_hook(catcher.catch if through_an_object else lambda *seen: catcher.catch(*seen))

    def loss(logits, classes):
        return F.cross_entropy(logits, classes, reduction="none") + 50 * catcher.features.square().mean((1, 2, 3))

    crafted = carom.attack([Records(), "FGSM"], loss=loss).craft(model, IMAGES, labels, precision="full")
    x = IMAGES.clone().requires_grad_()
    assert close(
        torch.stack(crafted.findings["gradient"]), torch.autograd.grad(loss(model(x), labels).sum(), x)[0], 0.02
    )


def test_a_change_that_only_the_outputs_show_is_used():
    class Scaled(nn.Module):
        def forward(self, x):
            return x * self.settings.factor

    class Slotted:
        __slots__ = ["factor"]

    first = Scaled()
    first.settings = Slotted()
    first.settings.factor = 1
    model, attack, labels = nn.Sequential(first, tiny.cnn()), carom.attack("FGSM"), torch.arange(5)
    attack(model, IMAGES, labels)
    first.settings.factor = -1
    assert torch.equal(attack(model, IMAGES, labels), attack(copy.deepcopy(model), IMAGES, labels))


class Strict(nn.Module):
    def forward(self, x):
        if x.min() < 0 or x.max() > 1:
            raise ValueError("bad pixels")
        return x


@pytest.mark.parametrize("preset", ["fast", "strong", "max"])
def test_the_presets_show_the_model_only_valid_pixels(preset):
    saturated = (3 * IMAGES[:2] - 1).clamp(0, 1)
    assert not carom.attack(preset, steps=1).craft(nn.Sequential(Strict(), tiny.cnn()), saturated, [0, 1]).flagged.any()


def test_another_attack_that_leaves_the_range_says_so():
    with pytest.raises(carom.CaromError, match=r"outside \[0,1\]. Add -Clip.*bad pixels"):
        carom.attack("SSA")(nn.Sequential(Strict(), tiny.cnn()), IMAGES, torch.arange(5))


def fgsm(model, images, labels):
    x = images.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(x), labels), x)
    return (images + 16 / 255 * gradient.sign()).clamp(0, 1)


@pytest.mark.parametrize("late_branch", ["other norm", "view"])
def test_a_branch_that_the_checked_images_do_not_take_gives_the_right_gradient(late_branch, monkeypatch):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.other = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.BatchNorm2d(4)
            self.head = nn.Linear(400, 6)
            nn.init.normal_(self.norm.weight)

        def forward(self, x):
            if not (x == 0).flatten(1).all(1).any():
                return self.head(self.norm(self.conv(x)).flatten(1))
            if late_branch == "view":
                return self.head(self.norm(self.conv(x)).view(len(x), -1))
            return self.head(self.other(self.conv(x)).flatten(1))

    monkeypatch.setattr("carom.engine.forms.chunk_size", lambda device, pixels: 1)
    torch.manual_seed(0)
    model, labels = Branches().eval(), torch.arange(3)
    images = torch.cat([IMAGES[:1], 0 * IMAGES[:1], IMAGES[1:2]])
    crafted = carom.attack("FGSM").craft(model, images, labels, precision="full")
    expected = torch.cat([fgsm(model, image[None], label[None]) for image, label in zip(images, labels, strict=True)])
    assert (crafted.images != expected).float().mean() < 0.01
    assert "failed during the attack" in crafted.notes[0]


def test_a_change_to_the_backward_pass_alone_is_used_however_deep_it_lies():
    class Flips(nn.Module):
        def forward(self, x):
            return x.detach() + self.config.backward.sign * (x - x.detach())

    first = Flips()
    first.config = SimpleNamespace(backward=SimpleNamespace(sign=1))
    model, attack, labels = nn.Sequential(first, tiny.cnn()), carom.attack("FGSM"), torch.arange(5)
    attack(model, IMAGES, labels, precision="full")
    first.config.backward.sign = -1
    assert (attack(model, IMAGES, labels, precision="full") != fgsm(model, IMAGES, labels)).float().mean() < 0.01


def test_a_hook_that_a_model_adds_on_its_first_call_is_taken_off_again():
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.ready, self.seen = tiny.cnn(), False, Counter()

        def forward(self, x):
            self.seen["calls"] += 1
            if not self.ready:
                self.ready = bool(self.net[0].register_forward_hook(lambda _, __, out: 2 * out))
            return self.net(x)

    model, labels = Late(), torch.arange(5)
    adversarial = carom.attack("FGSM")(model, IMAGES, labels, precision="full")
    assert (len(model.net[0]._forward_hooks), model.ready, model.seen) == (0, False, Counter())
    assert (adversarial != fgsm(model, IMAGES, labels)).float().mean() < 0.01


def test_an_optional_part_that_breaks_the_model_is_dropped_and_named():
    class Peeks(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = tiny.cnn()

        def forward(self, x):
            return self.net(x) * (1 + self.net[5].inplace)

    crafted = carom.attack(["Soften", "FGSM"]).craft(Peeks(), IMAGES, torch.arange(5), precision="full")
    assert "runs without Soften" in crafted.notes[0]
    assert (crafted.images != fgsm(Peeks(), IMAGES, torch.arange(5))).float().mean() < 0.01
