"""Taps: identity steps put into a private copy, through which one pass at a time reads and edits its sites."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor, nn

from carom.sites.attention import AttentionWeights
from carom.sites.site import Point, Site

Tap = tuple[str, Point]
"""A layer's path, and where at that layer. All calls of the layer share it."""


class Reached(BaseException):
    """Ends a pass whose remaining layers nobody needs. It is no Exception, so that no model catches it."""


class Visit:
    """What happens at the taps in one forward pass: `actions[site]` gets one row for each image, and returns them."""

    def __init__(self, actions: Mapping[Site, Callable[[Tensor], Tensor]], until: Collection[Site] = ()) -> None:
        self.taps = {(site.path, site.point) for site in actions}
        self._actions = {(site.path, site.point, site.call): (site, action) for site, action in actions.items()}
        self._pending = set(until)
        self._calls: Counter[Tap] = Counter()

    def __call__(self, values: Tensor, tap: Tap) -> Tensor:
        call = self._calls[tap]
        self._calls[tap] += 1
        if (*tap, call) not in self._actions:
            return values
        site, action = self._actions[*tap, call]
        rows = action(site.by_image(values))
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
    if visit is None or (path, "attention") not in visit.taps:
        return forward(*args, **kwargs)  # Fused attention is faster.
    return AttentionWeights(partial(tapped, path=path, point="attention")).around(forward, *args, **kwargs)


def install(model: nn.Module, taps: Sequence[Tap]) -> None:
    """Put taps on layers that run as Python."""
    for path, point in taps:
        layer = model.get_submodule(path)
        if point == "attention":
            vars(layer)["forward"] = partial(_showing_attention, layer.forward, path)
        elif point == "input":
            layer.register_forward_pre_hook(lambda _, inputs, path=path: tapped(inputs, path, "input"))
        else:
            layer.register_forward_hook(lambda _, __, output, path=path: tapped(output, path, "output"))
