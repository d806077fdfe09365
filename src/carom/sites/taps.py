"""Taps: identity steps put into a private copy, through which one pass at a time reads and edits its sites."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from carom.sites.attention import AttentionWeights
from carom.sites.operations import OPERANDS, Operations
from carom.sites.site import Point, Site

Tap = tuple[str, Point]
"""A layer's path, and where at that layer. All calls of the layer share it."""

_ATTENDING = ("scores", "attention")


class Reached(BaseException):
    """Ends a pass whose remaining layers nobody needs. It is no Exception, so that no model catches it."""


class Visit:
    """What happens at the taps in one forward pass: `actions[site]` gets one row for each image, and returns them."""

    def __init__(self, actions: Mapping[Site, Callable[[Tensor], Tensor]], until: Collection[Site] = ()) -> None:
        self.taps = {(site.path, site.point) for site in actions}
        self._actions = {(site.path, site.point, site.call): (site, action) for site, action in actions.items()}
        self.running: list[str | None] = []
        """The last entry is the tapped layer whose own code runs now. It is None within a sublayer or an action."""
        self._pending = set(until)
        self._calls: Counter[Tap] = Counter()

    def __call__(self, values: Tensor, tap: Tap) -> Tensor:
        call = self._calls[tap]
        self._calls[tap] += 1
        if (*tap, call) not in self._actions:
            return values
        site, action = self._actions[*tap, call]
        self.running.append(None)
        rows = action(site.by_image(values))
        self.running.pop()
        if self._pending == {site}:
            raise Reached
        self._pending.discard(site)
        return site.by_layer(rows)


_VISIT: ContextVar[Visit | None] = ContextVar("visit", default=None)


@contextmanager
def visiting(visit: Visit) -> Iterator[None]:
    token = _VISIT.set(visit)
    try:
        yield
    finally:
        _VISIT.reset(token)


def first_tensor(values: object) -> Tensor | None:
    """The features among what a layer takes or returns."""
    first = values[0] if type(values) in (tuple, list) and values else values  # type: ignore[index]
    return first if isinstance(first, Tensor) and first.is_floating_point() else None


def tapped(values: Any, path: str, point: Point) -> Any:
    """A layer's inputs or output, after the current visit has seen them. Fused graphs call this directly."""
    visit = _VISIT.get()
    features = first_tensor(values)
    if visit is None or features is None:
        return values
    features = visit(features, (path, point))
    return features if isinstance(values, Tensor) else type(values)((features, *values[1:]))


def _showing_attention(forward: Callable[..., Any], path: str, *args: Any, **kwargs: Any) -> Any:
    visit = _VISIT.get()
    if visit is None or not any((path, point) in visit.taps for point in _ATTENDING):
        return forward(*args, **kwargs)  # Fused attention is faster.
    return AttentionWeights(lambda values, point: visit(values, (path, point))).around(forward, *args, **kwargs)


def _showing_operations(forward: Callable[..., Any], path: str, *args: Any, **kwargs: Any) -> Any:
    visit = _VISIT.get()
    kinds = {point.partition(".")[0] for at, point in visit.taps if at == path} & set(OPERANDS) if visit else set()
    if visit is None or not kinds:
        return forward(*args, **kwargs)
    visit.running.append(path)
    mode = Operations(
        lambda values, point, _: visit(values, (path, point)), lambda: kinds if visit.running[-1] == path else ()
    )
    result = mode.around(forward, *args, **kwargs)
    visit.running.pop()
    return result


def _enter_sublayer(*_: object) -> None:
    if visit := _VISIT.get():
        visit.running.append(None)


def _leave_sublayer(*_: object) -> None:
    if visit := _VISIT.get():
        visit.running.pop()


def _operating(taps: Sequence[Tap]) -> list[str]:
    """The layers with a tap on one of their own operations."""
    return list(dict.fromkeys(path for path, point in taps if point.partition(".")[0] in OPERANDS))


def wrap(model: nn.Module, taps: Sequence[Tap]) -> None:
    """Before tuning, put in the taps that need a function mode. No graph holds one, so their layers stay Python."""
    for path in _operating(taps):
        layer = model.get_submodule(path)
        vars(layer)["forward"] = partial(_showing_operations, layer.forward, path)
    # These go outside, so that the steps which write attention out are not taken for the layer's own.
    for path in dict.fromkeys(path for path, point in taps if point in _ATTENDING):
        layer = model.get_submodule(path)
        vars(layer)["forward"] = partial(_showing_attention, layer.forward, path)


def install(model: nn.Module, taps: Sequence[Tap]) -> None:
    """After tuning, put taps on the layers that run as Python."""
    owners = [model.get_submodule(path) for path in _operating(taps)]
    for layer in {layer for owner in owners for layer in owner.modules() if layer is not owner}:
        if not isinstance(layer, ScriptModule):
            layer.register_forward_pre_hook(_enter_sublayer)
            layer.register_forward_hook(_leave_sublayer)
    for path, point in taps:
        layer = model.get_submodule(path)
        if point == "input":
            layer.register_forward_pre_hook(lambda _, inputs, path=path: tapped(inputs, path, "input"))
        elif point == "output":
            layer.register_forward_hook(lambda _, __, output, path=path: tapped(output, path, "output"))
