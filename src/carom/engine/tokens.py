"""Which tokens of each linear layer reach the logits. After a ViT's last attention, only the class token does."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad


@contextmanager
def _hooked(model: nn.Module, names: list[str], hook: Callable[..., Tensor | None]) -> Iterator[None]:
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(model.get_submodule(name).register_forward_hook(partial(hook, name)))
        yield


@contextmanager
def watching(model: nn.Module) -> Iterator[dict[str, list[Tensor]]]:
    """For each call of each linear layer on a sequence or a grid, which tokens then get a gradient."""
    reached: dict[str, list[Tensor]] = defaultdict(list)

    def note(name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            reached[name].append(gradient.any(-1).any(0))

    def watch(name: str, _layer: nn.Module, _inputs: object, output: Tensor) -> None:
        if output.dim() > 2 and output.requires_grad:
            output.register_hook(partial(note, name))

    with _hooked(model, [name for name, layer in model.named_modules() if type(layer) is nn.Linear], watch):
        yield reached


def leading(reached: dict[str, list[Tensor]]) -> dict[str, int]:
    """The layers where only the class token, and perhaps a distillation token, got a gradient, and how many did."""
    counts = {}
    for name, (tokens, *later_calls) in reached.items():
        is_sequence = not later_calls and tokens.dim() == 1 and len(tokens) > 2
        if is_sequence and tokens[0] and not tokens[2:].any():
            counts[name] = int(tokens.sum())
    return counts


@contextmanager
def noise_on_the_others(model: nn.Module, counts: dict[str, int]) -> Iterator[None]:
    """Add loud noise to the other tokens. A zero gradient can be chance: they are unread if this changes nothing."""

    def add_noise(name: str, _layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        noise = 100 * torch.randn_like(output)
        noise[:, : counts[name]] = 0
        return output + noise

    with _hooked(model, list(counts), add_noise):
        yield


def _first_tokens(forward: Callable[[Tensor], Tensor], count: int, x: Tensor) -> Tensor:
    return pad(forward(x[:, :count].contiguous()), (0, 0, 0, x.shape[1] - count))


def skip_unread(model: nn.Module, counts: dict[str, int]) -> None:
    """Make the layers return zeros for the other tokens, in place."""
    for name, count in counts.items():
        layer = model.get_submodule(name)
        vars(layer)["forward"] = partial(_first_tokens, layer.forward, count)
