"""The user's own code: `package.module:factory` or `file.py:factory`."""

import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import xxhash
from torch import nn

from carom.errors import CaromError, suggest
from carom.models.checkpoints import load_weights, read_state_dict
from carom.models.inspect import evaluating, input_channels, wrapped
from carom.models.model import Model
from carom.models.options import Builder, Options

FACTORY = re.compile(r"(.+\.py|[^\W\d][\w.]*):([^\W\d][\w.]*)")
_LIBRARIES = ("torchvision", "timm")


def prepare(name: str, options: Options) -> Builder:
    """The factory is a function or a class that takes no arguments, or a module that is already built."""
    place, _, attribute = name.rpartition(":")
    if place.partition(".")[0] in _LIBRARIES and not place.endswith(".py") and not options.weights:
        raise CaromError(
            f"{name} would have random weights. Add (weights=FILE), or name it as in torchvision:resnet50."
        )
    state = read_state_dict(options.weights) if options.weights else None
    module = import_code(place)
    try:
        factory: Any = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise CaromError(f"{place} has no {attribute}.{suggest(attribute, dir(module))}") from None
    if not callable(factory):
        raise CaromError(f"{name} is a {type(factory).__name__}. Name a function that returns a torch.nn.Module.")

    def build() -> nn.Module:
        with _running(name, _folder(place)):
            network = factory if isinstance(factory, nn.Module) else factory(**_class_count(factory, options))
        if not isinstance(network, nn.Module):
            raise CaromError(f"{name} returned a {type(network).__name__}. It must return a torch.nn.Module.")
        if state is not None:
            load_weights(network.module if isinstance(network, Model) else network, state, options.weights)
        return _wrap(network, name, options)

    return build


def import_code(place: str) -> ModuleType:
    """Import the user's `file.py` or `package.module`."""
    with _running(place, _folder(place)):
        return _import_file(Path(place).expanduser()) if place.endswith(".py") else importlib.import_module(place)


def _folder(place: str) -> Path:
    return Path(place).expanduser().resolve().parent if place.endswith(".py") else Path.cwd()


def _class_count(factory: Any, options: Options) -> dict[str, int]:
    """`classes=` reaches the factory under whichever name it uses."""
    if options.classes is None:
        return {}
    return {"classes" if "classes" in inspect.signature(factory).parameters else "num_classes": options.classes}


def _wrap(network: nn.Module, name: str, options: Options) -> nn.Module:
    if isinstance(network, Model):  # options replace its settings, so that nothing is normalised twice
        kept = ("size", "channels", "class_names", "synsets", "outputs", "background", "batch", "origin")
        mean, std = network.normalisation
        model = options.wrap(network.module, name, mean=mean, std=std, **{key: getattr(network, key) for key in kept})
    elif wrapped(network):
        options.refuse(name, "mean", "std", "size", "channels", "names", "outputs", "background", "batch")
        return network
    else:
        model = options.wrap(network, name)
    model.channels = model.channels or _channels(model)
    return model


def _channels(model: Model) -> int | None:
    """Try the model on a blank image, since its first layer need not tell what its forward() accepts."""
    if input_channels(model) == 3 and any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
        return 3
    for channels in (3, 1):
        try:
            with torch.no_grad(), evaluating(model):
                model(model.mean.new_zeros(2, channels, *model.size or (32, 32)))
        except Exception:
            continue
        return channels
    return 1 if input_channels(model) == 1 else None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise CaromError(f"There is no file {path}. Give its path from {Path.cwd()}, or an absolute one.")
    # A name of its own, so that two files called model.py do not meet and an edited file is read again.
    source = path.read_bytes()
    name = f"carom_factory_{xxhash.xxh3_64_hexdigest(bytes(path.resolve()) + source)}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path.resolve())
        assert spec
        module = sys.modules[name] = module_from_spec(spec)
        try:
            exec(compile(source, str(path), "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def _running(name: str, folder: Path) -> Iterator[None]:
    """Let the user's code import its neighbours, as it can when run as a script, and report its failure."""
    sys.path.insert(0, str(folder))
    try:
        yield
    except CaromError:
        raise
    except (Exception, SystemExit) as error:
        raise CaromError(f"{name} failed with {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(folder))
