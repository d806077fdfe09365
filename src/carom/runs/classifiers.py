"""The models of a run: naming them, identifying them, and reading their predictions in full precision."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from carom.distributed import Worker
from carom.engine.copying import private_copy
from carom.engine.isolation import seeded
from carom.errors import CaromError
from carom.models.ensemble import Ensemble
from carom.models.inspect import evaluating, input_size, switches_itself, weights_digest
from carom.runs.pixels import batches
from carom.runs.sources import Source, behaviour
from carom.store.schema import ABSTAINED, SurrogateInfo

_PIXELS_PER_BATCH = {"cpu": 6 * 224**2, "mps": 16 * 224**2, "cuda": 32 * 224**2}


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    backends = torch.backends
    kernels = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]  # type: ignore[attr-defined]
    before = [kernel.fp32_precision for kernel in kernels]
    try:
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        for kernel, precision in zip(kernels, before, strict=True):
            kernel.fp32_precision = precision


class Classifier:
    """Predictions for 8-bit images. The model that it is given is never changed."""

    def __init__(self, name: str, model: nn.Module, worker: Worker) -> None:
        self.name, self._worker, self._size = name, worker, input_size(model) or (1, 1)
        self._layout = torch.channels_last
        tensors = [tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point()]
        is_double = any(parameter.dtype == torch.float64 for parameter in model.parameters())
        self._dtype = torch.float64 if is_double else torch.float32
        device = torch.empty(0, device=worker.device).device
        if switches_itself(model) or any(tensor.device != device or tensor.itemsize < 4 for tensor in tensors):
            model = private_copy(model, device).to(self._dtype)
        self._model = model

    def _forward(self, images: Tensor) -> Tensor:
        try:
            return self._model(images.contiguous(memory_format=self._layout))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if self._layout is torch.contiguous_format:
                shape = "×".join(map(str, images.shape[1:]))
                raise CaromError(f"{self.name} cannot classify {shape} images: {error}") from error
        # Models that call .view() on their activations need the usual layout.
        self._layout = torch.contiguous_format
        return self._forward(images)

    def logits(self, images: Tensor) -> Tensor:
        device = self._worker.device
        with _full_precision(device), seeded(device, 0), evaluating(self._model):
            return self._forward(images.to(device).to(self._dtype).div_(255)).cpu()

    def batch_size(self, image: Tensor) -> int:
        pixels = max(image[0].numel(), self._size[0] * self._size[1])
        suitable = max(1, _PIXELS_PER_BATCH.get(self._worker.device.type, 1) // pixels)
        return min(suitable, self._worker.batch_size or suitable)

    def predict(self, images: Mapping[str, Tensor], classes: int) -> dict[str, int]:
        """The class of each image, by id."""
        if not images:
            return {}
        ids, pixels = list(images), list(images.values())
        predictions = dict.fromkeys(ids, ABSTAINED)
        for positions in batches(pixels, min(map(self.batch_size, pixels))):
            logits = self.logits(torch.stack([pixels[position] for position in positions]))
            if logits.shape != (len(positions), classes):
                raise CaromError(
                    f"{self.name} gives {'×'.join(map(str, logits.shape[1:]))} scores per image, but this run has "
                    f"{classes} classes, so its predictions cannot be compared. Use a model of the same classes."
                )
            best, chosen = logits.max(dim=1)
            for position, score, prediction in zip(positions, best.tolist(), chosen.tolist(), strict=True):
                if not score < torch.inf:
                    raise CaromError(
                        f"{self.name} gives NaN or infinite logits for {ids[position]}, so it has no prediction. "
                        "Check its weights, and its mean and deviation."
                    )
                predictions[ids[position]] = prediction if score > -torch.inf else ABSTAINED
        return predictions


class Surrogate:
    """The loaded model or ensemble that images are crafted on."""

    def __init__(self, sources: Sequence[Source], weights: Sequence[float] | None, worker: Worker) -> None:
        members = [source.load() for source in sources]
        self.model = members[0] if len(members) == 1 else Ensemble(members, weights)
        self.classifier = Classifier(" + ".join(source.name for source in sources), self.model, worker)
        self.infos = [
            SurrogateInfo(
                name=source.name,
                spec=source.spec,
                digest=weights_digest(member),
                behaviour=behaviour(member),
                weight=weight,
            )
            for source, member, weight in zip(sources, members, weights or [1.0] * len(members), strict=True)
        ]


def check_weights(weights: Sequence[float] | None, members: int) -> None:
    if weights and (len(weights) != members or min(weights) <= 0):
        raise CaromError(f"Give one positive weight for each of the {members} surrogates, not {list(weights)}.")
