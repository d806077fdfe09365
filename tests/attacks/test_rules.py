import math

import pytest
import torch

import carom
import naive
from naive import EPS, clip, n
from spy import assert_same, problem, watch

T = 6
ALPHA = EPS / T
MODEL, X, Y = problem()
CE = naive.cross_entropy(MODEL, Y)


def craft(name, **settings):
    return carom.attack(name, **{"steps": T} | settings)(MODEL, X, Y)


def mlff(make_base, q, **options):
    return naive.LFF(make_base, ALPHA, q, **{"eta": 1.0} | options)


@pytest.mark.parametrize(
    ("name", "attack", "gradient"),
    [
        ("I-FGSM", lambda: naive.MI(mu=0), CE),
        ("MI", naive.MI, CE),
        ("MI(mu=0.7)", lambda: naive.MI(mu=0.7), CE),
        ("NI(mu=0.9)", lambda: naive.MI(mu=0.9, ahead=ALPHA), CE),
        ("SI-NI-FGSM", lambda: naive.MI(ahead=ALPHA), naive.cross_entropy(MODEL, Y, scales=5)),
        ("SI(m=3)-TI", naive.MI, naive.smoothed(naive.cross_entropy(MODEL, Y, scales=3))),
        ("LFF(q=3,beta=0.5)", lambda: mlff(naive.MI, 3, beta=0.5, eta=0), CE),
        ("LFF(q=3,momenta=true)", lambda: mlff(naive.MI, 3, eta=0, momenta=True), CE),
        ("MLFF(q=4,clip=true)", lambda: mlff(naive.MI, 4, x0=X), CE),
        ("MLFF(q=3,beta=1.5,eta=0.8)-NI", lambda: mlff(lambda: naive.MI(ahead=ALPHA), 3, beta=1.5, eta=0.8), CE),
        ("MLFF(q=2)-TI", lambda: mlff(naive.MI, 2), naive.smoothed(CE)),
        ("MLFF(q=3,order=2,eta=[0.5,0.9])", lambda: mlff(lambda: mlff(naive.MI, 3, eta=0.5), 3, eta=0.9), CE),
        ("LFF(q=2)-MLFF(q=3)", lambda: mlff(lambda: mlff(naive.MI, 3), 2, eta=0), CE),
    ],
)
def test_equals_its_equations(name, attack, gradient):
    assert_same(craft(name), naive.run(attack(), gradient, X, T))


def test_fgsm_takes_one_whole_step():
    assert_same(craft("FGSM"), (X + EPS * CE(X).sign()).clamp(0, 1))


def test_pgd_starts_anywhere_in_the_ball():
    adversarial, seen = watch("PGD", MODEL, X, Y, steps=T)
    x = seen[: len(X)]
    assert (x - X).abs().max() <= EPS
    assert (x - X).std() == pytest.approx(EPS / math.sqrt(3), rel=0.05)
    for _ in range(T):
        x = clip(x + 2.5 * ALPHA * CE(x).sign(), X)
    assert_same(adversarial, x)


def test_l2_steps_along_the_momentum_and_projects():
    def length(tensor):
        return tensor.flatten(1).norm(dim=1).view(-1, 1, 1, 1)

    x, m = X, 0
    for _ in range(T):
        m = m + n(CE(x))
        offset = x + 0.4 * m / length(m) - X
        x = (X + offset * (1 / length(offset)).clamp(max=1)).clamp(0, 1)
    assert_same(craft("MI", eps=1, alpha=0.4, norm="l2"), x)


def masks_seen(seen, scales=1):
    """Clean images have no zeros, so the zeros that the model saw are NGI's masks."""
    batches = seen.view(-1, len(X), scales, *X.shape[1:])
    masks = [(batch != 0).double() for batch in batches if (batch == 0).any()]
    assert all((mask == mask[:, :1]).all() for mask in masks), "the copies of one step share a mask"
    return [mask[:, 0] for mask in masks]


@pytest.mark.parametrize(
    ("name", "base", "scales", "k"),
    [
        ("NGI", naive.MI, 1, 3),
        ("NGI(k=2,p=0.7)-NI", lambda: naive.MI(ahead=ALPHA), 1, 2),
        ("NGI(k=0,mask=element)", naive.MI, 1, 0),
        ("NGI(k=4)-SI(m=3)", naive.MI, 3, 4),
    ],
)
def test_ngi_follows_the_prose(name, base, scales, k):
    adversarial, seen = watch(name, MODEL, X, Y, steps=T)
    masks = masks_seen(seen, scales)
    assert len(masks) == T - k
    assert not torch.equal(masks[0], masks[1])
    assert (masks[0] == masks[0][:, :1]).all() == ("element" not in name)
    assert torch.stack(masks).mean() == pytest.approx(0.7 if "p=" in name else 0.9, abs=0.02)
    assert_same(adversarial, naive.ngi(base(), naive.cross_entropy(MODEL, Y, scales), X, T, k, masks))


def test_ngi_around_mlff_holds_its_mask_for_the_roll_out():
    adversarial, seen = watch("NGI-MLFF(q=2)", MODEL, X, Y, steps=T)
    assert_same(adversarial, naive.ngi(mlff(naive.MI, 2), CE, X, T, 3, masks_seen(seen)[::2]))


def test_mlff_around_ngi_backtracks_to_the_start_of_the_roll_out():
    adversarial, seen = watch("MLFF(q=3)-NGI", MODEL, X, Y, steps=T)
    masks, x, momentum = iter(masks_seen(seen)), X, 0
    for _ in range(T):
        d = clean = other = n(CE(x))
        ahead = x
        for _ in range(2):
            first, second = n(CE(ahead)), n(naive.masked(CE, next(masks))(ahead))
            d, clean, other = d + (first + second) / 2, clean + first, other + second
            ahead = ahead + ALPHA * (clean.sign() + other.sign())
        momentum = momentum + n(d)
        x = clip(x + ALPHA * momentum.sign(), X)
    assert_same(adversarial, x)


def test_ngi_follows_the_listing():
    adversarial, seen = watch("NGI(k=2,listing=true)", MODEL, X, Y, steps=T)
    assert_same(adversarial, naive.ngi_listing(CE, X, T, 2, masks_seen(seen)))


@pytest.mark.parametrize("branch", ["clean", "mask"])
def test_one_branch_takes_double_steps(branch):
    adversarial, seen = watch(f"NGI(k=2,branches={branch})", MODEL, X, Y, steps=T)
    base, x = naive.MI(), X
    naive.run(base, CE, X, 2, ALPHA)
    for mask in masks_seen(seen) or [1] * (T - 2):
        x = clip(x + 2 * ALPHA * base.step(x, naive.masked(CE, mask))[0], X)
    assert_same(adversarial, x)


def test_gi_warms_up_on_top_of_its_steps():
    base = naive.MI()
    naive.run(base, CE, X, 5, 10 * ALPHA)
    assert_same(craft("GI"), naive.run(base, CE, X, T))


@pytest.mark.parametrize("name", ["Adam", "AdaBelief", "Nadam"])
def test_adam_family(name):
    b1, b2 = 0.9 if name == "AdaBelief" else 0.99, 0.999
    sizes = torch.tensor([math.sqrt(1 - b2**t) / (1 - b1**t) for t in range(1, T + 1)], dtype=torch.float64)
    sizes = torch.ones(T) if name == "AdaBelief" else sizes / sizes.mean()
    x, m, v = X, 0, 0
    for t in range(T):
        g = CE(x)
        g = g / g.abs().sum((1, 2, 3), keepdim=True)
        m = b1 * m + (1 - b1) * g
        if name == "AdaBelief":
            v = b2 * v + (1 - b2) * (g - m) ** 2
            s = m / (1 - b1 ** (t + 1)) / ((v + 1e-14) / (1 - b2 ** (t + 1))).sqrt()
        else:
            v = b2 * v + (1 - b2) * g**2
            s = (m if name == "Adam" else b1 * m + (1 - b1) * g) / (v.sqrt() + 1e-8)
        s = s / s.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
        x = clip(x + ALPHA * math.sqrt(X[0].numel()) * s * sizes[t], X)
    assert_same(craft(name), x)


def test_ai_fgtm():
    sizes = [(1 - 0.9**t) / math.sqrt(1 - 0.99**t) for t in range(1, T + 1)]
    x, m, v = X, 0, 0
    for size in sizes:
        g = CE(x)
        m, v = m + 1.5 * g, v + 1.9 * g**2
        x = clip(x + EPS * size / sum(sizes) * torch.tanh(1.3 * m / (v.sqrt() + 1e-7)), X)
    assert_same(craft("AI-FGTM(delta=1e-7)"), x)


def test_noise_asks_no_model_and_fills_the_budget():
    crafted = carom.attack("Noise").craft(MODEL, X, Y)
    assert crafted.gradients == 0
    assert not crafted.flagged.any()
    assert_same((crafted.images - X).abs(), torch.full_like(X, EPS))
    assert abs((crafted.images - X).sign().mean()) < 0.06


@pytest.fixture(scope="module")
def torchattacks():
    return pytest.importorskip("torchattacks", reason="`make test` installs this peer")


@pytest.mark.parametrize(
    ("name", "peer", "options"),
    [
        ("I-FGSM", "BIM", {}),
        ("MI", "MIFGSM", {"decay": 1.0}),
        ("NI", "NIFGSM", {"decay": 1.0}),
        ("SI-NI", "SINIFGSM", {"decay": 1.0, "m": 5}),
        ("TI(k=15)", "TIFGSM", {"decay": 1.0, "diversity_prob": 0.0, "len_kernel": 15, "nsig": 3}),
    ],
)
def test_equals_torchattacks(torchattacks, name, peer, options):
    model, images, labels = problem(height=20)
    reference = getattr(torchattacks, peer)(model, eps=EPS, alpha=EPS / 10, steps=10, **options)
    if peer == "TIFGSM":
        reference.stacked_kernel = reference.stacked_kernel.double()
    assert_same(carom.attack(name)(model, images, labels, precision="full"), reference(images, labels))


def test_equals_torchattack():
    torchattack = pytest.importorskip("torchattack", reason="`make test` installs this peer")
    reference = torchattack.MIFGSM(MODEL, device=torch.device("cpu"), eps=EPS, alpha=EPS / 10, steps=10, decay=1.0)
    assert_same(carom.attack("MI")(MODEL, X, Y), reference(X, Y).detach())


@pytest.mark.parametrize("name", ["MLFF(q=2)-DI", "NGI-VMI(n=2)"])
def test_repeat_multiplies_the_steps_and_keeps_their_size(name):
    repeated, longer = carom.attack(f"Repeat(n=3)-{name}", steps=2), carom.attack(name, steps=6, alpha=8 / 255)
    assert repeated.cost == longer.cost
    assert repeated.with_cost(longer.cost).steps == 2
    assert_same(repeated(*problem()), longer(*problem()))
