"""A model in the form that the engine runs it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from carom.engine.hardware import HALF
from carom.errors import CaromError

_FP16_GAIN = 256  # Lifts the early layers' gradients out of fp16's subnormal range.
_INT8_GAIN = 2**30  # Rounding to int8 adds 1e-8 to the range of each row.
_NO_GRADIENT = (
    "The surrogate is not differentiable: no gradient leads from its logits to the images. Remove any no_grad, "
    "detach or NumPy step from it, or use it as a victim."
)


@dataclass
class Surrogate:
    model: nn.Module
    device: torch.device
    dtype: torch.dtype | None
    """The model's own, if it has weights."""
    chunk: int
    precision: str = "full"
    channels_last: bool = False
    graphs: Sequence[nn.Module] = ()
    """The fused graphs that run in place of the model's own layers."""
    mode: Callable[[], AbstractContextManager[object]] = nullcontext
    """What the forward pass runs under."""
    pairs: bool = False
    """Whether the model fails on a batch of one, as it does after a careless `squeeze`."""

    def working_dtype(self, images: torch.dtype) -> torch.dtype:
        """The dtype of the perturbation and the momentum: at least fp32."""
        wide = torch.float64 in (images, self.dtype) and self.device.type != "mps"
        return torch.float64 if wide else torch.float32

    def run(self, images: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The logits, and a function that carries a gradient at them back to the images."""
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        inputs = images.detach().requires_grad_()
        with torch.autocast(self.device.type, HALF.get(self.precision), enabled=self.precision in HALF), self.mode():
            batch = inputs.expand(2, -1, -1, -1) if self.pairs and len(inputs) == 1 else inputs
            try:
                # A copy, as some models work in place.
                logits = self.model(batch.clone(memory_format=layout))[: len(inputs)]
            except RuntimeError as error:
                if "numpy()" not in str(error):
                    raise
                raise CaromError(_NO_GRADIENT) from error

        def pull_back(slope: Tensor) -> Tensor:
            gain = _FP16_GAIN if logits.dtype == torch.float16 else _INT8_GAIN if self.precision == "int8" else 1
            gradient = None
            if logits.requires_grad:
                (gradient,) = torch.autograd.grad(logits, inputs, (slope * gain).to(logits.dtype), allow_unused=True)
            if gradient is None:
                raise CaromError(_NO_GRADIENT)
            return gradient if gain == 1 else gradient / gain

        return logits, pull_back
