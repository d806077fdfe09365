"""What a model's name can carry in brackets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from carom.errors import CaromError
from carom.models.model import Model, Outputs, as_size, check_batch
from carom.models.normalisation import as_normalisation
from carom.models.weights import NORMALISER, State, load_weights

# Every source of models checks and downloads first, and returns one of these to do the slow part.
Builder = Callable[[], nn.Module]

# The options that `Model` takes under the same names.
MODEL_SETTINGS = ("mean", "std", "size", "channels", "bgr", "outputs", "head", "background", "batch")


@dataclass(frozen=True)
class ModelOptions:
    """`resnet18(weights=my.safetensors,classes=10,size=32)`. What is left out comes from the model's source."""

    weights: str | None = None
    key: str | None = None
    classes: int | None = None
    mean: float | tuple[float, ...] | None = None
    std: float | tuple[float, ...] | None = None
    size: int | tuple[int, ...] | None = None
    channels: int | None = None
    bgr: bool | None = None
    names: str | None = None
    prompt: str | None = None
    outputs: Outputs | None = None
    head: str | None = None
    background: bool | None = None
    batch: int | None = None
    transform_input: bool | None = None

    def __post_init__(self) -> None:
        as_size(self.size)
        as_normalisation(self.mean, self.std)
        if self.channels not in (None, 1, 3):
            raise CaromError(f"channels is {self.channels}. Use 1 for grayscale or 3 for colour.")
        if self.classes is not None and not 1 <= self.classes <= 1_000_000:
            raise CaromError(f"classes is {self.classes}. Give the number of outputs, from 1 to 1000000.")
        if self.key is not None and self.weights is None:
            raise CaromError("key= chooses among the weights in a file. Add weights=FILE.")
        if self.prompt is not None and "{}" not in self.prompt:
            raise CaromError('prompt needs {} where the class name goes, as in prompt="a photo of a {}."')
        check_batch(self.batch)
        self.class_names()

    def class_names(self) -> list[str] | None:
        """`names` is a list such as [cat,dog], a text file with one name on each line, or `imagenet`."""
        if self.names is None:
            return None
        if self.names == "imagenet":
            from carom.models.from_timm import imagenet_classes

            return imagenet_classes()["class_names"]
        if self.names.startswith("["):
            return [name.strip() for name in self.names.strip("[]").split(",")]
        try:
            lines = Path(self.names).expanduser().read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise CaromError(f"Cannot read the class names: {error}. Give a UTF-8 file, or names=[cat,dog].") from None
        return [line.strip() for line in lines if line.strip()]

    def refuse(self, name: str, *keys: str) -> None:
        """Refuse options that `name` would otherwise ignore."""
        for key in keys:
            if getattr(self, key) is not None:
                raise CaromError(f"{name} brings its own {key}. Leave out {key}=.")

    def wrap(self, module: nn.Module, name: str, **known: Any) -> Model:
        """Make the `Model`, with these options in place of what its source says."""
        if self.prompt is not None:
            raise CaromError(f"prompt= is for CLIP, and {name} is not that. Leave it out.")
        given = {key: getattr(self, key) for key in MODEL_SETTINGS}
        given["class_names"] = self.class_names()
        return Model(module, name=name, **known | {key: value for key, value in given.items() if value is not None})

    def fill(self, model: Model, state: State, key: str | None = None) -> Model:
        """Load the checkpoint, and refuse to pass over a normalisation that was saved with it."""
        left = load_weights(model.module, state, self.weights, key=self.key or key)
        saved = {name: left[name].flatten().float() for name in left if NORMALISER.search(name)}
        saved = {name: values for name, values in saved.items() if len(values) in (1, model.channels or 3)}
        in_use = [torch.tensor(values) for values in model.normalisation]
        known = all(any(torch.allclose(values, each, atol=1e-4) for each in in_use) for values in saved.values())
        is_normalisation = sum(map(len, saved.values())) > 1  # one number alone is a metric
        if is_normalisation and not known and self.mean is None and self.std is None:
            listed = " and ".join(
                f"{name} = {values.double().round(decimals=6).tolist()}" for name, values in saved.items()
            )
            raise CaromError(f"{self.weights} also holds {listed}. Give the model's normalisation as mean= and std=.")
        return model

    def wrap_graph(self, graph: nn.Module, name: str, shape: Sequence[int | None]) -> Model:
        """`wrap` for an exported graph. `shape` is its input's (N, C, H, W), with None where that is free."""
        self.refuse(name, "weights", "classes")
        batch, channels, height, width = shape
        size = (height, width) if height and width else None
        if size and as_size(self.size) not in (None, size):
            raise CaromError(f"{name} was exported for {height}×{width} images. Leave out its size.")
        if batch and self.batch not in (None, batch):
            raise CaromError(f"{name} was exported for batches of {batch}. Leave out its batch.")
        return self.wrap(graph, name, size=size, channels=channels, batch=batch)
