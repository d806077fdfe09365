"""Any torch Dataset or DataLoader as carom's data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from carom.data import depth
from carom.data.folders import OR_MODEL
from carom.data.images import Decoding, to_pillow, to_tensor
from carom.data.label_file import LABEL_HEADINGS, NOT_LABELS, plain_heading
from carom.data.loader import Collated, indices_of, stream
from carom.data.samples import Data, Sample, id_of_row
from carom.errors import CaromError

_IMAGE_KEYS = ("image", "img", "pixel_values", "images", "x")


class _Parts(NamedTuple):
    image: Any
    label: Any = None
    target: Any = None


@dataclass(frozen=True, eq=False)
class DatasetImage:
    """One item's image, fetched again whenever it is needed so that a large Dataset is never held in memory."""

    dataset: Any
    index: int
    fingerprint: bytes
    sixteen_bit_peak: int | None

    def read(self, decoding: Decoding) -> Tensor:
        image = _as_pillow(_split(self.dataset[self.index]).image, self.index, decoding.pixel_max)
        if _fingerprint(image) != self.fingerprint:
            raise CaromError(f"The Dataset's item {self.index} changes between reads. Remove its random transforms.")
        if depth.is_deep_grey(image):
            white = decoding.pixel_max or depth.white_of(image)
            image = Image.fromarray(_eight_bits(np.asarray(image), white, self.index))
        return to_tensor(image, decoding.size, decoding.channels)

    def digest(self) -> bytes:
        return self.fingerprint

    def peak(self) -> int | None:
        return self.sixteen_bit_peak

    def shades(self, pixel_max: float | None) -> np.ndarray | None:
        image = _split(self.dataset[self.index]).image
        if isinstance(image, Image.Image):
            return np.asarray(image) / (pixel_max or depth.white_of(image)) if depth.is_deep_grey(image) else None
        pixels = _channels_first(image, self.index)
        return None if pixels.dtype == torch.uint8 else pixels.permute(1, 2, 0).double().numpy() / (pixel_max or 1)


def open_dataset(
    source: Any, limit: int | None, label_base: int, pixel_max: float | None = None, with_labels: bool = True
) -> Data:
    """Items are an image, (image, label), (image, label, target), or a dict with `image` and perhaps `label`."""
    items, indices = _indexable(source, limit)
    samples = []
    for index in indices[:limit]:
        item = items[index]
        parts = _split(item)
        image = _as_pillow(parts.image, index, pixel_max)
        peak = int(np.asarray(image).max()) if image.mode.startswith("I") else None
        sample = Sample(id_of_row(index), None, None, DatasetImage(items, index, _fingerprint(image), peak))
        if with_labels:
            if parts.label is None:
                _refuse_unknown_keys(item)
            label = _class(parts.label, index, label_base)
            sample = replace(sample, label=label, target=_class(parts.target, index, label_base))
        samples.append(sample)
    if not samples:
        raise CaromError("The Dataset is empty.")
    if len({sample.label is None for sample in samples}) > 1:
        raise CaromError("Only some of the Dataset's items have labels. Label all of them or none.")
    data = Data(samples, f"{type(source).__name__} from Python", label_base=label_base)
    names = _class_names(source)
    used = [value for sample in samples for value in (sample.label, sample.target) if value is not None]
    if names and data.labelled and not label_base and max(used) < len(names):
        return replace(data, label_names=names, own_numbers=True)
    return data


def _indexable(source: Any, limit: int | None) -> tuple[Any, Sequence[int]]:
    """Something that gives an item for an index, and the indices to use."""
    if isinstance(source, DataLoader):
        if not isinstance(source.dataset, IterableDataset):
            return Collated(source), indices_of(source)
        source = list(islice(stream(source), limit))
    elif isinstance(source, IterableDataset):
        source = list(islice(source, limit))
    elif isinstance(source, tuple) and len(source) == 2 and getattr(source[0], "ndim", 0) == 4:
        images, labels = source
        if len(images) != len(labels):
            raise CaromError(f"The data has {len(images)} images, but {len(labels)} labels.")
        source = list(zip(images[:limit], labels[:limit], strict=True))
    if isinstance(source, Mapping) or not hasattr(source, "__len__") or not hasattr(source, "__getitem__"):
        raise CaromError(f"The data is a {type(source).__name__}. Give a path, a torch Dataset or a DataLoader.")
    return source, range(len(source))


def _class_names(source: Any) -> list[str] | None:
    """What a data set of torchvision's or Hugging Face's calls its labels, unless the user has renumbered them."""
    while isinstance(source, DataLoader) or type(source) is Subset:
        source = source.dataset
    # A subclass with a __getitem__ of its own may return any labels.
    module = getattr(getattr(source, "__getitem__", None), "__module__", None) or ""
    library = module.partition(".")[0]
    names = None
    if library == "torchvision" and getattr(source, "target_transform", None) is None:
        names = getattr(source, "classes", None)
        if hasattr(source, "class_to_idx") and names and list(source.class_to_idx.values()) != list(range(len(names))):
            return None
    elif library == "datasets" and source.features:
        names = getattr(source.features.get(_label_key(source.features)), "names", None)
    return list(names) if names and all(isinstance(name, str) for name in names) else None


def _label_key(item: Mapping[Any, Any]) -> Any:
    keys = {plain_heading(str(key)): key for key in item}
    return next((keys[heading] for heading in LABEL_HEADINGS if heading in keys), None)


def _split(item: Any) -> _Parts:
    if isinstance(item, Mapping):
        image = next((item[key] for key in _IMAGE_KEYS if key in item), item)
        key = _label_key(item)
        return _Parts(image, item.get(key), item.get("target") if key != "target" else None)
    return _Parts(*item[:3]) if isinstance(item, tuple | list) and item else _Parts(item)


def _refuse_unknown_keys(item: Any) -> None:
    if isinstance(item, Mapping):
        keys = [key for key in item if key not in _IMAGE_KEYS and plain_heading(str(key)) not in NOT_LABELS]
        if others := [repr(key) for key in keys if item[key] is not None]:
            raise CaromError(f"The Dataset may have labels under {' or '.join(others)}. Call them label. {OR_MODEL}")


def _as_pillow(image: Any, index: int, pixel_max: float | None) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    pixels = _channels_first(image, index)
    if pixels.dtype != torch.uint8:
        pixels = torch.from_numpy(_eight_bits(pixels.float().numpy(), pixel_max or 1, index))
    return to_pillow(pixels)


def _channels_first(image: Any, index: int) -> Tensor:
    if not isinstance(image, Tensor | np.ndarray):
        raise CaromError(
            f"The Dataset's item {index} holds a {type(image).__name__}. Return a tensor or a PIL image, "
            "alone, first in a tuple, or under the key image."
        )
    pixels = image.detach().cpu() if isinstance(image, Tensor) else torch.from_numpy(image.copy())
    if pixels.ndim == 2:
        pixels = pixels[None]
    elif pixels.ndim == 3 and len(pixels) not in (1, 3):
        pixels = pixels.permute(2, 0, 1)
    if pixels.ndim != 3 or len(pixels) not in (1, 3):
        raise CaromError(f"The Dataset's item {index} has shape {tuple(image.shape)}. Return 1 or 3 channels, as CHW.")
    return pixels


def _eight_bits(values: np.ndarray, white: float, index: int) -> np.ndarray:
    try:
        return depth.to_eight_bits(values, white)
    except ValueError as error:
        raise CaromError(f"The Dataset's item {index} cannot be read as an image: {error}") from None


def _class(value: Any, index: int, base: int) -> int | None:
    if value is None:
        return None
    number = value
    if isinstance(value, Tensor | np.ndarray | np.generic) and value.reshape(-1).shape == (1,):
        number = value.item()
    if not isinstance(number, int | float) or not float(number).is_integer() or number < base:
        raise CaromError(f"The Dataset's item {index} has the label {value!r}. Return a whole number from {base} up.")
    return int(number) - base


def _fingerprint(image: Image.Image) -> bytes:
    return xxhash.xxh3_128_digest(f"{image.mode}{image.size}".encode() + image.tobytes())
