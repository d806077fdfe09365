"""Predictions at the speed of a tuned copy, with the verdicts of the user's module."""

import numpy as np
import torch
from torch import Tensor, nn

from carom.draws import Draws
from carom.engine.hardware import reusing_memory
from carom.engine.isolation import isolated, preserved
from carom.engine.query import Batch
from carom.engine.reference import Habits, Reference, dtype_of
from carom.engine.tuning import Needs, Tuner
from carom.models.ensemble import is_defended

_SAFETY = 100  # Times the largest error that was measured.
_LEAST_DOUBT = 1e-3  # Of an image's largest logit, in case that error was small by chance.


def gains_from_screening(reference: Reference) -> bool:
    """Tuning a forward pass helps convolutional networks. One with habits or a defence is always called plainly."""
    layers = list(reference.model.modules())
    convolutional = sum(type(each) is nn.Conv2d for each in layers) > sum(type(each) is nn.Linear for each in layers)
    is_simple = reference.habits == Habits() and not any(map(is_defended, layers))
    return convolutional and is_simple and dtype_of(reference.model) == torch.float32


class Screen:
    """A tuned copy in full precision decides the clear cases. The module itself decides any close one."""

    def __init__(self, reference: Reference, images: Tensor) -> None:
        self._reference = reference
        self.referred = 0
        """How many images the module has had to decide."""
        batch = Batch(images, torch.zeros(len(images)), None, np.arange(len(images)), Draws.of(images, 0))
        with isolated(reference.device, 0), preserved(reference.model):
            self._tuned = Tuner(reference, Needs(reference.device, "full", len(images)), batch, None).tune()
        few = images[:3]
        self._error = float((self._estimate(few) - reference.logits(few)).abs().max())

    def _estimate(self, images: Tensor) -> Tensor:
        device = self._tuned.device
        # The copy may reach the module through a closure.
        with isolated(device, 0), torch.no_grad(), preserved(self._reference.model), reusing_memory():
            return self._tuned.forward(images.to(device)).cpu()

    def logits(self, images: Tensor) -> Tensor:
        """Logits whose largest is the module's own choice. Their values may differ from the module's by rounding."""
        if not self._tuned.tuning:
            return self._reference.logits(images)
        logits = self._estimate(images)
        first, second = logits.topk(2).values.T
        doubt = (_LEAST_DOUBT * logits.abs().amax(1)).clamp_min(_SAFETY * self._error)
        close = ~(first - second > doubt)
        if close.any():
            logits[close] = self._reference.logits(images[close])
            self.referred += int(close.sum())
        return logits
