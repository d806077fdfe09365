"""The user's own code: `package.module:factory` or `file.py:factory`."""

import importlib
import inspect
import logging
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
from carom.models.checkpoints import read_state_dict
from carom.models.inspect import evaluating, input_channels, wrapped
from carom.models.model import Model
from carom.models.options import MODEL_SETTINGS, Builder, ModelOptions
from carom.models.weights import load_weights

FACTORY = re.compile(r"(.+\.py|[^\W\d][\w.]*):([^\W\d][\w.]*)")
_LIBRARIES = ("torchvision", "timm")


def locate(name: str, options: ModelOptions) -> Builder:
    """The factory is a function or a class that takes no arguments, or a module that is already built."""
    place = name.rpartition(":")[0]
    if place.partition(".")[0] in _LIBRARIES and not place.endswith(".py") and not options.weights:
        raise CaromError(
            f"{name} would have random weights. Add (weights=FILE), or name it as in torchvision:resnet50."
        )
    state = read_state_dict(options.weights) if options.weights else None
    factory = import_callable(name, "returns a torch.nn.Module")

    def build() -> nn.Module:
        with _running(name, _folder(place)):
            network = factory if isinstance(factory, nn.Module) else factory(**_class_count(factory, options))
        if not isinstance(network, nn.Module):
            raise CaromError(f"{name} returned a {type(network).__name__}. It must return a torch.nn.Module.")
        if wrapped(network) and not isinstance(network, Model):  # an ensemble or a defended model
            options.refuse(name, "names", *MODEL_SETTINGS)
            if state:
                load_weights(network, state, options.weights, key=options.key)
            return network
        model = _wrap(network, name, options)
        return options.fill(model, state) if state else model

    return build


def import_callable(name: str, purpose: str) -> Any:
    """What `file.py:function` or `package.module:function` names. `purpose` says what it should do."""
    place, _, attribute = name.rpartition(":")
    module = import_code(place)
    try:
        found = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise CaromError(f"{place} has no {attribute}.{suggest(attribute, dir(module))}") from None
    if not callable(found):
        raise CaromError(f"{name} is a {type(found).__name__}. Name a function that {purpose}.")
    return found


def import_code(place: str) -> ModuleType:
    """Import the user's `file.py` or `package.module`."""
    with _running(place, _folder(place)):
        return _import_file(Path(place).expanduser()) if place.endswith(".py") else importlib.import_module(place)


def _folder(place: str) -> Path:
    return Path(place).expanduser().resolve().parent if place.endswith(".py") else Path.cwd()


def _class_count(factory: Any, options: ModelOptions) -> dict[str, int]:
    """`classes=` reaches the factory under whichever name it uses."""
    if options.classes is None:
        return {}
    return {"classes" if "classes" in inspect.signature(factory).parameters else "num_classes": options.classes}


def _wrap(network: nn.Module, name: str, options: ModelOptions) -> Model:
    if isinstance(network, Model):  # options replace its settings, so that nothing is normalised twice
        kept = {key: getattr(network, key) for key in (*MODEL_SETTINGS, "class_names", "synsets", "origin")}
        kept["mean"], kept["std"] = network.normalisation
        model = options.wrap(network.module, name, **kept)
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
                blank = model.mean.new_zeros(model.batch or 2, channels, *model.size or (32, 32))
                model.module(model.preprocess(blank))
            return channels
        except Exception as error:  # the user's code may fail in any way
            logging.getLogger(__name__).info("%s takes no blank image of %d channels: %s", model.name, channels, error)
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
