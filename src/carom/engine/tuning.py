"""Making a private copy of the user's model, in the fastest form that agrees with it."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from carom.engine import int8, tokens
from carom.engine.attention import BatchedAttention
from carom.engine.convolution import reads_pixels
from carom.engine.copying import private_copy
from carom.engine.fingerprint import fingerprint
from carom.engine.fusion import fuse
from carom.engine.hardware import HALF, chunk_size, has_onednn, pick_device, resolve_precision
from carom.engine.isolation import seeded
from carom.engine.surrogate import Surrogate
from carom.errors import CaromError
from carom.models.inspect import input_size, networks


class Edit(Protocol):
    """A change to the private copy, made before it is tuned."""

    @property
    def required(self) -> bool: ...

    def __call__(self, model: nn.Module) -> None: ...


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


def _without_autocast(forward: Callable[[Tensor], Tensor], dtype: torch.dtype, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return forward(x.float()).to(dtype)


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
        if precision not in HALF:
            continue
        if reads_pixels(layer) and layer.weight.dtype == torch.float32:
            vars(layer)["forward"] = partial(_without_autocast, layer.forward, dtype)
        elif type(layer) in (nn.Conv2d, nn.Linear) and id(layer.weight) not in first_weights:
            layer.to(dtype)  # Autocast would convert frozen weights again on every call.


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


def _agrees(surrogate: Surrogate, shape: Sequence[int], expected: Sequence[Tensor], limits: Sequence[float]) -> bool:
    """Whether the probe's logits and gradient are within these relative distances of the expected ones."""
    found = _probe(surrogate, shape)
    return all((a - b).norm() <= limit * b.norm() for a, b, limit in zip(found, expected, limits, strict=True))


def _survey(plain: Surrogate, shape: Sequence[int]) -> tuple[Sequence[Tensor], list[str], dict[str, int]]:
    """The probe's results, the linear layers that see many tokens, and how many tokens are read of some of them."""
    with tokens.watching(plain.model) as reached:
        try:
            expected = _probe(plain, shape)
        except Exception:
            plain.pairs = True
            expected = _probe(plain, shape)
    read = tokens.leading(reached) if plain.dtype == torch.float32 else {}
    with suppress(Exception), tokens.spoiling(plain.model, read):
        if read and _agrees(plain, shape, expected, (1e-5, 1e-4)):
            return expected, list(reached), read
    return expected, list(reached), {}


def _fastest(plain: Surrogate, fresh: Callable[[], Surrogate], shape: Sequence[int], precision: str) -> Surrogate:
    plans = list(_plans(plain, precision))
    if not plans:
        return plain
    expected, tokenwise, read = _survey(plain, shape)
    # A classifier's head is not among them: it costs little and decides the logits.
    wide = [name for name in tokenwise if name not in read and int8.suits(plain.model.get_submodule(name))]
    candidate = plain
    for each, rewrite in plans:
        if each == "int8" and not wide:
            continue
        # The model may not suit the plan, for example by calling `view` on an activation.
        with suppress(Exception):
            _tune(candidate, each, rewrite)
            for name in wide if each == "int8" else ():
                int8.round_linear(candidate.model.get_submodule(name))
            if tokenwise and each in HALF and rewrite == "pack":
                candidate.mode = BatchedAttention
            tokens.skip_unread(candidate.model, read)
            # Rounding flips some ReLUs, so gradients agree less closely than logits.
            if _agrees(candidate, shape, expected, (1e-3, 0.05) if each == "full" else (0.15, 0.9)):
                return candidate
        candidate = replace(fresh(), pairs=plain.pairs)
    return candidate
