"""The attacks on features: their equations, what they all guarantee, and how they follow views."""

import copy
import math
from dataclasses import dataclass

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import carom
import naive
import tiny
from carom.draws import Draws
from naive import EPS
from spy import assert_same, problem, watch

MODEL, X, Y = problem()
BELOW, ABOVE = MODEL[:3], MODEL[3:]
PARTS = ["BFA(n=2)", "ILPD", "NAA(n=2,gamma=0.5)", "ILA(n=2)", "DANAA(n=2)", "FDA", "DR", "SSP"]
UNLABELLED = ["FDA", "DR", "SSP"]


def craft(name, model=MODEL, steps=3, **options):
    return carom.attack(name, steps=steps).craft(model, X, Y, **options)


def raised(objective, mu, steps=3, alpha=None, start=X):
    """Sign steps up `objective`, with momentum `mu`."""
    rule, x = naive.MI(mu), start
    for _ in range(steps):
        x = naive.clip(x + (alpha or EPS / steps) * rule.step(x, naive.gradient_of(objective))[0], X)
    return x


def at_features(x, objective):
    features = BELOW(x).detach().requires_grad_()
    return torch.autograd.grad(objective(ABOVE(features)), features)[0]


def probability(logits):
    return logits.softmax(1).gather(1, Y[:, None]).sum()


@pytest.fixture
def torchattack():
    return pytest.importorskip("torchattack", reason="`make test` installs this peer")


def test_bfa_matches_torchattack(torchattack):
    eta = 28 * math.sqrt(X[0].numel() / (3 * 224 * 224))
    peer = torchattack.BFA(
        copy.deepcopy(MODEL), device="cpu", eps=EPS, steps=3, eta=eta, num_ens=4, feature_layer_cfg="2", num_classes=10
    )
    crafted = craft("BFA(layer=2,n=4)")
    assert_same(crafted.images, peer(X.clone(), Y).detach())
    assert crafted.gradients == 2 * 4 + 3


def test_ilpd_matches_torchattack_without_noise(torchattack):
    peer = torchattack.ILPD(
        copy.deepcopy(MODEL), device="cpu", eps=EPS, steps=3, decay=0, sigma=0, feature_layer_cfg="2"
    )
    crafted = craft("ILPD(layer=2,sigma=0)")
    assert_same(crafted.images, peer(X.clone(), Y).detach())
    assert crafted.forwards.tolist() == [3] * 3


def test_ilpd_draws_fresh_noise_and_pairs_each_copy_with_its_own_baseline():
    adversarial, seen = watch("ILPD(layer=model.2)-SI(m=2)", MODEL, X, Y, steps=2)
    noisy = seen.view(2, 2, 3, 2, *X.shape[1:])[:, 0, :, 0]  # Step, baseline or x, image, scale.
    assert (noisy - X).std() == pytest.approx(0.05, rel=0.05)
    assert not torch.equal(*noisy)

    def loss(x, baseline):
        mixed = [0.1 * BELOW(x / scale) + 0.9 * BELOW(baseline / scale) for scale in (1, 2)]
        return sum(F.cross_entropy(ABOVE(features), Y) for features in mixed)

    x = X
    for baseline in noisy:
        x = raised(lambda x, baseline=baseline: loss(x, baseline), 0, 1, EPS / 2, x)
    assert_same(adversarial, x)


@pytest.mark.parametrize("gamma", [1, 0.3])
def test_naa_follows_its_equations(gamma):
    weights = sum(at_features(X * k / 4, probability) for k in range(1, 5))

    def objective(x):
        attribution = weights * (BELOW(x) - BELOW(0 * X))
        return gamma * attribution.clamp(max=0).abs().sum() - attribution.clamp(min=0).sum()

    def linear(x):
        return -(weights * BELOW(x)).sum()

    assert_same(craft(f"NAA(layer=2,n=4,gamma={gamma})").images, raised(linear if gamma == 1 else objective, 1))


def test_danaa_follows_its_equations():
    adversarial, seen = watch("DANAA(layer=model.2,n=3,rate=0.02)", MODEL, X, Y, steps=3)
    point, weights = X, 0
    for number, noisy in enumerate(seen[:9].split(3)):
        noise = Draws.of(X, 0).at("set-up", "DANAA").at(number).normal("noise", X.shape[1:], 0.125)
        assert_same(noisy, point + noise)
        weights = weights + at_features(noisy, probability)
        point = point - 0.02 * naive.gradient_of(lambda x: probability(MODEL(x)))(noisy).sign()
    assert_same(adversarial, raised(lambda x: -(weights * BELOW(x)).sum(), 1))


def test_ila_follows_its_equations_and_its_guide_uses_the_views():
    guide = naive.run(naive.MI(), naive.cross_entropy(MODEL, Y, scales=2), X, 4)
    direction = (BELOW(guide) - BELOW(X)).detach()
    crafted = craft("ILA(layer=2,n=4)-SI(m=2)")
    assert_same(crafted.images, raised(lambda x: ((BELOW(x) + BELOW(x / 2)) * direction).sum(), 0))
    assert crafted.gradients == 2 * (4 + 3)


def test_dr_follows_its_equations():
    assert_same(craft("DR(layer=2)").images, raised(lambda x: -BELOW(x).flatten(1).std(1).sum(), 0))


def test_ssp_leaves_the_clean_image_by_the_gradient_at_a_neighbour():
    adversarial, seen = watch("SSP(layer=model.2)", MODEL, X, Y, steps=3)
    neighbour = seen[3:6]
    assert 0.9 * EPS < (neighbour - X).abs().max() <= EPS

    def distance(x):
        return (BELOW(x) - BELOW(X)).square().sum()

    first = X + EPS / 3 * naive.gradient_of(distance)(neighbour).sign()
    assert_same(adversarial, raised(distance, 0, 2, EPS / 3, first))


def test_fda_follows_its_equations_in_every_block():
    def objective(x):
        total = 0
        for block in (MODEL[:3], MODEL[:6]):
            weak = block(X) < block(X).mean(1, keepdim=True)
            total += ((block(x) * weak).flatten(1).norm(dim=1) / (block(x) * ~weak).flatten(1).norm(dim=1)).log().sum()
        return total

    assert_same(craft("I-FDA").images, raised(objective, 0))


@pytest.mark.parametrize(
    ("name", "steps", "alpha", "cost"),
    [
        ("BFA", 10, 1.6, 70),
        ("ILPD", 100, 2, 100),
        ("NAA", 10, 1.6, 40),
        ("ILA", 10, 1.6, 20),
        ("DANAA", 15, 16 / 15, 45),
        ("FDA", 10, 2, 10),
        ("DR", 100, 1, 100),
        ("SSP", 100, 2.55, 100),
    ],
)
def test_the_defaults(name, steps, alpha, cost):
    attack = carom.attack(name)
    assert (attack.steps, attack.cost) == (steps, cost)
    assert attack.alpha * attack.parts.rule.stride * 255 == pytest.approx(alpha)


@pytest.mark.parametrize("part", PARTS)
def test_the_shared_guarantees(part, monkeypatch):
    members = [MODEL, tiny.other_cnn().double()]
    before = copy.deepcopy(MODEL.state_dict())
    attack = carom.attack(f"MLFF(q=2)-NGI-MI-VT(n=2)-{part}-SI(m=2)-DI", eps=0.5, norm="l2", steps=2)
    crafted = attack.craft(members, X, Y)
    sizes = (crafted.images - X).flatten(1).norm(dim=1)
    assert ((sizes > 0.25) & (sizes < 0.5 + 1e-9)).all()
    assert crafted.spent.tolist() == [attack.cost] * 3
    assert not crafted.flagged.any()
    torch.testing.assert_close(MODEL.state_dict(), before, rtol=0, atol=0)
    assert not any(layer._forward_hooks for layer in MODEL.modules())
    # Chunks of three cut through a row's copies.
    monkeypatch.setattr("carom.engine.forms.chunk_size", lambda *_: 3)
    torch.testing.assert_close(attack(copy.deepcopy(members), X[1:2], Y[1:2]), crafted.images[1:2], rtol=0, atol=1e-9)


@pytest.mark.parametrize("part", PARTS)
def test_a_target_is_approached_or_refused(part):
    if part in UNLABELLED:
        with pytest.raises(carom.CaromError, match="cannot aim at a target"):
            craft(part, targets=Y + 4)
        return
    adversarial = craft(part, targets=Y + 4).images
    assert (F.cross_entropy(MODEL(adversarial), Y + 4) < F.cross_entropy(MODEL(X), Y + 4) - 0.1).all()


@pytest.mark.parametrize("part", ["NAA(n=2)", "ILPD", "FDA", "SSP"])
def test_members_may_be_skipped(part):
    class First(carom.Estimator):
        stops_early = True

        def estimate(self, x, state, context):
            return self.base.estimate(x, state, context.member(0))

    first_only = craft([First(), part], [MODEL, copy.deepcopy(MODEL)])
    assert_same(first_only.images, craft(part).images)


@pytest.mark.parametrize("defence", ["bit-red", "rp(samples=1)"])
def test_a_defended_surrogate_is_attacked(defence):
    model = carom.defend(defence, MODEL)
    for part in ("BFA(n=1)", "ILPD"):
        adversarial = craft(part, model).images
        assert F.cross_entropy(model(adversarial), Y) > F.cross_entropy(model(X), Y), part


def test_the_members_weights_count_without_labels():
    other = tiny.other_cnn().double()
    expected = raised(lambda x: -(0.9 * BELOW(x).flatten(1).std(1) + 0.1 * other[:3](x).flatten(1).std(1)).sum(), 0)
    assert_same(craft("DR(layer=2)", carom.Ensemble([MODEL, other], [0.9, 0.1])).images, expected)


@pytest.mark.parametrize("part", ["NAA(n=1,layer=2)", "DR(layer=2)", "SSP(layer=2)", "FDA(layer=2)"])
def test_a_step_runs_nothing_above_its_layer(part):
    def work(steps):
        craft(part, steps=steps)
        with FlopCounterMode(display=False) as counter:
            craft(part, steps=steps)
        return counter.get_total_flops()

    first_convolution = 2 * MODEL[0].weight.numel() * X[:, 0].numel()
    passes = 3 if part.startswith(("SSP", "FDA")) else 2
    assert work(2) - work(1) == passes * first_convolution


@pytest.mark.parametrize("kind", ["vit", "swin"])
def test_the_default_layers_work_on_transformers(kind):
    torch.manual_seed(0)
    if kind == "vit":
        model = timm.create_model("test_vit", img_size=32, patch_size=8, depth=2, init_values=None, num_classes=10)
    else:
        model = timm.models.SwinTransformer(32, 4, 3, 10, embed_dim=8, depths=(2, 1), num_heads=(1, 2), window_size=4)
    images = tiny.images(2).double()
    model = model.eval().double()
    for part in PARTS:
        crafted = carom.attack(f"I-{part}-DI(p=1)", steps=1).craft(model, images, Y[:2])
        assert (crafted.images != images).double().mean() > 0.7, part


@dataclass(frozen=True)
class Shuffle(carom.View):
    """A mirror and a cyclic shift by whole patches, with a gain and an offset."""

    def __call__(self, x, copies):
        return 0.5 * x.flip(3).roll((4, 8), (2, 3)) + 0.1


@dataclass(frozen=True)
class Dim(carom.View):
    keeps_positions = True

    def __call__(self, x, copies):
        return 0.5 * x + 0.1


class Arrange(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.layout = layout

    def forward(self, maps):
        if self.layout != "tokens":
            return maps.movedim(1, -1) if self.layout == "nhwc" else maps + 0
        tokens = maps.flatten(2).mT
        return torch.cat([tokens.mean(1, keepdim=True), tokens], 1)


@pytest.mark.parametrize("part", ["BFA(layer=3,n=1)", "NAA(layer=3,n=1,gamma=0.5)", "FDA(layer=3)", "SSP(layer=3)"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc", "tokens"])
def test_a_view_that_only_moves_whole_patches_changes_nothing(layout, part):
    """These features move with the patches, so weights that move with them give the same gradient."""
    torch.manual_seed(0)
    head = nn.Linear(4 * (21 if layout == "tokens" else 20), 10)
    patches = [nn.Conv2d(3, 4, 1), nn.Tanh(), nn.AvgPool2d(4)]  # 4×4×5: no shape tells the layouts apart.
    model = nn.Sequential(*patches, Arrange(layout), nn.Flatten(), head).double().eval()
    moved, unmoved = (carom.attack([part, view], eps=0.5, norm="l2", steps=2) for view in (Shuffle(), Dim()))
    assert_same(moved(model, X, Y), unmoved(model, X, Y))


def test_weights_vanish_where_a_copy_shows_nothing():
    @dataclass(frozen=True)
    class Slide(carom.View):
        def __call__(self, x, copies):
            return F.pad(x, (4, -4))

    weights = at_features(X, lambda logits: logits.gather(1, Y[:, None]).sum())
    expected = raised(lambda x: -(F.pad(weights, (4, -4)) * BELOW(F.pad(x, (4, -4)))).sum(), 1)
    adversarial = craft(["FIA(layer=2,n=1,p=1)", Slide()]).images
    # Elsewhere the gradient is zero but for rounding.
    assert_same(adversarial[..., :16].where(expected[..., :16] != X[..., :16], X[..., :16]), expected[..., :16])


@pytest.mark.parametrize(
    "view", ["BSR(n=4)", "SIA(n=4)", "Jitter-Clip", "OPS(n=2,m=2)", "Admix(n=2)-DI", "SSA(n=2)-DI"]
)
def test_built_in_views_are_followed(view):
    adversarial = craft(f"FIA(n=2)-{view}", steps=2).images
    assert F.cross_entropy(MODEL(adversarial), Y) > F.cross_entropy(MODEL(X), Y)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("BFA-DeCoWA", "would not line up"),
        ("SSP-DeCoWA", "would not line up"),
        ("FIA(n=1)-MUMODIG", "would not line up"),
        ("FIA(n=1,layer=8)-DI", "no map of the image"),
        ("ILPD-FIA", "one objective"),
        ("DR-Logit", "would do nothing"),
    ],
)
def test_what_cannot_work_is_refused(name, message):
    with pytest.raises(carom.CaromError, match=message):
        craft(name)
