"""Attention written out, so that its weights can be seen however a model computes them."""

import math
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_SOFTMAXES = (torch.softmax, Tensor.softmax, functional.softmax)


def attention_scores(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor]:
    """From the arguments of `scaled_dot_product_attention`, the scores before the softmax, and the values."""
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query * factor).contiguous() @ key.contiguous().mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None and attn_mask.is_floating_point():
        scores = scores.add_(attn_mask)
    elif attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    return scores, value.contiguous()


@cache
def _inside_multi_head() -> Callable[..., Any]:
    """nn.MultiheadAttention's function, which would otherwise hand itself whole to a mode and hide its steps."""
    function = functional.multi_head_attention_forward
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)


class Interceptor(TorchFunctionMode):
    """Sees each torch function that a model calls, those in nn.MultiheadAttention too. Subclasses give `call`."""

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.multi_head_attention_forward:
            return self.call(func, args, kwargs or {})
        with self:
            return _inside_multi_head()(*args, **(kwargs or {}))

    def around(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)


def is_attention_softmax(function: Callable[..., Any], args: Any) -> bool:
    """Whether the call weighs tokens. A softmax over classes has only two axes."""
    return function in _SOFTMAXES and bool(args) and args[0].dim() > 2


class AttentionWeights(Interceptor):
    """Passes each attention through `visit(values, point)`: as `scores` before its softmax, and `attention` after."""

    def __init__(self, visit: Callable[[Tensor, str], Tensor]) -> None:
        super().__init__()
        self.visit = visit

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if function is functional.scaled_dot_product_attention:
            scores, values = attention_scores(*args, **kwargs)
            return self.visit(self.visit(scores, "scores").softmax(-1), "attention") @ values
        if is_attention_softmax(function, args):
            return self.visit(function(self.visit(args[0], "scores"), *args[1:], **kwargs), "attention")
        return function(*args, **kwargs)
