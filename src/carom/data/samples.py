"""A set of images with their labels, whatever it was read from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash
from torch import Tensor

from carom.data.colour import is_benchmark
from carom.data.depth import FULL_RANGE
from carom.data.images import BrokenImage, Decoding, Header, decode, deep_shades, highest_value, read_header


class Pixels(Protocol):
    """Where one image is."""

    def read(self, decoding: Decoding) -> Tensor: ...

    def digest(self) -> bytes: ...

    def peak(self) -> int | None:
        """Its brightest value, if it is a 16-bit image."""

    def shades(self, pixel_max: float | None) -> np.ndarray | None:
        """Its values before they are rounded, as HW or HWC with white at 1. None if it is stored in 8 bits."""


@dataclass(frozen=True)
class File:
    """An image file. `exists` is false for one that a label file lists and the folder lacks."""

    path: Path
    exists: bool = True

    @cached_property
    def _header(self) -> Header:
        return read_header(self.path) if self.exists else Header()

    def read(self, decoding: Decoding) -> Tensor:
        if not self.exists:
            raise BrokenImage(f"{self.path} is listed in the label file, but there is no such image.")
        if is_benchmark(self.path.name):
            decoding = replace(decoding, to_srgb=False)
        return decode(self.path, str(self.path), decoding)

    def digest(self) -> bytes:
        # A stored run that ignored the profile has other pixels, and must not be continued.
        converted = self._header.profiled and not is_benchmark(self.path.name)
        digest = xxhash.xxh3_128(b"to sRGB" if converted else b"")
        try:
            if self.exists:
                with self.path.open("rb") as file:
                    while block := file.read(2**20):
                        digest.update(block)
        except OSError:  # reading the image will name it
            pass
        return digest.digest()

    def peak(self) -> int | None:
        return highest_value(self.path, str(self.path)) if self._header.sixteen_bit else None

    def shades(self, pixel_max: float | None) -> np.ndarray | None:
        return deep_shades(self.path, str(self.path), pixel_max)


@dataclass(frozen=True)
class Sample:
    """One image. `id` is a relative path that stays inside any folder it is joined to. Labels start at 0."""

    id: str
    label: int | None
    target: int | None
    source: Pixels


def id_of_row(index: int) -> str:
    """The id of an image that has a position rather than a name."""
    return f"{index:06d}"


@dataclass(frozen=True)
class Data:
    """Images in a fixed order. Some facts about the labels wait for a model, and `labels.align` settles them."""

    samples: Sequence[Sample]
    layout: str  # in words, where the labels came from
    label_names: list[str] | None = None  # what the labels index, where the data names its classes
    own_numbers: bool = False  # the data gave those names their numbers, which a model without names shares
    label_base: int | None = None  # what was subtracted from the data's labels
    highest_label: int | None = None  # in the whole file, where the base 0 was only assumed
    counts_background: bool = False  # the base is 1 because TensorFlow's ImageNet models keep 0 for the background
    class_names: Mapping[int, str] | None = None  # once aligned: what the data calls the model's classes
    pixel_max: float | None = None  # the value of white in deep images, where the user gave it

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def labelled(self) -> bool:
        """Whether the images came with labels."""
        return self.samples[0].label is not None

    def read(
        self, index: int, size: tuple[int, int] | None = None, channels: int = 3, *, as_stored: bool = False
    ) -> Tensor:
        """One image as uint8 CHW, or `BrokenImage`. Read `as_stored`, it has no profile or orientation applied."""
        decoding = Decoding(size, channels, self.pixel_max, to_srgb=not as_stored, upright=not as_stored)
        return self.samples[index].source.read(decoding)

    def relabelled(self, change: Callable[[int], int | None], layout: str) -> "Data":
        """The same images, with `change` made to every label and target, and nothing left to settle."""

        def changed(value: int | None) -> int | None:
            return None if value is None else change(value)

        samples = [replace(each, label=changed(each.label), target=changed(each.target)) for each in self.samples]
        return Data(samples, layout, label_base=self.label_base, pixel_max=self.pixel_max)

    def digest(self) -> str:
        """A hash of the ids, labels, targets and image contents, in order."""
        digest = xxhash.xxh3_128()
        for sample in self.samples:
            digest.update(ascii((sample.id, sample.label, sample.target)).encode() + sample.source.digest())
        if self.pixel_max not in (None, FULL_RANGE):
            digest.update(f"white is {self.pixel_max:g}".encode())
        return digest.hexdigest()
