"""Reading a model's predictions for 8-bit images. It is the user's own module, called plainly."""

import math
from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor, nn

from carom.distributed import Worker
from carom.engine.reference import Reference
from carom.engine.screening import Screen, gains_from_screening
from carom.errors import CaromError
from carom.models.inspect import input_size
from carom.runs.pixels import batches, digest
from carom.runs.probes import make_probes
from carom.store.schema import ABSTAINED

_PIXELS_PER_BATCH = {"cpu": 6 * 224**2, "mps": 16 * 224**2, "cuda": 32 * 224**2}
_IMAGES_TO_MEASURE = 4
_BATCHES_TO_TUNE = 8  # About where the time that tuning takes is earned back.


class Classifier:
    """Predictions for 8-bit images. The model is checked on the first images that it is given, and never changed."""

    def __init__(self, name: str, model: nn.Module, worker: Worker) -> None:
        self.name = name
        self.model = model
        self.worker = worker
        self.expected = 0
        """How many images it will be asked about. That changes its speed, and never a prediction."""
        self._reference: Reference | None = None
        self._screens: dict[torch.Size, Screen] = {}

    def measure(self, images: Tensor) -> Reference:
        """Check the model on these images, unless it has been checked. Raises `CaromError` if it cannot be used."""
        if self._reference is None:
            if len(images) < _IMAGES_TO_MEASURE:
                images = make_probes(list(images), _IMAGES_TO_MEASURE).images
            few = images[:_IMAGES_TO_MEASURE] / 255
            self._reference = Reference(self.model, few, device=self.worker.device, name=self.name)
        return self._reference

    @property
    def varies(self) -> bool:
        """Whether the model was seen to draw at random or to keep state."""
        return self._reference is not None and (self._reference.random or self._reference.stateful)

    def logits(self, images: Tensor, seed: int = 0) -> Tensor:
        return self.measure(images).logits(images / 255, seed)

    def batch_size(self, image: Tensor) -> int:
        if self.measure(image[None]).random:
            return 1  # A draw that a whole batch shares would tie its verdicts together, and narrow the intervals.
        pixels = max(image[0].numel(), math.prod(input_size(self.model) or (1, 1)))
        suitable = max(1, _PIXELS_PER_BATCH[self.worker.device.type] // pixels)
        return min(suitable, self.worker.batch_size or suitable)

    def predict(self, images: Mapping[str, Tensor], classes: int, seed: int = 0) -> dict[str, int]:
        """The class of each image, by id. A random model's draws follow from `seed`, the id and the pixels."""
        if not images:
            return {}
        ids = list(images)
        pixels = list(images.values())
        predictions = dict.fromkeys(ids, ABSTAINED)
        for positions in batches(pixels, min(map(self.batch_size, pixels))):
            first = positions[0]
            draws = xxhash.xxh32_intdigest(ascii((seed, ids[first], digest(pixels[first]))).encode())
            logits = self._deciding_logits(torch.stack([pixels[position] for position in positions]), draws)
            self._check_classes(logits.shape[1], classes)
            best, chosen = logits.max(dim=1)
            for position, score, prediction in zip(positions, best.tolist(), chosen.tolist(), strict=True):
                if not score < torch.inf:
                    raise CaromError(
                        f"{self.name} gives NaN or infinite logits for {ids[position]}, so it has no prediction. "
                        "Check its weights, and its mean and deviation."
                    )
                predictions[ids[position]] = prediction if score > -torch.inf else ABSTAINED
        return predictions

    def _deciding_logits(self, images: Tensor, seed: int) -> Tensor:
        reference = self.measure(images)
        shape = images.shape[1:]
        is_much = self.expected >= _BATCHES_TO_TUNE * self.batch_size(images[0])
        if not self._screens and is_much and len(images) > 1 and gains_from_screening(reference):
            self._screens[shape] = Screen(reference, images / 255)
        return self._screens[shape].logits(images / 255) if shape in self._screens else self.logits(images, seed)

    def _check_classes(self, given: int, classes: int) -> None:
        if given == classes:
            return
        fix = "Use a model of the same classes."
        if {given, classes} == {1000, 1001}:
            longer = "it" if given == 1001 else "the surrogate"
            fix = (
                f"If the first of the 1001 is a background class, give {longer} as MODEL(background=true) or "
                "carom.Model(module, background=True)."
            )
        raise CaromError(
            f"{self.name} gives {given} scores per image, but this run has {classes} classes, so its predictions "
            f"cannot be compared. {fix}"
        )
