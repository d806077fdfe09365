"""A float64 problem, and a model that shows what it was asked."""

import torch
from torch import nn

import carom
import tiny

SEEN = []


class Spy(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        SEEN.append(x.detach().clone())
        return self.model(x)


def problem(count=3, height=16, width=20, channels=3):
    """A model, images that stay clear of 0 and 1, and labels of different classes."""
    images = 0.1 + 0.8 * tiny.images(count, height, width, channels).double()
    return tiny.cnn(channels=channels).double(), images, torch.arange(count)


def watch(name, model, images, labels, seed=0, **settings):
    """The adversarial images, and the images that the model saw after the engine had checked it, in order."""
    spy, attack = Spy(model), carom.attack(name, **settings)
    attack(spy, images, labels, seed=seed)
    SEEN.clear()
    adversarial = attack(spy, images, labels, seed=seed)
    return adversarial, torch.cat(SEEN)[1:]  # One probe shows that the model is still the one that was checked.


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-11)
