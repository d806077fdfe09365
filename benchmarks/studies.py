"""Processor time of each kind of study row, on tiny models, so that what is timed is carom's own work.

python benchmarks/studies.py 100 1000
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import carom

SIDE = 32


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 15 * 15, 10)).eval()


def two_steps(model, images, labels, eps):
    for _ in range(2):
        images = images.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(images), labels), images)
        images = (images + eps / 2 * gradient.sign()).clamp(0, 1)
    return images


def measure(count, place):
    images = torch.rand(count, 3, SIDE, SIDE)
    models = {"surrogates": network(0), "victims": network(1)}
    data = (images, models["surrogates"](images).argmax(1))
    seconds = {}

    def timed(name, work, *arguments, **options):
        start = time.process_time()
        result = work(*arguments, **options)
        seconds[name] = time.process_time() - start
        return result

    def study(name, attack, **settings):
        grid = models | {"attacks": [attack], "steps": 2} | settings
        return timed(name, carom.study, grid, data=data, out=place / name, accuracy_check=False)

    plain = study("parts", [carom.parts.MI()])
    (exported,) = timed("export", carom.export, plain, place / "export")
    study("function", two_steps)
    study("images", {"images": exported / "adversarial"})
    study("mask", "MI", mask=torch.eye(SIDE))
    study("bicubic", "MI", size=SIDE - 1, resize="bicubic")
    along = study("four steps scored", "MI", steps=4, score_steps="all")
    timed("their frame", along.to_frame, per_step=True)
    timed("their figure", carom.plot, along)
    return seconds


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        measure(8, Path(scratch, "warm-up"))
        for count in map(int, sys.argv[1:] or [100, 1000]):
            seconds = measure(count, Path(scratch, str(count)))
            print(f"{count} images:", ", ".join(f"{name} {value:.2f} s" for name, value in seconds.items()), flush=True)
