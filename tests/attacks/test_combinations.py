"""What holds for every part, and for any mixture of them."""

import typing

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.models.resnet import BasicBlock

import carom
import tiny
from carom.attacks.names import PARTS
from carom.syntax import argument_fields, spell_value
from spy import assert_same, problem, watch

WRAPPERS = ["NGI", "NGI(listing=true)", "NGI(branches=clean+di)", "GI(rounds=1)", "LFF(q=2)", "MLFF(q=2)", "Repeat"]
RULES = ["I", "PGD", "MI", "NI", "Adam", "AdaBelief", "Nadam", "AI-FGTM"]
ESTIMATORS = ["TI", "PI", "VT(n=2)", "EMI(n=2)", "PGN(n=1)", "MEF(n=2)", "RAP(n=1)", "DeCoWA(n=1)"]
VIEWS = ["DI", "SI(m=2)", "Mask", "US-MM(n=1,m=2)", "SSA(n=2)", "SIA(n=2)", "BSR(n=2)", "OPS(n=1,m=1)"]
VIEWS += ["Admix(n=1)", "MIG(n=2)", "MUMODIG(n=1)", "Jitter(n=2)"]


def some(words, most):
    return st.lists(st.sampled_from(words), max_size=most, unique=True)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    words=st.tuples(some(WRAPPERS, 2), some(ESTIMATORS, 2), some(VIEWS, 2), st.sampled_from(RULES).map(lambda r: [r])),
    shape=st.sampled_from([(1, 28, 28), (3, 32, 32), (3, 40, 64)]),
    norm=st.sampled_from(["linf", "l2"]),
    targeted=st.booleans(),
)
def test_any_combination_keeps_the_invariants(words, shape, norm, targeted):
    model, eps = tiny.cnn(channels=shape[0]).double(), 0.05 if norm == "linf" else 1.5
    images, labels = tiny.images(3, *shape[1:], channels=shape[0]).double(), torch.arange(3)
    attack = carom.attack("-".join(word for group in words for word in group), eps=eps, steps=2, norm=norm)

    def craft(rows):
        targets = labels[rows] + 3 if targeted else None
        return attack.craft(model, images[rows], labels[rows], targets=targets, partners=carom.Partners(images, labels))

    crafted = craft([0, 1, 2])
    distances = (crafted.images - images).flatten(1).norm(torch.inf if norm == "linf" else 2, dim=1)
    assert ((distances > 0) & (distances <= eps + 1e-12)).all()
    assert ((crafted.images >= 0) & (crafted.images <= 1)).all()
    assert crafted.gradients == attack.cost
    # Rounding can flip the sign of a gradient that cancels to nothing. Other draws would change most values.
    assert ((craft([2, 0]).images - crafted.images[[2, 0]]).abs() > 1e-7).double().mean() < 0.005


MODEL, X, Y = problem(count=3)


@pytest.mark.parametrize("name", ["MLFF(q=2)-NGI-VMI(n=2)-DIM", "PGD", "SSA(n=3)-SI(m=2)-DIM", "BSR(n=2)", "SIA(n=2)"])
def test_an_image_gets_the_same_draws_alone_and_in_any_order(name, monkeypatch):
    attack = carom.attack(name, steps=3)
    together = attack(MODEL, X, Y)
    assert_same(attack(MODEL, X[1:2], Y[1:2]), together[1:2])
    assert_same(attack(MODEL, X.flip(0), Y.flip(0)), together.flip(0))
    assert not torch.equal(attack(MODEL, X, Y, seed=1), together)
    monkeypatch.setattr("carom.engine.forms.chunk_size", lambda device, pixels: 2)
    assert_same(attack(MODEL, X, Y), together)


@pytest.mark.parametrize("name", ["MLFF(q=2,order=2)-NGI-VT(n=2)-Jitter(n=2)", "GI-PGN(n=2)-SSA(n=2)-Jitter(n=2)"])
def test_no_draw_is_replayed_and_the_model_sees_as_many_images_as_the_cost(name):
    # Nothing moves, so copies differ by their draws alone.
    _, seen = watch(name.replace("Jitter(", "Jitter(p=1,"), MODEL, X, Y, steps=3, eps=0)
    assert len(seen.flatten(1).unique(dim=0)) == len(seen) == len(X) * carom.attack(name, steps=3).cost


@pytest.mark.parametrize(
    ("neutral", "base"),
    [
        ("MLFF(q=1)", "MI"),
        ("MLFF(q=1)-DI-MI", "DI-MI"),
        ("MLFF(order=0)-NI", "NI"),
        ("LFF(q=1)", "I"),
        ("MLFF(q=2,eta=0)", "LFF(q=2)"),
        ("NGI(k=0,p=1)", "MI(stride=2)"),
        ("NGI(p=1)", "NGI(branches=clean)"),
        ("NGI(branches=clean+clean)", "NGI(branches=clean)"),
        ("GI(rounds=0)", "MI"),
        ("MI(mu=0)", "I"),
        ("NI(mu=0)", "I"),
        ("PGD(radius=0)", "I(stride=2.5)"),
        ("VMI(n=2,beta=0)", "MI"),
        ("VNI(n=2,beta=0,mu=0)", "I"),
        ("PI(reach=0)", "MI"),
        ("EMI(n=3,eta=0)", "MI"),
        ("PGN(n=2,zeta=0,delta=0)", "MI"),
        ("MEF(n=2,gamma=0,xi=0)-MI", "MI"),
        ("RAP(late=1)", "MI"),
        ("RAP(n=1,radius=0)", "MI"),
        ("DeCoWA(n=1,radius=0,rho=0)", "MI"),
        ("TI(k=1)", "MI"),
        ("DI(p=0)", "MI"),
        ("DI(scale=1)", "MI"),
        ("SI(m=1)-DI", "DI"),
        ("Mask(p=1)", "MI"),
        ("Admix(eta=0)", "SI"),
        ("US-MM(m=1,high=1,r=0)", "MI"),
        ("SSA(n=2,rho=0,sigma=0)", "MI"),
        ("SIA(n=2,p=0)", "MI"),
        ("BSR(n=2,blocks=1,angle=0)", "MI"),
        ("OPS(n=0)", "MI"),
        ("MIG(n=1)-CE-I", "I"),
        ("Jitter(n=2,p=0)", "MI"),
        ("Soften(share=0)", "MI"),
        ("Clip", "MI"),
    ],
)
def test_a_neutral_part_is_its_base(neutral, base):
    assert_same(*(carom.attack(name, steps=4)(MODEL, X, Y) for name in (neutral, base)))


def test_neutral_mumodig_is_its_base_wherever_its_path_has_a_length():
    neutral, base = (carom.attack(name, steps=1)(MODEL, X, Y) for name in ("MUMODIG(n=0,levels=1,position=1)", "MI"))
    assert_same(neutral, torch.where(X.amin((2, 3), keepdim=True) < X, base, X))


def other_value(part, field):
    kind = typing.get_type_hints(part)[field.name]
    if typing.get_origin(kind) is typing.Literal:
        return typing.get_args(kind)[1]
    if field.default is None:
        return 1
    if isinstance(field.default, tuple):
        return field.default[:2]
    if kind is bool:
        return not field.default
    if kind is int:
        return 3 if field.name == "k" else field.default + 1
    return 1e-3 if field.default < 1e-6 else field.default / 2


# The families that need other models have their own tests.
HOMES = tuple(f"carom.attacks.{home}" for home in ("backward", "estimators", "losses", "rules", "views"))
BUILT_IN = sorted({part for part in PARTS.values() if part.__module__.startswith(HOMES)}, key=lambda part: part.name)
USUAL = {"n": 2, "m": 2, "q": 3, "rounds": 2, "weight": 50}
UNUSUAL = {"n": 3, "m": 3, "q": 2, "rounds": 1, "margin": 0.9, "late": 0.9, "scale": 1.5, "limit": 0.1, "lr": 1e5}
# Their arguments matter only for some images. test_adapting.py has such images.
BUILT_IN = [part for part in BUILT_IN if part.name not in ("Temper", "Rescue")]


@pytest.mark.parametrize("part", BUILT_IN, ids=lambda part: part.name)
def test_every_argument_changes_the_result(part):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        *MODEL[:3], torch.nn.MaxPool2d(2), BasicBlock(8, 8), BasicBlock(8, 8), torch.nn.SiLU(), *MODEL[3:]
    ).double()
    if part.name == "Damp":
        model = timm.create_model("test_vit", img_size=X.shape[2:], patch_size=4, init_values=None).eval().double()
        model.blocks[0].attn.qkv.weight.data *= 10
    fields = argument_fields(part)
    usual = {field.name: USUAL[field.name] for field in fields if field.name in USUAL}

    def craft(arguments):
        name = f"{part.name}({','.join(f'{key}={spell_value(value)}' for key, value in arguments.items())})"
        attack = carom.attack(name, steps=4, alpha=0.02)
        return attack(model, X, Y, targets=Y + 3 if part.name == "Po+Trip" else None)

    expected = craft(usual)
    for field in (field for field in fields if field.name != "optional"):  # That one decides about an error.
        value = UNUSUAL.get(field.name) or other_value(part, field)
        assert not torch.equal(craft(usual | {field.name: value}), expected), field.name
