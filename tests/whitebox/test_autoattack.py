"""AutoAttack's members, against the original's code."""

import math

import pytest
import torch
from pyautoattack import fab_projections
from pyautoattack.autopgd_base import APGDAttack_targeted
from pyautoattack.fab_pt import FABAttack_PT
from pyautoattack.square import SquareAttack
from torch import nn

import carom
import tiny
from carom.attacks.budget import Ball
from carom.attacks.whitebox.geometry import move_to_plane, nearest_within
from carom.draws import Draws
from spy import SEEN, Spy, problem

MODEL, X, _ = problem(count=3, height=10, width=12)
Y = MODEL(X).argmax(1)
NORMS = ["linf", "l2"]


def seen_during(work):
    """The batches that a `Spy` is shown."""
    SEEN.clear()
    work()
    return list(SEEN)


def same(one, other, tolerance=1e-12):
    return one.shape == other.shape and bool((one - other).abs().max() <= tolerance)


def assert_contains(ours, theirs, tolerance):
    """All their points are among ours, in the order in which they first visit them."""
    new = [point for number, point in enumerate(theirs) if not any(same(point, each) for each in theirs[:number])]
    left = iter(ours)
    assert all(any(same(point, wanted, tolerance) for point in left) for wanted in new)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("height", [-4.0, 0.3, 9.0, 1000.0])
def test_the_move_to_a_plane_is_the_originals(norm, height):
    torch.manual_seed(0)
    x = (1.4 * torch.rand(5, 1, 6, 6).double() - 0.2).clamp(0, 1)
    slope = torch.randn_like(x)
    project = fab_projections.projection_linf if norm == "linf" else fab_projections.projection_l2
    expected = project(x.flatten(1), slope.flatten(1), (slope * x).sum((1, 2, 3)) - height)
    found = move_to_plane(x, slope, torch.full((5,), height).double(), norm)
    torch.testing.assert_close(found.flatten(1), expected, rtol=0, atol=1e-6)


def test_the_nearest_point_spends_all_of_an_l2_budget():
    torch.manual_seed(0)
    centre = torch.rand(4, 1, 6, 6).double().round()
    x = centre + torch.randn_like(centre)
    # Dykstra's alternating projections converge to the nearest point of an intersection.
    expected, ball_debt, box_debt = x, 0, 0
    for _ in range(500):
        in_ball = centre + (expected + ball_debt - centre).renorm(2, 0, 1.2)
        ball_debt = expected + ball_debt - in_ball
        expected = (in_ball + box_debt).clamp(0, 1)
        box_debt = in_ball + box_debt - expected
    torch.testing.assert_close(nearest_within(Ball(centre, 1.2 / 6, "l2"), x), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("norm", NORMS)
def test_fab_visits_the_originals_points(norm):
    torch.manual_seed(0)
    spy = Spy(nn.Sequential(nn.Flatten(), nn.Linear(360, 16), nn.Tanh(), nn.Linear(16, 4))).eval()
    images = X.float()
    labels = spy(images).argmax(1)
    attack = carom.attack("FAB-T(rivals=2)", eps=1e-5, norm=norm, steps=6)
    ours = seen_during(lambda: attack(spy, images, labels, precision="full"))
    peer = FABAttack_PT(spy, norm=norm.capitalize(), n_iter=6, eps=1e-5, targeted=True, n_target_classes=2)
    theirs = seen_during(lambda: peer.perturb(images, labels))
    assert len(theirs) > 12
    assert_contains(ours, theirs, 1e-4)


def test_apgd_t_visits_the_originals_points(monkeypatch):
    spy = Spy(MODEL)
    ours = seen_during(lambda: carom.attack("APGD-T(rivals=2)", eps=1e-4, steps=12)(spy, X, Y))
    peer = APGDAttack_targeted(spy, n_iter=12, eps=1e-4)
    peer.init_hyperparam(X)
    theirs = []
    for rank in range(2):
        noise = Draws.of(X, 0).at(rank).at("APGD-T").at("start").uniform("noise", X.shape[1:])
        monkeypatch.setattr(torch, "rand", lambda shape, noise=noise: noise)
        peer.y_target = MODEL(X).argsort(1, descending=True)[:, rank + 1]
        torch.set_default_dtype(torch.float64)
        try:
            theirs += seen_during(lambda: peer.attack_single_run(X, Y))
        finally:
            torch.set_default_dtype(torch.float32)
    assert len(theirs) > 12
    assert_contains(ours, theirs, 1e-10)


def margin(image, label):
    logits = MODEL(image[None])[0].detach()
    return logits[torch.arange(10) != label].max() - logits[label]


@pytest.mark.parametrize("norm", NORMS)
def test_square_follows_its_rule(norm):
    """The search is replayed in plain steps, from the same draws and with the original's pattern and schedule."""
    clean, eps, steps = X[0], 1e-3, 56
    attack = carom.attack("Square", eps=eps, norm=norm, steps=steps)
    ours = seen_during(lambda: attack(Spy(MODEL), X[:1], Y[:1]))
    peer = SquareAttack(MODEL, norm="L2", eps=eps, resc_schedule=False, device="cpu")

    def bump(side):
        pattern = torch.cat([peer.eta_rectangles(side // 2, side), -peer.eta_rectangles(side - side // 2, side)])
        return (pattern / pattern.norm()).double()

    def window(draws, name, side):
        top, left = divmod(int(draws.integers(name, (11 - side) * (13 - side))), 13 - side)
        return slice(None), slice(top, top + side), slice(left, left + side)

    def propose(change, draws, side):
        change = change.clone()
        signs = draws.uniform("signs", (3, 1, 1), -1, 1).sign()[0]
        if norm == "linf":
            square = window(draws, "window", side)
            is_wasted = torch.allclose(change[square], eps * signs)
            change[square] = -eps * signs if is_wasted else eps * signs
            return change
        side = min(max(side, 3) + 1 - max(side, 3) % 2, 10)
        filled, emptied = window(draws, "filled", side), window(draws, "emptied", side)
        both = torch.zeros_like(change)
        both[filled] = both[emptied] = 1
        freed = (change * both).square().sum((1, 2), keepdim=True)
        patch = signs * (bump(side).T if draws.coin("turned", 0.5) else bump(side))
        patch += change[filled] / (change[filled].norm(dim=(1, 2), keepdim=True) + 1e-12)
        change[emptied] = 0
        change[filled] = patch / patch.norm(dim=(1, 2), keepdim=True) * freed.sqrt()
        return change

    draws = Draws.of(X[:1], 0)
    if norm == "linf":
        best = eps * draws.at("start").uniform("stripes", (3, 1, 12), -1, 1).sign()[0].expand(3, 10, 12)
    else:
        signs = draws.at("start").uniform("signs", (3, 5, 6, 1, 1), -1, 1).sign()[0]
        turned = draws.at("start").coin("turned", 0.5, (5, 6))[0]
        rows = [[signs[:, i, j] * (bump(2).T if turned[i, j] else bump(2)) for j in range(6)] for i in range(5)]
        best = torch.cat([torch.cat(row, 2) for row in rows], 1)
        best *= eps / best.norm()
    theirs = [best]
    for step in range(steps - 1):
        side = round(math.sqrt(peer.p_selection(step) * 120))
        theirs.append(propose(best, draws.at("step", 1, step) if step else draws, side))
        best = max(theirs[-1], best, key=lambda change: margin(clean + change, Y[0]))
    assert_contains(ours, [(clean + change)[None] for change in theirs], 1e-8)
    assert same(attack(MODEL, X[:1], Y[:1]), (clean + best)[None], 1e-8)


@pytest.mark.parametrize("name", ["APGD-DLR", "APGD-T", "FAB-T", "Square", "AutoAttack", "AutoAttack(version=rand)"])
@pytest.mark.parametrize(("classes", "norm", "eps"), [(2, "linf", 0.3), (3, "l2", 5.0)])
def test_few_classes_are_enough(name, classes, norm, eps):
    model = tiny.cnn(classes=classes).double()
    labels = model(X).argmax(1)
    adversarial = carom.attack(name, eps=eps, norm=norm, steps=300 if name == "Square" else 20)(model, X, labels)
    assert (model(adversarial).argmax(1) != labels).all()
    assert (adversarial - X).flatten(1).norm(math.inf if norm == "linf" else 2, dim=1).max() <= eps + 1e-12


def test_apgd_t_reaches_the_third_of_three_classes():
    """Divided by z₍₁₎ − z₍₃₎, that class's lead would be −1 everywhere."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 3)).double()
    model[1].weight.data = torch.tensor([[0.0], [0], [1]]).double().expand(3, 4).clone()
    model[1].bias.data = torch.tensor([0, -0.01, -2.39]).double()
    image = torch.full((1, 1, 2, 2), 0.5).double()
    assert model(carom.attack("APGD-T", eps=0.1, steps=5)(model, image, [0])).argmax() == 2


def test_each_member_gets_only_the_images_that_are_left():
    labels = torch.stack([Y[0], (Y[1] + 1) % 10])
    crafted = carom.attack("AutoAttack(queries=7)", eps=1e-5, steps=2).craft(MODEL, X[:2], labels)
    assert crafted.findings["stage"] == [None, "clean"]
    assert crafted.spent.tolist() == [2 * (1 + 9 + 9), 0]


def test_square_breaks_what_is_hidden_from_the_other_members():
    class Hidden(nn.Module):
        """Wrong once the image has darkened by nearly all of the budget."""

        def forward(self, x):
            darkness = (0.5 - x.detach()).mean((1, 2, 3)) + 0 * x.sum((1, 2, 3))
            return torch.stack([0.09 - darkness, darkness - 0.09], 1)

    crafted = carom.attack("AutoAttack", eps=0.1, steps=2).craft(Hidden(), torch.full_like(X, 0.5), [0, 0, 0])
    assert crafted.findings["stage"] == ["Square"] * 3
    assert Hidden()(crafted.images).argmax(1).tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["NGI-APGD-T", "AutoAttack-Logit", "audit-DI"])
def test_a_sequence_refuses_parts_that_it_would_ignore(name):
    with pytest.raises(carom.CaromError, match=r"Leave|cannot be combined"):
        carom.attack(name)


def test_a_sequence_refuses_targets():
    with pytest.raises(carom.CaromError, match="takes no targets"):
        carom.attack("FAB-T")(MODEL, X, Y, targets=(Y + 1) % 10)
