"""The probe images on which a run's models are told apart.

Half are the run's own images, on which a model does what it was trained to do. The others are those under a coloured
pattern, which shows the order of the channels on grey data, and moves a model that is sure of every real image.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import xxhash
from torch import Tensor

from carom.store.files import Scratch
from carom.store.folder import ImageFolder, RunFolder, damaged
from carom.store.schema import Manifest, ModelInfo, Results

_FEWEST = 4
_MOST = 16
_PIXELS = _FEWEST * 224**2  # in all, where the limits above allow
_FEW_CLASSES = 8
_PATTERN_CELLS = 5  # along each side


@dataclass(frozen=True, eq=False)
class Probes:
    images: Tensor  # 8-bit NCHW
    digest: str

    def save(self, folder: ImageFolder) -> None:
        """Make these the folder's probes, unless they are already."""
        stored = read_probes(folder)
        if stored is None or stored.digest != self.digest:
            content = io.BytesIO()
            np.save(content, self.images.numpy())
            Scratch(folder.path).write(folder.probes_file, [content.getvalue()])


def _probes(images: np.ndarray) -> Probes:
    images = np.ascontiguousarray(images)
    return Probes(torch.from_numpy(images), xxhash.xxh3_64_hexdigest(repr(images.shape).encode() + images.tobytes()))


def probe_count(image: Tensor, classes: int) -> int:
    """As many as take about a second. Few classes give few numbers for each probe, so they get more probes."""
    pixels = _PIXELS * (2 if classes < _FEW_CLASSES else 1)
    return max(_FEWEST, min(pixels // image[0].numel(), _MOST))


def spread(total: int, count: int) -> list[int]:
    """Up to `count` evenly spaced indices below `total`."""
    return sorted({number * total // count for number in range(count)})


def make_probes(own: Sequence[Tensor], count: int = _FEWEST) -> Probes:
    """`count` probes from 8-bit images of one shape. Whole numbers throughout, so every machine makes the same."""
    channels, height, width = own[0].shape
    generator = np.random.RandomState(0)  # The only generator whose stream numpy promises to keep.
    rows = np.arange(height) * _PATTERN_CELLS // height
    columns = np.arange(width) * _PATTERN_CELLS // width
    images = []
    for number in range(count):
        position, patterned = divmod(number, 2)
        image = own[position % len(own)].numpy()
        if patterned or position >= len(own):
            colours = generator.randint(0, 256, (channels, _PATTERN_CELLS, _PATTERN_CELLS))
            pattern = colours[:, rows][:, :, columns]
            image = ((2 * image.astype(np.int64) + pattern) // 3).astype(np.uint8)
        images.append(image)
    return _probes(np.stack(images))


@lru_cache(maxsize=4)  # A study's cells have equal files, and share one tensor.
def _decode(content: bytes) -> Probes | None:
    try:
        return _probes(np.load(io.BytesIO(content), allow_pickle=False))
    except (ValueError, EOFError):
        return None


def read_probes(folder: ImageFolder) -> Probes | None:
    """None if the file is missing or damaged."""
    return _decode(folder.probes_file.read_bytes()) if folder.probes_file.is_file() else None


def choose_probes(folder: RunFolder, stored: Manifest, fresh: Probes | None = None) -> Probes | None:
    """What the folder's models were measured on, from its file or else `fresh`. None if none was measured."""
    models: list[ModelInfo] = list(stored.surrogates)
    if isinstance(stored, Results):
        models += stored.victims.values()
    wanted = next((model.probes for model in models if model.probes), None)
    return None if wanted is None else find_probes(folder, wanted, fresh)


def find_probes(folder: ImageFolder, digest: str, fresh: Probes | None) -> Probes:
    """The probes with this digest, from the folder's file or else `fresh`."""
    for probes in (read_probes(folder), fresh):
        if probes is not None and probes.digest == digest:
            return probes
    raise damaged(folder.probes_file)
