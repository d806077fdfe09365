"""Rewriting a frozen model into a faster one that computes the same."""

import operator

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_eval

from carom.engine.convolution import PackedConv
from carom.engine.layers import ForwardNorm, ScaleGradient, SigmoidSlope
from carom.engine.tracing import is_plain, traced_parts

_RELUS = (torch.relu, torch.relu_, nn.functional.relu, "relu", "relu_")


def _layer(graph: fx.GraphModule, node: fx.Node | None) -> nn.Module | None:
    return graph.get_submodule(str(node.target)) if node is not None and node.op == "call_module" else None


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


def _absorb_gain(graph: fx.GraphModule, conv: fx.Node) -> Tensor | None:
    """Stop the layers before a convolution from scaling the gradient, and return the factor for it to apply instead."""
    gain, node = None, conv.all_input_nodes[0]
    while _sole_user(node) and node.all_input_nodes:
        layer, before = _layer(graph, node), node.all_input_nodes[0]
        if type(layer) is ScaleGradient:
            gain = torch.tensor(layer.factor) * (1 if gain is None else gain)
            _bypass(node, before)
        elif type(layer) is nn.BatchNorm2d and layer.running_var is not None:
            node.target = f"forward_{node.name}"
            graph.add_submodule(node.target, ForwardNorm(layer))
            scale = (layer.running_var + layer.eps).rsqrt() * (layer.weight if layer.affine else 1)
            return scale * (1 if gain is None else gain)
        elif not (_is_relu(graph, node) or type(layer) is SigmoidSlope):
            break
        node = before
    return gain


def _rewrite(graph: fx.GraphModule, pack: torch.dtype | None) -> None:
    for node in list(graph.graph.nodes):
        if type(_layer(graph, node)) in (nn.Identity, nn.Dropout, nn.Dropout2d):
            _bypass(node, node.all_input_nodes[0])
    for number, node in enumerate([n for n in graph.graph.nodes if type(_layer(graph, n)) is nn.Conv2d]):
        conv = _layer(graph, node)
        assert isinstance(conv, nn.Conv2d)
        user = _sole_user(node)
        norm = _layer(graph, user)
        if user and type(norm) is nn.BatchNorm2d and norm.running_mean is not None:
            conv = fuse_conv_bn_eval(conv, norm)
            _bypass(user, node)
        fused: nn.Module = conv
        if pack and PackedConv.accepts(conv):
            gain = _absorb_gain(graph, node)
            # A skip that is computed later is fused by the convolution that computes it.
            if (user := _sole_user(node)) and (skip := _skip_added(node, user)) and skip < node:
                node.args = (*node.args, skip)
                _bypass(user, node)
            user = _sole_user(node)
            if relu := user is not None and _is_relu(graph, user):
                assert user is not None
                _bypass(user, node)
            fused = PackedConv(conv, relu, pack, gain)
        node.target = f"fused_{number}"
        graph.add_submodule(node.target, fused)
    graph.delete_all_unused_submodules()
    graph.recompile()


def fuse(model: nn.Module, pack: torch.dtype | None) -> list[nn.Module]:
    """Fold batch norms into convolutions, in place, and return the graphs that now run in the model's stead.

    With `pack`, the convolutions become `PackedConv`s of that dtype.
    """
    graphs: list[nn.Module] = []
    for module, graph in traced_parts(model):
        _rewrite(graph, pack)
        # The module keeps its class, children and attributes for the code around it.
        module.forward = graph.forward
        graphs.append(graph)
    # These are called by code that could not be traced, as a transformer's patch embedding is.
    for layer in model.modules():
        if pack and type(layer) is nn.Conv2d and is_plain(layer) and PackedConv.accepts(layer):
            vars(layer)["forward"] = PackedConv(layer, False, pack)
    return graphs
