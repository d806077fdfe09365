"""`carom study --dry-run`: what is left to do, timed on a few of the study's own images."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from carom.attacks.attack import attack
from carom.attacks.rounding import quantise
from carom.data.images import encode_png
from carom.runs.classifiers import Classifier
from carom.runs.job import AttackJob
from carom.store.folder import RunFolder
from carom.studies.study import Study

_RECORD_BYTES = 400


@dataclass
class Estimate:
    cells: int
    runs: int  # cells with the same settings share a run
    runs_left: int = 0
    gradients: int = 0  # over all images, counting each member of an ensemble
    seconds: float = 0.0  # on one device like this one
    disk: int = 0  # bytes


def _timed(work: Callable[[], object]) -> float:
    work()  # the first call pays for tuning and caches
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _trial(job: AttackJob) -> tuple[float, int]:
    """Seconds per gradient, and the bytes of one adversarial file."""
    task = job.task
    timed = attack("MI", steps=2)
    clean = task.example.expand(task.surrogate.classifier.batch_size(task.example), -1, -1, -1)
    labels = torch.zeros(len(clean), dtype=torch.long)
    craft = partial(
        timed.craft, task.surrogate.model, clean / 255, labels, precision=job.precision, device=job.worker.device
    )
    seconds = _timed(craft) / (len(clean) * timed.cost)
    noisy = attack("Noise").craft(task.surrogate.model, clean[:1] / 255, labels[:1], device=job.worker.device).images
    return seconds, len(encode_png(quantise(clean[:1], noisy, timed.eps, "linf")[0]))


def estimate(study: Study) -> Estimate:
    """Load each model once and time it. Nothing is written."""
    count = len(study.inputs.data)
    total = Estimate(cells=len(study.index.cells), runs=sum(map(len, study.plan.runs.values())))
    examples: dict[torch.Size, torch.Tensor] = {}
    classes: dict[torch.Size, int] = {}
    folders: dict[torch.Size, list[RunFolder]] = {}
    for key in study.plan.runs:
        trials: dict[tuple[torch.Size, str], tuple[float, int]] = {}
        for job in study.jobs(key):
            shape = job.task.example.shape
            folders.setdefault(shape, []).append(job.folder)
            if shape not in examples:
                examples[shape] = job.task.example
                classes[shape] = job.task.classes
                total.disk += count * len(encode_png(job.task.example)) * (not job.folder.started())
            left = job.images_left()
            if left:
                total.disk += job.probes.images.numel() * (not job.folder.started())
                if (shape, job.precision) not in trials:
                    trials[shape, job.precision] = _trial(job)
                seconds, size = trials[shape, job.precision]
                total.runs_left += 1
                total.gradients += left * job.attack.cost * len(key[0])
                total.seconds += left * job.attack.cost * seconds
                total.disk += left * (size + _RECORD_BYTES)
    for victim in study.victims:
        classifier = Classifier(victim.name, victim.load(), study.worker)
        for shape, example in examples.items():
            scored = [run.results_file.exists() and victim.name in run.results().victims for run in folders[shape]]
            left = scored.count(False)
            if left:
                classifier.predict({"the first image": example}, classes[shape])
                batch = example.expand(classifier.batch_size(example), -1, -1, -1)
                total.seconds += (left + 1) * count * _timed(partial(classifier.logits, batch)) / len(batch)
    return total
