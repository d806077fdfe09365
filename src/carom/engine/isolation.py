"""Keeping the caller's modes out of carom's work, and that work out of the caller's state."""

import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from carom.models.inspect import evaluating


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Make a model that draws from the global generators repeatable, and restore those generators."""
    seed = int(seed) % 2**32
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    accelerators = [device] if device.type in ("cuda", "mps") else []
    try:
        with torch.random.fork_rng(accelerators, device_type="mps" if device.type == "mps" else "cuda"):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)
            if device.type == "mps":
                torch.mps.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def generator_states(device: torch.device) -> list[object]:
    """Where the global generators stand, in a form to compare."""
    states = [torch.get_rng_state()]
    if device.type in ("cuda", "mps"):
        states.append(torch.get_device_module(device).get_rng_state(device))
    numpy_state: Any = np.random.get_state()
    return [random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], *(each.numpy().tobytes() for each in states)]


@contextmanager
def _true_fp32(device: torch.device) -> Iterator[None]:
    """Turn off TF32 and its kin, with which cuDNN rounds fp32 to 10 bits by default."""
    backends: Any = torch.backends
    on_gpu = device.type == "cuda"
    kernels = [backends.cuda.matmul, backends.cudnn.conv] if on_gpu else [backends.mkldnn.matmul, backends.mkldnn.conv]
    changed = [(kernel, kernel.fp32_precision) for kernel in kernels if kernel.fp32_precision not in ("ieee", "none")]
    try:
        for kernel, _ in changed:
            kernel.fp32_precision = "ieee"
        yield
    finally:
        for kernel, before in changed:
            # A setting that was inherited must stay inherited, or the caller's next global change would miss it.
            kernel.fp32_precision = "none"
            if kernel.fp32_precision != before:
                kernel.fp32_precision = before


@contextmanager
def isolated(device: torch.device, seed: int) -> Iterator[None]:
    """Gradients on, seeded draws, and no autocast, TF32 or compiling, whatever the caller has set."""
    # No model can be compiled unless dynamo has been imported, and importing it takes seconds.
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with (
        eager,
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        _true_fp32(device),
        seeded(device, seed),
    ):
        yield


class Snapshot:
    """A model's attributes, hooks and buffers, and on request its weights, to be put back after it has run."""

    def __init__(self, model: nn.Module, weights: bool = False) -> None:
        modules = list(model.modules())
        values = [value for module in modules for value in vars(module).values()]
        containers = [*map(vars, modules), *(value for value in values if isinstance(value, dict | list | set | deque))]
        tensors = [*model.buffers(), *(value for value in values if isinstance(value, Tensor))]
        if weights:
            tensors += model.parameters()
        self._classes = [(module, type(module)) for module in modules]  # A lazy layer changes its own.
        self._containers = [(container, _contents(container)) for container in containers]
        self._tensors = [(tensor, tensor.detach().clone()) for tensor in tensors if tensor.layout == torch.strided]
        self._gradients = [(weight, weight.grad) for weight in model.parameters() if weights and weight.is_leaf]
        scripted = [module for module in modules if isinstance(module, torch.jit.ScriptModule)]
        self._scripted = [(module, *named) for module in scripted for named in module.named_buffers(recurse=False)]

    def restore(self) -> list[object]:
        """Undo every change, and return the tensors and containers that had changed."""
        changed: list[object] = []
        for module, kind in self._classes:
            if type(module) is not kind:
                module.__class__ = kind
        for weight, gradient in self._gradients:
            weight.grad = gradient
        for module, name, buffer in self._scripted:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
                changed.append(buffer)
        for container, saved in self._containers:
            if (container or saved) and list(map(id, _contents(container))) != list(map(id, saved)):
                _refill(container, saved)
                changed.append(container)
        for tensor, values in self._tensors:
            if not torch.equal(tensor, values):
                tensor.data = tensor.data.copy_(values) if tensor.shape == values.shape else values.clone()
                changed.append(tensor)
        return changed


def _contents(container: Any) -> list[Any]:
    """A dict's are its keys, then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        count = len(contents) // 2
        container.update(dict(zip(contents[:count], contents[count:], strict=True)))
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


@contextmanager
def preserved(model: nn.Module, learns: bool = False) -> Iterator[None]:
    """Hold a model in eval mode, and afterwards undo what its calls did to it.

    Its weights are frozen meanwhile, unless it `learns`: it is then left to change them, and they are put back.
    """
    frozen = [weight for weight in model.parameters() if not learns and weight.requires_grad and weight.is_leaf]
    frozen = [weight for weight in frozen if not weight.is_inference()]
    with evaluating(model, own_switches=False):
        snapshot = Snapshot(model, weights=learns)
        try:
            for weight in frozen:
                weight.requires_grad = False
            yield
        finally:
            for weight in frozen:
                weight.requires_grad = True
            snapshot.restore()
