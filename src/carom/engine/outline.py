"""A model's layers as users name them, found on a private copy."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from carom.engine.copying import private_copy
from carom.engine.isolation import isolated
from carom.engine.reference import Reference, inputs_for
from carom.errors import CaromError, describe
from carom.models.ensemble import as_model
from carom.models.inspect import input_channels, input_size
from carom.models.model import Size, as_size
from carom.sites.survey import Survey, survey

_log = logging.getLogger(__name__)


class Layer(NamedTuple):
    """A place that a part's `layer` can name."""

    name: str
    kind: str
    """The module's class."""
    shape: tuple[int, ...]
    """Of one image's values."""
    depth: float
    """The share of the network's convolutions and linear layers that have run by here."""
    percents: range
    """The whole depths that stand for it: with 40 among them, `40%` means this layer. Most layers have none."""


def layers(
    model: nn.Module | Sequence[nn.Module], size: int | Sequence[int] | None = None, everything: bool = False
) -> list[Layer]:
    """The output of each layer, in the order of a pass. `everything` adds inputs and attention weights.

    `size` is that of the images: by default the model's own, or else 224.
    """
    found = surveyed(model, size)
    if not found.sites:
        raise CaromError(
            "The model has no layers that carom can see. It needs an nn.Module with submodules that take the whole "
            "batch, which a scripted or exported model is not."
        )
    percents = _percents(found)
    return [
        Layer(site.name, site.kind.__name__, site.shape, site.depth, percents.get(site.name, range(0)))
        for site in found.sites
        if everything or site.point == "output"
    ]


def image_size(model: nn.Module, size: int | Sequence[int] | None) -> Size:
    return as_size(size) or input_size(model) or (224, 224)


def surveyed(model: nn.Module | Sequence[nn.Module], size: int | Sequence[int] | None = None) -> Survey:
    whole = as_model(model)
    with isolated(torch.device("cpu"), 0):
        images = torch.rand(2, input_channels(whole), *image_size(whole, size))
        reference = Reference(whole, images)
        try:
            private = private_copy(reference.model, reference.device)
        except Exception as error:  # A model can refuse to be copied in any way.
            raise CaromError(f"carom finds layers on a copy, and cannot copy this model. {describe(error)}") from error
        return survey(private, inputs_for(private, images, reference.device))


def _percents(found: Survey) -> dict[str, range]:
    meaning = defaultdict(list)
    try:
        for percent in range(101):
            for site in found.find(f"{percent}%"):
                meaning[site.name].append(percent)
    except CaromError as error:
        _log.info("No depth stands for a layer. %s", error)
    return {name: range(percents[0], percents[-1] + 1) for name, percents in meaning.items()}
