"""Noticing that a model's contents have changed since it was tuned."""

from collections.abc import Iterator
from itertools import chain
from logging import Logger
from types import ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from carom.models.inspect import tensor_hash

_DEPTH = 6  # Of objects within objects. A model can hold its trainer, and through that a whole data set.


def _facts(value: Any, seen: set[int], depth: int = 0) -> Iterator[object]:
    """Only objects that the model holds may come here: the id of a temporary one differs on every call."""
    if isinstance(value, Tensor):
        # The content, because a change through `.data` leaves no other trace.
        yield value.shape, value.dtype, tensor_hash(value)
    elif isinstance(value, np.ndarray | np.generic):
        yield value.shape, xxhash.xxh3_128_digest(value.tobytes())
    elif isinstance(value, str | int | float | None):
        yield value
    elif isinstance(value, dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))  # Every layer of a transformers model holds the same configuration.
        yield len(value)
        for item in chain(value, value.values()) if isinstance(value, dict) else value:
            yield from _facts(item, seen, depth)
    else:
        yield id(value)
        opaque = isinstance(value, nn.Module | type | ModuleType | Logger | Optimizer | Dataset)
        if hasattr(value, "__dict__") and not opaque and depth < _DEPTH:
            yield from _facts(vars(value), seen, depth + 1)


def fingerprint(model: nn.Module) -> list[object]:
    """The weights, layers, hooks and attributes of a model, in a form to compare."""
    facts: list[object] = []
    seen: set[int] = set()
    for module in model.modules():
        facts.append(type(module))
        if isinstance(module, torch.jit.ScriptModule):
            facts += [id(module), *_facts(list(module.state_dict().values()), set())]
            continue
        for name, value in vars(module).items():
            if name == "_modules":
                facts.append(tuple(value.keys()))
            elif not (isinstance(value, dict | set) and not value) and name != "_non_persistent_buffers_set":
                facts += (name, *_facts(value, seen))
    return facts
