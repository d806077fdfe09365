"""Rewriting the graph of a frozen model into a faster one that computes the same."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_eval

from carom.engine.kernels.convolution import PackedConv
from carom.engine.layers import ForwardNorm, ScaleGradient, SigmoidSlope
from carom.engine.tracing import is_plain
from carom.sites.survey import count_users

_RELUS = (torch.relu, torch.relu_, nn.functional.relu, "relu", "relu_")


def _layer(graph: fx.GraphModule, node: fx.Node | None) -> nn.Module | None:
    """The layer that the node calls, unless a hook makes it more than its class says."""
    if node is None or node.op != "call_module":
        return None
    layer = graph.get_submodule(str(node.target))
    return layer if is_plain(layer) else None


def _sole_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_relu(graph: fx.GraphModule, node: fx.Node) -> bool:
    return type(_layer(graph, node)) is nn.ReLU if node.op == "call_module" else node.target in _RELUS


def _skip_added(node: fx.Node, user: fx.Node | None) -> fx.Node | None:
    """The other operand, if `user` is a plain sum of `node` and another node."""
    if user is None or user.target is not operator.add:
        return None
    return next((other for other in user.all_input_nodes if other is not node), None)


def _bypass(node: fx.Node, source: fx.Node) -> None:
    node.replace_all_uses_with(source)
    node.graph.erase_node(node)


def _swap(graph: fx.GraphModule, node: fx.Node, layer: nn.Module) -> None:
    """Have this one node call another layer. The old one may be called elsewhere too."""
    node.target = f"{type(layer).__name__}_{node.name}"
    graph.add_submodule(node.target, layer)


def _convolutions(graph: fx.GraphModule) -> list[tuple[fx.Node, nn.Conv2d]]:
    calls = [(node, _layer(graph, node)) for node in graph.graph.nodes]
    return [(node, layer) for node, layer in calls if type(layer) is nn.Conv2d]


def _absorb_gain(graph: fx.GraphModule, conv: fx.Node) -> Tensor | None:
    """Stop the layers before a convolution from scaling the gradient, and return the factor for it to apply instead."""
    gain = None
    node = conv.all_input_nodes[0]
    while _sole_user(node) and node.all_input_nodes:
        layer = _layer(graph, node)
        before = node.all_input_nodes[0]
        if type(layer) is ScaleGradient:
            gain = torch.tensor(layer.factor) * (1 if gain is None else gain)
            _bypass(node, before)
        elif type(layer) is nn.BatchNorm2d and layer.running_var is not None:
            _swap(graph, node, ForwardNorm(layer))
            scale = (layer.running_var + layer.eps).rsqrt() * (layer.weight if layer.affine else 1)
            return scale * (1 if gain is None else gain)
        elif not (_is_relu(graph, node) or type(layer) is SigmoidSlope):
            break
        node = before
    return gain


def fold_norms(graph: fx.GraphModule) -> None:
    """Drop the layers that do nothing in eval mode, and fold each batch norm into the convolution before it."""
    for node in list(graph.graph.nodes):
        if type(_layer(graph, node)) in (nn.Identity, nn.Dropout, nn.Dropout2d):
            _bypass(node, node.all_input_nodes[0])
    for node, conv in _convolutions(graph):
        user = _sole_user(node)
        norm = _layer(graph, user)
        if user and type(norm) is nn.BatchNorm2d and norm.running_mean is not None:
            _swap(graph, node, fuse_conv_bn_eval(conv, norm))
            _bypass(user, node)


def pack_convolutions(graph: fx.GraphModule, dtype: torch.dtype) -> None:
    """Make each convolution a `PackedConv`, together with the skip and the ReLU that follow it."""
    for node, conv in _convolutions(graph):
        if not PackedConv.accepts(conv):
            continue
        gain = _absorb_gain(graph, node)
        addition = _sole_user(node)
        skip = _skip_added(node, addition)
        # A skip that is computed later is fused by the convolution that computes it.
        if addition and skip and skip < node:
            node.args = (*node.args, skip)
            _bypass(addition, node)
        activation = _sole_user(node)
        relu = activation is not None and _is_relu(graph, activation)
        if activation and relu:
            _bypass(activation, node)
        _swap(graph, node, PackedConv(conv, relu, dtype, gain))


def untraced_pairs(
    model: nn.Module, run: Callable[[], Tensor], spared: Collection[nn.Module]
) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """In code that was not traced, one pass shows which batch norms are the only readers of a convolution."""
    inputs: dict[nn.Module, list[Any]] = defaultdict(list)
    outputs: dict[nn.Module, list[Any]] = defaultdict(list)

    def note(layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> None:
        inputs[layer].append(given[0].grad_fn)
        outputs[layer].append(output.grad_fn)

    layers = [layer for layer in model.modules() if type(layer) in (nn.Conv2d, nn.BatchNorm2d)]
    with ExitStack() as hooks:
        for layer in [layer for layer in layers if is_plain(layer) and layer not in spared]:
            hooks.enter_context(layer.register_forward_hook(note))
        users = count_users(run())
    called_once = [layer for layer, calls in outputs.items() if len(calls) == 1]
    made_by = {outputs[layer][0]: layer for layer in called_once if type(layer) is nn.Conv2d}
    norms = [layer for layer in called_once if type(layer) is nn.BatchNorm2d and layer.running_mean is not None]
    sources = {norm: inputs[norm][0] for norm in norms}
    return [(made_by[source], norm) for norm, source in sources.items() if source in made_by and users[source] == 1]


@dataclass(frozen=True)
class _Normed:
    """A convolution's output with a norm already applied. It is no tensor, so any other reader fails loudly."""

    norm: nn.Module
    output: Tensor


class _FoldedConv(nn.Module):
    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.folded = fuse_conv_bn_eval(conv, norm)
        self.mark = partial(_Normed, norm)

    def forward(self, x: Tensor) -> _Normed:
        return self.mark(self.folded(x))


def _norm_unless_folded(norm: nn.BatchNorm2d, x: Tensor | _Normed) -> Tensor:
    return x.output if isinstance(x, _Normed) and x.norm is norm else nn.BatchNorm2d.forward(norm, x)  # type: ignore[arg-type]


def fold_in_place(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
    """Untraced code may take another branch on another image. That then raises, and never gives a wrong value."""
    conv.with_norm = _FoldedConv(conv, norm)
    vars(conv)["forward"] = conv.with_norm
    vars(norm)["forward"] = partial(_norm_unless_folded, norm)
