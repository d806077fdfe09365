"""`audit`, BPDA and EOT, on linear models whose true robustness is known, behind steps that hide it."""

import numpy as np
import pytest
import torch
from torch import nn

import carom
import tiny
from audit_models import Apply, Vote, WithoutGradients, after, before, inside, noisy, ripple, rounded
from audit_references import closed_form
from carom.attacks.whitebox.audit import STAGES
from carom.attacks.whitebox.signs import SIGNS
from spy import SEEN, Spy, assert_same

# A fifth of the pixels are black or white, where the box matters.
X = ((1.3 * torch.rand(24, 1, 6, 6, generator=torch.Generator().manual_seed(0)) - 0.15).clamp(0, 1) * 255).round()
X = X.double() / 255
EPS = 0.06


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    monkeypatch.setattr("carom.attacks.whitebox.audit._QUERIES", (20, 40))


def linear(classes=3, seed=0):
    torch.manual_seed(seed)
    layer = nn.Linear(36, classes).double()
    layer.bias.data = -0.5 * layer.weight.data.sum(1)
    return nn.Sequential(nn.Flatten(), layer).eval()


LINEAR = linear()
Y = LINEAR(X).argmax(1)


def survivors(model, images, labels=Y):
    return int((model(images).argmax(1) == labels).sum())


@pytest.mark.parametrize("classes", [2, 3, 12])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.04), ("l2", 0.2)])
def test_a_linear_model_gets_its_closed_form_and_pays_for_no_other_stage(classes, norm, eps):
    model = linear(classes)
    labels = model(X).argmax(1)
    crafted = carom.attack("audit", eps=eps, norm=norm).craft(model, X, labels)
    expected = closed_form(model[1], X, labels, eps, norm)
    assert 0 < expected < len(X)
    assert survivors(model, crafted.images, labels) == expected
    assert crafted.findings["broken"] == (model(crafted.images).argmax(1) != labels).tolist()
    assert set(crafted.findings["stage"]) == {"margin", None}
    assert set(crafted.findings["signs"]) == {()}
    assert (crafted.images - X).flatten(1).norm(torch.inf if norm == "linf" else 2, dim=1).max() <= eps + 1e-12
    assert crafted.images.min() >= 0 and crafted.images.max() <= 1


def through_numpy(x):
    return torch.from_numpy(np.array(x.detach().permute(0, 2, 3, 1).numpy())).permute(0, 3, 1, 2)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 0 * gradient


# None of these moves a decision by more than a hair.
MASKED = {
    "rounding": (before(rounded(1e6), LINEAR), "zero gradient"),
    "rounding in place": (before(lambda x: (x * 1e6).floor_().div_(1e6), LINEAR), "zero gradient"),
    "integers": (before(lambda x: (x * 1e6).long().double() / 1e6, LINEAR), "no gradient"),
    "ripples": (before(ripple(1e-6, 1e8), LINEAR), "misleading gradient"),
    "NumPy": (before(through_numpy, LINEAR), "no gradient"),
    "NumPy, with a zero gradient": (before(lambda x: through_numpy(x) + 0 * x, LINEAR), "zero gradient"),
    "its own backward pass": (before(Opaque.apply, LINEAR), "zero gradient"),
    "detach": (inside(torch.Tensor.detach, LINEAR, 1), "no gradient"),
    "detach, with a zero gradient": (after(lambda z: z.detach() + 0 * z, LINEAR), "zero gradient"),
    "no_grad": (WithoutGradients(LINEAR), "no gradient"),
    "a hard label": (after(lambda z: 5 * nn.functional.one_hot(z.argmax(1), 3).double() - 1, LINEAR), "no gradient"),
    "a soft vote": (Vote([after(lambda z: 1e7 * z, LINEAR)] * 2, soft=True), "zero gradient"),
}


@pytest.mark.parametrize("name", MASKED)
def test_masking_is_named_and_does_not_change_the_figure(name):
    model, sign = MASKED[name]
    crafted = carom.attack("audit", eps=EPS).craft(model, X, Y)
    assert survivors(model, crafted.images) == closed_form(LINEAR[1], X, Y, EPS, "linf")
    assert all(sign in crafted.findings["signs"][row] for row in np.flatnonzero(~np.array(crafted.findings["broken"])))
    assert "straight-through" in crafted.findings["stage"]
    assert set(crafted.findings["stage"]) <= {*STAGES, None}
    assert {sign for signs in crafted.findings["signs"] for sign in signs} <= set(SIGNS)
    assert not crafted.flagged.any()


def test_a_model_that_is_all_numpy_gets_the_gradient_free_stage(monkeypatch):
    monkeypatch.setattr("carom.attacks.whitebox.audit._QUERIES", (200, 700))
    weight, bias = (tensor.detach().numpy() for tensor in LINEAR[1].parameters())
    model = Apply(lambda x: torch.from_numpy(x.detach().flatten(1).numpy() @ weight.T + bias))
    crafted = carom.attack("audit", eps=EPS).craft(model, X, Y)
    assert closed_form(LINEAR[1], X, Y, EPS, "linf") + 1 >= survivors(model, crafted.images)
    assert set(crafted.findings["stage"]) == {"gradient-free", None}


def test_ripples_that_cannot_be_seen_into_are_smoothed():
    script = torch.jit.trace(before(ripple(1e-6, 3e6), LINEAR), X)
    crafted = carom.attack("audit", eps=EPS).craft(script, X, Y)
    assert "smoothed gradient" in crafted.findings["stage"]
    assert survivors(script, crafted.images) <= closed_form(LINEAR[1], X, Y, EPS, "linf") + 1


def test_an_l2_budget_goes_to_the_pixels_next_to_a_threshold():
    """Half the pixels are a grey level from their threshold, and the gradient is larger at the others."""
    model = before(rounded(1), linear(2))
    model[1][1].weight.data = torch.stack([torch.zeros(36), torch.tensor([1.0, 5.0] * 18)]).double()
    model[1][1].bias.data = torch.tensor([17.5, 0]).double()
    image = torch.tensor([127, 0] * 18).double().view(1, 1, 6, 6) / 255
    assert carom.attack("audit", eps=4.3 / 255, norm="l2").craft(model, image, [0]).findings["broken"] == [True]
    assert carom.attack("audit", eps=4.2 / 255, norm="l2").craft(model, image, [0]).findings["broken"] == [False]


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_size_of_the_logits_changes_nothing(scale):
    attack = carom.attack("audit", eps=EPS)
    expected = attack.craft(LINEAR, X, Y)
    crafted = attack.craft(after(lambda z: scale * z, LINEAR), X, Y)
    assert_same(crafted.images, expected.images)
    assert torch.equal(crafted.spent, expected.spent)


def test_no_result_depends_on_the_batch():
    model = before(ripple(0.003, 2000), LINEAR)
    attack = carom.attack("audit", eps=0.3, norm="l2")
    together = attack.craft(model, X, Y)
    rows = [together.findings["stage"].index(stage) for stage in (None, "straight-through")]
    apart = attack.craft(model, X[rows], Y[rows])
    assert_same(apart.images, together.images[rows])
    assert torch.equal(apart.spent, together.spent[rows])
    for topic in ("stage", "signs"):
        assert apart.findings[topic] == [together.findings[topic][row] for row in rows]


def test_a_random_model_is_attacked_on_average_and_judged_on_fresh_draws():
    model = before(noisy(0.02), linear(2))
    labels = linear(2)(X).argmax(1)
    crafted = carom.attack("audit", eps=EPS).craft(model, X, labels)
    slope = (model[1][1].weight[1 - labels] - model[1][1].weight[labels]).view_as(X)
    worst = (X + EPS * slope.sign()).clamp(0, 1)
    standing = ~torch.tensor(crafted.findings["broken"])
    assert_same(crafted.images[standing], worst[standing])
    assert abs(int(standing.sum()) - survivors(linear(2), worst, labels)) <= 1
    assert set(crafted.findings["signs"]) == {("random",)}
    assert "EOT" in crafted.findings["stage"]


def test_a_random_defence_shows_no_other_sign():
    model = carom.defend("rs(sigma=0.05,votes=3,samples=2,alpha=1)", linear(2))
    crafted = carom.attack("audit", eps=0.01).craft(model, X[:3], linear(2)(X[:3]).argmax(1))
    assert False in crafted.findings["broken"]
    assert set(crafted.findings["signs"]) == {("random",)}


def test_a_mask_holds_and_the_rest_is_used_in_full():
    mask = torch.zeros(1, 1, 6, 6, dtype=torch.bool)
    mask[..., :3, :] = True
    adversarial = carom.attack("audit", eps=0.3, norm="l2")(LINEAR, X, Y, mask=mask)
    assert torch.equal(adversarial[..., 3:, :], X[..., 3:, :])
    standing = LINEAR(adversarial).argmax(1) == Y
    lengths = (adversarial - X)[standing].flatten(1).norm(dim=1)
    torch.testing.assert_close(lengths, torch.full_like(lengths, 0.3), rtol=1e-3, atol=0)


def test_the_verdict_is_on_the_image_as_it_will_be_saved():
    crafted = carom.attack("audit", eps=10.9 / 255).craft(LINEAR, X, Y, eight_bit=True)
    assert crafted.findings["broken"].count(False) == closed_form(LINEAR[1], X, Y, 10 / 255, "linf")


def test_the_margin_that_is_left_is_a_share_of_the_clean_one():
    model = linear(2)
    labels = model(X).argmax(1)
    crafted = carom.attack("audit", eps=0.04).craft(model, X, labels)
    shares = (model(crafted.images).diff() / model(X).diff()).clamp_min(0).flatten()
    assert crafted.findings["margin left"] == pytest.approx(shares.tolist())


def test_a_mistake_on_the_clean_image_costs_nothing():
    crafted = carom.attack("audit", eps=EPS).craft(LINEAR, X[:2], (Y[:2] + 1) % 3)
    assert torch.equal(crafted.images, X[:2])
    assert crafted.findings["stage"] == ["clean", "clean"]
    assert crafted.findings["margin left"] == [0, 0]
    assert crafted.gradients == 0


CNN = tiny.cnn(channels=1).double()


def straight(function):
    return lambda x: x + (function(x.detach()) - x).detach()


def coarse_numpy(x):
    return through_numpy(rounded(8)(x))


@pytest.mark.parametrize(
    ("name", "model", "by_hand"),
    [
        ("BPDA", before(rounded(8), CNN), before(straight(rounded(8)), CNN)),
        ("BPDA", before(coarse_numpy, CNN), before(straight(coarse_numpy), CNN)),
        ("BPDA", inside(rounded(2), CNN, 3), inside(straight(rounded(2)), CNN, 3)),
        ("BPDA", before(straight(coarse_numpy), CNN), before(straight(coarse_numpy), CNN)),
        ("BPDA", carom.defend("jpeg", CNN), carom.defend("jpeg", CNN)),
        ("BPDA(through=preprocessing)", before(torch.square, CNN), before(straight(torch.square), CNN)),
    ],
)
def test_bpda_is_the_straight_through_gradient(name, model, by_hand):
    found = carom.attack(f"{name}-MI", steps=3)(model, X[:4], Y[:4])
    assert_same(found, carom.attack("MI", steps=3)(by_hand, X[:4], Y[:4]))


def test_eot_averages_the_gradients_of_separate_calls_before_their_sign():
    def shaken(x):
        return x + 0.3 * torch.randn_like(x[0])  # One draw for the whole batch, as torchvision's transforms make.

    adversarial = carom.attack("EOT(n=5)-I", eps=EPS, steps=1)(before(shaken, Spy(CNN)), X[:1], Y[:1])
    draws = torch.cat(SEEN[-5:]).requires_grad_()
    assert len(draws.unique(dim=0)) == 5
    nn.functional.cross_entropy(CNN(draws), Y[:1].repeat(5)).backward()
    assert_same(adversarial, (X[:1] + EPS * draws.grad.sum(0).sign()).clamp(0, 1))
