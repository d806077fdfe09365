"""From a name such as `jpeg(quality=75)+resnet50.tv_in1k` to a model."""

from collections.abc import Sequence
from os import PathLike, fspath

import torch
from torch import nn

from carom.defences.registry import check_chain, defend, parse_defences
from carom.errors import CaromError
from carom.models.inspect import set_eval
from carom.models.normalisation import Statistic
from carom.models.options import Builder
from carom.models.sources import locate


def load_model(
    spec: str | PathLike[str],
    *,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    size: int | Sequence[int] | None = None,
) -> nn.Module:
    """Load a classifier that takes [0,1] images and returns logits, on the CPU and in eval mode.

    `spec` is a timm name, a hub id, a paper's name, a local path or `package.module:factory`, with any defences
    before it and any options after it: `jpeg+resnet18(weights=my.safetensors,size=32)`.
    `mean`, `std` and `size` replace the model's own.
    """
    # Layers draw their first weights from the global generator, and inference-mode weights cannot be attacked.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        model = _locate(spec, mean=mean, std=std, size=size)().cpu()
    return set_eval(model)


def check_model(spec: str | PathLike[str]) -> None:
    """Raise `CaromError` if the name, its options or its files are wrong. Downloads, but builds no classifier."""
    with torch.random.fork_rng(devices=[]):
        _locate(spec)


def _locate(spec: str | PathLike[str], **overrides: object) -> Builder:
    if not isinstance(spec, str | PathLike):
        raise CaromError(
            f"load_model takes a name or a path, not a {type(spec).__name__}. Wrap a module in carom.Model."
        )
    defences, name = parse_defences(fspath(spec))
    if not defences:
        return locate(name, **overrides)
    check_chain(defences, has_model=bool(name))
    if not name and any(value is not None for value in overrides.values()):
        raise CaromError(f"{defences[-1].name} brings its own classifier, so it takes no mean, std or size.")
    build = locate(name, **overrides) if name else None
    return lambda: defend(defences, build() if build else None)
