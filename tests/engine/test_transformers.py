"""What the engine saves on transformers."""

import pytest
import timm
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import VisionTransformer
from transformers import ViTConfig, ViTForImageClassification

import carom
from carom.engine.kernels.attention import BatchedAttention
from engine.support import ALL, HALVED, IMAGES, bf16_kernels, tuned, tuned_and_checked, x86


def from_timm(**options):
    return timm.create_model("test_vit", img_size=32, patch_size=8, depth=2, num_classes=10, **options)


def from_torchvision():
    model = VisionTransformer(32, 8, num_layers=2, num_heads=2, hidden_dim=16, mlp_dim=64, num_classes=10)
    nn.init.normal_(model.heads.head.weight)
    return model


def from_transformers():
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return ViTForImageClassification(ViTConfig(image_size=32, patch_size=8, num_labels=10, **sizes))


def linear_work(forward):
    with FlopCounterMode(display=False) as counter:
        forward(IMAGES)
    return counter.get_flop_counts()["Global"][torch.ops.aten.addmm]


@pytest.mark.parametrize("make", [from_timm, from_torchvision, from_transformers])
def test_the_last_block_computes_only_the_class_token(make):
    torch.manual_seed(0)
    model = carom.Model(make().eval())
    surrogate = tuned_and_checked(model, (*ALL, "skipped tokens"), tolerances=(1e-5, 1e-4))
    assert linear_work(surrogate.forward) < 0.75 * linear_work(model)
    assert tuned(model) is surrogate


class Pools(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.head = nn.Linear(10, 10)
        self.patches, self.mix, self.pool = nn.Conv2d(3, 8, 8, stride=8), nn.Linear(8, 10), pool

    def forward(self, x):
        return self.head(self.pool(self.mix(self.patches(x).flatten(2).mT.contiguous())))


@pytest.mark.parametrize(
    "pool",
    [
        lambda tokens: tokens.mean(1),
        lambda tokens: tokens[:, -1],
        lambda tokens: tokens[:, 0] + 1e-4 * tokens.detach().mean(1),
        lambda tokens: torch.cat([tokens[:, :1] + 10, tokens[:, 1:]], 1).amax(1),
    ],
    ids=["mean", "last", "detached", "usually the first"],
)
def test_tokens_that_can_matter_are_computed(pool, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("carom.engine.tuning.has_own_code", lambda model: False)
    model = Pools(pool).eval()
    assert linear_work(tuned_and_checked(model, ALL, tolerances=(1e-5, 1e-4)).forward) == linear_work(model)


def test_a_backward_part_that_reads_all_tokens_still_gets_them():
    torch.manual_seed(0)
    tuned_and_checked(from_timm(act_layer=nn.SiLU).eval(), ALL, tolerances=(1e-5, 1e-4), attack="Soften-Damp")


@x86
@pytest.mark.parametrize("attack", ["MI", "Damp"])
def test_bf16_keeps_the_batched_attention(attack):
    torch.manual_seed(0)
    with bf16_kernels():
        passes = (*HALVED, "batched attention", "skipped tokens")
        surrogate = tuned_and_checked(from_timm().eval(), passes, IMAGES, "bf16", (0.03, 0.03), attack)
    assert (surrogate.precision, surrogate.modes[-1]) == ("bf16", BatchedAttention)


def test_the_users_own_code_gets_all_its_tokens():
    model = Pools(lambda tokens: tokens[:, 0]).eval()
    assert linear_work(tuned_and_checked(model, ALL).forward) == linear_work(model)
