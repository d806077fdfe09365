"""A private, tuned copy of the user's model."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from carom.engine import int8
from carom.engine.copying import private_copy
from carom.engine.fingerprint import fingerprint
from carom.engine.fusion import fuse
from carom.engine.hardware import HALF, chunk_size, has_onednn, pick_device, resolve_precision
from carom.engine.isolation import seeded
from carom.errors import CaromError
from carom.models.inspect import input_size, networks

_FP16_GAIN = 256  # Lifts the early layers' gradients out of fp16's subnormal range.
_INT8_GAIN = 2**30  # Rounding to int8 adds 1e-8 to the range of each row.
_NO_GRADIENT = (
    "The surrogate is not differentiable: no gradient leads from its logits to the images. Remove any no_grad, "
    "detach or NumPy step from it, or use it as a victim."
)


class Edit(Protocol):
    """A change to the private copy, made before it is tuned."""

    @property
    def required(self) -> bool: ...

    def __call__(self, model: nn.Module) -> None: ...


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
        with torch.autocast(self.device.type, HALF.get(self.precision), enabled=self.precision in HALF):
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


_TUNED: WeakKeyDictionary[nn.Module, tuple[object, Surrogate]] = WeakKeyDictionary()


def _weight(model: nn.Module) -> Tensor | None:
    return next((tensor for tensor in model.parameters() if tensor.is_floating_point()), None)


def device_for(model: nn.Module, images: Tensor, device: str | torch.device | None) -> torch.device:
    """The device asked for, else the accelerator that the model or the images are on, else the best one here."""
    weight = _weight(model)
    in_use = [
        tensor.device for tensor in (weight, images) if isinstance(tensor, Tensor) and tensor.device.type != "cpu"
    ]
    picked = pick_device(device or next(iter(in_use), None))
    beyond_mps = device is None and picked.type == "mps" and weight is not None and weight.dtype == torch.float64
    return torch.device("cpu") if beyond_mps else picked


def prepare(
    model: nn.Module, shape: Sequence[int], precision: str, device: torch.device, edits: Sequence[Edit] = ()
) -> Surrogate:
    """The fastest form of `model` that agrees with it on images of this shape. It is kept until the model changes."""
    weight = _weight(model)
    dtype = None if weight is None else weight.dtype
    resolved = resolve_precision(precision, device)
    if dtype == torch.float64 and precision == "auto":
        resolved = "full"
    if resolved == "int8" and not any(map(int8.suits, model.modules())):
        raise CaromError("int8 speeds up only wide fp32 nn.Linear layers, and the surrogate has none. Use auto.")
    pixels = max(math.prod(shape[1:]), math.prod(input_size(model) or (1,)))
    chunk = chunk_size(device, pixels)
    owner, key = networks(model)[0], (tuple(shape), resolved, device, chunk, tuple(edits), fingerprint(model))
    if owner in _TUNED and _TUNED[owner][0] == key:
        return _TUNED[owner][1]
    _TUNED.pop(owner, None)

    def fresh() -> Surrogate:
        private = private_copy(model, device)
        for edit in edits:
            edit(private)
        return Surrogate(private, device, dtype, chunk)

    try:
        plain = fresh()
    except (CaromError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # It holds a lock, a session or the like. Input gradients leave it unchanged.
        problem = f"The surrogate cannot be copied ({error})"
        if edit := next((edit for edit in edits if edit.required), None):
            raise CaromError(f"{problem}, and {edit} needs a copy.") from error
        home = torch.device("cpu") if weight is None else weight.device
        if edits or home != device or resolved != "full":
            warnings.warn(
                f"{problem}, so it runs on {home} in full precision, with its own backward pass.", stacklevel=2
            )
        return Surrogate(model, home, dtype, chunk_size(home, pixels))
    _TUNED[owner] = key, _fastest(plain, fresh, shape, resolved)
    return _TUNED[owner][1]


def _plans(plain: Surrogate, precision: str) -> Iterator[tuple[str, str]]:
    """Precisions and rewrites to try, the fastest first."""
    rewrites = ["none"]
    if plain.dtype == torch.float32 and any(type(layer) is nn.Conv2d for layer in plain.model.modules()):
        rewrites = ["pack"] * has_onednn(plain.device) + ["fold", "none"]
    for each in dict.fromkeys((precision, "full")):
        yield from ((each, rewrite) for rewrite in rewrites if (each, rewrite) != ("full", "none"))


def _tune(surrogate: Surrogate, precision: str, rewrite: str) -> None:
    model, dtype = surrogate.model, HALF.get(precision, torch.float32)
    surrogate.precision, surrogate.channels_last = precision, rewrite != "none"
    if rewrite != "none":
        surrogate.graphs = fuse(model, dtype if rewrite == "pack" else None)
    # A network gets its input in the dtype of its first weight, and pixels must not be rounded before normalising.
    first_weights = {id(_weight(network)) for network in networks(model)}
    for layer in nn.ModuleList([model, *surrogate.graphs]).modules():
        if type(layer) is nn.Conv2d and rewrite == "fold":
            layer.to(memory_format=torch.channels_last)
        # Autocast would convert frozen weights again on every call.
        if type(layer) in (nn.Conv2d, nn.Linear) and precision in HALF and id(layer.weight) not in first_weights:
            layer.to(dtype)
        if precision == "int8" and int8.suits(layer):
            int8.round_linear(layer)


def _probe(surrogate: Surrogate, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The logits and a gradient for one fixed image, which is smooth like a photograph."""
    with seeded(surrogate.device, 0):
        coarse = nn.functional.interpolate(torch.rand(1, shape[0], 8, 8), tuple(shape[1:]), mode="bilinear")
        image = (0.9 * coarse + 0.1 * torch.rand_like(coarse)).to(
            surrogate.device, surrogate.working_dtype(coarse.dtype)
        )
        logits, pull_back = surrogate.run(image)
        slope = torch.linspace(-1, 1, logits.shape[1], device=logits.device).pow(9)[None]
        return logits.detach().float(), pull_back(slope).float()


def _fastest(plain: Surrogate, fresh: Callable[[], Surrogate], shape: Sequence[int], precision: str) -> Surrogate:
    plans = list(_plans(plain, precision))
    if not plans:
        return plain
    try:
        expected = _probe(plain, shape)
    except Exception:
        plain.pairs = True
        expected = _probe(plain, shape)
    candidate = plain
    for plan in plans:
        # Rounding flips some ReLUs, so gradients agree less closely than logits.
        tolerances = (1e-3, 0.05) if plan[0] == "full" else (0.15, 0.9)
        try:
            _tune(candidate, *plan)
            found = _probe(candidate, shape)
            if all((a - b).norm() <= limit * b.norm() for a, b, limit in zip(found, expected, tolerances, strict=True)):
                return candidate
        except Exception:  # The model does not suit this plan, for example by calling `view` on an activation.
            pass
        candidate = replace(fresh(), pairs=plain.pairs)
    return candidate
