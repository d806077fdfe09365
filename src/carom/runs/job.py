"""One run folder's worth of crafting: its manifest, and the making of one unit of its images."""

import platform
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from numbers import Integral
from statistics import fmean
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from carom.attacks.attack import Attack
from carom.attacks.rounding import quantise
from carom.data.images import encode_png, read_image
from carom.distributed import Worker
from carom.engine.hardware import chunk_size, resolve_precision
from carom.errors import CaromError
from carom.runs import pixels, resuming
from carom.runs.probes import Probes, choose_probes, make_probes, probe_count, spread
from carom.runs.regions import Region
from carom.runs.sources import is_own
from carom.runs.task import Target, Task
from carom.store.files import Scratch
from carom.store.folder import RunFolder, is_whole_png
from carom.store.schema import ABSTAINED, FORMAT, AttackInfo, ImageRecord, Manifest
from carom.store.summary import derived, summarise

STAGE = "images"
MAX_STEPS_SCORED = 100

ScoreSteps = Literal["all"] | int | Iterable[int] | None

_SMALLEST_UNIT = {"cpu": 8, "mps": 16, "cuda": 32}
_FEWEST_UNITS = 8  # Larger units must still leave something to resume from, and to share among workers.
_REPEATED_PIXELS = 0.9  # Another surrogate gets about half of them right by chance.
_LIBRARIES = ("carom", "torch", "torchvision", "timm", "transformers", "pillow", "numpy")


@dataclass
class ImagePair:
    """A clean image and its adversarial one, on their way to the disk."""

    record: ImageRecord
    clean: Tensor
    adversarial: Tensor
    earlier: dict[int, "ImagePair"] = field(default_factory=dict)  # by step, where steps along the way are scored


@dataclass(frozen=True)
class Sizing:
    """What a few images from across the data show."""

    probes: Probes
    pixels: int  # of the largest


_sizings: WeakKeyDictionary[Task, Sizing] = WeakKeyDictionary()  # A study has many jobs for each task.


def sizing(task: Task) -> Sizing:
    if task not in _sizings:
        count = probe_count(task.example, task.classes)
        reads = map(task.read, spread(len(task.data), count // 2))
        images = [image for image in reads if isinstance(image, Tensor)] or [task.example]
        alike = [image for image in images if image.shape == task.example.shape] or [task.example]
        _sizings[task] = Sizing(make_probes(alike, count), max(image[0].numel() for image in images))
    return _sizings[task]


def _default_unit(task: Task, device: torch.device) -> int:
    """Small images go in large batches, or the time would go on Python and not on the model."""
    suitable = min(chunk_size(device, sizing(task).pixels), len(task.data) // _FEWEST_UNITS)
    return max(suitable, _SMALLEST_UNIT[device.type])


def in_units(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}


def describe(attack: Attack) -> AttackInfo:
    return AttackInfo(
        name=attack.name,
        recipe=attack.recipe,
        steps=attack.steps,
        alpha=attack.alpha,
        cost=attack.cost,
        settings=attack.settings(),
    )


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def steps_to_score(attack: Attack, wanted: ScoreSteps) -> list[int]:
    """Those of the wanted steps that the attack takes, and its last."""
    if wanted is None:
        return []
    last = attack.total_steps
    if isinstance(wanted, str) and wanted.lower() == "all":
        wanted = range(1, last + 1)
    steps: list[Any] = list(wanted) if isinstance(wanted, Iterable) else [wanted]
    if not all(map(_is_count, steps)):
        raise CaromError(
            f'score_steps is {wanted!r:.60}. Give "all", or numbers of steps from 1 up, such as [1, 2, 5].'
        )
    scored = sorted({int(step) for step in steps if int(step) < last} | {last})
    if len(scored) > MAX_STEPS_SCORED:
        raise CaromError(
            f"{len(scored)} steps would each be saved and scored, and the limit is {MAX_STEPS_SCORED}. "
            "Give score_steps a shorter list."
        )
    return scored


class Job:
    """Pairs of clean and adversarial images for one folder. Subclasses say where the adversarial ones come from."""

    work_per_image = 1

    def __init__(
        self,
        folder: RunFolder,
        task: Task,
        worker: Worker,
        has_surrogates: bool,
        region: Region | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are fields of the manifest. Without `has_surrogates`, the task's model only labels the data."""
        self.folder = folder
        self.task = task
        self.worker = worker
        self.region = region
        self.step_jobs: dict[int, Job] = {}  # for the folders of steps along the way, which this job's work fills
        self.scratch = Scratch(folder.path)
        self.probes = sizing(task).probes
        self._has_surrogates = has_surrogates
        device = worker.device
        defaults = {
            "surrogates": task.surrogate.infos(self.probes) if self._has_surrogates else [],
            "data": task.info,
            "labeller": None if task.data.labelled else task.surrogate.classifier.name,
            "classes": task.classes,
            "mask": region.info if region else None,
            "size": task.size,
            "resize": task.resize,
            "channels": task.channels,
            "unit": worker.batch_size or _default_unit(task, device),
            "device": device_name(device),
            "versions": versions(),
        }
        self.manifest = Manifest.model_validate(defaults | settings)
        if folder.started():
            self.adopt()
            if folder.results_file.exists():
                folder.check_images()
            if folder.manifest().format < FORMAT:
                self.confirm_format_1()

    @property
    def clean_kind(self) -> Hashable:
        """Equal for jobs on the same data whose clean images are the same."""
        return self.manifest.size, self.manifest.resize, self.manifest.channels

    def adopt(self) -> None:
        """Continue what the folder holds, in its own units, or refuse if that was made differently."""
        folder = self.folder
        stored = folder.manifest()
        resuming.check_settings(folder, stored, self.manifest)
        measured = folder.results() if folder.results_file.exists() else stored
        self.probes = choose_probes(folder, measured, self.probes) or self.probes
        if self._has_surrogates:
            self.manifest.surrogates = self.task.surrogate.infos(self.probes)
        resuming.check_surrogates(folder, stored, self.manifest)
        # Labels can follow from the surrogate, so a difference in that is named first.
        if stored.data.digest != self.manifest.data.digest:
            raise resuming.refusal(folder, "with different data: other files, pixels or labels")
        if stored.format < FORMAT:
            stored = stored.model_copy(update={"format": FORMAT, "surrogates": self.manifest.surrogates})
        self.manifest = stored

    def confirm_format_1(self) -> None:
        """Format 1 cannot show that a model's code was edited. Refuse, unless something else shows that it was not."""

    def begin(self) -> None:
        """Write what describes the run. In a folder that has begun, restore that and bring it to the current format."""
        folder = self.folder
        is_new = not folder.started()
        if is_new:
            self.scratch.clear()
            self.scratch.write_json(folder.manifest_file, self.manifest)
        else:
            self.adopt()  # Another command may have used the folder before this one got hold of it.
            if folder.manifest().format < FORMAT:
                self._upgrade()
        # A folder with both adversarial/ and clean/ is never read as data, should the run lie inside its own.
        (folder.path / "adversarial").mkdir(exist_ok=True)
        self.probes.save(folder)
        if is_new or not folder.has_class_names():
            self.scratch.write_class_names(folder, self.task.class_names)
        for job in self.step_jobs.values():
            job.begin()

    def _upgrade(self) -> None:
        folder = self.folder
        if folder.results_file.exists():
            update = {"format": FORMAT, "surrogates": self.manifest.surrogates}
            self.scratch.write_json(folder.results_file, derived(folder.results().model_copy(update=update)))
        self.scratch.write_json(folder.manifest_file, self.manifest)

    def units(self) -> list[range]:
        return in_units(self.manifest.data.count, self.manifest.unit)

    def is_done(self, number: int, unit: range) -> bool:
        """Whether a unit of an unfinished run has all its records and files."""
        records = self.scratch.read(STAGE, number, ImageRecord, len(unit))
        is_whole = records is not None and self.folder.broken_image(records) is None
        return is_whole and all(job.is_done(number, unit) for job in self.step_jobs.values())

    def images_left(self) -> int:
        if self.folder.results_file.exists():
            return 0
        return sum(len(unit) for number, unit in enumerate(self.units()) if not self.is_done(number, unit))

    def read(self, index: int) -> tuple[Tensor, Tensor] | str:
        """The clean image and where its adversarial one starts, or why it is skipped."""
        clean = self.task.read(index)
        return clean if isinstance(clean, str) else (clean, clean)

    def to_label(self, index: int, clean: Tensor) -> Tensor:
        """The image that the surrogate sees where it chooses a label or a target."""
        return clean

    def perturb(self, pairs: Sequence[ImagePair], advance: Callable[[int], None]) -> None:
        """Finish the adversarial images of one batch, and report `work_per_image` for each."""
        advance(len(pairs))

    def make(
        self, unit: range, images: Iterable[tuple[Tensor, Tensor] | str], advance: Callable[[int], None]
    ) -> tuple[list[ImageRecord], list[ImagePair]]:
        """A record for every image of the unit, and the pairs to save."""
        records: list[ImageRecord] = []
        readable: dict[int, ImagePair] = {}
        for index, read in zip(unit, images, strict=True):
            record = ImageRecord(id=self.task.data.samples[index].id)
            records.append(record)
            if isinstance(read, str):
                record.skipped = read
            else:
                readable[index] = ImagePair(record, *read)
        clean = {index: self.to_label(index, pair.clean) for index, pair in readable.items()}
        labels = self.task.labels(clean)
        targets = self.task.targets(clean, labels, self.manifest.target, self.manifest.seed)
        pairs: list[ImagePair] = []
        for pair, label, target in zip(readable.values(), labels, targets, strict=True):
            if label == ABSTAINED:
                pair.record.skipped = "It has no label, and the surrogate abstains on it."
            elif label == target:
                pair.record.skipped = "It is already of the target class."
            else:
                pair.record.label = label
                pair.record.target = target
                pairs.append(pair)
        advance((len(unit) - len(pairs)) * self.work_per_image)
        for positions in pixels.batches([pair.clean for pair in pairs], self.worker.batch_size or len(unit)):
            self.perturb([pairs[position] for position in positions], advance)
        return records, pairs

    def save(self, pair: ImagePair, clean_folder: RunFolder) -> None:
        """Write a pair's files and complete its record. `clean_folder` has the same clean images, or will have."""
        record = pair.record
        manifest = self.manifest
        if clean_folder != self.folder and is_whole_png(clean_folder.clean(record.id)):
            self.scratch.share(clean_folder.clean(record.id), self.folder.clean(record.id))
        else:
            self.scratch.write(self.folder.clean(record.id), [encode_png(pair.clean)])
        self.scratch.write(self.folder.adversarial(record.id), [encode_png(pair.adversarial)])
        record.digest = f"{pixels.digest(pair.clean)} {pixels.digest(pair.adversarial)}"
        record.distortion = pixels.measure(pair.clean, pair.adversarial)
        record.over_budget = pixels.breaks_budget(record.distortion, manifest.eps, manifest.norm)
        if self.region and self.region.is_left_by(pair.clean, pair.adversarial):
            record.over_budget = True
        for step, job in self.step_jobs.items():
            job.save(pair.earlier[step], clean_folder=self.folder)

    def commit(self, number: int, records: list[ImageRecord], pairs: Sequence[ImagePair]) -> None:
        """Mark a unit as done, once its pairs are saved."""
        for step, job in self.step_jobs.items():
            earlier = {pair.record.id: pair.earlier[step].record for pair in pairs}
            job.commit(number, [earlier.get(record.id, record) for record in records], pairs=())
        self.scratch.commit(STAGE, number, records)

    def finish(self) -> None:
        """Gather the units' records, once all are done."""
        if self.folder.results_file.exists():
            return
        for job in self.step_jobs.values():
            job.finish()
        self.scratch.merge(STAGE, len(self.units()), self.folder.images_file)
        self.scratch.write_json(self.folder.results_file, summarise(self.folder))


class AttackJob(Job):
    def __init__(
        self,
        folder: RunFolder,
        task: Task,
        worker: Worker,
        attack: Attack,
        seed: int,
        target: Target,
        precision: str,
        region: Region | None = None,
        score_steps: Sequence[int] = (),
    ) -> None:
        """`score_steps` are as `steps_to_score` gives them."""
        if precision == "auto" and folder.started():  # Another device may resolve it differently.
            precision = folder.manifest().precision.replace("unknown", "auto")
        self.attack = attack
        self.precision = precision
        self.work_per_image = max(attack.cost, 1)
        settings = {"attack": describe(attack), "eps": attack.eps, "norm": attack.norm, "seed": seed, "target": target}
        settings |= {"precision": resolve_precision(precision, worker.device), "score_steps": list(score_steps)}
        super().__init__(folder, task, worker, has_surrogates=True, region=region, **settings)
        for step in score_steps[:-1]:
            at_step = dict(self.manifest) | {"score_steps": [], "step": step}
            self.step_jobs[step] = Job(
                folder.at_step(step), task, worker, has_surrogates=True, region=region, **at_step
            )

    def confirm_format_1(self) -> None:
        """Craft one saved unit again, if the surrogate is the user's own, and compare the pixels."""
        if not any(info.spec is None or is_own(info.spec) for info in self.manifest.surrogates):
            return
        is_finished = self.folder.results_file.exists()
        for number, unit in enumerate(self.units()):
            if not (is_finished or self.is_done(number, unit)):
                continue
            _, pairs = self.make(unit, map(self.read, unit), lambda _: None)
            shares = [self._repeated_share(pair) for pair in pairs]
            if shares and fmean(shares) < _REPEATED_PIXELS:
                raise resuming.unconfirmed(self.folder)
            if shares:
                return

    def _repeated_share(self, pair: ImagePair) -> float:
        path = self.folder.adversarial(pair.record.id)
        if not path.is_file():
            return 0.0
        return float((read_image(path, channels=self.manifest.channels) == pair.adversarial).float().mean())

    def perturb(self, pairs: Sequence[ImagePair], advance: Callable[[int], None]) -> None:
        attack = self.attack
        seed = self.manifest.seed
        records = [pair.record for pair in pairs]
        clean = torch.stack([pair.clean for pair in pairs])
        partners = self.task.partners(seed, clean.shape[1:]) if attack.needs_partners else None
        reported = []

        def progress(gradients: int) -> None:
            reported.append(gradients)
            advance(gradients)

        start = time.perf_counter()
        crafted = attack.craft(
            self.task.surrogate.model,
            clean / 255,
            torch.tensor([record.label for record in records]),
            targets=None if self.manifest.target is None else torch.tensor([record.target for record in records]),
            seed=seed,
            precision=self.precision,
            device=self.worker.device,
            partners=partners,
            progress=progress,
            eight_bit=True,
            mask=self.region.like(clean) if self.region else None,
            keep_steps=list(self.step_jobs),
        )
        seconds = (time.perf_counter() - start) / len(pairs)
        advance(len(pairs) * self.work_per_image - sum(reported))
        adversarial = quantise(clean, crafted.images, attack.eps, attack.norm)
        for row, pair in enumerate(pairs):
            pair.adversarial = adversarial[row]
            pair.record.flagged = bool(crafted.flagged[row])
            pair.record.gradients = round(float(crafted.spent[row]))
            pair.record.precision = crafted.precision
            pair.record.seconds = seconds
        for step, waypoint in crafted.waypoints.items():
            images = quantise(clean, waypoint.images, attack.eps, attack.norm)
            for pair, image, spent in zip(pairs, images, waypoint.spent.tolist(), strict=True):
                so_far = {"gradients": round(spent), "seconds": seconds * step / attack.total_steps}
                pair.earlier[step] = ImagePair(pair.record.model_copy(update=so_far), pair.clean, image)
        records[0].tuning = list(crafted.tuning)
        records[0].fallbacks = list(crafted.notes)
