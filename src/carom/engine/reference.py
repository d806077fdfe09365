"""The user's model, called plainly. It gives every verdict, and whatever runs in its place is checked against it."""

import logging
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from carom.engine.agreement import logit_error
from carom.engine.copying import private_copy
from carom.engine.hardware import is_out_of_memory
from carom.engine.isolation import Snapshot, generator_states, isolated, preserved, seeded
from carom.errors import CaromError, describe
from carom.models.inspect import evaluating, switches_itself
from carom.sites.members import classifiers

_log = logging.getLogger(__name__)

_ROUNDING = 1e-3  # The most by which kernels for other batch sizes or devices change fp32 logits.
_SLIGHT = 0.1  # As when a quantised model takes its scale from the batch.
_SEEDS = 12  # A model that draws may give the same answer several times by chance.


@dataclass(frozen=True)
class Habits:
    """What a model was seen to do besides classifying."""

    random: bool = False
    stateful: bool = False
    """A call changes its attributes, buffers or weights."""
    learns: bool = False
    """A call changes its weights."""
    mixes: bool = False
    """An image's logits depend slightly on the others in the batch, so it is shown one image at a time."""
    fails_alone: bool = False
    """It cannot take a batch of one, as after a careless `squeeze`, so it is shown that image twice."""
    needs_autograd: bool = False
    """It runs only with gradients on, since it uses them itself."""
    classes: int = field(default=0, compare=False)

    def __or__(self, other: "Habits") -> "Habits":
        return Habits(**{name: max(value, getattr(other, name)) for name, value in vars(self).items()})


def home_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device("cpu"))


def dtype_of(model: nn.Module) -> torch.dtype | None:
    """The dtype of the model's weights, if it has any."""
    return next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), None)


def working_dtype(images: torch.dtype, weights: torch.dtype | None, device: torch.device) -> torch.dtype:
    """The dtype of a model's input, the perturbation and the momentum: at least fp32."""
    wide = torch.float64 in (images, weights) and device.type != "mps"
    return torch.float64 if wide else torch.float32


def inputs_for(model: nn.Module, images: Tensor, device: torch.device) -> Tensor:
    """A copy of the images, in at least fp32."""
    return images.to(device, working_dtype(images.dtype, dtype_of(model), device), copy=True).contiguous()


def check_initialised(model: nn.Module, name: str) -> None:
    if any(map(is_lazy, chain(model.parameters(), model.buffers()))):
        raise CaromError(f"{name} has lazy layers with no weights yet. Load its checkpoint, or call it once, first.")


def _forward(model: nn.Module, images: Tensor, device: torch.device, autograd: bool) -> Tensor:
    with torch.set_grad_enabled(autograd):
        return model(inputs_for(model, images, device).requires_grad_(autograd).clone()).detach().clone()


class _Trial:
    """Calls a model whose habits are not known yet, and notes and undoes what each call changes."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.autograd = False
        self.changed: list[object] = []
        self._model = model
        self._device = device
        self._snapshot = Snapshot(model, weights=True)

    def __call__(self, images: Tensor) -> Tensor:
        try:
            return _forward(self._model, images, self._device, self.autograd)
        finally:
            self.changed += self._snapshot.restore()


class Reference:
    """Calls a model in eval mode and in its own precision, and leaves it as it was.

    It measures the model on a few `images` unless its `habits` are known, and refuses one that cannot be used.
    With a `device`, a copy runs there, provided that it agrees with the model.
    """

    def __init__(
        self,
        model: nn.Module,
        images: Tensor,
        device: torch.device | None = None,
        name: str = "The model",
        habits: Habits | None = None,
    ) -> None:
        check_initialised(model, name)
        self.name = name
        self.device = home_of(model)
        self.notes: list[str] = []
        # A model's own `train` method may do more than set flags, so only a copy can be switched.
        # And autograd cannot use weights that were made in inference mode.
        needs_copy = switches_itself(model) or any(weight.is_inference() for weight in model.parameters())
        self.model = self._copied(model) if needs_copy else model
        self.habits = habits or self._measure(images)
        if device is not None and torch.empty(0, device=device).device != self.device:
            self._move(images[:2], device)

    @property
    def random(self) -> bool:
        return self.habits.random

    @property
    def stateful(self) -> bool:
        return self.habits.stateful

    def logits(self, images: Tensor, seed: int = 0) -> Tensor:
        """The logits, on the CPU. `seed` decides the draws of a model that takes them from the global generators."""
        with isolated(self.device, seed):
            batches = images.split(1) if self.habits.mixes else [images]
            return torch.cat([self._call(self.model, batch, self.device) for batch in batches])

    def undefended(self, images: Tensor) -> Tensor:
        """The logits of all its classifiers, stacked: a cheap sign of what the model does today."""
        with isolated(self.device, 0):
            return torch.cat([self._call(each, images, self.device).flatten() for each in classifiers(self.model)])

    def _call(self, model: nn.Module, images: Tensor, device: torch.device) -> Tensor:
        batch = images.repeat(2, 1, 1, 1) if len(images) == 1 and self.habits.fails_alone else images
        with preserved(model, self.habits.learns):
            return _forward(model, batch, device, self.habits.needs_autograd)[: len(images)].cpu()

    def _note(self, text: str) -> None:
        _log.info("%s", text)
        self.notes.append(text)

    def _copied(self, model: nn.Module) -> nn.Module:
        try:
            with torch.inference_mode(False):
                return private_copy(model, self.device)
        except Exception as error:
            raise CaromError(
                f"{self.name} has its own train method or was made in inference mode, and cannot be copied "
                f"({describe(error)}). Make it outside inference mode, and call its eval method first."
            ) from error

    def _measure(self, images: Tensor) -> Habits:
        # The first is inverted, so that they differ even if the job's images do not.
        trio = torch.cat([1 - images[:1], images[:1], images[-1:]])
        habits = Habits()
        # Defences are carom's own code, and can take minutes an image.
        for classifier in classifiers(self.model):
            with isolated(self.device, 0), evaluating(classifier, own_switches=False):
                habits |= self._habits_of(classifier, trio)
        if habits.mixes:
            self._note(f"{self.name} depends slightly on the other images in a batch, so it sees one at a time.")
        return habits

    def _habits_of(self, model: nn.Module, trio: Tensor) -> Habits:
        trial = _Trial(model, self.device)
        before = generator_states(self.device)
        together = self._first_call(trial, trio)
        draws = generator_states(self.device) != before
        fails_alone = False
        try:  # The middle image, which has neighbours on both sides.
            alone = trial(trio[1:2])
        except Exception as error:
            _log.info("%s fails on a batch of one (%s), so a lone image is shown twice.", self.name, describe(error))
            fails_alone = True
            alone = trial(trio[[1, 1]])[:1]
        batch_effect = logit_error(torch.cat([together[:1], alone, together[2:]]), together)
        differs = batch_effect > max(_ROUNDING, 8 * torch.finfo(together.dtype).eps)

        def varies(seed: int) -> bool:
            with seeded(self.device, seed):
                return logit_error(trial(trio), together) > 1e-5

        is_random = (draws or differs) and any(map(varies, range(1, _SEEDS if draws else 3)))
        if batch_effect > _SLIGHT and not is_random:
            raise CaromError(
                f"{self.name} gives an image other logits alone than in a batch, as batch norm does without running "
                "statistics, so its verdict would depend on the batch. Remove that dependence or, to measure it on "
                "each image alone, write carom.Model(module, batch=1) or MODEL(batch=1)."
            )
        return Habits(
            random=is_random,
            stateful=bool(trial.changed),
            learns=any(isinstance(each, nn.Parameter) for each in trial.changed),
            mixes=differs and not is_random,
            fails_alone=fails_alone,
            needs_autograd=trial.autograd,
            classes=together.shape[-1],
        )

    def _first_call(self, trial: _Trial, trio: Tensor) -> Tensor:
        errors = []
        for autograd in (False, True):
            trial.autograd = autograd
            try:
                return trial(trio)
            except Exception as error:
                if is_out_of_memory(error) or isinstance(error, CaromError):
                    raise
                errors.append(error)
        shape = "×".join(map(str, trio.shape[1:]))
        raise CaromError(
            f"{self.name} fails on a batch of 3 images of {shape}. {describe(errors[0])} If it needs another size or "
            "other channels, give them as in MODEL(size=32,channels=1)."
        ) from errors[0]

    def _move(self, images: Tensor, device: torch.device) -> None:
        try:
            with isolated(device, 0):
                moved = private_copy(self.model, device)
                for theirs, ours in zip(classifiers(self.model), classifiers(moved), strict=True):
                    error = logit_error(self._call(ours, images, device), self._call(theirs, images, self.device))
                    # Each device draws other numbers.
                    if error > (_ROUNDING if dtype_of(theirs) == torch.float32 else _SLIGHT) and not self.random:
                        raise CaromError(f"Its logits differ by {error:.2g}.")
        except Exception as error:
            self._note(f"{self.name} runs on {self.device}, because a copy on {device} fails. {describe(error)}")
        else:
            self.model = moved
            self.device = device
