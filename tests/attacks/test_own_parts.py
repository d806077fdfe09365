import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

import carom
import naive
import tiny
from carom.attacks.names import PARTS
from carom.cli import main
from spy import assert_same, problem, watch

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_parts.py"


@pytest.fixture(autouse=True)
def registered():
    before = dict(PARTS)
    runpy.run_path(str(EXAMPLE))
    yield
    PARTS.clear()
    PARTS.update(before)


def test_the_example_follows_its_own_equations():
    model, x0, y = problem()
    adversarial, seen = watch("Lion-Stripes(n=1,p=0.3)", model, x0, y, steps=4)
    x, average = x0, None
    for copy in seen.split(len(x0)):
        g = naive.n(naive.masked(naive.cross_entropy(model, y), copy != 0)(x))
        average = g if average is None else average
        x = naive.clip(x + naive.EPS / 4 * (0.3 * g + 0.7 * average).sign(), x0)
        average = 0.1 * g + 0.9 * average
    assert_same(adversarial, x)


def test_own_parts_work_under_ngi_and_mlff_on_the_tuned_path():
    model, images, labels = tiny.cnn(), tiny.images(), torch.arange(4)
    attack = carom.attack("MLFF(q=2)-NGI-lion-stripes(n=3)", steps=2)
    tuned = attack.craft(model, images, labels, precision="full")
    assert tuned.gradients == attack.cost == 2 * 3 * 3
    exact = attack(model.double(), images.double(), labels)
    assert ((tuned.images - exact).abs() > 1e-6).float().mean() < 0.02


def test_own_parts_are_listed(capsys):
    with pytest.raises(SystemExit):
        main(["list"])
    assert "Black out random rows" in capsys.readouterr().out


def test_registering_mistakes_are_named():
    with pytest.raises(carom.CaromError, match="is taken"):
        carom.register(dataclass(frozen=True)(type("DIM", (carom.View,), {})))
    with pytest.raises(carom.CaromError, match="dataclass"):
        carom.register(type("Bare", (carom.View,), {}))


INSIDE = runpy.run_path(str(EXAMPLE.with_name("inside_parts.py")))


def test_the_examples_feature_loss_follows_its_equation_inside_mlff():
    model, x0, y = problem()
    clean = model[:3](x0).flatten(1).detach()
    gradient = naive.gradient_of(lambda x: -torch.cosine_similarity(model[:3](x / 2).flatten(1), clean).sum())

    class Half(carom.View):
        def __call__(self, x, copies):
            return x / 2

    adversarial = carom.attack(["MLFF(q=2)", Half(), INSIDE["Estrange"]("2")], steps=3)(model, x0, y)
    assert_same(adversarial, naive.run(naive.LFF(naive.MI, naive.EPS / 3, 2, eta=1), gradient, x0, 3))


def test_the_examples_ensemble_rule_follows_its_equation_inside_ngi():
    model, x0, y = problem()
    members = [model, tiny.other_cnn().double()]

    def loss(x):
        logits = torch.stack([member(x) for member in members])
        weights = torch.stack([-cross_entropy(each, y, reduction="none") for each in logits]).softmax(0).detach()
        return cross_entropy((weights[:, :, None] * logits).sum(0), y, reduction="sum")

    adversarial = carom.attack(["NGI(p=1)", INSIDE["Laggards"]()], steps=4)(members, x0, y)
    assert_same(adversarial, naive.ngi(naive.MI(), naive.gradient_of(loss), x0, 4, 2, [1, 1]))


@pytest.mark.parametrize("wrapper", ["NGI", "MLFF(q=2)"])
@pytest.mark.parametrize("name", ["Estrange", "Laggards"])
def test_each_runs_inside_each_wrapper_on_a_tuned_ensemble(wrapper, name):
    attack = carom.attack([wrapper, INSIDE[name](), "PGD"], steps=2)
    crafted = attack.craft([tiny.cnn(), tiny.other_cnn()], tiny.images(), torch.arange(4), precision="full")
    assert not crafted.flagged.any()
    assert (crafted.gradients, crafted.tuning[0]) == (attack.cost, "folded norms")
