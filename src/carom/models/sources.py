"""Decide from its name where a model comes from. Each source is imported only when it is used."""

import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from carom import syntax
from carom.errors import CaromError, suggest
from carom.models import from_factory, papers
from carom.models.checkpoints import checked
from carom.models.hub import Unavailable, read_json, require
from carom.models.options import Builder, ModelOptions

_OPTIONS = re.compile(r"(.+?)(\(\s*(?:\w+\s*=.*)?\))", re.DOTALL)  # `model (1).onnx` has none
_FILE_READERS = {".pt2": "from_export", ".onnx": "from_onnx"}
_CHECKPOINTS = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar", ".npy")


def locate(spec: str, **overrides: Any) -> Builder:
    """Check the name and its options, download what is needed, and return the function that builds the model."""
    name, options = _parse(spec.strip())
    options = replace(options, **{key: value for key, value in overrides.items() if value is not None})
    if options.transform_input is not None and not re.match("torchvision:(googlenet|inception_v3)", name.lower()):
        raise CaromError("transform_input= is only for torchvision:googlenet and torchvision:inception_v3.")
    path = Path(name).expanduser()
    suffix = path.suffix.lower()
    if (path / "config.json").is_file():
        return _prepare_saved(path, options)
    if paper := papers.find(name):
        return _locate_paper(paper, options)
    if name.lower().startswith("torchvision:"):
        return _source("from_torchvision").locate(name, options)
    if name.startswith(("hf-hub:", "hf_hub:")):
        return _prepare_saved(name.partition(":")[2], options)
    if from_factory.FACTORY.fullmatch(name):
        return from_factory.locate(name, options)
    if suffix in _FILE_READERS:
        return _source(_FILE_READERS[suffix]).locate(path, options)
    if suffix == ".py":
        raise CaromError(f"Add the function in {name} that builds the model, as in {name}:build.")
    if suffix in _CHECKPOINTS:
        checked(path, "a checkpoint")
        raise CaromError(
            f"{name} holds weights, which need their architecture: write resnet18(weights={name}), or "
            f"model.py:build(weights={name}) for your own. A torch.export file must end in .pt2."
        )
    if name.startswith((".", "/", "~")) or "\\" in name or name.count("/") > 1:
        return _prepare_saved(path, options)
    if "/" in name.removeprefix("timm/"):
        return _prepare_saved(path if path.is_dir() else name, options)
    return _prepare_timm(name.removeprefix("timm/"), options)


def _locate_paper(paper: papers.PaperModel, options: ModelOptions) -> Builder:
    try:
        if paper.timm is None or (options.weights or "").lower().endswith(".npy"):
            return _source("from_tensorflow").locate(paper, options)
        return _prepare_timm(paper.timm, options)
    except Unavailable as error:
        raise Unavailable(f"{error} A study can run without the papers' models: add --stand-ins.") from error


def _source(module: str) -> ModuleType:
    return import_module(f"carom.models.{module}")


def split_options(spec: str) -> tuple[str, dict[str, str]]:
    """A model's name, and the text of each of its options."""
    match = _OPTIONS.fullmatch(spec)
    return (match[1].strip(), syntax.parse_call(f"model{match[2]}")[1]) if match else (spec, {})


def _parse(spec: str) -> tuple[str, ModelOptions]:
    if not spec:
        raise CaromError("The model's name is empty. Give one such as resnet50.tv_in1k.")
    name, options = split_options(spec)
    return name, syntax.build(ModelOptions, name, options)


def _prepare_timm(name: str, options: ModelOptions) -> Builder:
    import timm

    if timm.is_model(name):
        return _source("from_timm").locate(name, options)
    if Path(name).is_dir():
        return _prepare_saved(Path(name), options)
    hint = suggest(name, [*(timm.list_pretrained() if "." in name else timm.list_models()), *papers.MODELS])
    raise CaromError(f"There is no model called {name}.{hint} Give a timm name, a hub id, a folder or file.py:factory.")


def _prepare_saved(source: str | Path, options: ModelOptions) -> Builder:
    if isinstance(source, Path) and not source.is_dir():
        raise CaromError(f"There is no folder {source}. Give the folder that timm or transformers saved.")
    config = read_json(require(source, "config.json"))
    if "architecture" in config:
        return _source("from_timm").locate_saved(source, config, options)
    if config.get("architectures") == ["CLIPModel"]:
        return _source("from_clip").locate(source, options)
    return _source("from_transformers").locate(source, config, options)
