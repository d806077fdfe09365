"""Read weights without running any code from the file."""

import argparse
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from carom.errors import CaromError

# Files name numpy's builders by the module they lived in when the file was written.
_NUMPY_BUILDERS: dict[str, Any] = {"numpy.ndarray": np.ndarray, "numpy.dtype": np.dtype} | {
    f"numpy.{core}.multiarray.{builder.__name__}": builder
    for core in ("core", "_core")
    for builder in (np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0])
    if callable(builder)
}
# Training scripts save their settings and numpy metrics beside the weights. For files from before torch 1.6.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    *((builder, name) for name, builder in _NUMPY_BUILDERS.items()),
    *{type(np.dtype(code)) for code in "?bBhiIlqefd"},
]


def checked(path: str | Path, what: str) -> Path:
    """Refuse a missing file, or what a failed download leaves in its place."""
    path = Path(path).expanduser()
    try:
        with path.open("rb") as file:
            start = file.read(256).lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    except OSError as error:
        raise CaromError(f"Cannot open {path}: {error.strerror}. Give the path of {what}.") from None
    if start.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--")):
        raise CaromError(f"{path} is a web page, not {what}. Open its link in a browser and download the file.")
    if start.startswith(b"version https://git-lfs"):
        raise CaromError(f"{path} is a Git LFS pointer, not {what}. Fetch the file with `git lfs pull`.")
    return path


@contextmanager
def reading(path: str | Path, what: str) -> Iterator[Path]:
    """Check the file, and turn a failure to parse it into a message."""
    path = checked(path, what)
    try:
        yield path
    except CaromError:
        raise
    except Exception as error:  # each parser has its own errors for a damaged file
        if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise CaromError(
                f"{path} holds a pickled Python object ({named[1]}), and loading that could run code. "
                "Save only the weights, with torch.save(model.state_dict(), path) or safetensors."
            ) from None
        reason = "not in that format" if isinstance(error, pickle.UnpicklingError) else str(error).partition("\n")[0]
        raise CaromError(
            f"Cannot read {path} as {what} ({reason or 'it is empty'}). If it is a download, fetch it again."
        ) from error


def read_state_dict(path: str | Path) -> dict[str, Tensor]:
    """Every named tensor of a safetensors or `torch.save` file. The keys of nested dicts are joined by dots."""
    skipped: list[str] = []
    with reading(path, "a checkpoint") as file:
        with file.open("rb") as stream:
            start = stream.read(9)
        if start[8:] == b"{":
            return load_file(file)
        allowed = _HARMLESS
        if start.startswith(b"PK"):
            with zipfile.ZipFile(file) as archive:
                if any("/code/" in name for name in archive.namelist()):
                    raise CaromError(f"{file} is TorchScript, which holds code. Use its state dict or torch.export.")
            skipped = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
            allowed = [(_SkippedDict if name.lower().endswith("dict") else _Skipped, name) for name in skipped]
        with torch.serialization.safe_globals(allowed):
            content = torch.load(file, map_location="cpu", weights_only=True)
        state = dict(_named_tensors(content))
        if skipped and not state:
            raise pickle.UnpicklingError(f"GLOBAL {skipped[0]}")
    if not state:
        raise CaromError(f"{path} holds no state dict. Save it with torch.save(model.state_dict(), path).")
    return state


def _named_tensors(content: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items() if isinstance(content, Mapping) else ():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(key, str):  # an optimiser numbers its entries
            yield from _named_tensors(value, f"{prefix}{key}.")


class _Skipped:
    """Stands in for any class or function that a file names beside its weights, such as a path among the settings."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _SkippedDict:
    """The same for a subclass of dict, since torch sets items only in plain ones."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in (("_codecs", "encode"), ("collections", "OrderedDict")):
            return super().find_class(module, name)
        if f"{module}.{name}" not in _NUMPY_BUILDERS:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return _NUMPY_BUILDERS[f"{module}.{name}"]


def read_numpy_pickle(path: str | Path) -> Any:
    """What `np.load(allow_pickle=True)` gives, allowing only arrays and plain containers.

    An npz, whatever its suffix, gives a dict. A dict that was saved as a 0-d array gives that dict.
    """
    with reading(path, "a numpy file") as file, file.open("rb") as stream:
        if stream.peek(2)[:2] != b"PK":
            return _read_npy(stream)
        with zipfile.ZipFile(stream) as archive:
            return {name.removesuffix(".npy"): _read_npy(archive.open(name)) for name in archive.namelist()}


def _read_npy(stream: IO[bytes]) -> Any:
    layout = np.lib.format
    read_header = layout.read_array_header_1_0 if layout.read_magic(stream) == (1, 0) else layout.read_array_header_2_0
    if not read_header(stream)[2].hasobject:
        stream.seek(0)
        return layout.read_array(stream)
    array = _ArrayUnpickler(stream, encoding="latin1").load()  # latin1 reads arrays that Python 2 wrote
    return array.item() if array.ndim == 0 else array
