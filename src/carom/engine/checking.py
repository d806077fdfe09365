"""Comparing a form of the surrogate with the truth, on the job's own images and its own loss."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from carom.engine.agreement import gradient_error, logit_error
from carom.engine.evaluation import NoGradient, evaluate
from carom.engine.hardware import is_out_of_memory
from carom.engine.isolation import preserved, seeded
from carom.engine.query import INPUT, Batch, Bound, Objective, Query, Reading
from carom.engine.surrogate import Surrogate
from carom.errors import CaromError, describe


class Limits(NamedTuple):
    """The largest relative errors that pass. Rounding flips some ReLUs, so gradients agree less than logits."""

    logits: float
    gradient: float


EXACT = Limits(1e-3, 0.05)
# In bf16, pretrained ImageNet models measure up to 0.06 and 0.65.
ROUNDED = Limits(0.15, 0.9)


class Disagrees(CaromError):
    """A form of the model computes something else than the model does."""


class Check:
    """Holds the truth for the first few rows of a batch. Other forms must give it while running the whole batch.

    The truth is the logits, and the gradient of the objective if there is one.
    """

    def __init__(self, truth: Surrogate, batch: Batch, objective: Objective | None) -> None:
        self.batch = batch
        self.largest_batch: int | None = None
        """Set once a larger one has run out of memory."""
        self._objective = objective
        # A model that draws from the global generators repeats its draws only on the same batch.
        # Otherwise a few rows serve, since the truth is slower than a tuned form.
        rows = len(batch) if truth.habits.random else max(3, len(batch) // 4)
        self.few = batch.take(np.arange(min(rows, len(batch))))
        self.no_gradient = None if objective else "It was tuned for predictions alone."
        """Why the model gives no gradient, if it gives none."""
        try:
            self.expected = self.read(truth, self.few)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.no_gradient = self._explain(truth, error)
            self.expected = self.read(truth, self.few)
        if truth.lift > 1 and self.expected.gradients and not self.expected.gradient.isfinite().all():
            truth.lifts = False
            self.expected = self.read(truth, self.few)

    def read(self, surrogate: Surrogate, batch: Batch) -> Reading:
        device = surrogate.device
        batch = replace(
            batch,
            inputs=batch.inputs.to(device),
            labels=batch.labels.to(device),
            targets=None if batch.targets is None else batch.targets.to(device),
            draws=replace(batch.draws, device=device),
        )
        objective = self._objective and Bound(self._objective, np.arange(len(batch)))
        query = Query(objective, wrt=() if self.no_gradient else (INPUT,))
        with seeded(device, 0):
            return evaluate(surrogate, batch, query)

    def _explain(self, truth: Surrogate, error: Exception) -> str:
        if isinstance(error, CaromError) and not isinstance(error, NoGradient):
            return str(error)
        if not isinstance(error, NoGradient):
            return f"The surrogate is not differentiable: asked for a gradient, it fails with {describe(error)}"
        if self._has_gradient_in_training(truth):
            return (
                "The surrogate is not differentiable in eval mode, in which carom measures it, though it is in train "
                "mode. Make the layers that differ pass their gradient in eval mode too."
            )
        return (
            "The surrogate is not differentiable: no gradient leads from its logits to the images, as after no_grad, "
            "detach or a step through NumPy. Use it as a victim, or attack it with `audit`."
        )

    def _has_gradient_in_training(self, truth: Surrogate) -> bool:
        with preserved(truth.model, learns=True):
            for module in truth.model.modules():
                vars(module)["training"] = True
            try:
                self.read(truth, self.few)
            except Exception:  # Whatever the error, train mode is not the cure.
                return False
        return True

    def require(self, form: Surrogate, whole: bool) -> None:
        """Raise, with `Disagrees` or the form's own error, unless it gives the truth."""
        found = self._read_what_fits(form) if whole else self.read(form, self.few)
        rows = len(self.few)
        limits = _limits_for(form)
        error = logit_error(found.logits[:rows], self.expected.logits)
        if not error <= limits.logits:
            raise Disagrees(f"Its logits differ from the model's by {error:.0%}.")
        if self.expected.gradients:
            error = gradient_error(found.gradient[:rows], self.expected.gradient)
            if not error <= limits.gradient:
                raise Disagrees(f"Its gradient differs from the model's by {error:.0%}.")

    def _read_what_fits(self, form: Surrogate) -> Reading:
        while True:
            try:
                return self.read(form, self.batch)
            except RuntimeError as error:
                if not is_out_of_memory(error) or len(self.batch) // 2 < len(self.few):
                    raise
                self.largest_batch = len(self.batch) // 2
                self.batch = self.batch.take(np.arange(self.largest_batch))

    def follow(self, edited: Surrogate) -> None:
        """From now on expect the gradient of a copy whose backward pass was changed on purpose."""
        found = self.read(edited, self.few)
        error = logit_error(found.logits, self.expected.logits)
        if not error <= _limits_for(edited).logits:
            raise Disagrees(f"A part that should change only the backward pass changes the logits by {error:.0%}.")
        self.expected = replace(self.expected, gradients=found.gradients)


def _limits_for(form: Surrogate) -> Limits:
    exact = form.precision == "full" and form.dtype in (None, torch.float32, torch.float64)
    return EXACT if exact else ROUNDED
