"""Where models look in the gallery's first images: which models to ask, and their Grad-CAM maps as pictures."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib import colormaps
from torch import nn

from carom.draws import Draws
from carom.errors import CaromError
from carom.loading import load_model
from carom.models import papers
from carom.models.inspect import weights_digest
from carom.report.gallery import Example, Gallery
from carom.report.gradcam import grad_cam
from carom.report.pictures import spread, thumbnail
from carom.runs.sources import behaviour
from carom.store.identity import preprocessing
from carom.store.schema import SurrogateInfo, VictimInfo

KEEP = 0.9  # NGI's default share of pixels that the mask keeps
_IMAGES = 2
_MODELS = 4


class Map(NamedTuple):
    picture: str
    prediction: str


@dataclass
class Explained:
    """An example, and for each model its maps of the clean image, the masked one and each adversarial one."""

    example: Example
    maps: dict[str, list[Map]] = field(default_factory=dict)


class Saliency(NamedTuple):
    examples: list[Explained]
    notes: list[str]  # on models that were left out


def may_load(spec: str) -> bool:
    """Whether `spec` is a published model whose safetensors are already in this machine's cache.

    A folder from someone else names its models, so a name must not lead to a factory, a file or a download.
    """
    if not re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", spec, re.ASCII) or Path(spec).exists():
        return False
    from huggingface_hub import errors, try_to_load_from_cache

    if paper := papers.find(spec):
        spec = paper.timm or ""
    if "/" not in spec:
        import timm

        if not timm.is_model(spec) or ("." in spec and spec not in timm.list_pretrained()):
            return False
        spec = getattr(timm.models.get_pretrained_cfg(spec), "hf_hub_id", None) or ""
    try:
        return isinstance(try_to_load_from_cache(spec, "model.safetensors"), str)
    except errors.HFValidationError:
        return False


def explain(gallery: Gallery, named: Sequence[str]) -> Saliency:
    """`named` are models that the user asks for. Without any, those of the folder that are safe to load are used."""
    examples = [Explained(example) for example in gallery.examples[:_IMAGES]]
    if not examples:
        return Saliency([], [])
    row = gallery.rows[0]
    infos: list[SurrogateInfo | VictimInfo] = [*row.results.surrogates, *map(row.score, row.victims)]
    scored = {name: info for info in infos for name in (info.name, info.spec) if name}
    specs = dict.fromkeys(info.spec for info in infos if info.spec)

    notes = []
    for spec in named or spread(list(filter(may_load, specs)), _MODELS):
        try:
            model = _load(spec, scored.get(spec))
            for explained in examples:
                explained.maps[spec] = _maps(model, explained.example, gallery)
        except CaromError as error:
            note = f"No Grad-CAM for {spec}: {str(error).rstrip('.')}."
            if named:
                raise CaromError(note) from None
            notes.append(note)
    return Saliency([explained for explained in examples if explained.maps], notes)


def _load(spec: str, scored: SurrogateInfo | VictimInfo | None) -> nn.Module:
    model = load_model(spec)
    same_preprocessing = scored and preprocessing(behaviour(model)) == preprocessing(scored.behaviour)
    if scored and not (same_preprocessing and weights_digest(model) == scored.digest):
        raise CaromError(f"its weights or preprocessing are not those that were scored as {scored.spec}")
    return model


def _maps(model: nn.Module, example: Example, gallery: Gallery) -> list[Map]:
    results = gallery.rows[0].results
    clean = example.clean[None] / 255
    masked = clean * Draws.of(clean, 0).coin("mask", KEEP, (1, *clean.shape[2:]))
    images = torch.cat([clean, masked, torch.stack(example.adversarial) / 255])
    inputs = images[:, : results.channels]
    with torch.no_grad():
        classes = model(inputs[:1]).shape[1]
    if classes != results.classes:
        raise CaromError(f"it has {classes} classes, and these results have {results.classes}")

    evidence, predictions, _ = grad_cam(model, inputs)
    colours = torch.from_numpy(colormaps["turbo"](evidence)[..., :3]).permute(0, 3, 1, 2)
    overlays = ((images + colours) * 127.5).byte()
    return [
        Map(thumbnail(overlay), gallery.class_name(prediction))
        for overlay, prediction in zip(overlays, predictions, strict=True)
    ]
