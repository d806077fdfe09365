"""A zero-shot classifier from a CLIP model that transformers saved, and the names of the classes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from carom.errors import CaromError
from carom.models.from_transformers import download, load_network, quietly
from carom.models.hub import fetch, origin, require
from carom.models.model import Model
from carom.models.options import Builder, ModelOptions

_PROMPT = "a photo of a {}."
_PROMPTS_AT_ONCE = 100


class ZeroShot(nn.Module):
    """CLIP's image tower, under a linear head whose rows are the scaled embeddings of one prompt for each class."""

    def __init__(self, clip: Any, embeddings: Tensor) -> None:
        super().__init__()
        self.vision_model = clip.vision_model
        self.visual_projection = clip.visual_projection
        self.head = nn.Linear(embeddings.shape[1], len(embeddings), bias=False)
        self.head.weight = nn.Parameter(clip.logit_scale.exp() * functional.normalize(embeddings, dim=1))

    def forward(self, images: Tensor) -> Tensor:
        pooled = self.vision_model(pixel_values=images, interpolate_pos_encoding=True).pooler_output
        return self.head(functional.normalize(self.visual_projection(pooled), dim=1))


def locate(source: str | Path, options: ModelOptions) -> Builder:
    """A folder or hub id that holds a `CLIPModel` and its tokenizer."""
    name = str(source)
    options.refuse(name, "weights", "classes", "channels")
    names = options.class_names() or []
    if len(names) < 2:
        raise CaromError(f"{name} is a CLIP model, which needs two or more classes: write {name}(names=[cat,dog]).")
    if options.names == "imagenet":
        names = [synonyms.partition(",")[0] for synonyms in names]
    prompts = [(options.prompt or _PROMPT).replace("{}", each) for each in names]
    if require(source, "tokenizer.json", "vocab.json").name == "vocab.json":
        require(source, "merges.txt")
    fetch(source, "tokenizer_config.json")
    weights = download(source, options)

    def build() -> Model:
        from transformers import CLIPModel

        clip, known = load_network(CLIPModel, name, weights.parent)
        with quietly(name), torch.no_grad():
            network = ZeroShot(clip, _embed(clip, weights.parent, prompts))
        return replace(options, prompt=None).wrap(
            network, name, outputs="logits", origin=origin(source, weights), **known
        )

    return build


def _embed(clip: Any, folder: Path, prompts: list[str]) -> Tensor:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    embeddings = []
    for start in range(0, len(prompts), _PROMPTS_AT_ONCE):
        tokens = tokenizer(prompts[start : start + _PROMPTS_AT_ONCE], padding=True, return_tensors="pt")
        pooled = clip.text_model(tokens["input_ids"], tokens["attention_mask"]).pooler_output
        embeddings.append(clip.text_projection(pooled))
    return torch.cat(embeddings)
