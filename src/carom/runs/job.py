"""One run folder's worth of crafting: its manifest, and the making of one unit of its images."""

import json
import platform
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from carom.attacks.attack import Attack
from carom.attacks.rounding import quantise
from carom.data.images import encode_png
from carom.distributed import Worker
from carom.engine.hardware import resolve_precision
from carom.errors import CaromError
from carom.runs import pixels
from carom.runs.task import Target, Task
from carom.store.files import Scratch
from carom.store.folder import RunFolder
from carom.store.schema import ABSTAINED, AttackInfo, ImageRecord, Manifest

STAGE = "images"

_UNIT = {"cpu": 8, "mps": 16, "cuda": 32}
_LIBRARIES = ("carom", "torch", "torchvision", "timm", "transformers", "pillow", "numpy")


@dataclass
class Item:
    """An image on its way to the disk."""

    index: int
    record: ImageRecord
    clean: Tensor
    adversarial: Tensor


def _identity(manifest: Manifest) -> dict[str, Any]:
    """What decides a run's images, by the words that a refusal uses."""
    return {
        "eps": manifest.eps,
        "norm": manifest.norm,
        "attack": manifest.attack and manifest.attack.recipe,
        "steps": manifest.attack and manifest.attack.steps,
        "attack settings": manifest.attack and manifest.attack.settings,
        "seed": manifest.seed,
        "target": manifest.target,
        "surrogate weights": [member.digest for member in manifest.surrogates],
        "preprocessing": [member.behaviour for member in manifest.surrogates],
        "ensemble weights": [member.weight for member in manifest.surrogates],
        "number of images": manifest.data.count,
        "data": manifest.data.digest,
        "size": manifest.size,
        "precision": manifest.precision,
    }


def describe(attack: Attack) -> AttackInfo:
    return AttackInfo(
        name=attack.name,
        recipe=attack.recipe,
        steps=attack.steps,
        alpha=attack.alpha,
        cost=attack.cost,
        settings=attack.settings(),
    )


class Job:
    """Pairs of clean and adversarial images for one folder. Subclasses say where the adversarial ones come from."""

    work_per_image = 1

    def __init__(self, folder: RunFolder, task: Task, worker: Worker, **settings: Any) -> None:
        self.folder, self.task, self.worker, self.scratch = folder, task, worker, Scratch(folder.path)
        device = worker.device
        defaults = {
            "surrogates": task.surrogate.infos,
            "data": task.info,
            "labeller": None if task.data.labelled else task.surrogate.classifier.name,
            "classes": task.classes,
            "size": task.size,
            "channels": task.channels,
            "unit": worker.batch_size or _UNIT.get(device.type, _UNIT["cpu"]),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        }
        self.manifest = Manifest.model_validate(defaults | settings)
        if folder.started():
            self.adopt()

    def adopt(self) -> None:
        """Continue what the folder holds, in its own units, or refuse if that was made differently."""
        stored = self.folder.manifest()
        there, here = _identity(stored), _identity(self.manifest)
        if key := next((key for key in here if here[key] != there[key]), None):
            raise CaromError(
                f"{self.folder.path} holds a run with different {key} ({there[key]} there, {here[key]} now), "
                "and was left untouched. Give another folder, or repeat the original command."
            )
        if self.folder.results_file.exists() and not (self.folder.path / "clean").is_dir():
            raise CaromError(f"{self.folder.path} has results, but its images are gone. Give another folder.")
        self.manifest = stored

    def begin(self) -> None:
        if not self.folder.started():
            self.scratch.clear()
            self.scratch.write_json(self.folder.manifest_file, self.manifest)
            # A folder with both adversarial/ and clean/ is never read as data, should the run lie inside its own.
            (self.folder.path / "adversarial").mkdir(exist_ok=True)
            self.scratch.write(self.folder.classes_file, [json.dumps(self.task.class_names).encode()])

    def units(self) -> list[range]:
        count, unit = self.manifest.data.count, self.manifest.unit
        return [range(start, min(start + unit, count)) for start in range(0, count, unit)]

    def images_left(self) -> int:
        if self.folder.results_file.exists():
            return 0
        return sum(len(unit) for number, unit in enumerate(self.units()) if not self.scratch.has(STAGE, number))

    def read(self, index: int) -> tuple[Tensor, Tensor] | str:
        """The clean image and where its adversarial one starts, or why it is skipped."""
        clean = self.task.read(index)
        return clean if isinstance(clean, str) else (clean, clean)

    def perturb(self, items: Sequence[Item], advance: Callable[[int], None]) -> None:
        """Finish the adversarial images of one batch, and report `work_per_image` for each."""
        advance(len(items))

    def make(
        self, unit: range, images: Iterable[tuple[Tensor, Tensor] | str], advance: Callable[[int], None]
    ) -> tuple[list[ImageRecord], list[Item]]:
        """A record for every image of the unit, and the items to save."""
        records, pairs, items = {}, {}, []
        for index, read in zip(unit, images, strict=True):
            records[index] = ImageRecord(id=self.task.data.samples[index].id)
            if isinstance(read, str):
                records[index].skipped = read
            else:
                pairs[index] = read
        labels = self.task.labels({index: clean for index, (clean, _) in pairs.items()})
        for (index, pair), label in zip(pairs.items(), labels, strict=True):
            record = records[index]
            target = self.task.target(index, label, self.manifest.target, self.manifest.seed)
            if label == ABSTAINED:
                record.skipped = "It has no label, and the surrogate abstains on it."
            elif label == target:
                record.skipped = "It is already of the target class."
            else:
                record.label, record.target = label, target
                items.append(Item(index, record, *pair))
        advance((len(unit) - len(items)) * self.work_per_image)
        for positions in pixels.batches([item.clean for item in items], self.worker.batch_size or len(unit)):
            self.perturb([items[position] for position in positions], advance)
        return list(records.values()), items

    def save(self, item: Item, twin: RunFolder | None) -> None:
        """Write an item's files and complete its record. `twin` is a folder that has the same clean images."""
        record, manifest = item.record, self.manifest
        if twin and twin.clean(record.id).is_file():
            self.scratch.share(twin.clean(record.id), self.folder.clean(record.id))
        else:
            self.scratch.write(self.folder.clean(record.id), [encode_png(item.clean)])
        self.scratch.write(self.folder.adversarial(record.id), [encode_png(item.adversarial)])
        record.digest = f"{pixels.digest(item.clean)} {pixels.digest(item.adversarial)}"
        record.distortion = pixels.measure(item.clean, item.adversarial)
        record.over_budget = pixels.breaks_budget(record.distortion, manifest.eps, manifest.norm)


class AttackJob(Job):
    def __init__(
        self, folder: RunFolder, task: Task, worker: Worker, attack: Attack, seed: int, target: Target, precision: str
    ) -> None:
        if precision == "auto" and folder.started():  # Another device may resolve it differently.
            precision = folder.manifest().precision.replace("unknown", "auto")
        self.attack, self.precision, self.work_per_image = attack, precision, max(attack.cost, 1)
        settings = {"attack": describe(attack), "eps": attack.eps, "norm": attack.norm, "seed": seed, "target": target}
        super().__init__(folder, task, worker, **settings, precision=resolve_precision(precision, worker.device))

    def perturb(self, items: Sequence[Item], advance: Callable[[int], None]) -> None:
        attack, seed = self.attack, self.manifest.seed
        clean = torch.stack([item.clean for item in items])
        partners = self.task.partners(seed, clean.shape[1:]) if attack.needs_partners else None
        start = time.perf_counter()
        crafted = attack.craft(
            self.task.surrogate.model,
            clean / 255,
            torch.tensor([item.record.label for item in items]),
            targets=None if self.manifest.target is None else torch.tensor([item.record.target for item in items]),
            seed=seed,
            precision=self.precision,
            device=self.worker.device,
            partners=partners,
            progress=advance,
        )
        seconds = (time.perf_counter() - start) / len(items)
        advance(len(items) * (self.work_per_image - attack.cost))
        adversarial = quantise(clean, crafted.images, attack.eps, attack.norm)
        for item, image, flagged in zip(items, adversarial, crafted.flagged.tolist(), strict=True):
            item.adversarial, record = image, item.record
            record.flagged, record.gradients = flagged, crafted.gradients
            record.precision, record.seconds = crafted.precision, seconds
