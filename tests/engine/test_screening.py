"""The tuned copy that speeds up scoring never changes a verdict."""

import torch
from torch import nn

import carom
import tiny
from carom.distributed import Worker
from carom.engine.reference import Reference
from carom.engine.screening import Screen
from carom.runs.classifiers import Classifier

IMAGES = tiny.images(8)


def test_the_module_decides_close_cases_and_only_those():
    model = tiny.cnn()
    logits = model(IMAGES)
    first, second = logits[5].topk(2).indices
    model[-1].bias.data[second] += (logits[5, first] - logits[5, second]).detach()
    reference = Reference(carom.Model(model), IMAGES)
    screen = Screen(reference, IMAGES)
    screened = screen.logits(IMAGES)
    assert screen.referred == 1
    assert torch.equal(screened[5:6], reference.logits(IMAGES[5:6]))
    torch.testing.assert_close(screened, model(IMAGES), atol=1e-3, rtol=1e-3)


def test_only_a_long_job_on_a_simple_network_is_screened(caplog):
    class Noisy(nn.Module):
        def forward(self, x):
            return x + 0.1 * torch.randn_like(x)

    def is_screened(model, expected):
        classifier = Classifier("The victim", carom.Model(model), Worker("cpu"))
        classifier.expected = expected
        caplog.clear()
        with caplog.at_level("INFO", "carom"):
            classifier.predict({str(n): (255 * image).round().byte() for n, image in enumerate(IMAGES)}, 10)
        return "Tuning: folded norms" in caplog.text

    assert is_screened(tiny.cnn(), 10**6)
    assert not is_screened(tiny.cnn(), 16)
    assert not is_screened(nn.Sequential(Noisy(), tiny.cnn()), 10**6)
