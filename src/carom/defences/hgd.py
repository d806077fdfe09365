"""The high-level representation guided denoiser: four pairs of a denoiser and its classifier."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from carom.defences.base import Defence
from carom.defences.weights import IMAGENET, filled, find_weights
from carom.models.checkpoints import read_state_dict
from carom.models.ensemble import Ensemble
from carom.models.model import Model
from carom.models.slim import with_tensorflow_pooling
from carom.models.weights import under

_PUBLISHED = (
    "the four denoise_*.ckpt files from dropbox.com/sh/q9ssnbhpx8l515t/AACvjiMmGRCteaApmj1zTrLTa "
    "(github.com/lfz/Guided-Denoise)"
)
# Each file's classifier, as a timm architecture. The two from TensorFlow have a background class.
_CLASSIFIERS = {
    "denoise_res_015.ckpt": ("resnet152", 1000),
    "denoise_inres_014.ckpt": ("inception_resnet_v2", 1001),
    "denoise_incepv3_012.ckpt": ("inception_v3", 1001),
    "denoise_rex_001.ckpt": ("resnext101_64x4d", 1000),
}
_SIZE = 299
_WIDTHS, _UNITS = (64, 128, 256, 256, 256), (2, 3, 3, 3, 3)


@dataclass(frozen=True)
class Hgd(Defence):
    """High-level representation guided denoiser (Liao et al., 2018). Needs weights, and brings its own classifiers.

    The denoisers were trained when PyTorch's upsampling aligned corners. `align_corners=false` gives what the
    authors' code computes on today's PyTorch.
    """

    name = "hgd"

    weights: str | None = None
    align_corners: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._files()

    def _files(self) -> list[Path]:
        return [find_weights(self.name, self.weights, _PUBLISHED, member) for member in _CLASSIFIERS]

    @property
    def has_classifier(self) -> bool:
        return True

    def classifier(self) -> nn.Module:
        return Ensemble([self._pair(file) for file in self._files()])

    def _pair(self, file: Path) -> Model:
        import timm

        architecture, classes = _CLASSIFIERS[file.name]
        saved = read_state_dict(file)
        saved = under("state_dict.", saved) or saved
        denoising = {key: tensor for key, tensor in saved.items() if "denoise." in key}
        state = {key.removeprefix("net."): tensor for key, tensor in saved.items() if key not in denoising}
        denoiser = filled(partial(_Denoiser, self.align_corners), denoising, file, "one of HGD's checkpoints")

        build = partial(timm.create_model, architecture, num_classes=classes)
        if architecture in ("inception_v3", "resnext101_64x4d"):
            with torch.device("meta"):
                state = _rename_in_order(state, build())
        classifier = filled(build, state, file, f"HGD's {architecture}")
        if architecture == "inception_v3":
            with_tensorflow_pooling(classifier)
        mean, std = (0.5, 0.5) if classes == 1001 else IMAGENET
        return Model(nn.Sequential(denoiser, classifier), mean, std, size=_SIZE, outputs="logits", background=True)


def _rename_in_order(state: Mapping[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """The authors' Inception-v3 and ResNeXt number their layers. Sorted, these follow timm's order."""

    def position(layer: str) -> tuple[bool, list[Any]]:
        numbered = layer.lower().replace(".conv", ".0").replace(".bn", ".1")
        return layer in ("fc", "classif"), [piece.zfill(4) for piece in re.split(r"(\d+)", numbered)]

    theirs = sorted({key.rpartition(".")[0] for key in state}, key=position)
    ours = dict.fromkeys(key.rpartition(".")[0] for key in network.state_dict())
    names = dict(zip(theirs, ours, strict=False))
    renamed = {}
    for key, tensor in state.items():
        layer, dot, kind = key.rpartition(".")
        renamed[names.get(layer, layer) + dot + kind] = tensor
    return renamed


class _Unit(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)


def _level(level: int, inputs: int, stride: int) -> nn.Sequential:
    width = _WIDTHS[level]
    return nn.Sequential(_Unit(inputs, width, stride), *(_Unit(width, width) for _ in range(_UNITS[level] - 1)))


class _Denoiser(nn.Module):
    """A U-Net that predicts what to add to the normalised image. Attribute names are the checkpoint's."""

    def __init__(self, align_corners: bool) -> None:
        super().__init__()
        self.align_corners = align_corners
        self.fwd = nn.ModuleList([_level(0, 3, 1), *(_level(i, _WIDTHS[i - 1], 2) for i in range(1, 5))])
        self.back = nn.ModuleList(_level(i, _WIDTHS[i + 1] + _WIDTHS[i], 1) for i in range(4))
        self.final = nn.Conv2d(_WIDTHS[0], 3, 1, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        skips = [images]
        for level in self.fwd:
            skips.append(level(skips[-1]))
        x = skips.pop()
        for level in reversed(self.back):
            x = nn.functional.interpolate(x, skips[-1].shape[2:], mode="bilinear", align_corners=self.align_corners)
            x = level(torch.cat([x, skips.pop()], dim=1))
        return images + self.final(x)
