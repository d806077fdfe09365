"""Gradients through steps that hide them: BPDA (Athalye et al. 2018) for a model whose source carom has not seen.

The model runs as written, and only the way back changes. What results is a suggestion for the attack to try. No
verdict rests on it.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from carom.models.model import resize
from carom.tensors import straight_through

Through = Literal["steps", "detach", "preprocessing", "vote"]
"""How far to go. Each kind includes `steps`.

- steps: rounding has the slope 1, a saturated S-curve is widened, and a fast ripple is flat. Where the graph is cut,
  as by NumPy or a comparison, the next layer is joined to the last tensor of its input's size.
- detach: `detach` and `no_grad` are ignored. That would undo a straight-through step that the model has of its own.
- preprocessing: all that lies before the first layer counts as the identity.
- vote: the answer is the mean of the layer outputs that look like logits, whatever the model makes of them.
"""

_STAIRS = {"round", "floor", "ceil", "trunc", "fix"}
_FLOOR_DIVISIONS = {"floor_divide", "__floordiv__"}
_SAW_TEETH = {"remainder", "__mod__", "fmod", "frac"}
_WAVES = {"sin", "cos"}
_SIGNS = {"sign", "sgn"}
_S_CURVES = {"sigmoid", "expit", "tanh", "erf", "atan", "arctan", "softsign", "hardsigmoid"}
_CLAMPS = {"clamp", "clip", "hardtanh"}
_EXITS = {"numpy", "__array__", "__dlpack__"}
_LAYERS = {"linear", "conv1d", "conv2d", "conv_transpose2d", "convolution", "matmul", "__matmul__", "mm"}
_SATURATED = 3.0  # An S-curve's mean input, in half-widths, beyond which most of its slope is gone.

Arguments = tuple[Any, ...]


def with_slope(value: Tensor, source: Tensor, slope: Tensor | float = 1.0) -> Tensor:
    """`value`, differentiated as if it were slope·source."""
    return straight_through((slope * source).to(value.dtype), value)


def unmasked(forward: Callable[[Tensor], Tensor], images: Tensor, through: Through, cut: bool) -> Tensor:
    """`forward(images)`, with a gradient that leads back to the images. `cut` says that the model's own does not."""
    with _Unmasking(images, through == "detach" or cut, through == "preprocessing") as mode:
        logits = forward(images)
    voters = [output for output in mode.layer_outputs if output.shape == logits.shape]
    if through == "vote" and voters:
        logits = torch.stack(voters).mean(0)
    # Where nothing leads back, the gradient is zero.
    return mode.joined(logits) + 0 * images.flatten(1)[:, :1]


def preprocessed(forward: Callable[[Tensor], Tensor], images: Tensor) -> Tensor | None:
    """What the model's first layer is shown, if that has one value for each of the images'. The rest is not run."""
    try:
        with torch.no_grad(), _UntilFirstLayer():
            forward(images)
    except _FirstLayer as reached:
        if reached.shown.shape in (images.shape, images.flatten(1).shape):
            return reached.shown.reshape(images.shape).to(images.dtype)
    return None


def _name(func: Callable[..., Any]) -> str:
    return getattr(func, "__name__", "").partition(".")[0].removeprefix("special_")


def _typical(values: Tensor) -> Tensor:
    """The mean size along the last axis, which is never the batch's."""
    return values.abs().mean(-1, keepdim=True) if values.ndim > 1 else values.abs()


def _widened(offset: Tensor) -> Tensor:
    """The slope of an S-curve that is stretched to span these offsets from its middle."""
    width = _typical(offset).clamp_min(1e-6)
    return 1 / (1 + (offset / width).square()) / width.clamp_min(1)


def _clamp_offset(name: str, args: Arguments, kwargs: dict[str, Any]) -> Tensor | None:
    """The distance from the middle of a two-sided clamp, in half-widths."""
    keys = ("min_val", "max_val") if name == "hardtanh" else ("min", "max")
    given = dict(zip(keys, args[1:], strict=False)) | kwargs
    low, high = (given.get(key) for key in keys)
    if not (isinstance(low, int | float) and isinstance(high, int | float) and 0 < high - low < math.inf):
        return None
    return (2 * args[0].detach() - low - high) / (high - low)


def _stand_in(name: str, args: Arguments, kwargs: dict[str, Any]) -> tuple[Tensor | float, Tensor | None] | None:
    """A slope for an elementwise step, and where to use it if not everywhere. None if the step's own will do."""
    x = args[0].detach()
    if name in _STAIRS:
        return 1.0, None
    if name in _FLOOR_DIVISIONS or (name in ("div", "divide") and kwargs.get("rounding_mode")):
        return 1 / (args[1] if len(args) > 1 else kwargs["other"]), None
    if name in _SAW_TEETH:
        return 0.0, None
    if name in _WAVES:
        return 0.0, _typical(x) > math.pi
    if name in _SIGNS:
        return _widened(x), None
    if name in _S_CURVES:
        return _widened(x), _typical(x) > _SATURATED
    offset = _clamp_offset(name, args, kwargs) if name in _CLAMPS else None
    return None if offset is None else (_widened(offset), _typical(offset) > _SATURATED)


def _is_layer(name: str, args: Arguments, kwargs: dict[str, Any]) -> bool:
    """Whether the call applies a learned matrix or kernel to its first argument. A fixed filter is not a layer."""
    others = (*args[1:], *kwargs.values())
    has_weights = any(isinstance(each, nn.Parameter) and each.ndim > 1 for each in others)
    return name in _LAYERS and has_weights and not isinstance(args[0], nn.Parameter)


class _FirstLayer(Exception):
    def __init__(self, shown: Tensor) -> None:
        self.shown = shown


class _UntilFirstLayer(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and _is_layer(_name(func), args, kwargs or {}):
            raise _FirstLayer(args[0])
        return func(*args, **(kwargs or {}))


class _Unmasking(TorchFunctionMode):
    def __init__(self, images: Tensor, ignores_detach: bool, skips_preprocessing: bool) -> None:
        super().__init__()
        self.layer_outputs: list[Tensor] = []
        """Those with one vector for each image."""
        self._images = images
        self._ignores_detach = ignores_detach
        self._skips_preprocessing = skips_preprocessing
        self._first_input: torch.Size | None = None
        self._earliest = {images.shape: images}
        self._latest = {images.shape: images}
        """By shape, tensors that are still in the graph. The newest is last."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name(func)
        if self._ignores_detach and not torch.is_grad_enabled() and name != "_set_grad_enabled":
            with torch.inference_mode(False), torch.enable_grad():
                result = self._call(func, name, args, kwargs or {})
        else:
            result = self._call(func, name, args, kwargs or {})
        if isinstance(result, Tensor) and result.grad_fn is not None:
            self._earliest.setdefault(result.shape, result)
            self._latest.pop(result.shape, None)
            self._latest[result.shape] = result
        return result

    def _call(self, func: Callable[..., Any], name: str, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if not args or not isinstance(args[0], Tensor):
            return func(*args, **kwargs)
        x, *others = args
        if _is_layer(name, args, kwargs):
            result = func(self._layer_input(x), *others, **kwargs)
            if isinstance(result, Tensor) and result.ndim >= 2 and result.shape[2:].numel() == 1:
                self.layer_outputs.append(result.flatten(1))
            return result
        if not x.requires_grad:
            return func(*args, **kwargs)
        if name in _EXITS:
            return func(x.detach(), *others, **kwargs)
        if self._ignores_detach and (name == "detach" or func == Tensor.data.__get__):  # type: ignore[attr-defined]
            return x

        in_place = (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace", False)
        stand_in = _stand_in(name.removesuffix("_") if in_place else name, args, kwargs)
        if stand_in is None:
            return func(*args, **kwargs)
        slope, where = stand_in
        own = func(x.clone(), *others, **kwargs)
        result = with_slope(own, x, slope)
        if where is not None:
            result = torch.where(where, result, own)
        return x.copy_(result) if in_place else result

    def _layer_input(self, x: Tensor) -> Tensor:
        is_first = self._first_input is None
        if is_first:
            self._first_input = x.shape
        # An ensemble has a first layer in each member, and a classifier behind a purifier has one of its own.
        is_entry = is_first or (x.ndim == 4 and x.shape == self._first_input)
        if is_entry and self._skips_preprocessing:
            source = self._images_like(x)
            return x if source is None else with_slope(x, source)
        x = self.joined(x)
        source = self._images_like(x) if is_entry and not x.requires_grad else None
        return x if source is None else with_slope(x, source)

    def joined(self, x: Tensor) -> Tensor:
        """If x is cut off from the graph, x with the gradient of the last tensor that it could have been made from."""
        if x.requires_grad:
            return x
        as_large = (each for each in reversed(self._latest.values()) if each.numel() == x.numel())
        source = self._latest.get(x.shape, next(as_large, None))
        return x if source is None else with_slope(x, source.reshape(x.shape))

    def _images_like(self, x: Tensor) -> Tensor | None:
        """The images in the shape of a first layer's input."""
        images = self._images
        if x.shape == images.flatten(1).shape:
            return images.flatten(1)
        if x.shape in self._earliest:
            return self._earliest[x.shape]
        if x.ndim != 4 or len(x) != len(images):
            return None
        resized = resize(images, (x.shape[2], x.shape[3]))
        return resized if resized.shape == x.shape else resized.mean(1, keepdim=True).expand_as(x)
