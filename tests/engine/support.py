"""Comparing a tuned copy with the model that it was made from."""

import copy
from contextlib import nullcontext

import pytest
import torch

import carom
import tiny
from carom.engine.hardware import has_onednn, resolve_precision
from carom.engine.tuning import prepare
from emulation import EmulatedBf16

CPU = torch.device("cpu")
IMAGES, LABELS = tiny.images(), torch.arange(4)
x86 = pytest.mark.skipif(not has_onednn(CPU), reason="needs oneDNN on x86")
bf16_kernels = nullcontext if resolve_precision("auto", CPU) == "bf16" else EmulatedBf16


def close(actual, expected, tolerance):
    return (actual - expected).norm() <= tolerance * expected.norm()


def tuned_and_checked(model, images=IMAGES, precision="full", tolerances=(1e-4, 0.02), edits=()):
    model = model if isinstance(model, carom.Model) else carom.Model(model)
    surrogate = prepare(model, images.shape[1:], precision, CPU, edits)
    if edits:
        model = copy.deepcopy(model)
    for edit in edits:
        edit(model)
    logits, pull_back = surrogate.run(images)
    x = images.clone().requires_grad_()
    expected = model(x)
    slope = torch.linspace(-1, 1, logits.numel()).view(logits.shape).sin()
    assert close(logits, expected, tolerances[0])
    assert close(pull_back(slope), torch.autograd.grad(expected, x, slope)[0], tolerances[1])
    return surrogate


def count(surrogate, kind):
    return sum(isinstance(layer, kind) for graph in surrogate.graphs for layer in graph.modules())
