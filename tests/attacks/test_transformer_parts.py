"""The parts for transformers against their equations, written with plain hooks on unfused attention."""

import copy

import pytest
import torch
import torchattack
import torchvision

import carom
import naive
from architectures import MultiHead, X, Y, recorded_draws, seeded, separate_qkv, swin, torchvision_swin, vit
from carom.sites.survey import survey
from spy import assert_same

MODEL = seeded(lambda: vit(depth=12)).double()


def unfused():
    plain = copy.deepcopy(MODEL)
    for block in plain.blocks:
        block.attn.fused_attn = False
    return plain


def on_gradient(layer, edit):
    layer.register_forward_hook(lambda _, __, output: output.register_hook(edit) and None)


def on_scores(attention, edit):
    """Dropout hands the softmax's own output on, and the gradient that leaves that node is the scores'."""

    def hook(_, __, weights):
        weights.grad_fn.register_hook(lambda gradients, _: (edit(gradients[0]),))

    attention.attn_drop.register_forward_hook(hook)


def weakened(gradient, factor):
    """One image's gradient, at attention scores or at tokens."""
    result = gradient.clone()
    if gradient.dim() == 3:
        for head, entries in enumerate(gradient):
            for index in (entries.argmax(), entries.argmin()):
                row, column = divmod(int(index), entries.shape[1])
                result[head, row] *= factor
                result[head, :, column] *= factor
    else:
        for token in (gradient.argmax(0), gradient.argmin(0)):
            result[token, range(gradient.shape[1])] *= factor
    return result


def run(gradient, steps=3):
    return naive.run(naive.MI(), gradient, X, steps)


def patches(mask):
    return mask.view(3, 1, 4, 4).repeat_interleave(8, 2).repeat_interleave(8, 3)


def test_tgr_follows_its_equations():
    plain = unfused()
    for block in plain.blocks:
        for on, layer, scale in (
            (on_scores, block.attn, 0.25),
            (on_gradient, block.attn.qkv, 0.75),
            (on_gradient, block.mlp, 0.5),
        ):
            on(layer, lambda g, scale=scale: torch.stack([weakened(scale * each, 0) for each in g]))
    assert_same(carom.attack("TGR", steps=3)(MODEL, X, Y), run(naive.cross_entropy(plain, Y)))


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_tgr_matches_torchattack_on_one_image():
    peer = torchattack.TGR(unfused(), lambda x: x, "cpu", "vit_base_patch16_224", eps=naive.EPS, steps=3)
    assert_same(carom.attack("TGR", steps=3)(MODEL, X[:1], Y[:1]), peer(X[:1], Y[:1]).detach())


def test_pna_patchout_follows_its_equations(monkeypatch):
    draws = recorded_draws(monkeypatch, "patches")
    adversarial = carom.attack("PNA-PatchOut(grid=4)", steps=3)(MODEL, X, Y)
    plain = unfused()
    for block in plain.blocks:
        on_gradient(block.attn.attn_drop, torch.zeros_like)

    def loss(x):
        mask = patches(draws.pop(0).argsort(1) < 11)
        value = torch.nn.functional.cross_entropy(plain(X + mask * (x - X)), Y, reduction="sum")
        return value + 0.1 * (x - X).flatten(1).norm(dim=1).sum()

    assert_same(adversarial, run(naive.gradient_of(loss)))


def test_att_follows_its_equations(monkeypatch):
    draws = recorded_draws(monkeypatch, "kept patches")
    crafted = carom.attack("ATT(adapt=0.3)", steps=3).craft(MODEL, X, Y)
    plain = unfused()
    features = plain.blocks[:11](plain._pos_embed(plain.patch_embed(X)))
    (slopes,) = torch.autograd.grad(plain.forward_head(plain.norm(plain.blocks[11](features))).sum(), features)
    scores = (features * slopes).sum(2)[:, 1:].detach()
    low, high = scores.aminmax(dim=1, keepdim=True)
    last_chance = 0.4 + 0.4 * (scores - low) / (high - low)
    variances = {}

    def regularise(role, scale, gradient):
        results = []
        for image, each in enumerate(scale * gradient):
            later = variances.get((role, image))
            factor = (0.5 + 0.3 * (1 - (each.var() / later).sqrt())).clamp(0, 1) if later else 0.5
            results.append(weakened(each, factor))
            variances[role, image] = results[-1].var()
        return torch.stack(results)

    for number, block in enumerate(plain.blocks):
        on_scores(block.attn, lambda g, kept=number < 10: regularise("attention", 0.45 * kept, g))
        on_gradient(block.attn.qkv, lambda g: regularise("qkv", 0.7, g))
        on_gradient(block.mlp, lambda g: regularise("mlp", 0.65, g))

    def gradient(x):
        variances.clear()
        step = 4 - len(draws)
        mask = patches(draws.pop(0).flatten(1) < 0.99 - (0.99 - last_chance) * step / 3)
        return naive.cross_entropy(lambda x: plain(X + mask * (x - X)), Y)(x)

    assert_same(crafted.images, run(gradient))
    assert crafted.gradients == 4


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_vdc_matches_torchattack():
    peer = torchattack.VDC(unfused(), lambda x: x, "cpu", "vit_base_patch16_224", eps=naive.EPS, steps=3)
    crafted = carom.attack("VDC", steps=3).craft(MODEL, X, Y)
    assert_same(crafted.images, peer(X, Y).detach())
    assert crafted.gradients == 6


def test_fpr_follows_its_equations(monkeypatch):
    factors = recorded_draws(monkeypatch, "factor")
    adversarial = carom.attack("FPR", steps=3)(MODEL, X, Y)
    assert (factors[0].min(), factors[0].max()) == pytest.approx((-24, 26), abs=0.2)
    plain = unfused()
    before = {}

    def carry(layer, _, output):
        output = 0.8 * output + 0.3 * before.get(layer, 0)
        before[layer] = output.detach()
        return output

    for number, block in enumerate(plain.blocks):
        block.attn.register_forward_hook(carry)
        block.mlp.register_forward_hook(carry)
        if number in (0, 1, 4, 9, 11):
            block.attn.attn_drop.register_forward_hook(lambda _, __, weights: (weights * factors.pop(0)).softmax(-1))
    assert_same(adversarial, run(naive.cross_entropy(plain, Y)))


def torchvision_vit():
    return torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=10)


@pytest.mark.parametrize(
    ("make", "count", "projections", "entry", "last"),
    [
        (vit, 3, ["attn.qkv"], "norm2:input", "mlp.fc2"),
        (swin, 4, ["attn.qkv"], "norm2:input", "mlp.fc2"),
        (torchvision_swin, 3, ["attn:linear.out#1"], "norm2:input", "mlp.3"),
        (torchvision_vit, 2, ["self_attention:linear.out#1"], "ln_2:input", "mlp.3"),
        (MultiHead, 2, ["self_attn:linear.out#1"], "linear1:input", "linear2"),
        (separate_qkv, 2, ["", "", ""], "layernorm_after:input", ""),
    ],
)
def test_the_roles_in_a_block_are_found_in_any_build(make, count, projections, entry, last):
    (structure,) = survey(carom.Model(seeded(make).requires_grad_(False)), X.float()).structures
    assert (len(structure.blocks), len(structure.residuals)) == (count, 2 * count)
    for block in structure.blocks:
        found = [*(each.site for each in block.projections), *block.mlp.entries, block.mlp.products[-1].site]
        assert all(site.name.endswith(end) for site, end in zip(found, [*projections, entry, last], strict=True))
