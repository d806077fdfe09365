"""Images and labels in NumPy's .npz and .npy files."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image
from torch import Tensor

from carom.data import depth
from carom.data.folders import OR_MODEL
from carom.data.images import Decoding, to_tensor
from carom.data.label_file import LABEL_HEADINGS, plain_heading, read_label_column
from carom.data.listed import label_in_order
from carom.data.npy import StoredArray, stored_arrays
from carom.data.samples import Data, Sample, id_of_row
from carom.errors import CaromError

SUFFIXES = (".npy", ".npz")

_CHANNELS = (1, 3, 4)
_IMAGE_WORD = re.compile(r"(?<![a-z])(images?|imgs?|data|x)(?![a-z])", re.IGNORECASE)
_LABEL_WORD = re.compile(r"(?<![a-z])(labels?|targets?|classes|y)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class ArrayImage:
    """One image of an N×H×W×C array."""

    images: np.ndarray
    index: int
    white: float

    def read(self, decoding: Decoding) -> Tensor:
        values = np.asarray(self.images[self.index])
        if values.dtype != np.uint8 or self.white != 255:
            values = depth.to_eight_bits(values, self.white)
        image = Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values)
        return to_tensor(image, decoding.size, decoding.channels)

    def digest(self) -> bytes:
        values = self.images[self.index]
        return xxhash.xxh3_128_digest(f"{values.dtype}{values.shape}".encode() + values.tobytes())

    def peak(self) -> int | None:
        is_sixteen_bit = self.white == depth.FULL_RANGE
        return int(self.images[self.index].max()) if is_sixteen_bit else None

    def shades(self, pixel_max: float | None) -> np.ndarray | None:
        if self.images.dtype == np.uint8 and self.white == 255:
            return None
        return np.asarray(self.images[self.index], dtype=np.float64) / self.white


def open_arrays(
    path: Path,
    limit: int | None,
    label_base: int | None,
    label_file: Path | None,
    pixel_max: float | None,
    with_labels: bool,
) -> Data:
    """The labels are those of `label_file`, else in the same file, else in a file of a matching name beside it."""
    arrays = stored_arrays(path)
    stored = _choose_images(path, arrays)
    images = _channels_last(stored, limit)
    white = pixel_max or _white(images)
    _check_range(stored, images, white)
    samples = [Sample(id_of_row(row), None, None, ArrayImage(images, row, white)) for row in range(len(images))]

    source: Path | StoredArray | None = label_file
    if label_file and label_file.suffix.lower() in SUFFIXES:
        source = _choose_labels(label_file)
    elif with_labels and not label_file:
        source = _labels_of(stored, arrays)
    if source is None:
        return Data(samples, f"{path.name}, no labels")
    labels = read_label_column(source) if isinstance(source, Path) else _read_labels(source)
    if len(labels) != stored.shape[0]:
        raise CaromError(f"{source} has {len(labels)} labels, but there are {stored.shape[0]} images in {path}.")
    return label_in_order(Data(samples, path.name), str(source), labels, label_base)


def only_images(files: list[Path]) -> Path:
    """The one file of images among a folder's arrays."""
    holders = [file for file in files if any(len(array.shape) > 2 for array in stored_arrays(file))]
    if len(holders) > 1:
        raise CaromError(f"{holders[0]} and {holders[1]} both hold images. Give one file as the data.")
    return (holders or files)[0]


def _choose_images(path: Path, arrays: list[StoredArray]) -> StoredArray:
    """The array `images`, else the only one that could be images, else the test split's, as in Keras's files."""
    candidates = [array for array in arrays if len(array.shape) > 2]
    for chosen in (
        [array for array in arrays if array.name == "images" or len(arrays) == 1],
        candidates,
        [array for array in candidates if "test" in array.name.lower()],
    ):
        if len(chosen) == 1:
            return chosen[0]
    held = ", ".join(f"{array.name} {array.shape}" for array in arrays[:8]) or "no arrays"
    raise CaromError(f"{path} holds {held}. Call the two to use images and labels: np.savez(FILE, images=x, labels=y).")


def _channels_last(stored: StoredArray, limit: int | None) -> np.ndarray:
    shape = stored.shape
    if not stored.dtype.hasobject and (len(shape) not in (3, 4) or 0 in shape or stored.dtype.kind not in "buif"):
        raise CaromError(f"{stored} is {stored.dtype} of shape {shape}. Give numbers as N×H×W×C, N×C×H×W or N×H×W.")
    images = stored.load(limit)
    if len(shape) == 3:
        if shape[-1] == 3:
            raise CaromError(f"{stored} has shape {shape}, which is one image. Save it as 1×H×W×3.")
        return images[..., None]
    first = shape[1] in _CHANNELS
    last = shape[3] in _CHANNELS
    if first and last:  # 4 is more often a side than a number of channels
        first = shape[1] != 4
        last = shape[3] != 4
    if first == last:
        raise CaromError(
            f"{stored} has shape {shape}, which does not show where its channels are. "
            "Exactly one of its second and last axes must have length 1 or 3."
        )
    return images.transpose(0, 2, 3, 1) if first else images


def _white(images: np.ndarray) -> float:
    """1, 255 or 65535, by the type and values of all the images. Their range is checked against it afterwards."""
    if images.dtype == np.uint8:
        return 255
    highest = images.max()
    if images.dtype.kind in "bf" and not highest > 2:
        return 1
    if images.dtype.kind == "f":
        # A resized 8-bit image has fractions, but then some pixel is still bright.
        return 255 if 127 < highest <= 255 or all((image == image.round()).all() for image in images) else 1
    return 255 if highest <= 255 else depth.FULL_RANGE


def _check_range(stored: StoredArray, images: np.ndarray, white: float) -> None:
    if images.dtype == np.uint8 and white == 255:
        return
    try:
        depth.to_eight_bits(np.array([images.min(), images.max()]), white)
    except ValueError as error:
        raise CaromError(f"{stored} cannot be read as images: {error}") from None


def _labels_of(images: StoredArray, arrays: list[StoredArray]) -> StoredArray | None:
    """`x_test` goes with `y_test`, and anything with `labels`. Another array as long as the images is asked about."""
    if images.member is None:
        beside = [path for path in sorted(images.path.parent.glob("*.npy")) if _LABEL_WORD.search(path.stem)]
        arrays = [array for path in beside if path != images.path for array in stored_arrays(path)]
    others = [array for array in arrays if array is not images and len(array.shape) in (1, 2)]
    split = _IMAGE_WORD.sub("*", images.name)
    same_length = [array for array in others if array.shape[0] == images.shape[0]]
    for chosen in (
        [array for array in others if array.name == "labels" and images.member],
        [array for array in others if _LABEL_WORD.sub("*", array.name) == split],
        [array for array in same_length if plain_heading(array.name) in (*LABEL_HEADINGS, "arr1")],
    ):
        if len(chosen) == 1:
            return chosen[0]
    if same_length:
        fix = "Call the labels' array labels." if images.member else "Give the labels' file with --labels."
        raise CaromError(f"{same_length[0]} has a row for each image, and may hold the labels. {fix} {OR_MODEL}")
    return None


def _choose_labels(path: Path) -> StoredArray:
    arrays = stored_arrays(path)
    chosen = [array for array in arrays if array.name == "labels" or len(arrays) == 1]
    if not chosen:
        raise CaromError(f"{path} has no array called labels.")
    return chosen[0]


def _read_labels(stored: StoredArray) -> list[object]:
    """Numbers, class names, or one-hot rows."""
    values = np.asarray(stored.load()) if stored.shape and 0 not in stored.shape else np.empty(0)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim == 2 and np.isin(values, (0, 1)).all() and ((values == 1).sum(axis=1) == 1).all():
        values = values.argmax(axis=1)
    if values.ndim != 1:
        raise CaromError(f"{stored} has shape {stored.shape}, and is not one-hot. Give one class for each image.")
    return [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values.tolist()]
