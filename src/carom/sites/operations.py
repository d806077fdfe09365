"""Steps that a layer takes by calling a function: ReLUs, max pools, sums and linear maps."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from carom.sites.attention import Interceptor

OPERANDS = {"relu": ("in",), "pool": ("in",), "sum": ("left", "right"), "linear": ()}
"""For each kind, its points besides `out`. A site's point is written as in `relu.in` or `sum.out`."""

_RELUS = (functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)
_SUMS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__)
_IN_PLACE = (torch.relu_, Tensor.relu_, Tensor.add_, Tensor.__iadd__)

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """The cells that a max pool compares."""

    size: Pair
    stride: Pair
    padding: Pair
    dilation: Pair


@dataclass(frozen=True)
class Operation:
    kind: str
    ceiling: float = math.inf
    """Of a ReLU. ReLU6 has 6."""
    window: Window | None = None


def _pair(lengths: Any) -> Pair:
    return (lengths, lengths) if isinstance(lengths, int) else (lengths[0], lengths[-1])


def _window(kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, *_: Any, **__: Any) -> Window:
    return Window(_pair(kernel_size), _pair(stride or kernel_size), _pair(padding), _pair(dilation))


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _recognise(function: Callable[..., Any], args: Any, kwargs: Any) -> Operation | None:
    """It must not go by shapes or gradients, so that the calls are numbered alike in every pass."""
    if not args or not _is_real(args[0]):
        return None
    if function in _RELUS:
        return Operation("relu")
    if function is functional.relu6:
        return Operation("relu", ceiling=6)
    if function is functional.hardtanh and kwargs.get("min_val") == 0:
        return Operation("relu", ceiling=kwargs["max_val"])
    if function in (functional.max_pool2d, torch.max_pool2d):
        return Operation("pool", window=_window(*args[1:], **kwargs))
    if function in _SUMS and len(args) == 2 and _is_real(args[1]) and not kwargs:
        return Operation("sum")
    return Operation("linear") if function is functional.linear else None


class Operations(Interceptor):
    """Passes the operands and the result of each operation through `visit(values, point, operation)`.

    `kinds()` says which to show at the moment of the call.
    """

    def __init__(self, visit: Callable[[Tensor, str, Operation], Tensor], kinds: Callable[[], Collection[str]]) -> None:
        super().__init__()
        self.visit = visit
        self.kinds = kinds

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        kinds = self.kinds()
        operation = _recognise(function, args, kwargs) if kinds else None
        if operation is None or operation.kind not in kinds:
            return function(*args, **kwargs)
        in_place = function in _IN_PLACE or kwargs.get("inplace")
        return self.show(operation, function, args, kwargs, bool(in_place))

    def show(self, operation: Operation, function: Callable[..., Any], args: Any, kwargs: Any, in_place: bool) -> Any:
        operands = list(args)
        if in_place:  # What is shown may be kept for the backward pass, so it must not be overwritten.
            operands[0] = operands[0].clone()
        operands = self.show_operands(operation, operands)
        if not in_place:
            return self.show_result(operation, function(*operands, **kwargs))
        if operation.kind == "sum":
            result = operands[0] + operands[1]
        else:
            result = functional.hardtanh(operands[0], 0, operation.ceiling)
        return args[0].copy_(self.show_result(operation, result))

    def show_operands(self, operation: Operation, args: Any) -> list[Any]:
        names = OPERANDS[operation.kind]
        shown = [self.visit(x, f"{operation.kind}.{name}", operation) for x, name in zip(args, names, strict=False)]
        return [*shown, *args[len(shown) :]]

    def show_result(self, operation: Operation, result: Tensor) -> Tensor:
        return self.visit(result, f"{operation.kind}.out", operation)


class WatchedOperations(Operations):
    """Only looks, so the model's own tensors and autograd graph stay as they are."""

    def show(self, operation: Operation, function: Callable[..., Any], args: Any, kwargs: Any, in_place: bool) -> Any:
        self.show_operands(operation, args)
        return self.show_result(operation, function(*args, **kwargs))
