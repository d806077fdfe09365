"""A classifier together with the preprocessing that it needs."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from carom.errors import CaromError
from carom.models.normalisation import NEUTRAL, OwnNormalisation, Statistic, as_normalisation
from carom.models.outputs import Reader
from carom.models.watching import LastLayers

Size = tuple[int, int]
Outputs = Literal["auto", "logits", "probabilities"]

MAX_SIDE = 4096
MAX_BATCH = 4096
_LUMA = (0.299, 0.587, 0.114)
# Kept apart from each Model, which a call must not change. A copy may be edited, so it starts afresh.
_READERS: WeakKeyDictionary[nn.Module, Reader] = WeakKeyDictionary()


class Model(nn.Module):
    """Takes NCHW images in [0,1], resizes and normalises them for `module`, and returns logits.

    `mean` and `std` are one number or one per channel, on the [0,1] scale. `size` is a side or (height, width).
    With `channels` set to 1 or 3, colour and grayscale images are converted as needed.
    `bgr` gives the module blue, green and red, and `mean` and `std` are then in that order too.
    `outputs="auto"` recognises a final softmax or sigmoid. One logit becomes two classes.
    `head` is the index or key of the class scores, for a module with several outputs.
    `background` drops the first of 1001 outputs, as TensorFlow's ImageNet models need. Naming it "background" does too.
    With `batch`, the module always gets that many images at once: 1 shows it each image alone.
    `origin` says which published weights these are, such as `timm/resnet18.a1_in1k`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        module: nn.Module,
        mean: Statistic | None = None,
        std: Statistic | None = None,
        size: int | Sequence[int] | None = None,
        *,
        name: str | None = None,
        class_names: Sequence[str] | None = None,
        synsets: Sequence[str] | None = None,
        channels: int | None = None,
        bgr: bool = False,
        outputs: Outputs = "auto",
        head: str | int | None = None,
        background: bool | None = None,
        batch: int | None = None,
        origin: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise CaromError(
                f"A model is a torch.nn.Module, not a {type(module).__name__}. For a name, use load_model."
            )
        if outputs not in ("auto", "logits", "probabilities"):
            raise CaromError(f"outputs is {outputs!r}. Use auto, logits or probabilities.")
        check_batch(batch)
        self.module = module
        self.origin = origin
        self.training = getattr(module, "training", False)  # A frozen TorchScript module has no mode.
        self.name = name or type(module).__name__
        self.size = as_size(size)
        self.bgr = bgr
        self.outputs = outputs
        self.head = head
        if background is None and class_names and len(class_names) == 1001 and class_names[0].lower() == "background":
            background = True
        self.background = background
        self.batch = batch
        self.class_names = self._per_class(class_names)
        self.synsets = self._per_class(synsets)
        self.normalisation = as_normalisation(mean, std)
        per_channel = max(map(len, self.normalisation))
        if channels and per_channel not in (1, channels):
            raise CaromError(f"{self.name} takes {channels} channel(s), but mean and std have {per_channel} values.")
        self.channels = channels or (per_channel if per_channel > 1 else None)
        if bgr and self.channels not in (None, 3):
            raise CaromError(f"{self.name} takes {self.channels} channel(s), but bgr is for 3. Leave it out.")
        device = next((parameter.device for parameter in module.parameters()), None)
        for key, values in zip(("mean", "std"), self.normalisation, strict=True):
            self.register_buffer(key, torch.tensor(values, device=device).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        inputs = self.preprocess(images)
        logits = self._logits(inputs) if self.batch in (None, len(inputs)) else self._in_batches(inputs)
        if logits.shape[1] == 1:
            return torch.cat([-logits, logits], dim=1) / 2
        return logits[:, 1:] if logits.shape[1] == 1001 and self.background else logits

    def preprocess(self, images: Tensor) -> Tensor:
        """What the module sees: converted, resized and normalised in the images' dtype, then cast to the module's."""
        if images.ndim != 4 or not images.is_floating_point():
            raise CaromError(
                f"Images must be a float NCHW tensor in [0,1], not {images.dtype} of shape {tuple(images.shape)}."
            )
        images = resize(self._with_channels(images), self.size)
        if self.bgr:
            images = images.flip(1)
        if self.normalisation == NEUTRAL:
            images = images.clone()  # the module may edit its input in place
        else:
            if images.dtype == self.mean.dtype == torch.float32:
                mean, std = self.mean.to(images.device), self.std.to(images.device)
            else:  # the buffers were rounded to another dtype
                mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in self.normalisation)
            images = (images - mean) / std
        weight = next((parameter for parameter in self.module.parameters() if parameter.is_floating_point()), images)
        if torch.is_autocast_enabled(images.device.type):  # each layer rounds for itself, as late as it can
            return images.to(torch.promote_types(weight.dtype, torch.float32))
        return images.to(weight.dtype)

    def _with_channels(self, images: Tensor) -> Tensor:
        match images.shape[1], 3 if self.bgr else self.channels:
            case 1, 3:
                return images.expand(-1, 3, -1, -1)
            case 3, 1:
                red, green, blue = images.split(1, dim=1)
                return _LUMA[0] * red + _LUMA[1] * green + _LUMA[2] * blue
            case given, wanted if wanted not in (None, given):
                raise CaromError(
                    f"{self.name} takes {wanted} channel(s), but the images have shape {tuple(images.shape)}. "
                    "Put the channels second: (images, channels, height, width)."
                )
        return images

    def _logits(self, inputs: Tensor) -> Tensor:
        last = LastLayers()
        if torch.compiler.is_compiling():  # a graph cannot depend on values
            reader = Reader(self.name, self.outputs, self.head, watch=False)
            return reader.logits(self.module(inputs), len(inputs), last)
        reader = _READERS.get(self) or Reader(self.name, self.outputs, self.head, _hides_sigmoid(self.module))
        if not reader.watch:
            return reader.logits(self.module(inputs), len(inputs), last)

        own = OwnNormalisation(inputs) if self not in _READERS and self.normalisation != NEUTRAL else None
        is_compiled = hasattr(self.module, "_orig_mod")
        eagerly = torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()
        with eagerly, own or nullcontext(), last:
            output = self.module(inputs)
        if own and own.found():
            raise CaromError(
                f"{self.name} already normalises its input, with a Normalize layer or in its own code, so mean and "
                "std would do it twice. Leave them out."
            )
        if own is None or own.has_contrast:  # blank images show nothing, so the next call looks again
            _READERS[self] = reader
        return reader.logits(output, len(inputs), last)

    def _in_batches(self, inputs: Tensor) -> Tensor:
        assert self.batch
        blanks = inputs.new_zeros(-len(inputs) % self.batch if len(inputs) else self.batch, *inputs.shape[1:])
        batches = torch.cat([inputs, blanks]).split(self.batch)
        return torch.cat([self._logits(batch) for batch in batches])[: len(inputs)]

    def _per_class(self, words: Sequence[str] | None) -> list[str] | None:
        if words is None:
            return None
        return list(words)[1:] if len(words) == 1001 and self.background else list(words)


def _hides_sigmoid(module: nn.Module) -> bool:
    """Whether there is a sigmoid where it cannot be watched: in TorchScript, or in an ONNX graph."""
    if isinstance(module, torch.jit.ScriptModule) and hasattr(module, "forward"):
        return "aten::sigmoid" in str(module.inlined_graph)
    return getattr(module, "has_sigmoid", False) or any(map(_hides_sigmoid, module.children()))


def resize(images: Tensor, size: Size | None) -> Tensor:
    """Resize bilinearly with antialiasing, unless the images have that size already."""
    if size is None or images.shape[-2:] == size:
        return images
    shrinks = size[0] < images.shape[-2] or size[1] < images.shape[-1]
    wide = images.to(torch.promote_types(images.dtype, torch.float32))  # the CPU has no 16-bit antialiasing
    return functional.interpolate(wide, size, mode="bilinear", antialias=shrinks).to(images.dtype)


def as_size(size: Any) -> Size | None:
    """Read a side or (height, width)."""
    if size is None:
        return None
    sides = list(size) if isinstance(size, Sequence) else [size]
    if len(sides) not in (1, 2) or not all(side in range(1, MAX_SIDE + 1) for side in sides):
        raise CaromError(f"size is {size!r}. Give a side or [height,width], in whole pixels from 1 to {MAX_SIDE}.")
    return int(sides[0]), int(sides[-1])


def check_batch(batch: int | None) -> None:
    """Refuse what cannot be a number of images."""
    if batch is not None and batch not in range(1, MAX_BATCH + 1):
        raise CaromError(f"batch is {batch!r}. Give the number of images that the model takes, from 1 to {MAX_BATCH}.")
