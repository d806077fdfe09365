"""What a surrogate is asked to classify: the data at one size, labelled in the surrogate's classes."""

import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
import xxhash
from torch import Tensor
from torch.utils.data import Dataset

from carom.attacks.partners import Partners
from carom.data.dataset import Data, open_data
from carom.data.images import BrokenImage
from carom.data.labels import align, check_accuracy
from carom.distributed import THREADS
from carom.errors import CaromError
from carom.models.inspect import class_names, class_synsets, input_channels, input_size
from carom.models.model import MAX_SIDE, Size, as_size
from carom.runs.surrogates import LoadedSurrogate
from carom.store.schema import DataInfo

Target = Literal["data", "random"] | int | None
DataSource = str | Path | Dataset[Any]

_ACCURACY_SAMPLE = 24
_PARTNER_POOL = 64


@dataclass(frozen=True)
class Inputs:
    """Opened data, with what a run records about it."""

    data: Data
    source: str
    digest: str
    readers: int  # a user's Dataset need not be safe to read from several threads


def open_inputs(source: DataSource, limit: int | None, label_base: int | None) -> Inputs:
    data = open_data(source, limit=limit, label_base=label_base)
    on_disk = isinstance(source, str | Path)
    return Inputs(data, str(source) if on_disk else type(source).__name__, data.digest(), THREADS if on_disk else 1)


class Task:
    def __init__(self, inputs: Inputs, surrogate: LoadedSurrogate, size: int | Size | None) -> None:
        model = surrogate.model
        self.inputs, self.surrogate, self.data = inputs, surrogate, inputs.data
        self.size = as_size(size) or input_size(model)
        self.channels = input_channels(model)
        self.example = self._first_image()
        self.classes = surrogate.classifier.logits(self.example[None]).shape[-1]
        if (names := class_names(model)) and len(names) != self.classes:
            raise CaromError(f"{surrogate.classifier.name} has {self.classes} classes, but {len(names)} class names.")
        self.data = align(inputs.data, class_names(model), class_synsets(model), self.classes)
        # The same files can get other labels from another model's classes or another --label-base.
        labelled_digest = repr([inputs.digest, [sample.label for sample in self.data.samples]])
        self.info = DataInfo(
            source=inputs.source,
            layout=self.data.layout,
            digest=xxhash.xxh3_128_hexdigest(labelled_digest.encode()),
            count=len(self.data),
            labels="data" if self.data.labelled else "model",
        )
        self._predicted: dict[str, int] = {}
        self._pool: tuple[tuple[int, torch.Size], Partners] | None = None

    def _first_image(self) -> Tensor:
        for index in range(len(self.data)):
            if isinstance(image := self.read(index), Tensor):
                return image
        raise CaromError(f"None of the images in {self.inputs.source} can be read. {self.read(0)}")

    def read(self, index: int, size: Size | None = None) -> Tensor | str:
        """The clean image, or why there is none."""
        try:
            image = self.data.read(index, size or self.size, self.channels)
        except BrokenImage as error:
            return str(error)
        if max(image.shape) > MAX_SIDE:
            return f"An image over {MAX_SIDE} pixels a side is too large to attack at its own size. Give --size."
        return image

    def _readable(self, indices: Iterable[int], size: Size | None = None) -> dict[int, Tensor]:
        return {index: image for index in indices if isinstance(image := self.read(index, size), Tensor)}

    def _predict(self, images: Mapping[int, Tensor]) -> list[int]:
        ids = {index: self.data.samples[index].id for index in images}
        new = {ids[index]: image for index, image in images.items() if ids[index] not in self._predicted}
        self._predicted |= self.surrogate.classifier.predict(new, self.classes)
        return [self._predicted[ids[index]] for index in images]

    def labels(self, images: Mapping[int, Tensor]) -> list[int]:
        """The data's labels or, where it has none, the surrogate's clean predictions."""
        if self.data.labelled:
            return [label for index in images if (label := self.data.samples[index].label) is not None]
        return self._predict(images)

    def _sample(self, count: int, seed: int) -> list[int]:
        return sorted(random.Random(seed).sample(range(len(self.data)), min(count, len(self.data))))

    def check_accuracy(self) -> None:
        if self.data.labelled and (images := self._readable(self._sample(_ACCURACY_SAMPLE, 0))):
            try:
                check_accuracy(self.data, self._predict(images), self.labels(images), self.classes)
            except CaromError as error:
                raise CaromError(f"{error} If this is expected, pass --no-accuracy-check.") from None

    def partners(self, seed: int, shape: torch.Size) -> Partners:
        """Admix's pool. It depends on the data and the seed alone, so every batch and worker has the same."""
        if self._pool is None or self._pool[0] != (seed, shape):
            images = self._readable(self._sample(_PARTNER_POOL, seed))
            labels = torch.tensor(self.labels(images))
            if self.size is None:
                images = self._readable(images, (shape[1], shape[2]))
            self._pool = (seed, shape), Partners(torch.stack(list(images.values())) / 255, labels)
        return self._pool[1]

    def resolve_target(self, targeted: bool, target: Target) -> Target:
        if target is None and not targeted:
            return None
        missing = [sample.id for sample in self.data.samples if sample.target is None]
        if target is None:
            target = "random" if len(missing) == len(self.data) else "data"
        if target == "data" and missing:
            raise CaromError(f"The data gives no target class for {missing[0]}. Use --target random, or a class index.")
        if target not in ("data", "random") and target not in range(self.classes):
            raise CaromError(f"The target must be data, random or a class in 0..{self.classes - 1}, not {target!r}.")
        return target

    def target(self, index: int, label: int, target: Target, seed: int) -> int | None:
        sample = self.data.samples[index]
        if target == "random":
            return (label + random.Random(ascii((seed, sample.id))).randrange(1, self.classes)) % self.classes
        return sample.target if target == "data" else target

    @cached_property
    def class_names(self) -> list[str] | None:
        folders = self.inputs.data.label_names
        if (names := class_names(self.surrogate.model)) or not (folders and self.data.labelled):
            return names
        pairs = zip(self.inputs.data.samples, self.data.samples, strict=True)
        named = {aligned.label: folders[sample.label or 0] for sample, aligned in pairs}
        return [named.get(label, str(label)) for label in range(self.classes)]
