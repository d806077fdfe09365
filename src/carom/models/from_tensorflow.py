"""The papers' TensorFlow models, from the `.npy` conversions that the field shares."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from carom.errors import CaromError
from carom.models.checkpoints import read_numpy_pickle
from carom.models.from_timm import imagenet_classes
from carom.models.hub import Unavailable
from carom.models.model import Model
from carom.models.options import Builder, ModelOptions
from carom.models.papers import MODELS, PaperModel
from carom.models.slim import RESNET_UNITS, ResNetV2, with_tensorflow_pooling
from carom.models.weights import load_weights

REPOSITORY = "github.com/ylhz/tf_to_pytorch_model"

Layers = Mapping[str, Mapping[str, Any]]
_PARTS = {"weights": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


def locate(paper: PaperModel, options: ModelOptions) -> Builder:
    """The file must hold this very model: the three Inceptions have the same shapes, and differ in their keys."""
    options.refuse(paper.name, "classes", "channels", "background", "key")
    if paper.scope is None:
        raise CaromError(f"carom reads no .npy file for {paper.name}. Leave out weights= to use {paper.timm}.")
    if options.weights is None or not Path(options.weights).expanduser().exists():
        problem = f"There is no file {options.weights}" if options.weights else f"{paper.name} is on no model hub"
        raise Unavailable(
            f"{problem}. Download {paper.file} from {REPOSITORY} "
            f"(older copies begin with tf_), and write {paper.name}(weights={paper.file})."
        )
    scope = paper.scope
    layers = read_numpy_pickle(options.weights)
    scopes = {str(key).partition("/")[0] for key in layers} if isinstance(layers, dict) else set()
    if scope not in scopes:
        found = next((model.name for model in MODELS.values() if model.scope in scopes), "something else")
        raise CaromError(f"{options.weights} holds {found}, not {paper.name}. Use {paper.file} from {REPOSITORY}.")

    def build() -> Model:
        network = (_resnet if scope in RESNET_UNITS else _inception)(layers, scope, options.weights)
        settings: dict[str, Any] = {"mean": 0.5, "std": 0.5, "size": 299, "channels": 3, **imagenet_classes()}
        return options.wrap(network, paper.name, outputs="logits", background=True, origin=paper.file, **settings)

    return build


def _inception(layers: Layers, scope: str, source: object) -> nn.Module:
    network = timm.create_model("inception_v3", num_classes=1001)
    units = [name.removesuffix(".conv") for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d)]
    # Sorted, the file's convolutions are in the order in which timm defines them.
    keys = sorted(key for key in layers if key.startswith(f"{scope}/{scope}/") and key.endswith("/Conv2D"))
    if len(keys) != len(units):
        raise CaromError(f"{source} has {len(keys)} convolutions, but Inception-v3 has {len(units)}. Fetch it again.")
    names = {"fc": f"{scope}/Logits/Conv2d_1c_1x1/Conv2D"}
    for unit, key in zip(units, keys, strict=True):
        names |= {f"{unit}.conv": key, f"{unit}.bn": key.removesuffix("Conv2D") + "BatchNorm/FusedBatchNorm"}
    state = _state(layers, names)
    if "fc.weight" in state:
        state["fc.weight"] = state["fc.weight"].flatten(1)
    load_weights(network, state, source)
    return with_tensorflow_pooling(network)


def _resnet(layers: Layers, scope: str, source: object) -> nn.Module:
    network = ResNetV2(RESNET_UNITS[scope])
    names = {}
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
            path = re.sub(r"blocks\.(\w+)\.(\w+)\.", r"\1/\2/bottleneck_v2/", name)
            path = re.sub(r"norm(\d)$", r"conv\1/BatchNorm", path)
            names[name] = f"{scope}/{path}/{'Conv2D' if isinstance(layer, nn.Conv2d) else 'FusedBatchNorm'}"
    load_weights(network, _state(layers, names), source)
    return network


def _state(layers: Layers, names: Mapping[str, str]) -> dict[str, Tensor]:
    """A state dict, given the file's key for each module."""
    state: dict[str, Tensor] = {}
    for module, key in names.items():
        arrays = {part: torch.tensor(array) for part, array in layers.get(key, {}).items() if part in _PARTS}
        if "mean" in arrays:  # Inception's batch norms have no scale
            arrays = {"scale": torch.ones_like(arrays["mean"]), "bias": torch.zeros_like(arrays["mean"])} | arrays
        state |= {f"{module}.{_PARTS[part]}": array for part, array in arrays.items()}
    return state
