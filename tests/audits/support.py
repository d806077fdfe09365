"""Linear classifiers, whose robust accuracy has a closed form, and data for them."""

import numpy as np
import torch
from torch import nn

SHAPE = (3, 4, 4)


def linear(seed=0, classes=2):
    """With two classes, FGSM finds its worst case."""
    weight = torch.randn(classes, 48, generator=torch.Generator().manual_seed(seed))
    layer = nn.Linear(48, classes)
    layer.weight.data = weight
    layer.bias.data = -weight.sum(1) / 2
    return nn.Sequential(nn.Flatten(), layer).eval()


def sibling():
    """Mostly agrees with `linear`, and is less robust."""
    model = linear()
    model[1].weight.data += 0.7 * linear(seed=1)[1].weight
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    return model


def spec(name):
    return f"{__file__}:{name}"


class Before(nn.Module):
    """`linear` behind a function of the pixels."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.network = linear()

    def forward(self, images):
        return self.network(self.function(images))


def rounded():
    return Before(lambda images: (images * 255).round() / 255)


def examples(count=40, classes=2):
    """Mid-grey images, so that no budget here reaches 0 or 1. `linear` is wrong on every tenth."""
    images = 0.25 + 0.5 * torch.rand(count, *SHAPE, generator=torch.Generator().manual_seed(7))
    images = (images * 255).round() / 255
    labels = linear(classes=classes)(images).argmax(1)
    labels[::10] = (labels[::10] + 1) % classes
    return images, labels


def save_examples(path, count=40):
    images, labels = examples(count)
    np.savez(path, images=(images * 255).round().byte().numpy(), labels=labels.numpy())
    return path


def radii(model, images, labels, norm="linf"):
    """Each image's distance to the nearest boundary: a margin over the dual norm of its slope. Negative if wrong."""
    weight = model[1].weight.detach().double()
    logits = model(images).detach().double()
    margins = logits.gather(1, labels[:, None]) - logits
    slopes = torch.linalg.vector_norm(weight[labels, None] - weight, 1 if norm == "linf" else 2, dim=2)
    return (margins / slopes).nan_to_num(torch.inf).amin(1)


def survivors(model, images, labels, budgets, norm="linf"):
    distances = radii(model, images, labels, norm)
    return [int((distances > eps).sum()) for eps in budgets]


def curve(model_result):
    return [point.robust for point in model_result.curve]


def only(results):
    (model,) = results.models.values()
    return model
