"""timm's models: by name, with the user's own weights, or from a folder or hub id that timm saved."""

from pathlib import Path
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn

from carom.errors import CaromError, suggest
from carom.models.checkpoints import checked, read_state_dict
from carom.models.hub import origin, require
from carom.models.model import Model, as_size
from carom.models.options import Builder, ModelOptions
from carom.models.weights import under

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_AVERAGES = ("state_dict_ema", "model_ema")  # timm loads these where a checkpoint has them
_USUAL_SIDE = 224


def locate(name: str, options: ModelOptions) -> Builder:
    """`resnet50` or `resnet50.tv_in1k`, where `timm.is_model(name)`."""
    architecture = name.partition(".")[0]
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        hint = suggest(name, timm.list_pretrained(f"{architecture}.*"))
        raise CaromError(f"timm has {architecture}, but no weights called {name}.{hint}") from None
    settings = config.to_dict() if config else {}
    if options.weights:
        return _with_own_weights(name, settings, options)
    if not settings.get("hf_hub_id"):
        raise CaromError(f"timm has no pretrained weights for {name} on the hub. Give yours: {name}(weights=FILE).")
    _check_head(name, settings["num_classes"], options)
    own_file = [settings["hf_hub_filename"]] if settings.get("hf_hub_filename") else []
    file = checked(require(settings["hf_hub_id"], *own_file or _WEIGHTS), "a checkpoint")
    arguments = _arguments(settings, options) | {"pretrained_cfg_overlay": {"file": str(file), "custom_load": False}}

    def build() -> Model:
        network = _create(name, pretrained=True, **arguments)
        return _wrap(network, name, options, imagenet=True, origin=settings["hf_hub_id"])

    return build


def locate_saved(source: str | Path, config: dict[str, Any], options: ModelOptions) -> Builder:
    """A folder or hub id whose config.json names a timm architecture."""
    name = str(source)
    options.refuse(name, "weights")
    settings = config.get("pretrained_cfg", config)
    _check_head(name, config.get("num_classes", settings.get("num_classes")), options)
    file = checked(require(source, *_WEIGHTS), "a checkpoint")

    def build() -> Model:
        network = _create(f"local-dir:{file.parent}", pretrained=True, **_arguments(settings, options))
        return _wrap(network, name, options, imagenet="in1k" in settings.get("tag", ""), origin=origin(source, file))

    return build


def _with_own_weights(name: str, settings: dict[str, Any], options: ModelOptions) -> Builder:
    assert options.weights
    state = read_state_dict(options.weights)
    averaged = next((key for key in _AVERAGES if under(f"{key}.", state)), None)

    def shape(layers: Any) -> tuple[int, ...]:
        """The shape in the checkpoint of the layer that timm's settings name, under any prefix."""
        key = f".{layers if isinstance(layers, str | None) else layers[0]}.weight"
        matches = [each for each in state if f".{each}".replace(".module.", ".").endswith(key)]
        return tuple(state[min(matches, key=len)].shape) if matches else ()

    head = shape(settings.get("classifier"))
    stem = shape(settings.get("first_conv"))
    channels = options.channels or (1 if stem[1:2] == (1,) else 3)
    arguments = _arguments(settings, options) | {"in_chans": channels}
    if classes := options.classes or (head and head[0]):
        arguments["num_classes"] = classes
    if channels == 1 and None in (options.mean, options.std):
        raise CaromError(f"A grayscale {name} needs the mean= and std= that it was trained with (0 and 1 for none).")

    def build() -> Model:
        model = _wrap(_create(name, **arguments), name, options, imagenet=False, channels=channels)
        return options.fill(model, state, averaged)

    return build


def _check_head(name: str, classes: int | None, options: ModelOptions) -> None:
    if classes == 0:
        raise CaromError(f"{name} is a feature extractor with no classifier. Choose a fine-tuned model.")
    if options.classes not in (None, classes):
        raise CaromError(
            f"{name} has {classes} classes, not {options.classes}. For your own classes, add weights=FILE."
        )
    options.refuse(name, "channels")


def _arguments(settings: dict[str, Any], options: ModelOptions) -> dict[str, Any]:
    """Transformers and the like are built for one input size."""
    return {"img_size": as_size(options.size)} if options.size and settings.get("fixed_input_size") else {}


def _create(name: str, **arguments: Any) -> nn.Module:
    try:
        return timm.create_model(name, **arguments)
    except Exception as error:  # timm, torch and safetensors each have their own
        raise CaromError(f"timm could not load {name}: {' '.join(str(error).split())[:300]}") from error


def _wrap(
    network: Any,
    name: str,
    options: ModelOptions,
    imagenet: bool,
    channels: int | None = None,
    origin: str | None = None,
) -> Model:
    settings = network.pretrained_cfg
    size = settings["input_size"][1:]
    if max(size) < _USUAL_SIDE and settings.get("test_input_size"):  # trained small for speed, to be used larger
        size = settings["test_input_size"][1:]
    known = {"mean": settings["mean"], "std": settings["std"], "size": size}
    known |= {"channels": channels or settings["input_size"][0], "class_names": settings.get("label_names")}
    if imagenet and not known["class_names"] and (subset := infer_imagenet_subset(network)):
        known |= imagenet_classes(subset)
    return options.wrap(network, name, outputs="logits", origin=origin, **known)


def imagenet_classes(subset: str = "imagenet-1k") -> dict[str, list[str]]:
    """The `class_names` and `synsets` of a `Model` trained on ImageNet."""
    info = ImageNetInfo(subset)
    return {"class_names": info.label_descriptions(detailed=False), "synsets": info.label_names()}
