"""A network's ReLUs, pools, residual branches and transformer blocks, read from the autograd graph of one pass."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from carom.sites.operations import Operation
from carom.sites.site import Site

_PRODUCTS = ("Convolution", "Addmm", "Mm", "Bmm", "Baddbmm", "Linear")


@dataclass(frozen=True)
class Seen:
    """A site in the surveyed pass."""

    site: Site
    node: Any
    """The place of its values in the autograd graph, if they depend on the images."""
    operation: Operation | None
    channel_axis: int | None
    """Of one image's values, if they come straight from a convolution or a linear map."""


@dataclass(frozen=True)
class Step:
    """A ReLU or a max pool."""

    input: Site
    output: Site
    operation: Operation


@dataclass(frozen=True)
class Product:
    """The output of a convolution or a linear map."""

    site: Site
    channel_axis: int


@dataclass(frozen=True)
class Residual:
    """The sum of a skip, and of a branch with more layers that starts from the same values."""

    skip: Site
    branch: Site
    """The branch's end, as it enters the sum."""
    output: Site
    channel_axis: int
    entries: tuple[Site, ...]
    """Where the branch takes its input. The gradient there is the branch's share alone."""
    products: tuple[Product, ...]
    relus: tuple[Step, ...]


@dataclass(frozen=True)
class Block:
    """A transformer block. Any role but the attention's scores and weights may be missing."""

    scores: Site
    weights: Site
    """The softmax of the scores."""
    projections: tuple[Product, ...]
    """The layer, or the layers, that make the queries, keys and values."""
    attention: Residual | None
    mlp: Residual | None


@dataclass(frozen=True)
class Structure:
    """Of one network. Each tuple is in the order of the pass."""

    relus: tuple[Step, ...]
    pools: tuple[Step, ...]
    residuals: tuple[Residual, ...]
    blocks: tuple[Block, ...]
    norms: tuple[tuple[Site, Site], ...]
    """A product that only a batch norm reads, and that norm's result."""


def inputs_of(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


class _Graph:
    """Sets of autograd nodes are the bits of an integer. A node has a higher bit than all that it stems from."""

    def __init__(self, nodes: Sequence[Any]) -> None:
        self.bit: dict[Any, int] = {None: 0}
        self.past: dict[Any, int] = {None: 0}
        """Each node, with all that it stems from."""
        self.products = 0
        self.comparisons = 0
        """The products of two tensors that both depend on the images, as of queries and keys."""
        pending = list(reversed(nodes))
        while pending:
            node = pending.pop()
            if node in self.bit:
                continue
            unknown = [source for source in inputs_of(node) if source not in self.bit]
            if unknown:
                pending += [node, *unknown]
            else:
                self._add(node)

    def _add(self, node: Any) -> None:
        bit = 1 << len(self.bit)
        self.bit[node] = bit
        self.past[node] = bit
        for source in inputs_of(node):
            self.past[node] |= self.past[source]
        if node.name().startswith(_PRODUCTS):
            self.products |= bit
            if len(inputs_of(node)) > 1:
                self.comparisons |= bit


class _Reader:
    def __init__(self, sightings: Sequence[Seen]) -> None:
        self.seen = {seen.site: seen for seen in sightings if seen.node is not None}
        self.graph = _Graph([seen.node for seen in self.seen.values()])
        self._places = {(site.path, site.point, site.call): site for site in self.seen}
        self.products = [
            Product(site, seen.channel_axis) for site, seen in self.seen.items() if seen.channel_axis is not None
        ]
        self.relus = self.steps("relu")
        self.insides: dict[Residual, int] = {}
        """The nodes of each residual's branch."""
        for site in self.at("sum.out"):
            self._add_if_residual(site)

    def at(self, point: str) -> list[Site]:
        return [site for site in self.seen if site.point == point]

    def beside(self, site: Site, point: str) -> Site | None:
        """Another point of the same call."""
        return self._places.get((site.path, point, site.call))

    def past(self, site: Site) -> int:
        return self.graph.past[self.seen[site].node]

    def within(self, site: Site, nodes: int) -> bool:
        return bool(self.graph.bit[self.seen[site].node] & nodes)

    def steps(self, kind: str) -> tuple[Step, ...]:
        steps = []
        for site in self.at(f"{kind}.in"):
            output = self.beside(site, f"{kind}.out")
            operation = self.seen[site].operation
            if output and operation:
                steps.append(Step(site, output, operation))
        return tuple(steps)

    def _add_if_residual(self, output: Site) -> None:
        left = self.beside(output, "sum.left")
        right = self.beside(output, "sum.right")
        if not left or not right or left.shape != right.shape:
            return
        layers = {site: (self.past(site) & self.graph.products).bit_count() for site in (left, right)}
        skip, branch = sorted(layers, key=layers.__getitem__)
        inside = self.past(branch) & ~self.past(skip)
        products = tuple(product for product in self.products if self.within(product.site, inside))
        if layers[skip] == layers[branch] or not products:
            return
        relus = tuple(relu for relu in self.relus if self.within(relu.output, inside))
        entries = self._entries(self.past(skip), inside)
        residual = Residual(skip, branch, output, _channel_axis(branch, products[-1]), entries, products, relus)
        self.insides[residual] = inside

    def _entries(self, outside: int, inside: int) -> tuple[Site, ...]:
        """The outermost layers and ReLUs that lead from outside a branch into it."""
        entries = []
        covered = 0
        for site in self.seen:
            if site.point in ("input", "relu.in") and self.within(site, outside):
                output = self.beside(site, "output" if site.point == "input" else "relu.out")
                if output and self.within(output, inside & ~covered):
                    entries.append(site)
                    covered |= self.past(output)
        return tuple(entries)

    def norms(self) -> tuple[tuple[Site, Site], ...]:
        readers = Counter(source for node in self.graph.bit if node is not None for source in inputs_of(node))
        results: dict[Any, Site] = {}
        for site, seen in self.seen.items():
            if site.point in ("input", "output") and "BatchNorm" in seen.node.name() and inputs_of(seen.node):
                results.setdefault(inputs_of(seen.node)[0], site)
        nodes = {product.site: self.seen[product.site].node for product in self.products}
        return tuple((site, results[node]) for site, node in nodes.items() if node in results and readers[node] == 1)

    def blocks(self) -> tuple[Block, ...]:
        weights = []
        earlier = 0
        for site in self.at("attention"):
            # A softmax that compares no tokens, as in a split-attention convolution, makes no transformer.
            if self.past(site) & ~earlier & self.graph.comparisons:
                weights.append(site)
            earlier |= self.past(site)
        return tuple(self._block(site, weights) for site in weights)

    def _block(self, weights: Site, all_weights: Sequence[Site]) -> Block:
        scores = self._places[weights.path, "scores", weights.call]
        attention = next((each for each, inside in self.insides.items() if self.within(weights, inside)), None)
        if attention is None:
            return Block(scores, weights, (), None, None)
        projections: list[Product] = []
        for product in attention.products:
            past = self.past(product.site)
            if not any(self.within(site, past) for site in (weights, *(each.site for each in projections))):
                projections.append(product)
        return Block(scores, weights, tuple(projections), attention, self._mlp_after(attention, all_weights))

    def _mlp_after(self, attention: Residual, all_weights: Sequence[Site]) -> Residual | None:
        residuals = list(self.insides)
        for residual in residuals[residuals.index(attention) + 1 :]:
            if any(self.within(weights, self.insides[residual]) for weights in all_weights):
                return None
            if len(residual.products) > 1:
                return residual
        return None


def _channel_axis(end: Site, last: Product) -> int:
    """A branch may permute its values after its last layer, as ConvNeXt's does."""
    if end.shape == last.site.shape:
        return last.channel_axis
    return 0 if end.shape[0] == last.site.shape[last.channel_axis] != end.shape[-1] else -1


def structure_of(sightings: Sequence[Seen]) -> Structure:
    reader = _Reader(sightings)
    return Structure(reader.relus, reader.steps("pool"), tuple(reader.insides), reader.blocks(), reader.norms())
