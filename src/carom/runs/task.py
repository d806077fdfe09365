"""What a surrogate is asked to classify: the data at one size, labelled in the surrogate's classes."""

import random
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Literal, get_args

import torch
import xxhash
from torch import Tensor

from carom.attacks.partners import Partners
from carom.data.accuracy import check_accuracy
from carom.data.images import BrokenImage
from carom.data.labels import align
from carom.data.resizing import with_pillow
from carom.errors import CaromError
from carom.models.inspect import class_names, class_synsets, input_channels, input_size
from carom.models.model import MAX_SIDE, Size, as_size
from carom.runs.inputs import Inputs
from carom.runs.pixels import batches
from carom.runs.surrogates import LoadedSurrogate
from carom.store.schema import DataInfo, Resize

Target = Literal["data", "random", "least-likely"] | int | None

_ACCURACY_SAMPLE = 24
_PARTNER_POOL = 64


def check_resize(resize: str) -> None:
    if resize not in get_args(Resize):
        raise CaromError(f"resize is {resize!r}. Choose from {', '.join(get_args(Resize))}.")


class Task:
    def __init__(
        self, inputs: Inputs, surrogate: LoadedSurrogate, size: int | Size | None, resize: Resize = "bilinear"
    ) -> None:
        check_resize(resize)
        model = surrogate.model
        self.inputs = inputs
        self.surrogate = surrogate
        self.data = inputs.data
        self.size = as_size(size) or input_size(model)
        self.resize = resize
        self.channels = input_channels(model)
        self.example = self._first_image()
        self.classes = surrogate.classifier.logits(self.example[None]).shape[-1]
        names = class_names(model)
        if names and len(names) != self.classes:
            raise CaromError(f"{surrogate.classifier.name} has {self.classes} classes, but {len(names)} class names.")
        self.data = align(inputs.data, names, class_synsets(model), self.classes)
        self.info = DataInfo(
            source=inputs.source,
            layout=self.data.layout,
            digest=self._digest(),
            count=len(self.data),
            labels="data" if self.data.labelled else "model",
        )
        self._predicted: dict[str, int] = {}
        self._partners: dict[tuple[int, torch.Size], Partners] = {}  # the latest only

    def _digest(self) -> str:
        """The same files can get other labels from another model's classes or another --label-base."""
        same_images = [sample.id for sample in self.data.samples] == [sample.id for sample in self.inputs.data.samples]
        images = self.inputs.digest if same_images else self.data.digest()
        return xxhash.xxh3_128_hexdigest(repr([images, [sample.label for sample in self.data.samples]]).encode())

    def _first_image(self) -> Tensor:
        for index in range(len(self.data)):
            if isinstance(image := self.read(index), Tensor):
                return image
        raise CaromError(f"None of the images in {self.inputs.source} can be read. {self.read(0)}")

    def read(self, index: int, size: Size | None = None) -> Tensor | str:
        """The clean image, or why there is none."""
        size = size or self.size
        try:
            if size and self.resize != "bilinear":
                image = with_pillow(self.data.read(index, None, self.channels), size, self.resize)
            else:
                image = self.data.read(index, size, self.channels)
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

    def assume_predictions(self, predictions: Mapping[str, int]) -> None:
        """Label unlabelled images with another model's predictions, by id, in place of the surrogate's."""
        self._predicted |= predictions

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
        if (seed, shape) not in self._partners:
            images = self._readable(self._sample(_PARTNER_POOL, seed))
            labels = torch.tensor(self.labels(images))
            if self.size is None:
                images = self._readable(images, (shape[1], shape[2]))
            self._partners = {(seed, shape): Partners(torch.stack(list(images.values())) / 255, labels)}
        return self._partners[seed, shape]

    def resolve_target(self, targeted: bool, target: Target) -> Target:
        if target is None and not targeted:
            return None
        missing = [sample.id for sample in self.data.samples if sample.target is None]
        if target is None:
            target = "random" if len(missing) == len(self.data) else "data"
        if target == "data" and missing:
            raise CaromError(f"The data gives no target class for {missing[0]}. Use --target random, or a class index.")
        if target not in ("data", "random", "least-likely") and target not in range(self.classes):
            raise CaromError(
                f"The target must be data, random, least-likely or a class in 0..{self.classes - 1}, not {target!r}."
            )
        return target

    def targets(
        self, images: Mapping[int, Tensor], labels: Sequence[int], target: Target, seed: int
    ) -> list[int | None]:
        """The class to aim each clean image at. It does not depend on which other images come with it."""
        samples = [self.data.samples[index] for index in images]
        if target == "least-likely":
            return list(self._least_likely(list(images.values()), labels))
        if target == "random":
            draws = [random.Random(ascii((seed, sample.id))).randrange(1, self.classes) for sample in samples]
            return [(label + draw) % self.classes for label, draw in zip(labels, draws, strict=True)]
        return [sample.target if target == "data" else target for sample in samples]

    def _least_likely(self, images: Sequence[Tensor], labels: Sequence[int]) -> list[int]:
        """The class with the surrogate's lowest logit (Kurakin et al., 2017), other than the label."""
        classifier = self.surrogate.classifier
        chosen = {}
        for positions in batches(images, min(map(classifier.batch_size, images), default=1)):
            logits = classifier.logits(torch.stack([images[position] for position in positions]))
            for position, ranking in zip(positions, logits.argsort(dim=1, stable=True)[:, :2].tolist(), strict=True):
                lowest, next_lowest = ranking
                chosen[position] = next_lowest if lowest == labels[position] else lowest
        return [chosen[position] for position in range(len(images))]

    @cached_property
    def class_names(self) -> list[str] | None:
        """The model's names for its classes, or else the data's."""
        names = class_names(self.surrogate.model)
        if names or not self.data.class_names:
            return names
        return [self.data.class_names.get(label, str(label)) for label in range(self.classes)]
