"""Turning the library code in a model into graphs. The user's own code is never traced: it keeps running as Python."""

import inspect
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from carom.errors import describe
from carom.models.inspect import networks
from carom.sites.taps import Tap, tapped

_log = logging.getLogger(__name__)

_LIBRARIES = ("torch", "timm", "torchvision", "transformers")


def has_hooks(module: nn.Module) -> bool:
    return any(value for name, value in vars(module).items() if name.endswith("_hooks") and "state_dict" not in name)


def is_plain(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward` and nothing else."""
    return not has_hooks(module) and "forward" not in vars(module)


def _is_library_code(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    home = getattr(type(module).forward, "__module__", "") or ""
    return home.partition(".")[0] in _LIBRARIES


def has_own_code(model: nn.Module) -> bool:
    """Whether any code of the user's runs in it. Such code may branch on the image, or read what lies outside it."""
    return not all(is_plain(layer) and _is_library_code(layer) for each in networks(model) for layer in each.modules())


def _holds(module: nn.Module, kinds: tuple[type, ...]) -> bool:
    return any(type(layer) in kinds for layer in module.modules() if layer is not module)


def _opens(module: nn.Module) -> bool:
    """Whether to trace through it. Any other module is one node of the graph, and is called as it is."""
    worthwhile = type(module) is nn.Sequential or _holds(module, (nn.Conv2d, nn.BatchNorm2d))
    return worthwhile and is_plain(module) and _is_library_code(module)


class _Tracer(fx.Tracer):
    """Records a node for each tap that it passes."""

    def __init__(self, taps: dict[nn.Module, list[Tap]]) -> None:
        super().__init__()
        self.taps = taps
        self.passed: set[Tap] = set()

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return not _opens(module)

    def call_module(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if args:
            args = (self._through(args[0], module, "input"), *args[1:])
        return self._through(super().call_module(module, forward, args, kwargs), module, "output")

    def _through(self, values: Any, module: nn.Module, point: str) -> Any:
        for tap in self.taps.get(module, ()):
            if tap[1] == point:
                self.passed.add(tap)
                values = self.create_proxy("call_function", tapped, (values, *tap), {})
        return values


def _split_norm_acts(model: nn.Module) -> None:
    """timm's BatchNormAct2d becomes the plain layers that it stands for."""
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if f"{type(layer).__module__}.{type(layer).__name__}" == "timm.layers.norm_act.BatchNormAct2d" and is_plain(
            layer
        ):
            norm = nn.BatchNorm2d(layer.num_features, layer.eps).eval()
            norm._parameters = layer._parameters
            norm._buffers = layer._buffers
            model.set_submodule(name, nn.Sequential(OrderedDict(norm=norm, drop=layer.drop, act=layer.act)))


def trace(model: nn.Module, taps: Sequence[Tap]) -> Iterator[tuple[nn.Module, fx.GraphModule, set[Tap]]]:
    """The largest submodules with convolutions that can be traced, each with its graph and the taps in that graph."""
    _split_norm_acts(model)
    by_layer: dict[nn.Module, list[Tap]] = {}
    for tap in taps:
        by_layer.setdefault(model.get_submodule(tap[0]), []).append(tap)
    pending = [model]
    seen = set()
    while pending:
        module = pending.pop()
        if module in seen or not _holds(module, (nn.Conv2d,)):
            continue
        seen.add(module)
        graph = None
        if _opens(module) and len(inspect.signature(module.forward).parameters) == 1:
            tracer = _Tracer(by_layer)
            try:
                graph = fx.GraphModule(module, tracer.trace(module))
            except Exception as error:
                _log.debug("%s runs as Python, since it cannot be traced. %s", type(module).__name__, describe(error))
        if graph is None:
            pending += module.children()
        else:
            pending += [module.get_submodule(node.target) for node in graph.graph.nodes if node.op == "call_module"]
            yield module, graph, tracer.passed
