import pytest
import torch
from torch.nn import functional as F

import carom
import naive
from spy import assert_same, problem

MODEL, X, Y = problem()
TARGETS = Y + 4
ROWS = torch.arange(len(X))


def ce(z, classes):
    return F.cross_entropy(z, classes, reduction="none")


def relative(z, classes):
    return ce(z, classes) - torch.stack([ce(z, classes * 0 + k) for k in range(10)]).mean(0)


def po_trip(z):
    u, w = z / z.abs().sum(1, keepdim=True), (F.one_hot(TARGETS, 10).double() - 1e-5).clamp_min(0)
    poincare = torch.acosh(1 + 2 * (u - w).square().sum(1) / ((1 - u.square().sum(1)) * (1 - w.square().sum(1))))
    distance = 1 - z.abs() / z.norm(dim=1, keepdim=True)
    return poincare + 0.01 * (distance[ROWS, TARGETS] - distance[ROWS, Y] + 0.007).clamp_min(0)


@pytest.mark.parametrize(
    ("loss", "targeted", "raised"),
    [
        ("ce", True, lambda z: -ce(z, TARGETS)),
        ("logit", False, lambda z: -z[ROWS, Y]),
        ("logit", True, lambda z: z[ROWS, TARGETS]),
        ("rce", False, lambda z: relative(z, Y)),
        ("rce", True, lambda z: -relative(z, TARGETS)),
        ("rival(w=0.25)", False, lambda z: 0.25 * (1 / z.softmax(1)[ROWS, Y] - 1).log() + 0.75 * relative(z, Y)),
        ("prob", True, lambda z: z.softmax(1)[ROWS, TARGETS]),
        ("Po+Trip", True, lambda z: -po_trip(z)),
        (lambda z, classes: ce(z / 3, classes), False, lambda z: ce(z / 3, Y)),
        (lambda z, classes: ce(z / 3, classes), True, lambda z: -ce(z / 3, TARGETS)),
    ],
)
def test_loss_equals_its_equation(loss, targeted, raised):
    gradient = naive.gradient_of(lambda x: (raised(MODEL(x)) + raised(MODEL(x / 2))).sum())
    actual = carom.attack("SI(m=2)", steps=4, loss=loss)(MODEL, X, Y, targets=TARGETS if targeted else None)
    assert_same(actual, naive.run(naive.MI(), gradient, X, 4))


def test_unusable_losses_are_named():
    with pytest.raises(carom.CaromError, match="targeted loss"):
        carom.attack("Po+Trip-MI")(MODEL, X, Y)
    with pytest.raises(carom.CaromError, match='reduction="none"'):
        carom.attack("MI", loss=F.cross_entropy)(MODEL, X, Y)
