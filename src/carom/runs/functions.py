"""Another library's attack, as a function that carom calls on each batch."""

import inspect
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from carom.attacks.identity import code_digest
from carom.attacks.inputs import checked_images
from carom.attacks.rounding import grey_levels, quantise
from carom.distributed import Worker
from carom.engine.copying import private_copy
from carom.engine.hardware import is_out_of_memory
from carom.engine.isolation import isolated, preserved
from carom.engine.reference import Reference
from carom.errors import CaromError, describe
from carom.models.from_factory import FACTORY, import_callable
from carom.runs.job import ImagePair, Job
from carom.runs.regions import Region
from carom.runs.task import Target, Task
from carom.store.folder import RunFolder
from carom.store.schema import AttackInfo, Norm

_log = logging.getLogger(__name__)

_FORM = "craft(model, images, labels, eps, **others)"
_ROUNDING = 1e-4  # of the budget: by this much a float image may pass it, and still be within

# A function may fill a cache or a counter of its own, which is no edit. This leads from its digest after a call to the
# one that it had before.
_BEFORE_CALLS: dict[str, str] = {}


def function_name(function: str | Callable[..., Any]) -> str:
    if isinstance(function, str):
        return function
    if isinstance(function, partial):
        return function_name(function.func)
    return getattr(function, "__name__", type(function).__name__)


@dataclass(frozen=True)
class FunctionAttack:
    """A function with all that it is told besides the batch."""

    name: str
    function: Callable[..., Any]
    eps: float
    norm: Norm
    arguments: Mapping[str, Any]
    code: str  # a digest of the function, as it was before any call

    @classmethod
    def of(
        cls, source: str | Callable[..., Any], eps: float, norm: Norm, own: Mapping[str, Any], shared: Mapping[str, Any]
    ) -> "FunctionAttack":
        """It must take each argument in `own`. Of those `shared` by every attack, it gets the ones that it takes."""
        name = function_name(source)
        if isinstance(source, str) and not FACTORY.fullmatch(source):
            raise CaromError(f"{source!r} names no function. Write file.py:craft or package.module:craft.")
        function = import_callable(source, "returns adversarial images") if isinstance(source, str) else source
        arguments = {"eps": eps} | {key: value for key, value in shared.items() if _takes(function, key)} | dict(own)
        if _names(function, "norm") or (norm != "linf" and _takes(function, "norm")):
            arguments["norm"] = norm
        later = {key: None for key in ("seed", "targets", "mask") if _names(function, key)}
        try:
            inspect.signature(function).bind("model", "images", "labels", **later | arguments)
        except TypeError as error:
            raise CaromError(f"{name} cannot be called as {_FORM}: {error}.") from None
        code = code_digest(function)
        return cls(name, function, eps, norm, arguments, _BEFORE_CALLS.get(code, code))

    def info(self) -> AttackInfo:
        """What a run stores. A function's steps and cost are its own affair, so they are not known beforehand."""
        shown = {key: value for key, value in self.arguments.items() if key != "eps"}
        spelled = ",".join(f"{key}={_spell(value)}" for key, value in sorted(shown.items()))
        recipe = f"{function_name(self.function)}({spelled})"
        code = code_digest(self.code, sorted(self.arguments.items()))
        settings = {"recipe": recipe, "eps": self.eps, "norm": self.norm, "code": code}
        return AttackInfo(name=self.name, recipe=recipe, steps=None, alpha=None, cost=None, settings=settings)

    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor, seed: int, **batch: Tensor | None) -> Any:
        """`batch` has the targets and the mask, or None for each that there is not."""
        offered = {key: value for key, value in batch.items() if value is not None and _takes(self.function, key)}
        asked = {key: value for key, value in {**batch, "seed": seed}.items() if _names(self.function, key)}
        try:
            return self.function(model, images, labels, **offered | asked | dict(self.arguments))
        except (Exception, SystemExit) as error:
            advice = " Give a smaller --batch-size." if isinstance(error, Exception) and is_out_of_memory(error) else ""
            raise CaromError(f"{self.name} failed with {type(error).__name__}: {error}{advice}") from error
        finally:
            _BEFORE_CALLS[code_digest(self.function)] = self.code


def _spell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return str(value) if isinstance(value, str | int | None) else f"<{type(value).__name__}>"


def _names(function: Callable[..., Any], key: str) -> bool:
    return key in inspect.signature(function).parameters


def _takes(function: Callable[..., Any], key: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return _names(function, key) or any(each.kind is each.VAR_KEYWORD for each in parameters)


@dataclass
class _Call:
    """The rows of one forward pass that backward passes have since carried, at either end of the model."""

    at_input: int = 0
    at_output: int = 0


class _GradientCounter:
    """Counts the gradients that are taken through a model, as hooks on it see them.

    The gradient of a loss on features reaches only the input, and one that is taken at a layer leaves only the output.
    """

    def __init__(self) -> None:
        self._calls: list[_Call] = []

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        # Plain functions are shared by a deep copy of the model, so gradients through that count too.
        with (
            model.register_forward_pre_hook(lambda _, inputs: self._entering(inputs)),
            model.register_forward_hook(lambda _, inputs, logits: self._leaving(logits)),
        ):
            yield

    def _entering(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        call = _Call()
        self._calls.append(call)
        if not (inputs and inputs[0].requires_grad and torch.is_grad_enabled()):
            return inputs

        def count(gradient: Tensor) -> None:
            call.at_input += len(gradient)

        # A hook on the caller's own tensor would stay there, and fire again for every later call.
        images = inputs[0].view_as(inputs[0])
        images.register_hook(count)
        return (images, *inputs[1:])

    def _leaving(self, logits: Tensor) -> None:
        call = self._calls[-1]

        def count(gradient: Tensor) -> None:
            call.at_output += len(gradient)

        if logits.requires_grad:
            logits.register_hook(count)

    @property
    def total(self) -> int:
        return sum(max(call.at_input, call.at_output) for call in self._calls)


@contextmanager
def _lent(reference: Reference, notes: list[str]) -> Iterator[nn.Module]:
    """A model that the function may change as it likes: a fresh copy, or else the model itself, restored afterwards."""
    model = reference.model
    try:
        lent = private_copy(model, reference.device)
    except Exception as error:  # The user's module may refuse in any way.
        notes.append(f"{reference.name} cannot be copied ({describe(error)}), so it was lent and then restored.")
        _log.info("%s", notes[-1])
        lent = model
    with preserved(model, learns=True):  # Even beside a copy, the function may reach it by a name of its own.
        yield lent


class FunctionJob(Job):
    def __init__(
        self,
        folder: RunFolder,
        task: Task,
        worker: Worker,
        attack: FunctionAttack,
        seed: int,
        target: Target,
        region: Region | None = None,
    ) -> None:
        if target is not None and not _takes(attack.function, "targets"):
            raise CaromError(f"The run is targeted, but {attack.name} takes no `targets`. Add that argument to it.")
        self.attack = attack
        settings = {"attack": attack.info(), "eps": attack.eps, "norm": attack.norm, "seed": seed, "target": target}
        super().__init__(folder, task, worker, has_surrogates=True, region=region, **settings, precision="its own")

    def perturb(self, pairs: Sequence[ImagePair], advance: Callable[[int], None]) -> None:
        records = [pair.record for pair in pairs]
        clean = torch.stack([pair.clean for pair in pairs])
        labels = torch.tensor([record.label for record in records])
        targets = None if self.manifest.target is None else torch.tensor([record.target for record in records])
        mask = self.region.like(clean) if self.region else None
        reference = self.task.surrogate.classifier.measure(clean)
        device = reference.device
        seed = self.manifest.seed
        # Each batch has its own draws, whichever worker makes it and whatever was made before.
        draws = xxhash.xxh32_intdigest(ascii((seed, records[0].id)).encode())
        notes: list[str] = []
        counter = _GradientCounter()

        with isolated(device, draws), _lent(reference, notes) as model, counter.watching(model):
            batch = {"targets": _copy(targets, device), "mask": _copy(mask, device)}
            start = time.perf_counter()
            returned = self.attack(model, (clean / 255).to(device), labels.to(device, copy=True), seed, **batch)
            images = _checked(returned, clean / 255, self.attack, notes)
            seconds = (time.perf_counter() - start) / len(pairs)

        for pair, image in zip(pairs, images, strict=True):
            pair.adversarial = _as_saved(pair.clean, image, self.attack.eps, self.attack.norm)
            pair.record.gradients = round(counter.total / len(pairs))
            pair.record.seconds = seconds
        records[0].fallbacks = notes
        advance(len(pairs))


def _copy(tensor: Tensor | None, device: torch.device) -> Tensor | None:
    return None if tensor is None else tensor.to(device, copy=True)


def _checked(returned: Any, clean: Tensor, attack: FunctionAttack, notes: list[str]) -> Tensor:
    """What the function gave, as valid images on the CPU."""
    images = torch.from_numpy(returned.copy()) if isinstance(returned, np.ndarray) else returned
    if not isinstance(images, Tensor) or images.shape != clean.shape:
        found = tuple(images.shape) if isinstance(images, Tensor) else f"a {type(images).__name__}"
        raise CaromError(
            f"{attack.name} returned {found}. It must return the adversarial images, {tuple(clean.shape)}."
        )
    images = images.detach().cpu()
    if images.is_floating_point():
        images = images.float()
        nearer_to_zero = images.norm() < (images - clean).norm() / 2
        if images.min() < 0 and nearer_to_zero:
            raise CaromError(f"{attack.name} seems to return the perturbation. Add the images to it.")
        overshoot = float((images - images.clamp(0, 1)).abs().max())
        if _ROUNDING < overshoot < 0.5:
            notes.append(f"{attack.name} returned values outside [0,1], which were clipped.")
            _log.info("%s", notes[-1])
            images = images.clamp(0, 1)
    return checked_images(images, f"images that {attack.name} returned")


def _as_saved(clean: Tensor, adversarial: Tensor, eps: float, norm: Norm) -> Tensor:
    """The image in 8 bits. Rounding neither takes it out of the budget, nor hides that it was out."""
    change = adversarial.double() * 255 - clean
    length = change.abs().max() if norm == "linf" else change.norm()
    if length <= grey_levels(eps) * (1 + _ROUNDING):
        return quantise(clean[None], adversarial[None], eps, norm)[0]
    return (adversarial * 255).round().byte()
