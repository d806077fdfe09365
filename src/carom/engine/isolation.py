"""Keeping the caller's modes out of carom's work, and that work out of the caller's state."""

import copy
import random
import sys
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
    """A model's attributes and buffers, and on request its weights, to be put back after it has run."""

    def __init__(self, model: nn.Module, weights: bool = False) -> None:
        attributes = [vars(module) for module in model.modules()]
        values = [value for each in attributes for value in each.values()]
        containers = [*attributes, *(value for value in values if type(value) in (dict, list))]
        tensors = [*model.buffers(), *(value for value in values if isinstance(value, Tensor))]
        if weights:
            tensors += model.parameters()
        self._containers = [(container, copy.copy(container)) for container in containers]
        self._tensors = [(tensor, tensor.detach().clone()) for tensor in tensors if tensor.layout == torch.strided]

    def restore(self) -> list[object]:
        """Undo every change, and return the tensors and containers that had changed."""
        changed: list[object] = []
        for container, saved in self._containers:
            if _contents(container) != _contents(saved):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(saved)
                changed.append(container)
        for tensor, saved in self._tensors:
            if not torch.equal(tensor, saved):
                tensor.data = tensor.data.copy_(saved) if tensor.shape == saved.shape else saved.clone()
                changed.append(tensor)
        return changed


def _contents(container: dict[Any, Any] | list[Any]) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))


@contextmanager
def preserved(model: nn.Module, weights: bool = False) -> Iterator[None]:
    """Hold a model frozen and in eval mode, and afterwards undo what its calls did to it."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad and not weight.is_inference()]
    with evaluating(model):
        snapshot = Snapshot(model, weights)
        try:
            for weight in trainable:
                weight.requires_grad = False
            yield
        finally:
            for weight in trainable:
                weight.requires_grad = True
            snapshot.restore()
