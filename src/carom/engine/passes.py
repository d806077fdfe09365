"""The passes that make a private copy faster. Each changes it in place, and tuning checks the result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from carom.engine import fusion, tokens
from carom.engine.hardware import HALF, has_onednn
from carom.engine.kernels import int8
from carom.engine.kernels.attention import BatchedAttention
from carom.engine.kernels.convolution import PackedConv
from carom.engine.kernels.pixels import PixelsInFp32, reads_pixels
from carom.engine.surrogate import Surrogate
from carom.engine.tracing import is_plain, trace
from carom.models.inspect import networks


@dataclass(frozen=True)
class Facts:
    """What was measured on the plain copy for the passes to use."""

    images: Tensor
    """A few of the job's own."""
    tokenwise: tuple[str, ...] = ()
    """The linear layers that see many tokens of each image."""
    read_tokens: tuple[tuple[str, int], ...] = ()
    """Those of them where only the first few tokens reach the logits, and how many do."""


@dataclass(frozen=True)
class Pass:
    name: str
    suits: Callable[[Surrogate, Facts], bool]
    apply: Callable[[Surrogate, Facts], None]
    rounds: bool = False
    """Whether it belongs to a lower precision."""


def _layers(surrogate: Surrogate) -> list[nn.Module]:
    return list(nn.ModuleList([surrogate.model, *surrogate.graphs]).modules())


def _has_convolutions(surrogate: Surrogate, _: Facts) -> bool:
    return surrogate.dtype == torch.float32 and any(type(layer) is nn.Conv2d for layer in _layers(surrogate))


def _fold(surrogate: Surrogate, facts: Facts) -> None:
    model = surrogate.model
    traced = list(trace(model, surrogate.taps))
    called = {layer for _, graph, _ in traced for layer in graph.modules() if type(layer) is nn.BatchNorm2d}
    if any(type(layer) is nn.BatchNorm2d and layer not in called for layer in model.modules()):
        tapped = {model.get_submodule(path) for path, _ in surrogate.taps}
        with surrogate.one_pass():
            run = partial(surrogate.forward, facts.images[[0, -1]].requires_grad_(not surrogate.no_gradient))
            pairs = fusion.untraced_pairs(model, run, called | tapped)
        for conv, norm in pairs:
            fusion.fold_in_place(conv, norm)
    for module, graph, taps in traced:
        fusion.fold_norms(graph)
        graph.delete_all_unused_submodules()
        graph.recompile()
        # The module keeps its class, children and attributes for the code around it.
        vars(module)["forward"] = partial(_call_graph, graph)
        surrogate.graphs.append(graph)
        surrogate.traced_taps |= taps


def _call_graph(graph: nn.Module, *args: object, **kwargs: object) -> object:
    """Later passes recompile the graph, so its `forward` is looked up on each call."""
    return graph.forward(*args, **kwargs)


def _suits_channels_last(surrogate: Surrogate, facts: Facts) -> bool:
    # MPS has been reported to abort on it, which no check would survive.
    return _has_convolutions(surrogate, facts) and surrogate.device.type != "mps"


def _channels_last(surrogate: Surrogate, _: Facts) -> None:
    surrogate.channels_last = True
    for layer in _layers(surrogate):
        if type(layer) is nn.Conv2d and not has_onednn(surrogate.device):
            layer.to(memory_format=torch.channels_last)


def _suits_packing(surrogate: Surrogate, facts: Facts) -> bool:
    return _has_convolutions(surrogate, facts) and has_onednn(surrogate.device)


def _pack(surrogate: Surrogate, _: Facts) -> None:
    dtype = HALF.get(surrogate.precision, torch.float32)
    for graph in surrogate.graphs:
        fusion.pack_convolutions(graph, dtype)
        graph.delete_all_unused_submodules()
        graph.recompile()
    # These are called by code that was not traced, as a transformer's patch embedding is.
    for layer in surrogate.model.modules():
        if type(layer) is nn.Conv2d and is_plain(layer) and PackedConv.accepts(layer):
            vars(layer)["forward"] = PackedConv(layer, False, dtype)


def _halve(surrogate: Surrogate, _: Facts) -> None:
    surrogate.modes.append(PixelsInFp32)
    # A network gets its input in the dtype of its first weight, and pixels must not be rounded before normalising.
    first_weights = {id(next(network.parameters(), None)) for network in networks(surrogate.model)}
    for layer in _layers(surrogate):
        if type(layer) in (nn.Conv2d, nn.Linear) and not reads_pixels(layer) and id(layer.weight) not in first_weights:
            layer.to(HALF[surrogate.precision])  # Autocast would convert frozen weights again on every call.


def _wide_layers(surrogate: Surrogate, facts: Facts) -> list[nn.Module]:
    """A classifier's head is not among them: it costs little and decides the logits."""
    names = [name for name in facts.tokenwise if name not in dict(facts.read_tokens)]
    return [layer for layer in map(surrogate.model.get_submodule, names) if int8.suits(layer)]


def _round_to_int8(surrogate: Surrogate, facts: Facts) -> None:
    for layer in _wide_layers(surrogate, facts):
        int8.round_linear(layer)


def _suits_batched_attention(surrogate: Surrogate, facts: Facts) -> bool:
    return surrogate.precision in HALF and bool(facts.tokenwise) and has_onednn(surrogate.device)


def _batch_attention(surrogate: Surrogate, _: Facts) -> None:
    surrogate.modes.append(BatchedAttention)


def _skip_tokens(surrogate: Surrogate, facts: Facts) -> None:
    tokens.skip_unread(surrogate.model, dict(facts.read_tokens))


def _suits_int8(surrogate: Surrogate, facts: Facts) -> bool:
    return surrogate.precision == "int8" and bool(_wide_layers(surrogate, facts))


PACKING = Pass("packed convolutions", _suits_packing, _pack)

# In the order in which they act.
PASSES = (
    Pass("folded norms", _has_convolutions, _fold),
    Pass("channels last", _suits_channels_last, _channels_last),
    PACKING,
    Pass("half precision", lambda surrogate, _: surrogate.precision in HALF, _halve, rounds=True),
    Pass("int8", _suits_int8, _round_to_int8, rounds=True),
    Pass("batched attention", _suits_batched_attention, _batch_attention, rounds=True),
    Pass("skipped tokens", lambda _, facts: bool(facts.read_tokens), _skip_tokens),
)
