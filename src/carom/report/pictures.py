"""Images as they go into a page, and which few to show."""

import base64
import io
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

T = TypeVar("T")

_SIDE = 224


def data_uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def thumbnail(image: Tensor, shrink: Image.Resampling = Image.Resampling.BICUBIC) -> str:
    """An 8-bit RGB image, for the page."""
    picture = Image.fromarray(image.permute(1, 2, 0).numpy())
    scale = _SIDE / max(picture.size)
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    picture = picture.resize(size, Image.Resampling.NEAREST if scale > 1 else shrink)
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=80, subsampling=0)
    return data_uri("jpeg", file.getvalue())


def perturbation(clean: Tensor, adversarial: Tensor) -> str:
    """The change between two images in 0..255, for the page, with its largest value stretched to the full range."""
    change = adversarial.float() - clean
    stretched = 127.5 + 127.5 * change / change.abs().max().clamp(min=1e-6)
    # Averaging neighbours would fade a perturbation, which is mostly fine detail.
    return thumbnail(stretched.byte(), Image.Resampling.NEAREST)


def spread(items: Sequence[T], count: int) -> list[T]:
    """Up to `count` items, evenly spaced from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(count, len(items)))
    return [items[round(place)] for place in places]


def across_classes(labels: Sequence[int], count: int) -> list[int]:
    """The places of up to `count` images, of as many different classes as there are.

    Even spacing alone falls in step with data whose classes take turns, and passes over small classes.
    """
    by_class: dict[int, list[int]] = {}
    for place, label in enumerate(labels):
        by_class.setdefault(label, []).append(place)

    # The classes take turns, and one that has run out is passed over.
    shown = spread(sorted(by_class), count)
    turns = (label for turn in range(count) for label in shown if turn < len(by_class[label]))
    quotas = Counter(itertools.islice(turns, count))
    return sorted(place for label, quota in quotas.items() for place in spread(by_class[label], quota))
