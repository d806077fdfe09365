"""A classifier behind a chain of defences."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from carom.defences.base import Defence, RandomDefence, Stage
from carom.draws import Draws, defence_draws
from carom.errors import CaromError
from carom.models.inspect import input_size


class Defended(nn.Module):
    """Images pass through `defences` from first to last, then `model`. An abstention is a row of -inf logits."""

    is_behind_carom_defences = True

    def __init__(self, defences: Sequence[Defence], model: nn.Module) -> None:
        super().__init__()
        self.defences = tuple(defences)
        self.networks = nn.ModuleList(defence.network() for defence in defences).eval().requires_grad_(False)
        self.model = model
        self.size = input_size(model)
        self.training = model.training

    def settings(self) -> str:
        """Every defence with all its arguments."""
        return "+".join(map(str, self.defences))

    @property
    def random(self) -> bool:
        return any(isinstance(defence, RandomDefence) for defence in self.defences)

    @property
    def samples(self) -> int:
        """How many draws it averages as a surrogate, each with a gradient of its own."""
        return math.prod(defence.samples for defence in self.defences if isinstance(defence, RandomDefence))

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or not images.is_floating_point():
            raise CaromError(f"Give float NCHW images in [0,1], not {images.dtype} of shape {tuple(images.shape)}.")
        if not len(images):
            return self.model(images)
        # A victim keeps no graph, which would grow with the number of draws.
        with torch.set_grad_enabled(images.requires_grad and torch.is_grad_enabled()):
            return self._classify(0, images, defence_draws(images))

    def _classify(self, position: int, images: Tensor, draws: Draws) -> Tensor:
        if position == len(self.defences):
            return self.model(images)
        defence = self.defences[position]
        stage = Stage(self.networks[position], partial(self._classify, position + 1), self.size)
        return defence.logits(images, draws.at(defence.name), stage)
