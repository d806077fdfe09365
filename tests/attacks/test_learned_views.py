"""L2T's policy against its equations, and its operations against torchattack's."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torchattack import l2t as peer
from torchvision.transforms import functional as transforms

import carom
import naive
import tiny
from carom.attacks.estimators import learned
from carom.attacks.views.menu import MENU, operate
from carom.draws import Draws
from spy import assert_same, problem

MODEL, X, Y = problem()
IMAGE, PARTNER = 0.1 + 0.8 * tiny.images(2, 24, 24).double()[:, None]


def copies_of(operation, count=60):
    numbers = np.arange(count)
    pool = carom.Partners(PARTNER, torch.tensor([1]))
    copies = carom.Copies(numbers, Draws.of(IMAGE, 0).take(0 * numbers), 0.1, torch.zeros(count).long(), pool)
    return operate(IMAGE.expand(count, -1, -1, -1), torch.full((count,), operation), copies)


def numbers_of(kind):
    return [number for number, operation in enumerate(peer.AUG_OPS) if isinstance(operation, kind)]


def assert_same_set(ours, theirs):
    matches = (ours[:, None] - theirs).abs().flatten(2).amax(2) < 1e-5
    assert matches.any(0).all()
    assert matches.any(1).all()


def test_the_operations_that_draw_nothing_make_the_authors_copies():
    assert len(MENU) == len(peer.AUG_OPS)
    # The first shift ends at exactly half a pixel, where the peer's rounding decides.
    for number in [0, *numbers_of(peer.Sim), *numbers_of(peer.Affine)[1:]]:
        assert_same_set(copies_of(number), peer.AUG_OPS[number](IMAGE))
    for number in numbers_of(peer.Rotate):
        angles = [peer.AUG_OPS[number].angle / 2**i for i in range(5)]
        theirs = torch.cat([transforms.rotate(IMAGE, angle, transforms.InterpolationMode.BILINEAR) for angle in angles])
        assert_same_set(copies_of(number), theirs)
    for number in numbers_of(peer.Crop):
        ratio = peer.AUG_OPS[number].ratio
        zooms = torch.stack([(ratio + (1 - ratio) * i / 5) * torch.eye(2, 3).double() for i in range(1, 6)])
        grid = F.affine_grid(zooms, [5, *IMAGE.shape[1:]], align_corners=False)
        assert_same_set(copies_of(number), F.grid_sample(IMAGE.expand(5, -1, -1, -1), grid, align_corners=False))
    for number in numbers_of(peer.Admix):
        mixed = IMAGE + peer.AUG_OPS[number].admix_strength * PARTNER
        assert_same_set(copies_of(number), torch.cat([mixed, mixed / 2, mixed / 4]))


def test_the_random_operations_have_the_authors_strengths():
    for number in numbers_of(peer.Ide):
        dropped = (copies_of(number) == 0).double().mean((1, 2, 3))
        assert (10 * dropped).round().unique().tolist() == [10 * p for p in peer.AUG_OPS[number].dropout_prob]
    for level, number in enumerate(numbers_of(peer.Masked), 1):
        assert (copies_of(number) == 0).double().mean() == pytest.approx((level + 1) ** -2, rel=0.15)
    for number in numbers_of(peer.Dim):
        shown = (copies_of(number) / IMAGE.mean()).mean((1, 2, 3))
        assert shown.min() == pytest.approx(peer.AUG_OPS[number].resize_rate ** -2, abs=0.05)
    for number in numbers_of(peer.BlockShuffle):
        shuffled = copies_of(number)
        assert torch.equal(shuffled.flatten(2).sort().values, IMAGE.flatten(2).sort().values.expand(60, -1, -1))
        assert (shuffled != IMAGE).double().mean() > 0.7
    for level, number in enumerate(numbers_of(peer.SSM), 1):
        # The mean is the first coefficient, so it is scaled by one entry of the mask.
        gains = copies_of(number).mean((2, 3)) / IMAGE.mean((2, 3))
        assert (gains - 1).abs().max() == pytest.approx(level / 10, abs=0.03)


def test_an_accelerator_gets_the_same_copies_without_sorting_the_rows():
    class Elsewhere(torch.Tensor):
        is_cpu = False

    numbers = np.arange(len(MENU))
    pool = carom.Partners(X, Y)
    copies = carom.Copies(numbers, Draws.of(X, 0).take(numbers % 3), 0.1, Y[numbers % 3], pool)
    x, operations = X[numbers % 3], torch.from_numpy(numbers * 5 % len(MENU))
    assert_same(
        operate(x.as_subclass(Elsewhere), operations, copies).as_subclass(torch.Tensor), operate(x, operations, copies)
    )


def test_l2t_follows_its_equations(monkeypatch):
    """Each operation is replaced by a gain of its own, which leaves the policy and the averaging."""
    gains = torch.linspace(0.2, 1.5, len(MENU)).double()
    drawn = []
    uniform = Draws.uniform
    monkeypatch.setattr(learned, "operate", lambda x, operations, copies: x * gains[operations].view(-1, 1, 1, 1))
    monkeypatch.setattr(Draws, "uniform", lambda *arguments: drawn.append(uniform(*arguments)) or drawn[-1])
    crafted = carom.attack("L2T(m=2,lr=2e4)", steps=4).craft(MODEL, X, Y)
    assert crafted.gradients == 4 * 3 * 2

    for image in range(len(X)):
        x = clean = X[image : image + 1]
        policy, momentum = torch.zeros(len(MENU)).double(), 0
        for numbers in drawn:
            chances, gradient = policy.softmax(0), 0
            for first, second in torch.searchsorted(chances.cumsum(0), numbers[image, :, :, 0].contiguous()):
                gain = gains[first] * gains[second]
                gradient = gradient + gain * naive.cross_entropy(MODEL, Y[[image]])(gain * x)
                loss = F.cross_entropy(MODEL(gain * x), Y[[image]]).detach()
                slope = F.one_hot(first, len(MENU)) + F.one_hot(second, len(MENU)) - 2 * chances
                policy = policy + 2e4 * loss * chances[first] * chances[second] * slope / 3
            momentum = momentum + naive.n(gradient)
            x = naive.clip(x + naive.EPS / 4 * momentum.sign(), clean)
        assert policy.max() > 1
        assert_same(crafted.images[image], x[0])
