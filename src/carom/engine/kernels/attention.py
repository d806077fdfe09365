"""Attention as two batched matrix products, for half precision on a CPU.

torch's fused kernel there works head by head, and converts between dtypes at each stage. In bf16 it takes over twice
the instructions for a ViT's heads, and six times for Swin's small windows.
"""

from collections.abc import Callable
from typing import Any

from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from carom.sites.attention import attention_scores

_MOST_KEYS = 1024  # The weights are kept for the backward pass, and grow with the square.


class BatchedAttention(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not scaled_dot_product_attention or len(args) < 2 or args[1].shape[-2] > _MOST_KEYS:
            return func(*args, **kwargs)
        scores, values = attention_scores(*args, **kwargs)
        return scores.softmax(-1) @ values
