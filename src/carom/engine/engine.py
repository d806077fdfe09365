"""Answering queries chunk by chunk, and keeping count."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from carom.draws import Draws, Indices, to_device
from carom.engine.evaluation import evaluate, sites_of
from carom.engine.hardware import is_out_of_memory
from carom.engine.query import INPUT, Batch, Query, Reading, take
from carom.engine.surrogate import Surrogate
from carom.engine.unmasking import preprocessed
from carom.errors import CaromError, describe
from carom.models.ensemble import Ensemble
from carom.sites.members import samples_per_call
from carom.sites.site import Site
from carom.sites.survey import Survey

_log = logging.getLogger(__name__)

OUTSIDE_THE_RANGE = "The attack showed the model values outside [0,1]. Add -Clip to its name."


class TuningFailed(Exception):
    """The tuned form raised in the middle of an attack, perhaps in a branch that the checked images did not take."""


class Copier(Protocol):
    """Makes the copies of each row that the model sees. Copy c of row r has the number r·count + c."""

    @property
    def count(self) -> int: ...

    def __call__(self, x: Tensor, start: int, stop: int) -> Tensor:
        """The copies start..stop-1, given only the rows of x that they stem from."""

    def origins(self, x: Tensor, start: int, stop: int) -> Tensor | None:
        """Where the pixels of those copies came from, if any have moved."""


@dataclass
class Ledger:
    """What each image has cost so far, and what was wrong with its gradients."""

    gradients: np.ndarray
    """For each surrogate: one member's gradient in an ensemble of four counts a quarter."""
    forwards: np.ndarray
    """Passes without a gradient."""
    usable: Tensor
    """How many of its input gradients were not all zero."""
    broken: Tensor
    """How many were not finite."""
    broken_outside: Tensor
    """How many of those were taken outside [0,1]."""

    def excuse(self, images: Indices) -> None:
        """Forget the useless gradients of images that were properly attacked all the same."""
        index = to_device(images, self.usable.device)
        self.usable[index] += 1
        self.broken[index] = 0

    def flagged(self) -> Tensor:
        """The images whose gradient was always zero, or ever not finite."""
        asked = torch.from_numpy(self.gradients > 0)
        return ((self.usable == 0).cpu() & asked) | (self.broken > 0).cpu()


class Engine:
    """Serves one group of images. Memory is bounded by the chunk, however many copies a query has."""

    def __init__(
        self,
        surrogate: Surrogate,
        labels: Tensor,
        targets: Tensor | None,
        progress: Callable[[int], object] | None = None,
        unrewritten: Callable[[], Surrogate] | None = None,
    ) -> None:
        self.planned_chunk = surrogate.chunk
        """The chunk size at the start. Running out of memory lowers only the surrogate's."""
        self.labels = labels.to(surrogate.device)
        self.targets = None if targets is None else targets.to(surrogate.device)
        self.samples = samples_per_call(surrogate.model)
        """The gradients that a random defence takes for each one that is asked for."""
        tallies = (torch.zeros(len(labels), dtype=torch.float32, device=surrogate.device) for _ in range(3))
        self.ledger = Ledger(np.zeros(len(labels)), np.zeros(len(labels)), *tallies)
        self._surrogate = surrogate
        self._unrewritten = unrewritten
        self._progress = progress
        self._reported = 0

    @property
    def members(self) -> tuple[float, ...]:
        """The weight of each member of the ensemble. A single model is one member."""
        model = self._surrogate.model
        return model.weights if isinstance(model, Ensemble) else (1.0,)

    @property
    def survey(self) -> Survey:
        if self._surrogate.survey is None:
            raise CaromError("A part asks for the model's sites, but named none in its `layer` or its `sites`.")
        return self._surrogate.survey

    @property
    def no_gradient(self) -> str | None:
        """Why the model gives no gradient, if it gives none."""
        return self._surrogate.no_gradient

    def sites(self, layer: str) -> tuple[Site, ...]:
        return sites_of(self._surrogate, layer)

    def preprocessed(self, x: Tensor) -> Tensor | None:
        """What an untuned model's first layer is shown, if that has one value for each of x's."""
        with self._surrogate.one_pass():
            return preprocessed(self._surrogate.forward, x)

    def read(self, x: Tensor, query: Query, images: Indices, draws: Draws, copier: Copier, brief: bool) -> Reading:
        """The mean answer over the copies of each row of x. `images` says whose rows they are.

        A `brief` reading holds only gradients.
        """
        if query.wrt and self.no_gradient and not query.unmasked:
            raise CaromError(self.no_gradient)
        means = _Means(len(x), copier.count * query.repeats)
        for repeat in range(query.repeats):
            self._add_copies(means, x, query, images, draws.at("repeat", repeat) if repeat else draws, copier, brief)
        labels, targets = take((self.labels, self.targets), images)
        return means.into(Reading(labels, targets, images, np.arange(len(x))))

    def _add_copies(
        self, means: "_Means", x: Tensor, query: Query, images: Indices, draws: Draws, copier: Copier, brief: bool
    ) -> None:
        start = 0
        while start < len(x) * copier.count:
            stop = min(start + self._surrogate.chunk, len(x) * copier.count)
            numbers = np.arange(start, stop)
            rows = numbers // copier.count
            source = x[rows[0] : rows[-1] + 1].detach().requires_grad_(INPUT in query.wrt)
            try:
                with torch.set_grad_enabled(source.requires_grad):
                    copies = copier(source, start, stop)
                if len(copies) != len(numbers) or copies.requires_grad != source.requires_grad:
                    raise CaromError("A view must return one image for each row of x, differentiable in x.")
                labels, targets = take((self.labels, self.targets), images[rows])
                batch = Batch(copies, labels, targets, images[rows], draws.take(rows).each(numbers % copier.count))
                if query.baseline:
                    batch = replace(batch, baseline=self._baseline(batch, query, copier, numbers))
                if query.origins:
                    batch = replace(batch, origins=copier.origins(source, start, stop))
                reading = self._evaluate(batch, query.take(rows))
                if source.requires_grad:
                    at_copies = self._screened(reading.gradients.pop(INPUT), batch)
                    (at_source,) = torch.autograd.grad(copies, source, at_copies)
                    means.add(("gradient", INPUT), np.arange(rows[0], rows[-1] + 1), at_source)
            except RuntimeError as error:
                if not is_out_of_memory(error) or len(numbers) == 1:
                    raise
                self._surrogate.chunk = len(numbers) // 2
                _log.info("Out of memory, so the chunk is now %d rows.", self._surrogate.chunk)
                continue
            means.add_reading(reading, rows, brief)
            self._count(images[rows], query)
            start = stop

    def _baseline(self, batch: Batch, query: Query, copier: Copier, numbers: Indices) -> dict[Site, Tensor]:
        """The features of the baseline's copies with these numbers, from a pass that stops at its last layer."""
        assert query.baseline
        rows = numbers // copier.count
        source = query.baseline.images[rows[0] : rows[-1] + 1].detach().requires_grad_()
        with torch.enable_grad():  # A view may put hooks on its input.
            copies = copier(source, int(numbers[0]), int(numbers[-1]) + 1).detach()
        forward = Query(None, query.baseline.layers, wrt=(), logits=False, members=take(query.members, rows))
        return self._evaluate(replace(batch, inputs=copies), forward).by_site

    def _evaluate(self, batch: Batch, query: Query) -> Reading:
        surrogate = self._unrewritten() if query.true_gradient and self._unrewritten else self._surrogate
        try:
            return evaluate(surrogate, batch, query)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if surrogate.tuning and not isinstance(error, CaromError):
                raise TuningFailed(describe(error)) from error
            if not _outside(batch.inputs).any():
                raise
            # The model has taken valid images, so try whether it is these values that it refuses.
            evaluate(surrogate, replace(batch, inputs=batch.inputs.clamp(0, 1)), query)
            raise CaromError(f"{OUTSIDE_THE_RANGE} It failed with {describe(error)}") from error

    def _screened(self, gradient: Tensor, batch: Batch) -> Tensor:
        """Note useless gradients in the ledger, and keep their values from spreading. Nothing waits for the device."""
        owners = to_device(batch.images, gradient.device)
        largest = gradient.abs().amax((1, 2, 3))
        broken = ~largest.isfinite()
        self.ledger.usable.index_add_(0, owners, (largest > 0).float())
        self.ledger.broken.index_add_(0, owners, broken.float())
        self.ledger.broken_outside.index_add_(0, owners, (broken & _outside(batch.inputs)).float())
        return gradient.nan_to_num_(0, 0, 0)

    def _count(self, images: Indices, query: Query) -> None:
        share = 1.0 if query.members is None else float((query.members[0] != 0).double().mean())
        if query.wrt and query.rehearsal:
            share *= 2
        np.add.at(self.ledger.gradients if query.wrt else self.ledger.forwards, images, share)
        if query.baseline:
            np.add.at(self.ledger.forwards, images, share)
        if self._progress and query.wrt:
            done = round(self.ledger.gradients.sum())
            self._progress(done - self._reported)
            self._reported = done


def _outside(images: Tensor) -> Tensor:
    values = images.detach().flatten(1)
    return (values.amin(1) < 0) | (values.amax(1) > 1)


class _Means:
    """Adds up the readings of a row's copies, which may lie in different chunks."""

    def __init__(self, rows: int, copies: int) -> None:
        self._rows = rows
        self._copies = copies
        self._sums: dict[tuple[str, str], Tensor] = {}

    def add(self, key: tuple[str, str], rows: Indices, values: Tensor) -> None:
        if key not in self._sums:
            self._sums[key] = values.new_zeros(self._rows, *values.shape[1:])
        self._sums[key].index_add_(0, to_device(rows, values.device), values.detach())

    def add_reading(self, reading: Reading, rows: Indices, brief: bool) -> None:
        for layer, gradient in reading.gradients.items():
            self.add(("gradient", layer), rows, gradient.nan_to_num(0, 0, 0))
        if brief:
            return
        for layer, features in reading.features.items():
            self.add(("features", layer), rows, features)
        for name, values in (("outputs", reading.outputs), ("values", reading.values)):
            if values is not None:
                self.add((name, ""), rows, values)

    def into(self, reading: Reading) -> Reading:
        means = {key: total.div_(self._copies) if self._copies > 1 else total for key, total in self._sums.items()}
        return replace(
            reading,
            outputs=means.get(("outputs", "")),
            values=means.get(("values", "")),
            features={layer: mean for (kind, layer), mean in means.items() if kind == "features"},
            gradients={layer: mean for (kind, layer), mean in means.items() if kind == "gradient"},
        )
