"""torchvision's classifiers: `torchvision:resnet50` or `torchvision:resnet50.IMAGENET1K_V1`."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision import models

from carom.errors import CaromError, suggest
from carom.models.checkpoints import read_state_dict
from carom.models.model import Model, as_size
from carom.models.options import Builder, ModelOptions


def locate(name: str, options: ModelOptions) -> Builder:
    """With `weights=FILE`, the tag only chooses the preprocessing."""
    options.refuse(name, "channels")
    architecture, _, tag = name.partition(":")[2].lower().partition(".")
    known = models.list_models(module=models)
    if architecture not in known:
        raise CaromError(f"torchvision has no classifier called {architecture}.{suggest(architecture, known)}")
    published = models.get_model_weights(architecture).__members__
    if (weights := published.get(tag.upper() or "DEFAULT")) is None:
        raise CaromError(f"torchvision has no weights {tag} for {architecture}. Choose from {', '.join(published)}.")
    transform = weights.transforms()
    settings = {"mean": transform.mean, "std": transform.std, "size": transform.crop_size}
    arguments: dict[str, Any] = {}
    if architecture.startswith("vit_"):
        arguments["image_size"] = (as_size(options.size) or transform.crop_size)[0]

    if options.weights is None:
        options.refuse(name, "classes", "transform_input")
        _download(name, weights.url)
        arguments["weights"] = weights
        state = None
        settings["class_names"] = weights.meta["categories"]
        settings["origin"] = f"torchvision:{architecture}.{weights.name}"
    else:
        state = read_state_dict(options.weights)
        arguments["num_classes"] = options.classes or _classes(state)
        if architecture in ("inception_v3", "googlenet"):
            if options.transform_input is None and not tag:
                raise CaromError(
                    f"A checkpoint does not say whether {name} rescales its input. Add transform_input=true if it was "
                    "built with torchvision's pretrained weights, and transform_input=false if it was built without."
                )
            rescales = options.transform_input is not False
            arguments |= {"aux_logits": False, "transform_input": rescales, "init_weights": False}

    def build() -> Model:
        network = models.get_model(architecture, **arguments)
        model = options.wrap(network, name, channels=3, outputs="logits", **settings)
        return options.fill(model, state) if state else model

    return build


def _classes(state: dict[str, Tensor]) -> int:
    """The width of the last layer of the head. safetensors files do not keep the layers' order."""
    matrices = [key for key in state if key.endswith(".weight") and state[key].ndim > 1]
    heads = [key for key in matrices if {"fc", "classifier", "head"} & {*key.split(".")}]
    return len(state[max(heads, key=lambda key: ("aux" not in key.lower(), key))]) if heads else 1000


def _download(name: str, url: str) -> None:
    """Put the file where torchvision looks for it, so that a failure comes before any long work."""
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.is_file():
        digest = path.stem.rpartition("-")[2]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), hash_prefix=digest if len(digest) == 8 else None)
        except (OSError, RuntimeError) as error:
            raise CaromError(
                f"{name} could not be downloaded ({error}). Check the network, or save {url} as {path}."
            ) from error
    read_state_dict(path)  # torchvision itself would unpickle whatever is there
