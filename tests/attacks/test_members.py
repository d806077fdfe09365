"""CFM, SVRE, CWA and GRA against their equations, and the guarantees that they share with L2T."""

import copy

import pytest
import timm
import torch
from torch import nn

import carom
import naive
import tiny
from carom.draws import Draws
from carom.engine.outline import surveyed
from spy import assert_same, problem, watch

MODEL, X, Y = problem()
MEMBERS = [tiny.cnn(seed).double() for seed in range(3)]
EPS = naive.EPS


def deep():
    """Its convolutions are 20, 10, 5 and 5 wide. The last one's output is read twice."""

    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = tiny.cnn()[:6]
            self.small = nn.Conv2d(16, 6, 3, stride=2, padding=1)
            self.norm = nn.BatchNorm2d(6)
            self.shared = nn.Conv2d(6, 6, 1)
            self.late = nn.BatchNorm2d(6)
            self.tokens = nn.Linear(6, 7)
            self.head = nn.Linear(7, 10)

        def forward(self, x):
            x = self.shared(self.norm(self.small(self.stem(x))).tanh())
            x = (self.late(x) + x).flatten(2).mT
            return self.head(self.tokens(x).tanh().mean(1))

    torch.manual_seed(0)
    model = Deep().eval().double()
    for norm in (model.norm, model.late):
        nn.init.normal_(norm.weight)
        nn.init.normal_(norm.running_mean)
    return model


def test_cfm_follows_its_equations(monkeypatch):
    model = deep()
    drawn = []
    uniform = Draws.uniform

    def recording(self, name, *arguments):
        drawn.append((name, uniform(self, name, *arguments)))
        return drawn[-1][1].clone()

    monkeypatch.setattr(Draws, "uniform", recording)
    adversarial = carom.attack("CFM(p=0.6)", steps=3)(model, X, Y)
    coins, shares, partners = ([v for name, v in drawn if name == kind] for kind in ("mix", "share", "partner"))
    assert 0.7 < max(share.max() for share in shares) < 0.75
    layers = {model.small: (6, 1, 1), model.shared: (6, 1, 1), model.tokens: (1, 7), model.head: (10,)}

    def through(hook, x):
        handles = [layer.register_forward_hook(hook) for layer in layers]
        logits = model(x)
        for handle in handles:
            handle.remove()
        return logits

    clean = {}
    through(lambda layer, _, output: clean.update({layer: output.detach()}), X)

    def gradient(x):
        chosen = dict(zip(layers, (coins.pop(0) < 0.6).T, strict=True))

        def mix(layer, _, output):
            if chosen[layer].any():
                a = shares.pop(0).view(-1, *layers[layer])
                output = output.clone()
                output[chosen[layer]] = (1 - a) * output[chosen[layer]] + a * clean[layer][(3 * partners.pop(0)).long()]
            return output

        return naive.cross_entropy(lambda x: through(mix, x), Y)(x)

    assert_same(adversarial, naive.run(naive.MI(), gradient, X, 3))
    assert not shares


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_vit"])
def test_cfm_works_on_a_tuned_model_of_any_family(name):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=10, **({"img_size": 32} if "vit" in name else {})).eval()
    images, attack = tiny.images(3), carom.attack("CFM(p=0.5)", steps=2)
    crafted = attack.craft(model, images, Y, precision="full")
    assert crafted.notes == ()
    exact = attack(model.double(), images.double(), Y)
    assert ((crafted.images - exact).abs() > 1e-6).float().mean() < 0.02
    assert ((carom.attack("MI", steps=2)(model, images.double(), Y) - exact).abs() > 1e-6).float().mean() > 0.05


def test_cfm_mixes_after_a_batch_norm_only_where_that_is_the_same():
    def names(model):
        return [site.name for site in carom.parts.CFM().sites(surveyed(model, 32))]

    assert names(deep()) == ["norm", "shared", "tokens", "head"]
    assert "bn2.drop:input" in names(timm.create_model("test_efficientnet"))


def test_cfm_stores_the_features_of_a_few_partners_however_many_there_are():
    pool = carom.Partners(tiny.images(30, 16, 20), torch.arange(30) % 10)
    assert carom.attack("CFM(partners=4)", steps=1).craft(MODEL, X, Y, partners=pool).forwards.sum() == 4


def joint_gradient(x):
    return naive.cross_entropy(lambda x: sum(member(x) for member in MEMBERS) / 3, Y)(x)


def member_gradients(x):
    return torch.stack([naive.cross_entropy(member, Y)(x) for member in MEMBERS])


def test_svre_follows_its_equations(monkeypatch):
    drawn = []
    integers = Draws.integers
    monkeypatch.setattr(Draws, "integers", lambda *arguments: drawn.append(integers(*arguments)) or drawn[-1])
    crafted = carom.attack("SVRE(rounds=2)", steps=3).craft(MEMBERS, X, Y)
    assert torch.stack(drawn).unique().tolist() == [0, 1, 2]
    assert len(torch.stack(drawn).unique(dim=1).T) == len(X)

    def gradient(x):
        inner, momentum = x, 0
        for _ in range(6):
            change = (member_gradients(inner) - member_gradients(x))[drawn.pop(0), torch.arange(len(x))]
            momentum = momentum + naive.n(change + joint_gradient(x))
            inner = naive.clip(inner + EPS / 3 * momentum.sign(), X)
        return momentum

    assert_same(crafted.images, naive.run(naive.MI(), gradient, X, 3))
    assert crafted.gradients == 3 * 4


@pytest.mark.parametrize("length", [250, 0.3])
def test_cwa_follows_its_equations(length):
    x, inner_momentum, momentum = X, 0, 0
    for _ in range(6):
        inner = naive.clip(x - EPS / 15 * joint_gradient(x).sign(), X)
        for member in MEMBERS:
            g = naive.cross_entropy(member, Y)(inner)
            inner_momentum = inner_momentum + g / g.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
            inner = naive.clip(inner + length * inner_momentum, X)
        momentum = momentum + (inner - x) / (inner - x).abs().sum((1, 2, 3), keepdim=True)
        x = naive.clip(x + EPS / 5 * momentum.sign(), X)
    crafted = carom.attack(f"CWA(length={length})", steps=6).craft(MEMBERS, X, Y)
    assert_same(crafted.images, x)
    assert crafted.gradients == 6 * 2


@pytest.mark.parametrize("name", ["GRA(n=2)", "GRA(n=2)-MI"])
def test_gra_follows_its_equations(name):
    adversarial, seen = watch(name, MODEL, X, Y, steps=5)
    gradient = naive.cross_entropy(MODEL, Y)
    x, momentum, indicator = X, torch.zeros_like(X), 1 / 0.94
    for _, *neighbours in seen.view(5, 3, *X.shape):
        assert 3.4 * EPS < (neighbours[0] - x).abs().max() < 3.5 * EPS
        own, mean = gradient(x), sum(map(gradient, neighbours)) / 2
        s = torch.cosine_similarity(own.flatten(1), mean.flatten(1), eps=0).view(-1, 1, 1, 1)
        before, momentum = momentum, momentum + naive.n(s * own + (1 - s) * mean)
        same = (before.sign() == momentum.sign()).double()
        indicator = indicator * (same + 0.94 * (1 - same))
        x = naive.clip(x + EPS / 5 * indicator * momentum.sign(), X)
    assert_same(adversarial, x)


def test_gra_comes_back_from_its_recipe():
    attack = carom.attack("GRA(n=2)-NGI")
    assert attack.recipe.startswith("NGI")
    assert carom.attack(attack.recipe) == attack


@pytest.mark.parametrize("name", ["CFM(p=0.5)", "SVRE(rounds=1)", "CWA", "GRA(n=2)", "L2T(n=2,m=2,lr=1e4)"])
@pytest.mark.parametrize(
    ("around", "norm", "targeted"), [("NGI-{}-DI", "linf", False), ("MLFF(q=2)-{}-SI(m=2)", "l2", True)]
)
def test_the_shared_guarantees(name, around, norm, targeted, monkeypatch):
    models = MEMBERS[:2] if name[:3] in ("SVR", "CWA") else [deep()]
    before = copy.deepcopy(models)
    eps = 0.05 if norm == "linf" else 1.5
    attack = carom.attack(around.format(name), eps=eps, steps=2, norm=norm)

    def craft(rows):
        targets = Y[rows] + 3 if targeted else None
        return attack.craft(models, X[rows], Y[rows], targets=targets, partners=carom.Partners(X, Y))

    def loss(x):
        logits = sum(model(x) for model in models) / len(models)
        return nn.functional.cross_entropy(logits, Y + 3 * targeted) * (-1 if targeted else 1)

    crafted = craft([0, 1, 2])
    distances = (crafted.images - X).flatten(1).norm(torch.inf if norm == "linf" else 2, dim=1)
    assert ((distances > 0) & (distances <= eps + 1e-12)).all()
    assert crafted.spent.tolist() == pytest.approx([attack.cost] * 3)
    assert loss(crafted.images) > loss(X)
    for model, original in zip(models, before, strict=True):
        assert torch.equal(model(X), original(X))
    monkeypatch.setattr("carom.engine.forms.chunk_size", lambda device, pixels: 1)
    assert ((craft([2, 0]).images - crafted.images[[2, 0]]).abs() > 1e-7).double().mean() < 0.005


@pytest.mark.parametrize("name", ["SVRE(rounds=1)-FIA(n=1)", "CWA-CFM(p=0.5)", "GRA(n=1)-Ghost-CFM(p=0.5)"])
def test_they_combine_with_parts_inside_the_members(name):
    attack = carom.attack(name, steps=2)

    def craft(rows):
        return attack(MEMBERS, X[rows], Y[rows], partners=carom.Partners(X, Y))

    assert_same(craft([1]), craft([0, 1, 2])[1:2])


@pytest.mark.parametrize(
    ("name", "model", "message"),
    [
        ("SVRE", MODEL, "several surrogates"),
        ("CWA", MODEL, "several surrogates"),
        ("CWA", carom.Ensemble(MEMBERS, [1, 1, 0]), "weight 0"),
        ("SVRE-CWA", MEMBERS, "Keep one"),
        ("L2T-FIA", MODEL, "would not line up"),
        ("CFM-FIA(n=1,layer=2)", MODEL, "before all that CFM would"),
        ("CFM", nn.Sequential(nn.Conv2d(3, 10, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()), "finds none"),
    ],
)
def test_what_cannot_work_is_refused(name, model, message):
    with pytest.raises(carom.CaromError, match=message):
        carom.attack(name)(model, X, Y)
