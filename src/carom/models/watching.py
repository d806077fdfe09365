"""What went into a module's last layers and came out of them, recorded while it runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Call(NamedTuple):
    """One operator's input and result. They are copies, since the module may go on to edit its own in place."""

    name: str
    given: Tensor
    result: Tensor


class LastLayers(TorchFunctionMode):
    """Records the last linear layer, and the last softmax or sigmoid, that work on a row of numbers per image.

    An exponential counts as one of the latter, which it is when they are written out.
    A record counts only where its values are found in what the module returned.
    """

    linear: Call | None = None
    squash: Call | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operator_name(func)
        if name not in ("linear", "softmax", "sigmoid", "expit", "exp"):
            return func(*args, **kwargs)
        given = args[0] if args else kwargs.get("input", kwargs.get("self"))
        if given.is_nested or given.is_sparse or sum(side > 1 for side in given.shape) > 2:
            return func(*args, **kwargs)
        given = given.clone()
        result = func(*args, **kwargs)
        setattr(self, "linear" if name == "linear" else "squash", Call(name, given, result.clone()))
        return result


def operator_name(function: Callable[..., Any]) -> str:
    """The same name for a function, its in-place form and its ATen operator: `softmax` for `_softmax.default`."""
    return getattr(function, "__name__", "").partition(".")[0].removeprefix("special_").strip("_")
