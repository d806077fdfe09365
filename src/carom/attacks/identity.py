"""Telling one version of a user's part or loss from another."""

import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import partial
from logging import Logger
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash
from torch import Tensor, nn

from carom.models.inspect import tensor_hash

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def code_digest(*values: object) -> str:
    """A hash of the values' code, and of the functions, constants and tensors that this code refers to.

    It reads the code that is loaded, so it also works in a notebook, and an edited comment changes nothing.
    """
    facts = [fact for value in values for fact in _facts(value, {}, own=True)]
    return xxhash.xxh3_64_hexdigest(repr(facts).encode())


def _is_library(thing: Any) -> bool:
    module = getattr(thing, "__module__", None) or getattr(thing, "__name__", "")
    if module.partition(".")[0] in ("carom", *sys.stdlib_module_names):
        return True
    return (getattr(sys.modules.get(module), "__file__", None) or "").startswith(_INSTALLED)


def _facts(value: Any, seen: dict[int, object], own: bool = False) -> Iterator[object]:
    """`own` marks what the user handed over, which is read even if it was installed as a library."""
    if isinstance(value, str | bytes | int | float | complex | None):
        yield value
        return
    if id(value) in seen:
        return
    seen[id(value)] = value  # Holding it keeps its id from being used again.
    for item in _contents(value, own):
        yield from _facts(item, seen, own and isinstance(item, type | FunctionType) and not _is_carom(item))


def _is_carom(thing: Any) -> bool:
    return (thing.__module__ or "").partition(".")[0] in ("carom", "torch", "builtins")


def _contents(value: Any, own: bool) -> list[Any]:
    match value:
        case Tensor():
            # One with a history is a feature that a hook has caught, and changes with every pass.
            return [] if value.grad_fn else [tensor_hash(value)]
        case np.ndarray() | np.generic():
            return [value.tobytes()]
        case dict():
            return [item for pair in value.items() if getattr(pair[1], "grad_fn", None) is None for item in pair]
        case list() | tuple():
            return list(value)
        case set() | frozenset():
            return sorted(value, key=repr)
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case ModuleType():
            return [value.__name__]
        case Logger():  # It leads to every other logger, and those come and go.
            return [value.name]
        case FunctionType() | type() if _is_library(value) and not own:
            return [value.__module__, value.__qualname__]
        case FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *_globals_of(value)]
        case type():
            members = [member for name, member in vars(value).items() if _decides_results(name)]
            return [*value.__bases__, *members]
        case nn.Module():
            return [type(value), repr(value), value.state_dict()]
    if hasattr(value, "__dict__") and not isinstance(value, PurePath):
        return [type(value), getattr(value, "__name__", None), vars(value)]
    # A range, a path or a dtype prints its value. An address says nothing, and changes.
    return [type(value), re.sub(r"0x[0-9a-f]+", "", repr(value))]


def _decides_results(name: str) -> bool:
    """Python and dataclasses add members of their own to a class."""
    return name in ("__call__", "__init__", "__post_init__", "__getitem__") or not name.startswith(("__", "_abc"))


def _globals_of(function: FunctionType) -> list[Any]:
    """The global values that its code names, and those that it may take from the user's own modules."""
    names: list[str] = []
    codes = [function.__code__]
    while codes:
        code = codes.pop()
        names += code.co_names
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [each for each in found if isinstance(each, ModuleType) and not _is_library(each)]
    return found + [vars(module)[name] for module in modules for name in names if name in vars(module)]
