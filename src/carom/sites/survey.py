"""Finding a model's sites by running it."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from carom.errors import CaromError, suggest
from carom.models.inspect import networks
from carom.sites.attention import AttentionWeights
from carom.sites.members import classifiers
from carom.sites.operations import OPERANDS, Operation, WatchedOperations
from carom.sites.site import Point, Site
from carom.sites.structure import Seen, Structure, inputs_of, structure_of
from carom.sites.taps import first_tensor
from carom.syntax import parse_number


@dataclass(frozen=True)
class Survey:
    """A model's sites, in the order in which a pass reaches them."""

    everything: tuple[Site, ...]
    """With the sites of operations, which parts reach through `structures`."""
    structures: tuple[Structure, ...]
    """One for each member of an ensemble."""

    @property
    def members(self) -> int:
        return len(self.structures)

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        """Those of layers, which users name."""
        return tuple(site for site in self.everything if site.point in ("output", "input", "attention"))

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {site.name: position for position, site in enumerate(self.everything)}

    def is_after(self, site: Site, other: Site) -> bool:
        """Whether a pass through one member reaches `site` later than `other`."""
        return site.member == other.member and self._positions[site.name] > self._positions[other.name]

    def of(self, member: int) -> list[Site]:
        """The sites of one member of an ensemble. A single model is member 0."""
        return [site for site in self.sites if site.member == member]

    def find(self, layer: str) -> tuple[Site, ...]:
        """What a name or a depth such as `40%` stands for: a site in each member, unless the name says which."""
        if layer in self._positions:
            return (self.everything[self._positions[layer]],)
        return tuple(self._find_in(member, layer) for member in range(self.members))

    def _find_in(self, member: int, layer: str) -> Site:
        by_name = {site.name.rpartition("/")[2]: site for site in self.of(member)}
        owner = "The model" if self.members == 1 else f"The ensemble's model {member + 1}"
        if not by_name:
            raise CaromError(
                f"{owner} has no layers that carom can see. It needs an nn.Module with submodules that take the "
                "whole batch, which a scripted or exported model is not."
            )
        if layer.endswith("%"):
            return _at_depth(list(by_name.values()), layer, owner)
        if layer in by_name:
            return by_name[layer]
        if calls := [name for name in by_name if name.startswith(f"{layer}#")]:
            raise CaromError(f"{layer} runs {len(calls)} times in a pass. Say which, from {calls[0]} to {calls[-1]}.")
        raise CaromError(
            f"{owner} has no layer called {layer!r}.{suggest(layer, by_name)} Give a depth such as 40%, or see "
            "`carom layers MODEL`."
        )


def _at_depth(sites: Sequence[Site], layer: str, owner: str) -> Site:
    """The end of the first block that reaches this depth, or of the last block before the classifier's head."""
    depth = parse_number(layer[:-1]) / 100
    if not 0 <= depth <= 1:
        raise CaromError(f"The depth {layer} is not between 0% and 100%.")
    hidden = [site for site in sites if site.trunk and site.point == "output" and site.depth < 1]
    if not hidden:
        raise CaromError(f"{owner} has no hidden layer that all its paths pass through. Give a layer's name.")
    reached = next((site.depth for site in hidden if site.depth >= depth), hidden[-1].depth)
    level = [site for site in hidden if site.depth == reached]
    # The last of these comes after the norm and the activation, but before any pooling.
    return [site for site in level if site.shape == level[0].shape][-1]


@dataclass(frozen=True)
class _Sighting:
    """One tensor at one point of a pass."""

    shape: torch.Size
    node: Any
    """Its place in the autograd graph."""
    products: int
    """How many convolutions and linear layers had run."""
    operation: Operation | None


def _channel_axis(layer: nn.Module) -> int | None:
    """Of one image's output, if the layer is a convolution or a linear layer."""
    axes = max((weight.dim() for weight in layer.parameters(recurse=False)), default=0)
    if axes < 2 or layer._modules:
        return None
    return -1 if axes == 2 else 0


class _Watcher:
    """Notes what passes each layer of a network, in one pass."""

    def __init__(self) -> None:
        self.seen: dict[tuple[nn.Module, Point, int], _Sighting] = {}
        self.calls: Counter[tuple[nn.Module, Point]] = Counter()
        self.products = 0
        self._running: list[nn.Module] = []

    def watch(self, classifier: nn.Module, images: Tensor) -> Tensor:
        with ExitStack() as stack:
            for layer in networks(classifier)[0].modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    stack.enter_context(layer.register_forward_pre_hook(self._enter))
                    stack.enter_context(layer.register_forward_hook(self._leave))
            stack.enter_context(AttentionWeights(self._attend))
            stack.enter_context(WatchedOperations(self._operate, lambda: OPERANDS if self._running else ()))
            return classifier(images)

    def _note(self, layer: nn.Module, point: Point, values: Tensor | None, operation: Operation | None = None) -> None:
        if values is not None:
            sighting = _Sighting(values.shape, values.grad_fn, self.products, operation)
            self.seen[layer, point, self.calls[layer, point]] = sighting
        self.calls[layer, point] += 1

    def _enter(self, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._running.append(layer)
        self._note(layer, "input", first_tensor(inputs))

    def _leave(self, layer: nn.Module, _inputs: object, output: object) -> None:
        self._running.pop()
        self.products += isinstance(layer, nn.MultiheadAttention) or _channel_axis(layer) is not None
        self._note(layer, "output", first_tensor(output))

    def _operate(self, values: Tensor, point: Point, operation: Operation) -> Tensor:
        layer = self._running[-1]
        # A linear layer's own output is the better site, since tuning may replace the function that it calls.
        if operation.kind != "linear" or _channel_axis(layer) is None:
            self._note(layer, point, values, operation)
        return values

    def _attend(self, values: Tensor, point: Point) -> Tensor:
        owners = [layer for layer in self._running if not isinstance(layer, nn.Softmax)]
        if owners:
            self._note(owners[-1], point, values)
        return values


def count_users(logits: Tensor) -> Counter[Any]:
    """For each node of the autograd graph behind the logits, how often its result is used."""
    users: Counter[Any] = Counter()
    pending = [logits.grad_fn] if logits.grad_fn else []
    while pending:
        for node in inputs_of(pending.pop()):
            users[node] += 1
            if users[node] == 1:
                pending.append(node)
    return users


def _trunk(logits: Tensor) -> set[Any]:
    """The nodes of the autograd graph that every path from the logits to the images passes through."""
    users = count_users(logits)
    # Walk back, entering a node once all its users are done. It is on the trunk if nothing else is waiting.
    trunk = set()
    ready = [logits.grad_fn] if logits.grad_fn else []
    waiting = set(ready)
    while ready:
        node = ready.pop()
        waiting.remove(node)
        if not waiting:
            trunk.add(node)
        for source in inputs_of(node):
            waiting.add(source)
            users[source] -= 1
            if users[source] == 0:
                ready.append(source)
    return trunk


def _survey_member(model: nn.Module, member: int, images: Tensor) -> list[Seen]:
    """Comparing a batch of two with a batch of three shows which axis of each tensor runs over the images."""
    classifier = classifiers(model)[member]
    two = _Watcher()
    three = _Watcher()
    trunk = _trunk(two.watch(classifier, images[[0, -1]].requires_grad_().clone()))
    with torch.no_grad():
        three.watch(classifier, images[[0, -1, 0]])
    paths = {layer: path for path, layer in model.named_modules()}
    names = {layer: name for name, layer in networks(classifier)[0].named_modules()}
    prefix = f"{member + 1}/" if len(classifiers(model)) > 1 else ""
    sightings = []
    for (layer, point, call), seen in two.seen.items():
        larger = three.seen.get((layer, point, call), seen).shape
        axes = [axis for axis, (a, b) in enumerate(zip(seen.shape, larger, strict=False)) if a != b]
        # The network's own input and output are the images and the logits.
        if (
            len(axes) != 1
            or 3 * seen.shape[axes[0]] != 2 * larger[axes[0]]
            or (not names[layer] and point in ("input", "output"))
        ):
            continue
        groups = seen.shape[axes[0]] // 2
        others = [length for axis, length in enumerate(seen.shape) if axis != axes[0]]
        name = prefix + names[layer] + (f":{point}" if point != "output" else "")
        site = Site(
            name=f"{name}#{call + 1}" if two.calls[layer, point] > 1 else name,
            path=paths[layer],
            point=point,
            call=call,
            member=member,
            kind=type(layer),
            shape=tuple(others) if groups == 1 else (groups, *others),
            batch_axis=axes[0],
            groups=groups,
            depth=seen.products / max(two.products, 1),
            trunk=seen.node in trunk,
        )
        channel_axis = {"output": _channel_axis(layer), "linear.out": -1}.get(point)
        sightings.append(Seen(site, seen.node, seen.operation, channel_axis))
    return sightings


@torch.enable_grad()
def survey(model: nn.Module, images: Tensor) -> Survey:
    """Run a frozen model, in eval mode, on images like these."""
    sites: list[Site] = []
    structures = []
    for member in range(len(classifiers(model))):
        sightings = _survey_member(model, member, images)
        sites += [seen.site for seen in sightings]
        structures.append(structure_of(sightings))
    return Survey(tuple(sites), tuple(structures))
