"""From the user's model to a reference and a tuned surrogate, which are kept until the model changes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from carom.draws import Draws
from carom.engine.agreement import logit_error
from carom.engine.fingerprint import fingerprint
from carom.engine.hardware import chunk_size, pick_device, resolve_precision
from carom.engine.isolation import preserved
from carom.engine.kernels import int8
from carom.engine.query import Batch, Objective
from carom.engine.reference import Reference, check_initialised, dtype_of, home_of, inputs_for
from carom.engine.surrogate import Surrogate
from carom.engine.tracing import has_own_code
from carom.engine.tuning import Needs, Rewrite, Tapping, Tuner
from carom.errors import CaromError
from carom.models.inspect import input_size, networks


@dataclass(frozen=True)
class Workload:
    """The work that a surrogate is tuned for and checked on."""

    images: Tensor
    labels: Tensor
    targets: Tensor | None
    objective: Objective
    rows: int
    """The most rows that one query can have."""
    code: str = ""
    """Identifies an objective that the user wrote, which may read more of the model than its logits."""
    rewrites: Sequence[Rewrite] = ()
    tapping: Sequence[Tapping] = ()
    untuned: bool = False

    def batch(self, model: nn.Module, rows: int) -> Batch:
        """The first images, repeated if they are too few."""
        index = np.arange(rows) % len(self.images)
        inputs = inputs_for(model, self.images[index], torch.device("cpu"))
        targets = None if self.targets is None else self.targets[index]
        return Batch(inputs, self.labels[index], targets, index, Draws.of(inputs, 0).each(np.arange(rows)))


class Forms(NamedTuple):
    reference: Reference
    surrogate: Surrogate
    unrewritten: Callable[[], Surrogate]
    """Gives the form that has the model's true gradient. Most attacks never ask, so it is tuned on the first call."""


@dataclass(frozen=True)
class _Kept:
    """It must not refer to the user's module, which could then never be freed."""

    key: object
    rows: int
    """The batch size at which it was checked."""
    probe: Tensor
    answer: Tensor | None
    """The probe's logits, if the user's own code runs. They show a change that weights and attributes do not."""
    surrogate: Surrogate
    """Where the module itself runs, this holds a blank in its place."""
    is_copy: bool

    def still_holds(self, reference: Reference) -> bool:
        if self.answer is None:
            return True
        return logit_error(reference.undefended(self.probe)[None], self.answer[None]) <= 1e-5


_KEPT: WeakKeyDictionary[nn.Module, _Kept] = WeakKeyDictionary()
_MOST_KEPT = 4  # A copy can still reach its model through a hook's closure, and then only this limit frees them.


def device_for(model: nn.Module, images: Tensor, device: str | torch.device | None) -> torch.device:
    """The device asked for, else the accelerator that the model or the images are on, else the best one here."""
    places = [home_of(model), *([images.device] if isinstance(images, Tensor) else [])]
    in_use = next((place for place in places if place.type != "cpu"), None)
    picked = pick_device(device or in_use)
    beyond_mps = device is None and picked.type == "mps" and dtype_of(model) == torch.float64
    return torch.device("cpu") if beyond_mps else picked


def forms_of(model: nn.Module, work: Workload, precision: str, device: torch.device) -> Forms:
    """The model as the truth, and the fastest form of it that agrees with it on this work."""
    check_initialised(model, "The surrogate")
    needs = _needs(model, work, precision, device)
    rows = min(needs.chunk, work.rows)
    key = (work.images.shape[1:], work.code, needs, fingerprint(model))
    owner = networks(model)[0]
    kept = _KEPT.pop(owner, None)

    def forms(reference: Reference, surrogate: Surrogate) -> Forms:
        return Forms(reference, surrogate, cache(partial(_unrewritten, reference, surrogate, needs, work)))

    if kept and kept.key == key and kept.rows >= rows:
        reference = Reference(model, work.images, habits=kept.surrogate.habits)
        if kept.still_holds(reference):
            _KEPT[owner] = kept
            _check_classes(work, reference)
            return forms(reference, kept.surrogate if kept.is_copy else replace(kept.surrogate, model=reference.model))
    del kept  # Frees the old copy before a new one is made.

    reference = Reference(model, work.images, name="The surrogate")
    _check_classes(work, reference)
    if reference.habits.mixes:
        needs = replace(needs, chunk=1)
    with preserved(model, reference.habits.learns):
        surrogate = Tuner(reference, needs, work.batch(model, min(rows, needs.chunk)), work.objective).tune()
    is_copy = surrogate.model is not reference.model
    probe = work.images[:1].clone()
    stored = surrogate if is_copy else replace(surrogate, model=nn.Identity())
    answer = reference.undefended(probe) if has_own_code(model) else None
    _KEPT[owner] = _Kept(key, rows, probe, answer, stored, is_copy)
    if len(_KEPT) > _MOST_KEPT:
        del _KEPT[next(iter(_KEPT))]
    return forms(reference, surrogate)


def _unrewritten(reference: Reference, surrogate: Surrogate, needs: Needs, work: Workload) -> Surrogate:
    """The surrogate without the rewrites. A copy is kept for as long as the surrogate is."""
    if not needs.rewrites or surrogate.model is reference.model:
        return surrogate
    if surrogate.unrewritten:
        return surrogate.unrewritten
    batch = work.batch(reference.model, min(work.rows, surrogate.chunk))
    with preserved(reference.model, reference.habits.learns):
        form = Tuner(reference, replace(needs, rewrites=(), chunk=surrogate.chunk), batch, work.objective).tune()
    if form.model is not reference.model:
        surrogate.unrewritten = form
    return form


def _check_classes(work: Workload, reference: Reference) -> None:
    top = int(work.labels.max() if work.targets is None else work.labels.maximum(work.targets).max())
    if top >= reference.habits.classes:
        raise CaromError(
            f"A label or target is {top}, but the surrogate's classes are 0 to {reference.habits.classes - 1}. "
            "If the labels start at 1, subtract 1."
        )


def _needs(model: nn.Module, work: Workload, precision: str, device: torch.device) -> Needs:
    resolved = resolve_precision(precision, device)
    if work.untuned or (dtype_of(model) == torch.float64 and precision == "auto"):
        resolved = "full"
    if resolved == "int8" and not any(map(int8.suits, model.modules())):
        raise CaromError("int8 speeds up only wide fp32 nn.Linear layers, and the surrogate has none. Use auto.")
    pixels = max(math.prod(work.images.shape[2:]), math.prod(input_size(model) or (1,)))
    return Needs(device, resolved, chunk_size(device, pixels), tuple(work.rewrites), tuple(work.tapping), work.untuned)
