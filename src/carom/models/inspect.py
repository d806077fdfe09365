"""Facts about a model, however it is wrapped."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from carom.models.ensemble import Ensemble, is_defended
from carom.models.model import Model, Size

NORMALISATION = re.compile(r"(?<!running_)(mean|std)$")


def wrapped(model: nn.Module) -> list[nn.Module]:
    """What a `Model`, an `Ensemble` or a defended model holds. A bare network holds nothing."""
    if isinstance(model, Ensemble):
        return list(model.members)
    if isinstance(model, Model):
        return [model.module]
    return [model.get_submodule("model")] if is_defended(model) else []


def networks(model: nn.Module) -> list[nn.Module]:
    """The bare networks inside all the wrappers."""
    return [network for inner in wrapped(model) for network in networks(inner)] or [model]


def input_size(model: nn.Module) -> Size | None:
    """The (height, width) that the model works at, if it has one. For an ensemble, the largest."""
    inner = wrapped(model)
    own = getattr(model, "size", None) if inner else None
    return own or max(filter(None, map(input_size, inner)), key=math.prod, default=None)


def input_channels(model: nn.Module) -> int:
    """1 for a grayscale model, else 3. A bare network is judged by its first convolution."""
    if isinstance(model, Model) and model.channels:
        return model.channels
    if inner := wrapped(model):
        return max(map(input_channels, inner))
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    return 1 if first is not None and first.in_channels == 1 else 3


def class_names(model: nn.Module) -> list[str] | None:
    """The name of each class, where the model came with them."""
    return _first(model, "class_names")


def class_synsets(model: nn.Module) -> list[str] | None:
    """The WordNet id of each class, for models trained on ImageNet."""
    return _first(model, "synsets")


def origins(model: nn.Module) -> list[str]:
    """Which published weights the model is made of. The user's own networks have none."""
    own = [model.origin] if isinstance(model, Model) and model.origin else []
    return own + [origin for inner in wrapped(model) for origin in origins(inner)]


def _first(model: nn.Module, attribute: str) -> Any:
    own = getattr(model, attribute) if isinstance(model, Model) else None
    return own or next(filter(None, (_first(inner, attribute) for inner in wrapped(model))), None)


def weights_digest(model: nn.Module) -> str:
    """A hash of the weights' values. Names, order, device, memory layout and input normalisation do not count."""
    hashes = set()
    for network in networks(model):
        hashes |= {
            tensor_hash(value)
            for key, value in network.state_dict().items()
            if isinstance(value, Tensor) and _is_weight(key, value)
        } or {f"{type(network).__qualname__} {network!r}".encode()}
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(hashes)))


def _is_weight(key: str, value: Tensor) -> bool:
    counter = value.dtype in (torch.int64, torch.bool)  # batch counts, index tables and masks
    return value.numel() > 0 and not counter and not (value.numel() <= 3 and NORMALISATION.search(key))


def tensor_hash(value: Tensor) -> bytes:
    """A hash of the values, whatever their device and memory layout."""
    plain = value.dequantize() if value.is_quantized else value.detach().to_dense()
    return xxhash.xxh3_128_digest(plain.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def set_eval(model: nn.Module) -> nn.Module:
    """`model.eval()`, for a model that is carom's to change."""
    try:
        model.eval()
    except NotImplementedError:  # A torch.export module's mode is fixed.
        for module in model.modules():
            module.training = False
    return model


def _has_own_switch(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train


def switches_itself(model: nn.Module) -> bool:
    """Whether a part in training mode has its own `train`, so that `evaluating` would not be enough."""
    return any(getattr(module, "training", False) and _has_own_switch(module) for module in model.modules())


@contextmanager
def evaluating(model: nn.Module, own_switches: bool = True) -> Iterator[nn.Module]:
    """Put every submodule in eval mode, and restore each one's own flag afterwards.

    The flags are set directly because `torch.export` modules refuse `.eval()`. Without `own_switches`, a module
    with its own `train` method is left as that set it, so that dropout which it keeps on stays on.
    """
    switching = [] if own_switches else [each for each in model.modules() if _has_own_switch(each)]
    left = {module for each in switching for module in each.modules()}
    training = [module for module in model.modules() if getattr(module, "training", False) and module not in left]
    try:
        for module in training:
            module.training = False
        yield model
    finally:
        for module in training:
            module.training = True
