"""BPA, LinBP and Ghost against their equations, and what holds for all parts that edit the network."""

import copy
import gc

import pytest
import torch
import torchattack
import torchvision
from torch import nn
from torch.nn import functional as F

import carom
import naive
import tiny
from architectures import (
    Functional,
    MultiHead,
    X,
    Y,
    distilled,
    recorded_draws,
    resnet,
    seeded,
    separate_qkv,
    small_resnet,
    swin,
    torchvision_swin,
    vit,
)
from spy import assert_same


def with_gradient_of(value, other):
    return value.detach() + (other - other.detach())


def follows(name, model, logits_of, steps=3):
    """The attack on the model must be MI on `logits_of`."""
    expected = naive.run(naive.MI(), naive.cross_entropy(logits_of, Y), X, steps)
    assert_same(carom.attack(name, steps=steps)(model, X, Y), expected)
    assert not torch.equal(expected, naive.run(naive.MI(), naive.cross_entropy(model, Y), X, steps))


def test_bpa_matches_torchattack():
    model = seeded(resnet).double()
    peer = torchattack.BPA(copy.deepcopy(model), lambda x: x, "cpu", eps=naive.EPS, steps=3)
    assert_same(carom.attack("BPA(layer=layer3.0)", steps=3)(model, X, Y), peer(X, Y).detach())


def test_bpa_finds_functional_relus_and_pools():
    model = seeded(Functional).double()

    def soft(x):
        return with_gradient_of(x.relu(), F.silu(x))

    def transcribed(x):
        x = F.pad(model.stem(x).relu(), (0, 1, 0, 1))
        cells = x.unfold(2, 3, 2).unfold(3, 3, 2).flatten(-2)
        x = with_gradient_of(cells.amax(-1), (cells * (10 * cells.detach()).softmax(-1)).sum(-1))
        for number, (first, second) in enumerate((model.convs[:2], model.convs[2:])):
            a = 20 * second(soft(first(soft(x) if number else x.relu())))
            x = x + 0.5 * torch.where(a < 6, soft(a), 6)
        return model.head(x.mean((2, 3)))

    follows("BPA(layer=convs.0)", model, transcribed)


def test_linbp_follows_its_equations():
    model = seeded(resnet).double()

    class Branch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, block):
            ctx.x, ctx.block = x.detach().clone(), block
            return block.bn2(block.conv2(block.bn1(block.conv1(x)).relu()))

        @staticmethod
        def backward(ctx, g):
            def through(activation):
                block = ctx.block
                return torch.autograd.functional.vjp(
                    lambda x: block.bn2(block.conv2(activation(block.bn1(block.conv1(x))))), ctx.x, g
                )[1]

            ordinary, linear = through(torch.relu), through(lambda a: a)
            return linear * (ordinary.flatten(1).norm(dim=1) / linear.flatten(1).norm(dim=1)).view(-1, 1, 1, 1), None

    plain = copy.deepcopy(model)
    for block in (plain.layer3[1], plain.layer4[0]):
        block.forward = lambda x, b=block: (Branch.apply(x, b) + (b.downsample or nn.Identity())(x)).relu()
    follows("LinBP(layer=layer3.0)", model, plain)


def test_linbp_without_skips_only_changes_the_slope():
    model = tiny.cnn().double()
    follows("LinBP", model, lambda x: model[6:](with_gradient_of(model[:6](x), model[:5](x))))


def test_ghost_scales_each_channel_of_each_skip(monkeypatch):
    model = seeded(resnet).double()
    factors = recorded_draws(monkeypatch, "factor")
    adversarial = carom.attack("Ghost", steps=2)(model, X, Y)
    assert [each.shape for each in factors[:6]] == [(3, width, 1, 1) for width in (64, 128, 128, 256, 256, 512)]
    everything = torch.cat([each.flatten() for each in factors])
    assert (everything.min(), everything.max()) == pytest.approx((0.78, 1.22), abs=0.002)
    assert len(everything.unique()) > 0.99 * len(everything)

    def block(b, x):
        return (b.bn2(b.conv2(b.bn1(b.conv1(x)).relu())) + factors.pop(0) * (b.downsample or nn.Identity())(x)).relu()

    monkeypatch.setattr(torchvision.models.resnet.BasicBlock, "forward", block)
    assert_same(adversarial, naive.run(naive.MI(), naive.cross_entropy(model, Y), X, 2))


def test_ghost_without_skips_drops_values(monkeypatch):
    model = tiny.cnn().double()
    draws = recorded_draws(monkeypatch, "keep")
    adversarial = carom.attack("Ghost(dropout=0.2)", steps=2)(model, X, Y)

    def dropped(x):
        x = model[:3](x) * (draws.pop(0) < 0.8) / 0.8
        return model[9](model[3:9](x) * (draws.pop(0) < 0.8) / 0.8)

    assert_same(adversarial, naive.run(naive.MI(), naive.cross_entropy(dropped, Y), X, 2))


ON_CNNS = ["BPA", "LinBP", "Ghost"]
ON_TRANSFORMERS = ["TGR", "ATT", "PNA", "PatchOut", "VDC", "FPR"]


@pytest.mark.parametrize("name", ON_CNNS + ON_TRANSFORMERS)
def test_the_shared_guarantees(name, monkeypatch):
    model = seeded(Functional if name in ON_CNNS else vit).double()
    before = copy.deepcopy(model.state_dict())
    attack = carom.attack(f"MLFF(q=2)-NGI(k=1)-{name}-SI(m=2)-DI", norm="l2", eps=1, steps=2)
    crafted = attack.craft(model, X, Y, targets=Y + 3)
    distances = (crafted.images - X).flatten(1).norm(dim=1)
    assert ((distances > 0.1) & (distances <= 1 + 1e-12)).all()
    assert crafted.spent.tolist() == [attack.cost] * 3
    assert (F.cross_entropy(model(crafted.images), Y + 3) < F.cross_entropy(model(X), Y + 3)).all()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(layer._forward_hooks or "forward" in vars(layer) for layer in model.modules())
    # Another order, and chunks that split an image's copies.
    monkeypatch.setattr("carom.engine.forms.chunk_size", lambda device, pixels: 3)
    torch.testing.assert_close(attack(model, X[[2, 0]], Y[[2, 0]], targets=Y[[2, 0]] + 3), crafted.images[[2, 0]])


@pytest.mark.parametrize(("make", "name"), [(Functional, "LinBP-Ghost"), (Functional, "BPA"), (vit, "ATT-VDC-FPR")])
def test_no_pass_outlives_its_step(make, name):
    def tensors_after(steps):
        carom.attack(name, steps=steps)(model, X, Y)
        return sum(type(each) is torch.Tensor and each.dim() > 2 for each in gc.get_objects())

    model = seeded(make).double()
    gc.collect()
    gc.disable()
    try:
        assert tensors_after(1) >= tensors_after(4)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (small_resnet, "BPA-Ghost"),
        (small_resnet, "LinBP"),
        (Functional, "LinBP-Ghost"),
        (swin, "ATT-VDC-FPR"),
        (torchvision_swin, "TGR-VDC-Ghost"),
        (distilled, "ATT-FPR"),
        (separate_qkv, "ATT-VDC-FPR"),
        (MultiHead, "ATT-VDC-FPR-BPA"),
    ],
)
def test_a_tuned_copy_of_any_architecture_gives_the_exact_result(make, name):
    model = seeded(make)
    attack = carom.attack(name, norm="l2", eps=0.5, steps=1)
    crafted = attack.craft(model, X.float(), Y, precision="full")
    assert crafted.tuning[:2] == ("folded norms", "channels last")
    assert not crafted.notes
    exact = attack(model.double(), X.float().double(), Y)
    assert (crafted.images - exact).flatten(1).norm(dim=1).median() < 0.02


def test_in_an_ensemble_each_part_edits_the_members_that_suit_it():
    members = [seeded(Functional).double(), seeded(vit).double()]
    results = [carom.attack(name, steps=1)(members, X, Y) for name in ("MI", "BPA", "BPA-ATT", "AdaEA-BPA-ATT-FPR")]
    assert len(torch.stack(results).unique(dim=0)) == 4


@pytest.mark.parametrize(
    ("make", "name", "message"),
    [
        *((tiny.cnn, name, "needs a transformer's attention") for name in ("TGR", "ATT", "PNA", "VDC", "FPR")),
        (vit, "BPA", "needs a ReLU"),
        (vit, "LinBP", "needs a ReLU"),
        (tiny.cnn, "BPA(layer=6)", "needs a ReLU after its layer"),
        (tiny.cnn, "BPA(layer=55)", "Did you mean 5"),
        (tiny.cnn, "BPA-LinBP", "both set the slope"),
        (tiny.cnn, "BPA-Soften", "both set the slope"),
        (tiny.cnn, "FIA(layer=2,n=1)-LinBP", "stops at the layer 2"),
    ],
)
def test_a_part_with_nothing_to_act_on_is_refused(make, name, message):
    with pytest.raises(carom.CaromError, match=message):
        carom.attack(name)(seeded(make), X.float(), Y)
