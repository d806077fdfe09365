"""Image classifiers that transformers saved, on the hub or in a folder."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from carom.errors import CaromError
from carom.models.checkpoints import checked
from carom.models.hub import fetch, origin, read_json, require
from carom.models.model import Model
from carom.models.options import Builder, ModelOptions

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")


def locate(source: str | Path, config: dict[str, Any], options: ModelOptions) -> Builder:
    """A folder or hub id with the config.json `config`."""
    name = str(source)
    options.refuse(name, "weights", "classes", "channels")
    architectures = config.get("architectures") or []
    if architectures and not any("ImageClassification" in each for each in architectures):
        raise CaromError(f"{name} is a {architectures[0]}, not an image classifier. Choose a fine-tuned classifier.")
    weights = download(source, options)
    return lambda: _build(name, weights.parent, options, origin(source, weights))


def download(source: str | Path, options: ModelOptions) -> Path:
    """Fetch the image processor and the weights. Returns the weights' file, or their index."""
    if fetch(source, *_PROCESSORS) is None and None in (options.mean, options.std):
        raise CaromError(f"{source} has no {_PROCESSORS[0]}. Say how it was trained: {source}(mean=0.5,std=0.5).")
    weights = checked(require(source, *_WEIGHTS), "a checkpoint")
    if weights.suffix == ".json":
        for shard in set(read_json(weights)["weight_map"].values()):
            checked(require(source, shard), "a checkpoint")
    return weights


def load_network(kind: Any, name: str, folder: Path) -> tuple[Any, dict[str, Any]]:
    """The network as the transformers class `kind`, and the settings of `Model` that prepare its input."""
    from transformers import AutoImageProcessor

    with quietly(name):
        network, report = kind.from_pretrained(
            folder, output_loading_info=True, trust_remote_code=False, dtype="float32"
        )
        config = getattr(network.config, "vision_config", network.config)
        known: dict[str, Any] = {
            "size": getattr(config, "image_size", None),
            "channels": getattr(config, "num_channels", 3),
        }
        if fetch(folder, *_PROCESSORS):
            known |= _measure(AutoImageProcessor.from_pretrained(folder, trust_remote_code=False), known["channels"])
    if missing := sorted(report["missing_keys"]):
        raise CaromError(f"{name} lacks {len(missing)} weights, such as {missing[0]}. Choose a fine-tuned classifier.")
    return network, known


def _build(name: str, folder: Path, options: ModelOptions, origin: str | None) -> Model:
    from transformers import AutoModelForImageClassification

    network, known = load_network(AutoModelForImageClassification, name, folder)
    names = [label for _, label in sorted(network.config.id2label.items())]
    if not all(re.fullmatch(r"LABEL_\d+", label) for label in names):
        known["class_names"] = names
    return options.wrap(network, name, outputs="logits", origin=origin, **known)


def _measure(processor: Any, channels: int) -> dict[str, Any]:
    """Find the size and normalisation by passing flat colours through, since each processor has its own settings."""
    colours = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white", "red")]
    images = [colour.convert("L") for colour in colours] if channels == 1 else colours
    pixels = processor(images=images, return_tensors="pt")["pixel_values"].double()
    height, width = pixels.shape[-2:]
    black, white, red = pixels[:, :, height // 2, width // 2]
    std = 1 / (white - black)
    return {
        "mean": (-black * std).round(decimals=6).tolist(),
        "std": [float(f"{value:.6g}") for value in std.tolist()],
        "size": (height, width) if getattr(processor, "do_resize", True) else None,
        "bgr": channels == 3 and bool(red[0] == black[0]),
    }


@contextmanager
def quietly(name: str) -> Iterator[None]:
    """Keep transformers' progress bars and reports off the terminal, and turn its failures into one message."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        raise CaromError(f"transformers could not load {name}: {' '.join(str(error).split())[:300]}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
