"""Turn whatever a classifier returns into one row of logits per image."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from carom.errors import CaromError

_SQUASHES = {"softmax", "_softmax", "sigmoid", "expit"}
_COPIES = {"to", "_to_copy", "float", "double", "type_as", "clone", "contiguous"}


class Ending(TorchFunctionMode):
    """Remembers a model's last linear layer, and its last softmax or sigmoid so that it can be read just before that.

    The log of the probabilities would not do: on a confident model they round to 0 and 1, and the gradient is lost.
    """

    before: Tensor | None = None
    after: Tensor | None = None
    head: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0].removeprefix("special_")
        if name in _COPIES and args and args[0] is self.after:
            self.after = result
        elif name in _SQUASHES:
            self.before, self.after = args[0] if args else kwargs.get("input", kwargs.get("self")), result
        elif name == "exp":  # Perhaps a sigmoid written out, which cannot be undone.
            self.before, self.after = None, result
        elif name == "linear" and args:
            self.head = args[0], result
        return result

    def without_features(self, output: Any) -> Any:
        """Of (features, scores), the scores. Any other output stays as it is."""
        if not (self.head and isinstance(output, tuple | list) and len(output) > 1 and isinstance(output[0], Tensor)):
            return output
        features, scores = self.head
        if output[0].numel() != features.numel() or features.shape == scores.shape:
            return output
        fits = (item for item in output[1:] if isinstance(item, Tensor) and item.numel() == scores.numel())
        return next(fits, output) if output[0].data_ptr() == features.data_ptr() else output

    def undo(self, scores: Tensor) -> Tensor:
        """The input of the last squash if `scores` is its output, perhaps reshaped. Otherwise `scores`."""
        if self.before is None or self.after is None or self.after.numel() != scores.numel():
            return scores
        return self.before.reshape(scores.shape) if self.after.data_ptr() == scores.data_ptr() else scores


def unwrap(output: Any, count: int) -> Tensor:
    """Find the (count, classes) scores in a tensor, a tuple, a dict or an object with `.logits`."""
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping) and ("logits" in output or len(output) == 1):
        output = output.get("logits", *list(output.values())[:1])
    if isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor) or not output.is_floating_point():
        found = f"a {output.dtype} tensor" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise CaromError(f"The model returned {found}. Return the logits: a float tensor with one row per image.")
    if output.ndim == 2 and len(output) == count:
        return output
    if output.ndim < 2 and (count == 1 or output.numel() == count):  # the model called squeeze()
        return output.reshape(count, 1 if count != 1 else -1)
    if output.ndim > 2 and len(output) == count and output.shape[2:].numel() == 1:
        return output.flatten(1)
    raise CaromError(
        f"The model returned shape {tuple(output.shape)} for {count} images. "
        "carom needs an image classifier, which returns one row of logits per image."
    )


def from_probabilities(scores: Tensor) -> Tensor:
    """Logits that give these probabilities. A single column is the probability of class 1."""
    tiny = torch.finfo(scores.dtype).tiny
    logs = scores.clamp_min(tiny).log()
    return logs - (1 - scores).clamp_min(tiny).log() if scores.shape[1] == 1 else logs


def from_either(scores: Tensor) -> Tensor:
    """Take the log of rows that are distributions. The choice is made on the device, so nothing waits for it."""
    if scores.shape[1] == 1:
        return scores
    rounding = max(1e-5, 2 * torch.finfo(scores.dtype).eps)
    distribution = (scores.amin(1, keepdim=True) >= 0) & ((scores.sum(1, keepdim=True) - 1).abs() < rounding)
    return torch.where(distribution, from_probabilities(scores), scores)


def one_unknown_number(name: str) -> CaromError:
    """Read as a logit, a probability would put every image in class 1, and its value cannot tell which it is."""
    return CaromError(
        f"{name} gives one number per image, and carom cannot see whether it went through a sigmoid. "
        f"Write {name}(outputs=logits) or {name}(outputs=probabilities)."
    )
