"""Parts as Python values, and what identifies the user's own."""

import logging
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import carom
import naive
from carom.parts import DI, NGI, Logit
from spy import assert_same, problem

MODEL, X, Y = problem()


@dataclass(frozen=True)
class Dim(carom.View):
    by: float = 0.5

    def __call__(self, x, copies):
        return x * self.by


def test_a_list_of_parts_equals_the_name():
    listed = carom.attack([NGI(k=3), DI(), "TI"], eps=8 / 255)
    assert listed == carom.attack("NGI(k=3)-DI-TI", eps=8 / 255)
    assert listed.name == "NGI(k=3)-DI-TI"


def test_a_part_needs_no_registering():
    adversarial = carom.attack([Dim(), "FGSM"])(MODEL, X, Y)
    assert_same(adversarial, X + naive.EPS * naive.cross_entropy(MODEL, Y)(X / 2).sign())


@pytest.mark.parametrize("loss", ["logit", Logit()])
def test_a_loss_replaces_a_presets(loss):
    assert carom.attack("fast", loss=loss).recipe == carom.attack("fast").recipe.replace("Rival(w=0.5)", "Logit")


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([NGI], "is a class"),
        ([], "list of 1 to"),
        ([DI(n=2.5)], "whole number"),
        ([NGI(branches="both")], "not one of"),
    ],
)
def test_mistakes_in_a_list_are_named(parts, message):
    with pytest.raises(carom.CaromError, match=message):
        carom.attack(parts)


def test_a_part_that_misstates_its_cost_is_refused():
    class Twice(carom.Estimator):
        def estimate(self, x, state, context):
            return self.base.estimate(x, state, context)[0] + self.base.estimate(x, state, context)[0], None

    with pytest.raises(carom.CaromError, match=r"took 4 gradients.*costs 2"):
        carom.attack([Twice()], steps=2)(MODEL, X, Y)


def test_losses_and_targets_that_cannot_work_are_refused():
    with pytest.raises(carom.CaromError, match=r"images \[1\] are their own labels"):
        carom.attack("MI")(MODEL, X, Y, targets=[5, 1, 5])
    with pytest.raises(carom.CaromError, match="at least 10 classes"):
        carom.attack("Po+Trip")(torch.nn.Sequential(MODEL, torch.nn.Linear(10, 3).double()), X, Y, targets=[1, 2, 0])


CODE = """
import carom, logging, torch
WEIGHT, ROWS, log = 2, range(3), logging.getLogger("theirs")
def helper(z):
    log.debug(ROWS)
    return z * WEIGHT
def loss(z, y): return -helper(z)[:, 0]  # a comment
class Own(carom.View):
    table = torch.tensor([1.0, 2.0])
    def __post_init__(self): vars(self)["low"] = 0.25
    def __call__(self, x, copies): return helper(x) * self.table[0]
"""


def settings_of(code):
    space = {"__name__": "notebook"}
    exec(code, space)
    return carom.attack("MI", loss=space["loss"]).settings(), carom.attack([space["Own"]()]).settings()


@pytest.mark.parametrize(
    ("edit", "same"),
    [
        (("a comment", "another"), (True, True)),
        (("= 2,", "= 3,"), (False, False)),
        (("range(3)", "range(4)"), (False, False)),
        (("0.25", "0.5"), (True, False)),
        (("z * WEIGHT", "z / WEIGHT"), (False, False)),
        (("-helper", "helper"), (False, True)),
        (("[1.0, 2.0]", "[3.0, 2.0]"), (True, False)),
    ],
)
def test_the_users_code_is_part_of_the_settings(edit, same):
    before = settings_of(CODE)
    logging.getLogger(f"another, for {edit}")
    after = settings_of(CODE.replace(*edit))
    assert (before[0] == after[0], before[1] == after[1]) == same


def test_a_bound_argument_is_part_of_the_settings_and_built_in_parts_have_no_code():
    smoothed = [partial(F.cross_entropy, reduction="none", label_smoothing=amount) for amount in (0.1, 0.2)]
    assert carom.attack("MI", loss=smoothed[0]).settings() != carom.attack("MI", loss=smoothed[1]).settings()
    assert "code" not in carom.attack("fast").settings()


@pytest.mark.parametrize(("eps", "levels"), [(0.0078, 2), (0.0627, 16), (0.031, 7.905), (4.5 / 255, 4.5)])
def test_a_budget_a_hair_under_a_grey_level_is_that_level_in_files(eps, levels):
    assert carom.attack("MI", eps=eps).for_files().eps * 255 == pytest.approx(levels)
