"""`torch.export` files, run without executing anything that they contain.

`torch.export.load` unpickles parts of the archive and evaluates strings from it as Python. The graph itself is plain
JSON that lists ATen operators, so carom reads that and calls them one by one.
"""

import json
import operator
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from carom.errors import CaromError
from carom.models.checkpoints import reading
from carom.models.options import Builder, ModelOptions

Json = dict[str, Any]

# The numbers are those of torch's export schema, version 8.
_SCHEMA = 8
_DTYPES = {1: torch.uint8, 2: torch.int8, 3: torch.int16, 4: torch.int32, 5: torch.int64}
_DTYPES |= {6: torch.float16, 7: torch.float32, 8: torch.float64, 12: torch.bool, 13: torch.bfloat16}
_ENUMS: dict[str, dict[int, Any]] = {
    "as_scalar_type": _DTYPES,
    "as_layout": {7: torch.strided},
    "as_memory_format": {1: torch.contiguous_format, 2: torch.channels_last, 4: torch.preserve_format},
}
_KEYWORD = 2
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "eq", "ne", "lt", "le", "gt", "ge")
_ON_SIZES = {f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC}
_TOUCH_THE_SYSTEM = ("from_file", "save", "_print")
_DEVICE = "<device>"


@dataclass(frozen=True)
class Name:
    """Stands for a value that the graph computes."""

    name: str


@dataclass
class Step:
    """One operator. `last_uses` are the values that can be freed after it."""

    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: Any
    last_uses: list[str]


class Exported(nn.Module):
    """An exported graph with one image input. It runs on any device."""

    def __init__(self, program: Json, stored: Callable[[str], Tensor]) -> None:
        super().__init__()
        graph = program["graph"]
        signature = program["signature"]
        self.attributes: dict[str, str] = {}
        inputs = []
        for kind, spec in (next(iter(each.items())) for each in signature["input_specs"]):
            if kind == "user_input":
                inputs.append(_decode(spec["arg"]))
            elif kind in ("parameter", "buffer", "tensor_constant"):
                key = spec[f"{kind}_name"]
                attribute = self.attributes[spec["arg"]["name"]] = f"{len(self.attributes)}_{key.replace('.', '_')}"
                if kind == "parameter":
                    self.register_parameter(attribute, nn.Parameter(stored(key), requires_grad=False))
                else:
                    self.register_buffer(attribute, stored(key), persistent=spec.get("persistent", False))
        sizes = graph["tensor_values"][inputs[0].name]["sizes"] if len(inputs) == 1 else []
        if len(sizes) != 4:
            raise CaromError("The exported model must take one input: a batch of NCHW images.")
        self.input = inputs[0].name
        self.shape = [size.get("as_int") for size in sizes]
        results = [_decode(each["user_output"]["arg"]) for each in signature["output_specs"] if "user_output" in each]
        self.results = _names(results)
        # This assertion pins the device and dtype that the model happened to be exported with.
        self.steps = [_step(node) for node in graph["nodes"] if "_assert_tensor_metadata" not in node["target"]]
        needed = {*self.results, _DEVICE}
        for step in reversed(self.steps):
            step.last_uses = list({*_names([step.args, list(step.kwargs.values()), step.outputs])} - needed)
            needed.update(step.last_uses)

    def forward(self, images: Tensor) -> list[Tensor]:
        values = {name: getattr(self, attribute) for name, attribute in self.attributes.items()}
        values |= {self.input: images.contiguous(), _DEVICE: images.device}

        def fill(argument: Any) -> Any:
            if isinstance(argument, Name):
                return values[argument.name]
            return [fill(each) for each in argument] if isinstance(argument, list) else argument

        def keep(output: Any, result: Any) -> None:
            if isinstance(output, Name):
                values[output.name] = result
            elif output:
                for pair in zip(output, result, strict=False):
                    keep(*pair)

        for step in self.steps:
            kwargs = {key: fill(each) for key, each in step.kwargs.items()}
            keep(step.outputs, step.function(*fill(step.args), **kwargs))
            for name in step.last_uses:
                del values[name]
        return [values[name] for name in self.results]


def locate(path: Path, options: ModelOptions) -> Builder:
    """The input's size and channels come from the file, where the export fixed them."""
    with reading(path, "a torch.export file") as file, zipfile.ZipFile(file) as archive:
        network = _read(archive)
    model = options.wrap_graph(network, str(path), network.shape)
    return lambda: model


def _read(archive: zipfile.ZipFile) -> Exported:
    files = {name.partition("/")[2]: name for name in archive.namelist()}
    listings = {folder: files.get(f"data/{folder}/model_{folder}_config.json") for folder in ("weights", "constants")}
    program = json.loads(archive.read(files["models/model.json"])) if "models/model.json" in files else None
    if not program or program["schema_version"]["major"] != _SCHEMA or not listings["weights"]:
        raise ValueError("it is not in the format that torch.export.save has written since torch 2.9")
    entries = {
        key: (f"data/{folder}/{entry['path_name']}", entry)
        for folder, listing in listings.items()
        if listing
        for key, entry in json.loads(archive.read(listing))["config"].items()
    }

    def stored(key: str) -> Tensor:
        name, entry = entries[key]
        if entry["use_pickle"]:
            raise CaromError(
                f"{archive.filename} stores {key} as a pickle, which could run code. Export plain tensors."
            )
        meta = entry["tensor_meta"]
        content = bytearray(archive.read(files[name]))
        sizes, strides = ([each["as_int"] for each in meta[field]] for field in ("sizes", "strides"))
        dtype = _DTYPES[meta["dtype"]]
        flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
        return flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])

    return Exported(program["graph_module"], stored)


def _step(node: Json) -> Step:
    function = _operator(node["target"])
    given = {each["name"]: _decode(each["arg"]) for each in node["inputs"]}
    if (given.get("training") and given.get("running_mean")) or (given.get("train") and given.get("p")):
        raise CaromError("The model was exported in training mode. Call model.eval() and export it again.")
    kwargs = {each["name"]: given.pop(each["name"]) for each in node["inputs"] if each["kind"] == _KEYWORD}
    outputs = [_decode(each) for each in node["outputs"]]
    return Step(function, list(given.values()), kwargs, outputs[0] if len(outputs) == 1 else outputs, [])


def _operator(target: str) -> Callable[..., Any]:
    match target.split("."):
        case "torch", "ops", "aten", name, overload if name not in _TOUCH_THE_SYSTEM:
            packet = getattr(torch.ops.aten, name, None)
            if overload in getattr(packet, "overloads", list)():
                return getattr(packet, overload)
    if target not in _ON_SIZES:
        raise CaromError(
            f"The exported model calls {target}, and carom runs only ATen's tensor operators from a file. "
            "Save program.run_decompositions() instead, or give the model as file.py:factory."
        )
    return _ON_SIZES[target]


def _decode(argument: Json) -> Any:
    ((kind, value),) = argument.items()
    if kind in ("as_tensor", "as_name"):
        return Name(value["name"] if kind == "as_tensor" else value)
    if kind == "as_tensors":
        return [Name(each["name"]) for each in value]
    if kind.startswith(("as_sym_", "as_optional_")):
        return [_decode(each) for each in value] if isinstance(value, list) else _decode(value)
    if kind.startswith("as_float"):  # infinities are written as text
        return [float(each) for each in value] if isinstance(value, list) else float(value)
    if kind.startswith(("as_int", "as_bool")) or kind in ("as_string", "as_strings"):
        return value
    if kind in _ENUMS:
        return _ENUMS[kind][value]
    if kind not in ("as_none", "as_device"):
        raise ValueError(f"carom does not read arguments of the kind {kind}")
    return Name(_DEVICE) if kind == "as_device" else None


def _names(argument: Any) -> list[str]:
    if isinstance(argument, list):
        return [name for each in argument for name in _names(each)]
    return [argument.name] if isinstance(argument, Name) else []
