"""The engine's sites, set-up, members and stopping, each through its first user."""

import copy

import pytest
import timm
import torch
import torchattacks
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import carom
import naive
import tiny
from carom.attacks.whitebox.apgd import APGD
from carom.draws import Draws
from spy import SEEN, Spy, assert_same, problem

MODEL, X, Y = problem()


def watched(name, model, **settings):
    """The result, and the images that the model was shown with a gradient or without."""
    spy, attack = Spy(model), carom.attack(name, **settings)
    attack(spy, X, Y)
    SEEN.clear()
    return attack.craft(spy, X, Y), torch.cat(SEEN)[1:]


def naive_fia(below, above, masked, steps, classes=Y, sign=1):
    features = below(masked).detach().requires_grad_()
    logits = above(features).gather(1, classes.repeat_interleave(len(masked) // len(X))[:, None])
    weights = sign * torch.autograd.grad(logits.sum(), features)[0].unflatten(0, (len(X), -1)).sum(1)
    weights = weights / weights.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
    return naive.run(naive.MI(), naive.gradient_of(lambda x: -(weights * below(x)).sum()), X, steps)


def test_fia_follows_its_equations():
    crafted, seen = watched("FIA(layer=model.2,n=5)", MODEL, steps=4)
    masked = seen[:15]
    assert 0.65 < (masked != 0).double().mean() < 0.75
    assert_same(masked, X.repeat_interleave(5, 0) * (masked != 0))
    assert_same(crafted.images, naive_fia(MODEL[:3], MODEL[3:], masked, 4))
    assert crafted.gradients == 5 + 4


def test_targeted_fia_raises_the_features_of_the_target():
    adversarial = carom.attack("FIA(layer=5,n=1,p=1)", steps=3)(MODEL, X, Y, targets=Y + 4)
    assert_same(adversarial, naive_fia(MODEL[:6], MODEL[6:], X, 3, Y + 4, sign=-1))


def test_the_set_up_is_shared_by_branches_roll_outs_and_neighbours():
    attack = carom.attack("MLFF(q=2)-NGI-VT(n=2)-FIA(n=3)-SI(m=2)", steps=2)
    crafted = attack.craft(MODEL, X, Y)
    assert crafted.gradients == attack.cost == 3 + carom.attack("MLFF(q=2)-NGI-VT(n=2)-SI(m=2)", steps=2).cost
    assert_same(attack(MODEL, X[1:2], Y[1:2]), crafted.images[1:2])


def test_a_pass_stops_at_its_last_layer_and_the_layers_around_the_tap_stay_fused():
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=10, zero_init_last=False).eval()
    images, attack = tiny.images(3), carom.attack("FIA(layer=layer2,n=1)", steps=2)
    crafted = attack.craft(model, images, Y, precision="full")
    assert crafted.tuning == carom.attack("MI").craft(model, images, Y, precision="full").tuning != ()
    exact = attack(model.double(), images.double(), Y)
    assert ((crafted.images - exact).abs() > 1e-6).float().mean() < 0.02

    def work(name, steps):
        carom.attack(name, steps=steps)(model, images.double(), Y)
        with FlopCounterMode(display=False) as counter:
            carom.attack(name, steps=steps)(model, images.double(), Y)
        return counter.get_total_flops()

    step = work("FIA(layer=layer1,n=1)", 3) - work("FIA(layer=layer1,n=1)", 2)
    assert step < 0.9 * (work("MI", 3) - work("MI", 2))


def test_fia_on_an_ensemble_reads_each_member_at_its_own_depth():
    twice = carom.attack("FIA(n=2)", steps=2)([MODEL, copy.deepcopy(MODEL)], X, Y)
    assert_same(twice, carom.attack("FIA(n=2)", steps=2)(MODEL, X, Y))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("FIA-Logit", "would do nothing"),
        ("FIA(layer=55)", "no layer called '55'. Did you mean 5"),
        ("FIA(layer=140%)", "between 0% and 100%"),
        ("AdaEA", "several surrogates"),
    ],
)
def test_what_cannot_work_is_refused(name, message):
    with pytest.raises(carom.CaromError, match=message):
        carom.attack(name)(MODEL, X, Y)


def test_adaea_follows_its_equations():
    members = [tiny.cnn(seed).double() for seed in range(3)]

    def loss(logits):
        return F.cross_entropy(logits, Y, reduction="none")

    def gradient(x):
        own = [naive.cross_entropy(member, Y)(x) for member in members]
        stepped = [naive.clip(x + naive.EPS / 3 * g.sign(), X) for g in own]
        scores = [
            sum(loss(other(stepped[k])) / loss(other(stepped[i])) for i, other in enumerate(members) if i != k)
            for k in range(3)
        ]
        weights = (10 * torch.stack(scores)).softmax(0).detach()[:, :, None]
        joint = naive.gradient_of(lambda x: loss((weights * torch.stack([m(x) for m in members])).sum(0)).sum())(x)
        units = [g / g.norm(dim=1, keepdim=True) for g in own]
        agreement = sum((units[i] * units[k]).sum(1, keepdim=True) for i, k in ((0, 1), (0, 2), (1, 2))) / 3
        return joint * (agreement >= -0.3)

    crafted = carom.attack("AdaEA", steps=3).craft(members, X, Y)
    assert_same(crafted.images, naive.run(naive.MI(), gradient, X, 3))
    assert (crafted.gradients, crafted.forwards.tolist()) == (6, pytest.approx([9] * 3))


def test_a_member_with_weight_zero_is_not_run():
    class Picks(carom.Estimator):
        def estimate(self, x, state, context):
            return self.base.estimate(x, state, context.member(context.labels % 2))

        def cost(self, step, steps):
            return 0.5

    other = tiny.other_cnn().double()
    adversarial = carom.attack([Picks()], steps=2)([MODEL, other], X, Y)
    assert_same(adversarial[[0, 2]], carom.attack("MI", steps=2)(MODEL, X, Y)[[0, 2]])
    assert_same(adversarial[1], carom.attack("MI", steps=2)(other, X, Y)[1])


# Once the label ranks third DLR is constant, and its direction under L2 is rounding noise. Hence one small budget.
@pytest.mark.parametrize(
    ("norm", "eps", "loss"), [("linf", 0.02, "ce"), ("linf", 0.02, "dlr"), ("l2", 0.5, "ce"), ("l2", 0.01, "dlr")]
)
def test_apgd_matches_torchattacks_step_for_step(norm, eps, loss, monkeypatch):
    labels, steps = MODEL(X).argmax(1), 30
    spy, attack = Spy(MODEL), carom.attack("APGD(stop=false)", eps=eps, norm=norm, steps=steps, loss=loss)
    attack(spy, X, labels)
    SEEN.clear()
    best = attack(spy, X, labels)
    ours = torch.stack(SEEN[1:])

    draws = Draws.of(X, 0).at("start")
    monkeypatch.setattr(torch, "rand", lambda shape: draws.uniform("noise", X.shape[1:]))
    monkeypatch.setattr(torch, "randn", lambda shape: draws.normal("noise", X.shape[1:]))
    peer = torchattacks.APGD(spy, norm=norm.capitalize(), eps=eps, steps=steps, loss=loss)
    SEEN.clear()
    torch.set_default_dtype(torch.float64)
    try:
        their_best, *_ = peer.attack_single_run(X, labels)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(ours, torch.stack(SEEN), rtol=0, atol=1e-7)
    torch.testing.assert_close(best, their_best, rtol=0, atol=1e-7)


def linear_problem():
    """Class 1 wins once the mean pixel passes 0.5. The images lie 0.4, 2.6 and 40 grey levels below that."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 2)).double()
    model[2].weight.data, model[2].bias.data = (
        torch.tensor([[0.0], [1]]).double(),
        torch.tensor([0, -127.4 / 255]).double(),
    )
    return model, torch.tensor([127, 125, 87]).double().view(3, 1, 1, 1).expand(3, 1, 4, 4) / 255


def test_fooled_images_leave_at_once_and_the_others_get_their_best_point():
    model, images = linear_problem()
    crafted = carom.attack("APGD", eps=4 / 255, steps=20).craft(model, images, [0, 0, 0])
    assert model(crafted.images).argmax(1).tolist() == [1, 1, 0]
    assert crafted.spent[:2].max() <= 2
    assert crafted.spent[2] == 20
    assert_same(crafted.images[2], images[2] + 4 / 255)
    assert not crafted.flagged.any()


def test_a_point_is_judged_as_it_will_be_saved():
    model, images = linear_problem()
    attack = carom.attack([APGD()], eps=2.9 / 255, steps=5)
    assert attack.craft(model, images[1:2], [0]).spent < 5
    assert attack.craft(model, images[1:2], [0], eight_bit=True).spent == 5


def test_a_random_defence_draws_from_the_attacks_seed_and_each_draw_counts():
    model, images = carom.defend("rp(samples=2,draws=2)", tiny.cnn()), tiny.images(3)
    first, again, other = (carom.attack("FGSM").craft(model, images, Y, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(first.images, again.images)
    assert not torch.equal(first.images, other.images)
    assert first.gradients == 2
