"""What carom measures about a model, and that calling it leaves it as it was."""

import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

import carom
import tiny
from carom.engine import hardware
from carom.engine.isolation import isolated
from carom.engine.reference import Habits, Reference

IMAGES = tiny.images(3, 8, 8)


class Does(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act, self.net, self.calls, self.own = act, tiny.cnn(), 0, np.random.default_rng(0)
        self.register_buffer("trace", torch.zeros(10))

    def forward(self, x):
        return self.act(self, self.net(x))


def counts(model, logits):
    model.calls += 1
    return logits * model.calls


@pytest.mark.parametrize(
    ("act", "habits"),
    [
        (lambda _, z: z, Habits()),
        (lambda _, z: z + 0 * torch.rand(()), Habits()),
        (lambda _, z: z + torch.randn_like(z), Habits(random=True)),
        (lambda _, z: z if random.random() < 0.7 else -z, Habits(random=True)),
        (lambda _, z: z * np.random.rand(), Habits(random=True)),
        (lambda model, z: z * model.own.random(), Habits(random=True)),
        (counts, Habits(stateful=True)),
        (lambda model, z: z + model.trace.add_(1), Habits(stateful=True)),
        (lambda model, z: z + 0 * model.net[-1].bias.data.mul_(2), Habits(stateful=True, learns=True)),
        (lambda _, z: z + 0.05 * z.mean(0), Habits(mixes=True)),
        (lambda _, z: z.squeeze().log_softmax(1), Habits(fails_alone=True)),
    ],
)
def test_habits_are_measured_and_leave_no_trace(act, habits):
    module = Does(act)
    before = {key: value.clone() for key, value in module.state_dict().items()}
    reference = Reference(carom.Model(module), IMAGES)
    assert reference.habits == habits
    logits = reference.logits(IMAGES)
    assert module.calls == 0
    assert all(torch.equal(value, before[key]) for key, value in module.state_dict().items())
    if not habits.random:
        torch.testing.assert_close(reference.logits(IMAGES[2:]), logits[2:], atol=1e-4, rtol=1e-4)


def test_a_random_model_draws_afresh_for_each_seed():
    reference = Reference(carom.Model(Does(lambda _, z: z + torch.randn_like(z))), IMAGES)
    assert torch.equal(reference.logits(IMAGES, 1), reference.logits(IMAGES, 1))
    assert not torch.equal(reference.logits(IMAGES, 1), reference.logits(IMAGES, 2))


def test_a_model_that_depends_on_its_batch_is_refused_with_the_option_that_settles_it():
    module = Does(lambda _, z: z + 3 * z.mean(0))
    with pytest.raises(carom.CaromError, match="batch=1"):
        Reference(carom.Model(module), IMAGES)
    alone = Reference(carom.Model(module, batch=1), IMAGES).logits(IMAGES)
    torch.testing.assert_close(alone, 4 * module.net(IMAGES), atol=1e-4, rtol=1e-4)


def test_a_failing_model_is_refused_with_its_own_error():
    with pytest.raises(carom.CaromError, match=r"batch of 3 images of 3×8×8.*KeyError: 'head'"):
        Reference(carom.Model(Does(lambda _, z: {}["head"])), IMAGES)


@pytest.mark.parametrize("copyable", [False, True])
def test_a_model_that_cannot_run_on_the_device_stays_where_it_is(copyable):
    """The meta device stands in for a GPU: it refuses the host tensor that this model makes."""
    module = Does(lambda _, z: z + torch.ones(10))
    module.lock = None if copyable else threading.Lock()
    reference = Reference(carom.Model(module), IMAGES, torch.device("meta"))
    assert "runs on cpu" in reference.notes[0]
    torch.testing.assert_close(reference.logits(IMAGES), module(IMAGES))


def test_a_card_that_is_counted_but_cannot_compute_is_left_out(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 0)
    monkeypatch.setattr(hardware, "_fault", lambda device: "No kernel image." if device.type == "cuda" else None)
    assert hardware.pick_device().type == "cpu"
    with pytest.raises(carom.CaromError, match="No kernel image"):
        hardware.pick_device("cuda")


def test_lowered_fp32_is_turned_off_and_stays_inherited(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    with isolated(torch.device("cpu"), 0):
        assert torch.backends.mkldnn.conv.fp32_precision == "ieee"
    assert torch.backends.mkldnn.conv.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.mkldnn.conv.fp32_precision == "ieee"


def test_dependence_on_the_batch_shows_even_on_equal_images_and_in_one_direction():
    for act in (lambda _, z: z - 2 * z.mean(0).detach() + 2 * z, lambda _, z: z.cumsum(0)):
        with pytest.raises(carom.CaromError, match="batch=1"):
            Reference(carom.Model(Does(act)), IMAGES[[0, 0, 0]])


def test_dropout_that_a_model_keeps_on_in_eval_mode_stays_on():
    class MonteCarlo(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[1].train()
            return self

    assert Reference(carom.Model(MonteCarlo(tiny.cnn(), nn.Dropout()).eval()), IMAGES).random


def test_a_model_that_adapts_at_test_time_does_so_and_is_put_back():
    def adapts(model, logits):
        bias = model.net[-1].bias
        with torch.enable_grad():
            (bias.sum() * 1).backward()
        bias.data[0] += 5 * bias.grad[0]
        return logits + bias

    module = Does(adapts)
    expected = module.net(IMAGES) + module.net[-1].bias + 5 * torch.eye(10)[0]
    reference = Reference(carom.Model(module), IMAGES)
    for _ in range(2):
        torch.testing.assert_close(reference.logits(IMAGES), expected)
    assert module.net[-1].bias.grad is None


def test_lazy_layers_need_their_weights():
    with pytest.raises(carom.CaromError, match="lazy layers"):
        carom.attack("MI")(nn.Sequential(nn.Flatten(), nn.LazyLinear(4)), IMAGES, [0, 1, 2])
