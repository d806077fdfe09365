import numpy as np
import pytest
import timm
import torch
from torch import nn

import tiny
from carom.errors import CaromError
from carom.models.model import Model
from carom.report.gradcam import grad_cam
from carom.report.saliency import may_load


def from_timm(name, **settings):
    return timm.create_model(name, num_classes=5, **settings)


def from_transformers(family, **settings):
    import transformers

    config = getattr(transformers, f"{family}Config")(num_labels=5, **settings)
    return getattr(transformers, f"{family}ForImageClassification")(config)


VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2}
SWIN = {"patch_size": 4, "window_size": 4, "embed_dim": 8, "depths": (1, 1), "num_heads": (1, 2)}
HUB_VIT = {"image_size": 32, "patch_size": 8, "hidden_size": 24, "num_hidden_layers": 2, "intermediate_size": 8}
FAMILIES = {
    "resnet": (lambda: from_timm("test_resnet", output_stride=8), "layer4"),
    "convnext": (lambda: from_timm("test_convnext", output_stride=8), "stages"),
    "vit": (lambda: from_timm("vit_tiny_patch16_224", **VIT), "blocks.1.norm1"),
    "distilled": (lambda: from_timm("deit_tiny_distilled_patch16_224", **VIT), "blocks.1.norm1"),
    "swin": (lambda: from_timm("swin_tiny_patch4_window7_224", img_size=32, **SWIN), "module.norm"),
    "hub vit": (lambda: from_transformers("ViT", **HUB_VIT), "1.layernorm_before"),
    "hub swin": (lambda: from_transformers("Swin", image_size=32, **SWIN), "swin.layernorm"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_finds_the_customary_layer(family):
    build, expected = FAMILIES[family]
    torch.manual_seed(0)
    model, images = Model(build(), 0.5, 0.25, 32).eval(), tiny.images(2, 40, 48)
    maps, predictions, site = grad_cam(model, images)
    assert site.path.endswith(expected)
    assert maps.shape == (2, 40, 48)
    assert maps.max() > 0.5
    assert predictions == model(images).argmax(1).tolist()


def test_equals_the_equation():
    torch.manual_seed(0)
    head = nn.Sequential(nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4))
    model, images = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), head), tiny.images(3) - 0.5
    features = model[0](images)
    (gradient,) = torch.autograd.grad(head(features).amax(1).sum(), features)
    expected = (gradient.mean((2, 3), keepdim=True) * features).sum(1).relu().detach()
    expected -= expected.amin((1, 2), keepdim=True)
    with torch.no_grad():
        maps, *_ = grad_cam(model, images)
    np.testing.assert_allclose(maps, expected / expected.amax((1, 2), keepdim=True), atol=1e-4)


def test_tokens_keep_their_places():
    class Patches(nn.Module):
        """A class token, then a 2×4 grid of patches, scored by their redness."""

        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(3)

        def forward(self, images):
            patches = nn.functional.avg_pool2d(images, 8).flatten(2).mT
            return self.norm(torch.cat([patches[:, :1] * 0, patches], 1)).mean(1)[:, :2]

    image = torch.zeros(1, 3, 16, 32)
    image[0, 0, 8:, 16:24] = 1
    maps, *_ = grad_cam(Patches(), image)
    row, column = np.unravel_index(maps.argmax(), (16, 32))
    assert (row // 8, column // 8) == (1, 2)


def test_a_model_without_a_map_is_named():
    with pytest.raises(CaromError, match="no convolution or layer norm"):
        grad_cam(nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 4)), tiny.images(1))


def test_only_cached_published_models_may_load(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for repository in ("timm--resnet50.tv_in1k", "some--model", "local--folder"):
        for file in ("refs/main", "snapshots/0/model.safetensors"):
            (path := tmp_path / f"models--{repository}" / file).parent.mkdir(parents=True)
            path.write_text("0")
    (tmp_path / "local/folder").mkdir(parents=True)
    assert all(map(may_load, ["resnet50.tv_in1k", "Res50", "some/model"]))
    refused = ["resnet18.a1_in1k", "resnet50.nonsense", "other/model", "a--b/c", "local/folder", "Res-101", "m.pt2"]
    refused += ["os:getcwd", "m.py:build", "hf-hub:some/model", "resnet50.tv_in1k(weights=x)", "jpeg+some/model"]
    assert not list(filter(may_load, refused))
