"""Comparing a tuned copy with the model that it was made from."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import carom
import tiny
from carom.draws import Draws
from carom.engine.evaluation import evaluate
from carom.engine.forms import forms_of
from carom.engine.hardware import has_onednn, resolve_precision
from carom.engine.isolation import isolated
from carom.engine.query import Batch, Query
from carom.models.ensemble import as_model
from emulation import EmulatedBf16

CPU = torch.device("cpu")
IMAGES, LABELS = tiny.images(), torch.arange(4)
FOLDED, LAST, PACKED = ALL = ("folded norms", "channels last", "packed convolutions")
HALVED = (*ALL, "half precision")
x86 = pytest.mark.skipif(not has_onednn(CPU), reason="needs oneDNN on x86")
bf16_kernels = nullcontext if resolve_precision("auto", CPU) == "bf16" else EmulatedBf16


def close(actual, expected, tolerance):
    return (actual - expected).norm() <= tolerance * expected.norm()


def tuned(model, images=IMAGES, precision="full", attack="MI"):
    """The surrogate on which the engine would run this attack."""
    attack = carom.attack(attack) if isinstance(attack, str | list) else attack
    workload = attack._workload(images, torch.zeros(len(images), dtype=torch.long), None)
    with isolated(CPU, 0):
        return forms_of(as_model(model), workload, precision, CPU).surrogate


def run(surrogate, images, slope):
    """The logits, and the gradient of their sum weighted by `slope(logits)`."""
    batch = Batch(images, torch.zeros(len(images)), None, np.arange(len(images)), Draws.of(images, 0))
    query = Query.of(lambda reading: (reading.logits * slope(reading.logits)).sum(1), len(images))
    reading = evaluate(surrogate, batch, query)
    return reading.logits.detach(), reading.gradient


def wavy(logits):
    return torch.linspace(-1, 1, logits.numel()).view(logits.shape).sin()


def tuned_and_checked(model, passes, images=IMAGES, precision="full", tolerances=(1e-4, 0.02), attack="MI", dropped=()):
    """Assert which passes ran and which were dropped, and that the result is plain autograd's."""
    model = as_model(model)
    surrogate = tuned(model, images, precision, attack)
    assert surrogate.tuning == tuple(name for name in passes if has_onednn(CPU) or name != PACKED), surrogate.notes
    assert len(surrogate.notes) == len(dropped), surrogate.notes
    assert all(words in note for words, note in zip(dropped, surrogate.notes, strict=True)), surrogate.notes
    rewrites = carom.attack(attack).parts.backward
    model = copy.deepcopy(model) if rewrites else model
    for rewrite in rewrites:
        rewrite(model)
    logits, gradient = run(surrogate, images, wavy)
    x = images.clone().requires_grad_()
    expected = model(x)
    assert close(logits, expected, tolerances[0])
    assert close(gradient, torch.autograd.grad(expected, x, wavy(expected))[0], tolerances[1])
    return surrogate


def count(surrogate, kind):
    return sum(isinstance(layer, kind) for graph in surrogate.graphs for layer in graph.modules())
