"""Attention as two batched matrix products, for half precision on a CPU.

torch's fused kernel there works head by head, and converts between dtypes at each stage. In bf16 it takes over twice
the instructions for a ViT's heads, and six times for Swin's small windows.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

_MOST_KEYS = 1024  # The weights are kept for the backward pass, and grow with the square.


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    unusual = dropout_p or is_causal or enable_gqa or not (attn_mask is None or attn_mask.is_floating_point())
    if unusual or key.shape[-2] > _MOST_KEYS:
        return None
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)).contiguous() @ key.contiguous().mT
    return (scores if attn_mask is None else scores.add_(attn_mask)).softmax(-1) @ value.contiguous()


class BatchedAttention(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _attend(*args, **(kwargs or {})) if func is scaled_dot_product_attention else None
        return func(*args, **(kwargs or {})) if result is None else result
