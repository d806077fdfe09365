"""Finding the parts of a model that can be turned into graphs without changing what they do."""

import inspect
from collections.abc import Iterator

import torch
from torch import Tensor, fx, nn

from carom.engine import layers

_LIBRARIES = ("torch", "timm", "torchvision", "transformers")
_TORCH_WORDS = frozenset({"torch", "nn", "F", "functional", *dir(torch), *dir(nn.functional), *dir(Tensor)})


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return type(module).__module__ == layers.__name__ or super().is_leaf_module(module, name)


def has_hooks(module: nn.Module) -> bool:
    return any(value for name, value in vars(module).items() if name.endswith("_hooks") and "state_dict" not in name)


def is_plain(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward` and nothing else."""
    return not has_hooks(module) and "forward" not in vars(module)


def _speaks_only_torch(module: nn.Module) -> bool:
    """Whether tracing is sure to capture all of its forward pass: it logs, counts and reads nothing outside."""
    if not is_plain(module):
        return False
    home = getattr(type(module).forward, "__module__", "")
    if home.partition(".")[0] in _LIBRARIES or home == layers.__name__:
        return True
    code = getattr(type(module).forward, "__code__", None)
    if code is None or code.co_freevars or any(map(inspect.iscode, code.co_consts)):
        return False
    words = set(code.co_names) - {*module._modules, *module._parameters, *module._buffers}
    return words <= _TORCH_WORDS and not any(word in vars(module) or word in vars(type(module)) for word in words)


def _split_norm_acts(model: nn.Module) -> None:
    """timm's BatchNormAct2d becomes the plain layers that it stands for."""
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if type(layer).__name__ == "BatchNormAct2d" and type(layer).__module__.startswith("timm."):
            norm = nn.BatchNorm2d(layer.num_features, layer.eps).eval()
            norm._parameters, norm._buffers = layer._parameters, layer._buffers
            if not has_hooks(layer):
                model.set_submodule(name, nn.Sequential(norm, layer.drop, layer.act))


def traced_parts(model: nn.Module) -> Iterator[tuple[nn.Module, fx.GraphModule]]:
    """The largest submodules that hold convolutions and can be traced, each with its graph. Edits `model`."""
    _split_norm_acts(model)
    pending, seen = [model], set()
    while pending:
        module = pending.pop()
        inside = list(module.modules())
        if module in seen or len(inside) == 1 or not any(type(layer) is nn.Conv2d for layer in inside):
            continue
        seen.add(module)
        if all(map(_speaks_only_torch, inside)) and len(inspect.signature(module.forward).parameters) == 1:
            try:
                graph = fx.GraphModule(module, _Tracer().trace(module))
            except Exception:  # Control flow that depends on the input, in any of the ways that it can fail.
                pass
            else:
                yield module, graph
                continue
        pending += module.children()
