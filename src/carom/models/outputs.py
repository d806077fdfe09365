"""Turn whatever a classifier returns into one row of logits per image, without changing which class wins."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from carom.errors import CaromError
from carom.models.watching import Call, LastLayers


@dataclass
class Reader:
    """Reads one module's outputs, as the options of its `Model` say.

    `watch` turns false once the module has been seen to return plain logits, to which `LastLayers` adds nothing.
    """

    name: str
    outputs: str
    head: str | int | None
    hides_sigmoid: bool = False
    watch: bool = True
    unbounded: bool = False  # it has returned a score outside [0,1]

    def logits(self, output: Any, count: int, last: LastLayers) -> Tensor:
        """The logits of `count` images."""
        tensors = dict(_tensors(output))
        key = self._named(tensors)
        scores = _checked_rows(tensors[key], count) if key is not None else self._among(tensors, count, last)
        if self.outputs == "logits":
            self.watch = key is None
            return scores
        squash = last.squash if last.squash and last.squash.result.numel() == scores.numel() else None
        if self.outputs == "probabilities":
            return _before(squash, scores)
        if self.unbounded and not self.watch and scores.shape[1] == 1:  # its head was replaced, so start again
            self.watch = True
            self.unbounded = False
        if self.watch and count:
            self.unbounded = self.unbounded or not ((scores >= 0) & (scores <= 1)).all()
            if last.linear and _same(last.linear.result, scores):
                squash = None
            else:
                self._refuse_two_readings(scores, squash)
            self.watch = key is None or squash is not None or scores.shape[1] == 1 or not self.unbounded
        if scores.shape[1] == 1:
            return _before(squash, scores) if squash else scores
        return torch.where(_is_distribution(scores), _before(squash, scores), scores)

    def _named(self, tensors: Mapping[str, Tensor]) -> str | None:
        """The key of the scores, if the user or the module says which they are."""
        if self.head is not None:
            if str(self.head) not in tensors:
                raise CaromError(f"{self.name} has no output {self.head}. It returns {_listed(tensors)}.")
            return str(self.head)
        if not tensors:
            raise CaromError(f"{self.name} returned no float tensor. Return the logits, with one row per image.")
        if len(tensors) == 1:
            return next(iter(tensors))
        return "logits" if "logits" in tensors else None

    def _among(self, tensors: Mapping[str, Tensor], count: int, last: LastLayers) -> Tensor:
        """The one output that is left after those that were seen not to be the final scores."""
        rows = [_rows(tensor, count) for tensor in tensors.values() if tensor.ndim or count == 1]
        left = [each for each in rows if each is not None]
        if last.linear and any(each.numel() == last.linear.result.numel() for each in left):
            left = [each for each in left if not _same(each, last.linear.given)]  # features
        if last.squash and any(_same(each, last.squash.result) for each in left):
            left = [each for each in left if not _same(each, last.squash.given)]  # recovered from the probabilities
        results = [call.result for call in (last.linear, last.squash) if call]
        final = [any(_same(each, result) for result in results) for each in left]
        if any(final):  # single numbers beside them, such as a confidence or a loss
            left = [each for each, is_final in zip(left, final, strict=True) if is_final or each.shape[1] > 1]
        if left and all(each is left[0] or _same(each, left[0]) for each in left):
            return left[0]
        raise CaromError(
            f"{self.name} returns several outputs: {_listed(tensors)}. Say which holds the class scores, as in "
            f"{_option(f'head={next(iter(tensors))}')}."
        )

    def _refuse_two_readings(self, scores: Tensor, squash: Call | None) -> None:
        if scores.shape[1] == 1:
            # The tolerance is for a clamp that keeps a probability away from 0 and 1.
            if _same(scores, squash.result, tolerance=0.01) if squash else self.unbounded:
                return
            raise one_unknown_number(self.name)
        may_be_sigmoids = squash.name != "softmax" if squash else self.hides_sigmoid
        if may_be_sigmoids and not self.unbounded and not _is_distribution(scores).all():
            raise CaromError(
                f"{self.name} gives scores in [0,1] that do not sum to 1, as a multi-label model does. carom measures "
                "one label per image. Return the column of one label, or, if the largest score is the prediction, "
                f"write {_option('outputs=probabilities')}. If they are logits after all, write outputs=logits."
            )


def one_unknown_number(name: str) -> CaromError:
    """Read as a logit, a probability would put every image in class 1, and its value cannot tell which it is."""
    return CaromError(
        f"{name} gives one number per image, which could be a logit or a probability. "
        f"Say which: {_option('outputs=probabilities')}, or outputs=logits."
    )


def _option(setting: str) -> str:
    key, _, value = setting.partition("=")
    return f"MODEL({setting}) or carom.Model(module, {key}={value if value.isdigit() else repr(value)})"


def _listed(tensors: Mapping[str, Tensor]) -> str:
    return ", ".join(f"{key} of shape {tuple(tensor.shape)}" for key, tensor in list(tensors.items())[:8])


def _tensors(output: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each float tensor, under its index or key. Those of nested outputs are joined by dots."""
    if output is None:
        return
    if isinstance(output, Tensor):
        if output.is_floating_point():
            yield path or "0", output
        return
    if hasattr(output, "_asdict"):
        output = output._asdict()
    elif isinstance(output, tuple | list):
        output = dict(enumerate(output))
    elif not isinstance(output, Mapping):
        has_fields = is_dataclass(output) or isinstance(output, SimpleNamespace)
        output = vars(output) if has_fields else {"logits": getattr(output, "logits", None)}
    for key, item in output.items():
        yield from _tensors(item, f"{path}.{key}" if path else str(key))


def _rows(tensor: Tensor, count: int) -> Tensor | None:
    """The tensor as (count, classes), if it is that but for sides of length 1."""
    if tensor.ndim < 2 and (count == 1 or tensor.numel() == count):  # the model called squeeze()
        return tensor.reshape(count, 1 if count != 1 else -1)
    if tensor.ndim >= 2 and len(tensor) == count and tensor.shape[2:].numel() == 1:
        return tensor.flatten(1)
    return None


def _checked_rows(tensor: Tensor, count: int) -> Tensor:
    if (rows := _rows(tensor, count)) is None:
        raise CaromError(
            f"The model returned shape {tuple(tensor.shape)} for a batch of {count} images. "
            "carom needs an image classifier, which returns one row of logits per image."
        )
    return rows


def _same(one: Tensor, other: Tensor, tolerance: float = 0) -> bool:
    if one.numel() != other.numel():
        return False
    if one.is_quantized:
        one = one.dequantize()
    return torch.allclose(one.flatten(), other.flatten().to(one), rtol=0, atol=tolerance, equal_nan=True)


def _is_distribution(scores: Tensor) -> Tensor:
    """A column that says which rows are probabilities. It stays on the device, so nothing waits for it."""
    rounding = max(1e-5, 2 * torch.finfo(scores.dtype).eps)
    return (scores.amin(1, keepdim=True) >= 0) & ((scores.sum(1, keepdim=True) - 1).abs() < rounding)


def _before(squash: Call | None, probabilities: Tensor) -> Tensor:
    """Logits for these probabilities: the input of `squash` in the rows that it gave, and logarithms in the others.

    Logarithms alone would not do. A confident model's probabilities round to 0 and 1, and the gradient is lost.
    """
    tiny = torch.finfo(probabilities.dtype).tiny
    logs = probabilities.clamp_min(tiny).log()
    if probabilities.shape[1] == 1:  # the probability of class 1
        logs = logs - (1 - probabilities).clamp_min(tiny).log()
        if squash and squash.name == "exp":  # its input is no logit
            return logs
    if squash is None:
        return logs
    logits = squash.given.reshape_as(probabilities).to(logs)
    untouched = (squash.result.reshape_as(probabilities).to(logs) == probabilities).all(1)
    same_class = logits.argmax(1) == probabilities.argmax(1)
    return torch.where((untouched & same_class)[:, None], logits, logs)
