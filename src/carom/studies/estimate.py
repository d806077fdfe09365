"""`carom study --dry-run`: what is left to do, timed on a few of the study's own images."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch

from carom.attacks.attack import attack
from carom.attacks.rounding import quantise
from carom.data.images import encode_png
from carom.runs.classifiers import Classifier
from carom.runs.job import AttackJob, Job
from carom.runs.sources import NamedModel
from carom.store.folder import RunFolder
from carom.studies.study import Study

_RECORD_BYTES = 400
_IMAGES_TRIED = 2


@dataclass
class Estimate:
    cells: int
    runs: int  # cells with the same settings share a run
    runs_left: int = 0
    gradients: int = 0  # over all images, counting each member of an ensemble
    seconds: float = 0.0  # on one device like this one
    disk: int = 0  # bytes


class _Price(NamedTuple):
    """Of one adversarial image."""

    gradients: float
    seconds: float
    disk: float


@dataclass
class _Shape:
    """The folders whose images have one shape."""

    example: torch.Tensor
    classes: int
    folders: list[RunFolder] = field(default_factory=list)


def estimate(study: Study) -> Estimate:
    """Load each model once and time it. Nothing is written."""
    count = len(study.inputs.data)
    total = Estimate(cells=len(study.index.cells), runs=sum(map(len, study.plan.runs.values())))
    shapes: dict[torch.Size, _Shape] = {}
    for key in study.plan.runs:
        prices = _Prices()
        for job in study.jobs(key):
            example = job.task.example
            is_new = not job.folder.started()
            if example.shape not in shapes:
                shapes[example.shape] = _Shape(example, job.task.classes)
                total.disk += count * len(encode_png(example)) if is_new else 0
            folders = [job.folder, *(each.folder for each in job.step_jobs.values())]
            shapes[example.shape].folders += folders
            left = job.images_left()
            if left:
                price = prices.of(job)
                total.runs_left += 1
                total.gradients += round(left * price.gradients * len(key.specs))
                total.seconds += left * price.seconds
                probes = job.probes.images.numel() if is_new else 0
                total.disk += len(folders) * round(probes + left * (price.disk + _RECORD_BYTES))
    for victim in study.victims:
        total.seconds += _seconds_to_score(victim, list(shapes.values()), study)
    return total


def _timed(work: Callable[[], object]) -> float:
    work()  # the first call pays for tuning and caches
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class _Prices:
    """What an image costs on one surrogate, measured once for each kind of job."""

    def __init__(self) -> None:
        self._measured: dict[object, _Price] = {}

    def of(self, job: Job) -> _Price:
        if not isinstance(job, AttackJob):
            kind: object = (job.task, repr(job.manifest.attack))
            if kind not in self._measured:
                self._measured[kind] = _tried(job)
            return self._measured[kind]
        kind = (job.task.example.shape, job.precision)
        if kind not in self._measured:
            self._measured[kind] = _one_gradient(job)
        _, seconds, disk = self._measured[kind]
        return _Price(job.attack.cost, job.attack.cost * seconds, disk)


def _one_gradient(job: AttackJob) -> _Price:
    task = job.task
    model = task.surrogate.model
    device = job.worker.device
    timed = attack("MI", steps=2)
    clean = task.example.expand(task.surrogate.classifier.batch_size(task.example), -1, -1, -1)
    labels = torch.zeros(len(clean), dtype=torch.long)
    craft = partial(timed.craft, model, clean / 255, labels, precision=job.precision, device=device)
    seconds = _timed(craft) / (len(clean) * timed.cost)
    noisy = attack("Noise").craft(model, clean[:1] / 255, labels[:1], device=device).images
    return _Price(1, seconds, len(encode_png(quantise(clean[:1], noisy, timed.eps, "linf")[0])))


def _tried(job: Job) -> _Price:
    """Another library's attack states no cost, so it is run on the first images."""
    unit = job.units()[0][:_IMAGES_TRIED]
    _, pairs = job.make(unit, map(job.read, unit), lambda _: None)
    if not pairs:
        return _Price(0, 0, len(encode_png(job.task.example)))
    return _Price(
        gradients=fmean(pair.record.gradients for pair in pairs),
        seconds=fmean(pair.record.seconds for pair in pairs),
        disk=fmean(len(encode_png(pair.adversarial)) for pair in pairs),
    )


def _seconds_to_score(victim: NamedModel, shapes: list[_Shape], study: Study) -> float:
    classifier = Classifier(victim.name, victim.load(), study.worker)
    seconds = 0.0
    for shape in shapes:
        scored = [run.results_file.exists() and victim.name in run.results().victims for run in shape.folders]
        if all(scored):
            continue
        classifier.predict({"the first image": shape.example}, shape.classes)
        batch = shape.example.expand(classifier.batch_size(shape.example), -1, -1, -1)
        images = (scored.count(False) + 1) * len(study.inputs.data)  # the clean ones too
        seconds += images * _timed(partial(classifier.logits, batch)) / len(batch)
    return seconds
