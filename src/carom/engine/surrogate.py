"""A model in the form that the engine runs it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx, nn

from carom.engine.hardware import HALF
from carom.engine.isolation import preserved
from carom.engine.reference import Habits, dtype_of, working_dtype
from carom.errors import CaromError
from carom.models.ensemble import Ensemble
from carom.sites.survey import Survey
from carom.sites.taps import Tap

_FP16_LIFT = 256  # Lifts the early layers' gradients out of fp16's subnormal range.
_INT8_LIFT = 2**30  # Rounding to int8 adds 1e-8 to the range of each row.


@dataclass
class Surrogate:
    """It starts as the user's module or a plain copy of it, and tuning passes then change it in place."""

    model: nn.Module
    device: torch.device
    habits: Habits
    chunk: int
    """How many rows go through the model together."""
    precision: str = "full"
    channels_last: bool = False
    graphs: list[fx.GraphModule] = field(default_factory=list)
    """The traced graphs that run in place of the model's own layers."""
    modes: list[Callable[[], AbstractContextManager[object]]] = field(default_factory=list)
    """What the forward pass runs under."""
    survey: Survey | None = None
    """The model's sites, where the attack has a part that works at one."""
    taps: Sequence[Tap] = ()
    """The taps that its parts need."""
    traced_taps: set[Tap] = field(default_factory=set)
    """Those of them that are nodes of `graphs`."""
    lifts: bool = True
    """False if `lift` makes the model's own fp16 overflow."""
    no_gradient: str | None = None
    """Why the model gives no gradient, if it gives none."""
    tuning: tuple[str, ...] = ()
    """The passes that made it."""
    notes: tuple[str, ...] = ()
    """What was tried and dropped, and why."""
    unrewritten: "Surrogate | None" = None
    """A second copy without the rewrites of the backward pass, once a query has needed one."""

    def __post_init__(self) -> None:
        self.dtype = dtype_of(self.model)
        # cuDNN has no backward pass for a recurrent layer in eval mode.
        self._without_cudnn = any(isinstance(layer, nn.RNNBase) for layer in self.model.modules())

    @property
    def lift(self) -> float:
        """By how much to enlarge gradients on their way back, so that a low precision keeps them."""
        if self.precision == "int8":
            return _INT8_LIFT
        return _FP16_LIFT if self.lifts and (self.precision == "fp16" or self.dtype == torch.float16) else 1

    def working_dtype(self, images: torch.dtype) -> torch.dtype:
        return working_dtype(images, self.dtype, self.device)

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Around a forward pass and its backward pass. A model that keeps state starts each one alike."""
        with ExitStack() as stack:
            if self.habits.stateful:
                stack.enter_context(preserved(self.model, self.habits.learns))
            if self._without_cudnn:
                stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                torch.backends.cudnn.enabled = False
            yield

    def forward(self, inputs: Tensor, members: Tensor | None = None) -> Tensor:
        """The logits. `members` weighs an ensemble's members for each row, and all rows skip the same ones."""
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        with ExitStack() as stack:
            if self.precision in HALF:
                stack.enter_context(torch.autocast(self.device.type, HALF[self.precision]))
            for mode in self.modes:
                stack.enter_context(mode())
            # Each model gets a copy, as some work in place.
            if members is None:
                return self.model(inputs.clone(memory_format=layout))
            if not isinstance(self.model, Ensemble):
                raise CaromError("A part weighs an ensemble's members, and the surrogate is not an ensemble.")
            weighted = [
                weights[:, None].to(inputs.device) * member(inputs.clone(memory_format=layout))
                for member, weights in zip(self.model.members, members.T, strict=True)
                if weights[0]
            ]
            return torch.stack(weighted).sum(0)
