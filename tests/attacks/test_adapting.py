"""Temper and Rescue, which fit an attack to each image, and the true gradient that they use."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import carom
from carom.attacks.presets import PRESETS
from carom.attacks.views.base import Copies
from carom.attacks.views.operators import Jitter
from carom.draws import Draws
from carom.engine.tuning import Tuner
from spy import assert_same, problem

MODEL, X, _ = problem(count=4)
Y = MODEL(X).argmax(1)
TARGETS = (Y + 3) % 10


def margin_gradient(x, labels, targets=None):
    x = x.clone().requires_grad_()
    logits = MODEL(x)
    is_class = nn.functional.one_hot(labels if targets is None else targets, 10).bool()
    against = logits[~is_class].view(len(x), 9).logsumexp(1) - logits[is_class]
    return torch.autograd.grad(against.sum() if targets is None else -against.sum(), x)[0]


def project(x, eps):
    return x.clamp(X - eps, X + eps).clamp(0, 1)


class Peak(nn.Module):
    """Class 1 if any pixel is over a half."""

    def forward(self, x):
        excess = x.amax((1, 2, 3)) - 0.5
        return torch.stack([-excess, excess], 1)


def spots(*levels):
    """Black images with one pixel at each level."""
    images = torch.zeros(len(levels), 1, 4, 6, dtype=torch.float64)
    images[:, 0, 1, 2] = images.new_tensor(levels)
    return images


def test_a_weakened_jitter_has_smaller_ranges_and_neither_rolls_nor_mirrors():
    copies = Copies(np.arange(4), Draws.of(X, 0), 0.1, Y, None)
    full = Jitter(roll=1, mirror=1, angle=20, zoom=0.4, aspect=0.2, pan=0.2, noise=0.8, low=0.6, high=1.2)
    quarter = Jitter(roll=0, mirror=0, angle=5, zoom=0.1, aspect=0.05, pan=0.05, noise=0.2, low=0.9, high=1.05)
    actual = full(X, replace(copies, strength=X.new_tensor([1, 0.25, 0.25, 0])))
    assert_same(actual, torch.cat([full(X, copies)[:1], quarter(X, copies)[1:3], X[3:]]))


def test_temper_gives_each_image_the_first_strength_that_its_prediction_survives():
    # The gain is 0.6 at full strength and 0.9 at a quarter. The prediction counts, so the labels may be wrong.
    dimming = "Jitter(n=1,angle=0,zoom=0,aspect=0,pan=0,noise=0,low=0.6,high=0.6)"
    crafted = carom.attack(f"Temper(bits=20)-{dimming}", steps=1).craft(Peak(), spots(0.9, 0.7, 0.52, 0.3), [1] * 4)
    # The last survives full strength, but so would a blank image.
    assert crafted.findings["strength"] == [1, 0.25, 0, 0.25]
    # One pass is clean. A trial takes 20, or ends with the third slip, which is over a tenth. The blanks take 5.
    assert crafted.forwards.tolist() == [1 + 20 + 5, 1 + 3 + 20, 1 + 3 + 3, 1 + 20 + 5 + 20]


@pytest.mark.parametrize(("slip", "strength"), [(0.3, 1), (0.2, 0)])
def test_temper_counts_the_classes_that_overtake(slip, strength):
    model = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(1, 5)).double()
    model[2].weight.data = torch.tensor([[1.0], [0], [0], [0], [0]]).double()
    model[2].bias.data = torch.tensor([0, 0.6, 0.1, 0.1, 0.1]).double()
    halving = "Jitter(n=1,angle=0,zoom=0,aspect=0,pan=0,noise=0,low=0.5,high=0.5)"
    crafted = carom.attack(f"Temper(strengths=[1],slip={slip})-{halving}", steps=1).craft(model, spots(0.8), [0])
    assert crafted.findings["strength"] == [strength]  # One of the four other classes overtakes.


def test_a_weakened_image_alternates_between_the_true_margin_and_the_attacks_own_gradient():
    own = "I-Soften(share=1)-Logit"
    x = X
    for _ in range(2):
        x = x + 0.01 * margin_gradient(x, Y).sign()
        x = carom.attack(own, eps=0.01, steps=1)(MODEL, x, Y)
    attack = carom.attack(f"Temper(strengths=[0],direct=0.5)-Jitter(n=1)-{own}", eps=0.04, steps=4)
    assert_same(attack(MODEL, X, Y), x)


@pytest.mark.parametrize("targets", [None, TARGETS])
def test_rescue_climbs_the_true_margin_with_a_falling_step(targets):
    eps = 1e-3  # Too little to fool the model.
    base = "SI(m=2)-Soften(share=1)"
    x = carom.attack(base, eps=eps, steps=2, alpha=eps / 5)(MODEL, X, Y, targets=targets)
    for number in range(6):
        size = 0.4 * eps * (1 + math.cos(math.pi * number / 6)) / 2
        x = project(x + size * margin_gradient(x, Y, targets).sign(), eps)
    crafted = carom.attack(f"Rescue(after=0.4,size=0.4)-{base}", eps=eps, steps=5).craft(MODEL, X, Y, targets=targets)
    assert crafted.findings["rescued"] == [True] * 4
    assert_same(crafted.images, x)
    assert crafted.spent.tolist() == [10] * 4
    assert crafted.forwards.tolist() == [4] * 4


def test_rescue_returns_the_latest_point_that_fooled():
    # This loss leads back to the label, which the images start just short of.
    attack = carom.attack("Rescue(after=0,size=0)-I", eps=0.1, steps=5, loss=lambda logits, classes: logits[:, 1])
    assert_same(attack(Peak(), spots(0.47, 0.45, 0.3), [1, 1, 1]), spots(0.49, 0.49, 0.4))


def test_the_second_copy_is_tuned_only_when_asked_for_and_then_kept(monkeypatch):
    tunings = []
    tune = Tuner.tune
    monkeypatch.setattr(Tuner, "tune", lambda self: tunings.append(self) or tune(self))
    model = problem()[0]
    attack = carom.attack("Rescue(after=0.5)-Soften", eps=1e-4, steps=2)
    counts = []
    for labels in ((Y + 1) % 10, Y, Y):
        attack(model, X, labels)
        counts.append(len(tunings))
    assert counts == [1, 2, 2]


@pytest.fixture(scope="module")
def patterns():
    """A network for five faint patterns, in which only a pixel's place gives it meaning, and 60 unseen images."""
    torch.manual_seed(0)
    signs = torch.randn(5, 3, 8, 8).sign()
    labels = torch.arange(360) % 5
    images = (0.5 + 0.05 * signs[labels] + 0.08 * torch.randn(360, 3, 8, 8)).clamp(0, 1).double()
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(512, 5))
    optimiser = torch.optim.Adam(model.double().parameters(), 3e-3)
    for _ in range(30):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[60:]), labels[60:]).backward()
        optimiser.step()
    return model.eval(), images[:60], labels[:60]


def test_the_default_matches_pgd_where_warps_ruin_the_image(patterns):
    model, images, labels = patterns

    def fooled(name):
        return int((model(carom.attack(name, eps=10 / 255)(model, images, labels)).argmax(1) != labels).sum())

    unfitted = PRESETS["fast"].replace("Rescue-", "").replace("Temper-", "")
    assert fooled(unfitted) + 5 < fooled("PGD") <= fooled("fast") + 1


def test_images_that_take_different_paths_stay_independent(patterns):
    model, images, labels = patterns
    attack = carom.attack(PRESETS["fast"].replace("Temper", "Temper(slip=0.3)"), eps=10 / 255)
    crafted = attack.craft(model, images, labels)
    paths = zip(crafted.findings["strength"], crafted.findings["rescued"], strict=True)
    examples = {path: row for row, path in enumerate(paths)}
    assert len(examples) >= 3
    for row in examples.values():
        assert_same(attack(model, images[[row]], labels[[row]]), crafted.images[[row]])


def test_an_image_that_stands_the_views_and_fools_the_surrogate_is_attacked_as_without_them(patterns):
    model, images, labels = patterns
    base = "MLFF(q=2)-Jitter(n=1,p=0.3)-Soften(share=1)-Rival"
    crafted = carom.attack(f"Rescue-Temper(slip=1)-{base}").craft(model, images, labels)
    untouched = (torch.tensor(crafted.findings["strength"]) == 1) & ~torch.tensor(crafted.findings["rescued"])
    assert untouched.sum() >= 10
    assert_same(crafted.images[untouched], carom.attack(base)(model, images[untouched], labels[untouched]))
