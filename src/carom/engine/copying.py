"""A frozen copy of a model. Whether it behaves as the model does is for the caller to measure."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from carom.models.inspect import set_eval


def _plain_tensors(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Tensors that are attributes, but neither parameters nor buffers."""
    for module in model.modules():
        yield from ((module, name, value) for name, value in vars(module).items() if isinstance(value, Tensor))


def private_copy(model: nn.Module, device: torch.device) -> nn.Module:
    """Raises, with any kind of error, if the model cannot be copied."""
    # Pruning and weight_norm keep a computed weight, which deepcopy refuses.
    copied: dict[int, Any] = {id(tensor): tensor.detach().clone() for _, _, tensor in _plain_tensors(model)}
    with torch.no_grad():
        # torch.compile's wrapper would go on calling the original, so the copy holds the module inside it.
        for module in reversed(list(model.modules())):
            if "_orig_mod" in module._modules:
                copied[id(module)] = copy.deepcopy(module._orig_mod, copied)
        private = copy.deepcopy(model, copied)
    private.to(device)
    for module, name, tensor in _plain_tensors(private):
        vars(module)[name] = tensor.to(device)
    for parameter in private.parameters():
        parameter.requires_grad = False
    for module in private.modules():
        if isinstance(module, nn.DataParallel):
            module.device_ids = []  # It then calls its module directly.
    return set_eval(private)
