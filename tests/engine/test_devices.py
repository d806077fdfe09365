"""Parts stay on the device. The meta device refuses host tensors, and has no values to read back."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import carom
import tiny
from carom.attacks.budget import Ball
from carom.attacks.context import Context
from carom.attacks.loop import finish
from carom.attacks.names import PARTS
from carom.draws import Draws
from carom.engine.engine import Engine
from carom.engine.query import Query
from carom.engine.reference import Habits
from carom.engine.surrogate import Surrogate
from engine.support import IMAGES, tuned

META = torch.device("meta")
# The others need a real network, or decide on the host when to stop.
ON_THE_INPUT = {part for part in PARTS.values() if part.__module__.split(".")[2:3] not in (["inside"], ["whitebox"])}
ON_THE_INPUT -= {carom.parts.Temper, carom.parts.Rescue}  # They ask the user's module for verdicts.


@pytest.mark.parametrize("part", sorted(ON_THE_INPUT, key=str), ids=lambda part: part.name)
def test_a_part_never_waits_for_the_device(part):
    attack = carom.attack(part.name + "(n=1)" * hasattr(part, "n"), steps=2)
    images, labels = tiny.images(2, 8, 8), torch.arange(2)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 10)).to(META)
    x, engine = images.to(META), Engine(Surrogate(model, META, Habits(), 64), labels, labels + 2)
    draws, partners = replace(Draws.of(images, 0), device=META), carom.Partners(x, labels.to(META))
    query = Query.of(attack.parts.plain_objective, 2)
    context = Context(
        engine, None, query, np.arange(2), draws, 0.1, 0.05, "l2", Ball(x, 0.1, "l2"), x, partners=partners
    )
    adversarial, _ = finish(attack.parts.assemble(), x, attack.steps, context)
    assert (adversarial.device, adversarial.shape, engine.ledger.gradients.tolist()) == (
        META,
        x.shape,
        [attack.cost] * 2,
    )


def test_a_recurrent_layer_runs_without_cudnn_which_has_no_backward_pass_in_eval_mode():
    class Rows(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(96, 10, batch_first=True)

        def forward(self, x):
            return self.lstm(x.transpose(1, 2).flatten(2))[0][:, -1]

    with tuned(Rows(), IMAGES).one_pass():
        assert not torch.backends.cudnn.enabled
    assert torch.backends.cudnn.enabled
