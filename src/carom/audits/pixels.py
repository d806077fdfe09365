"""The images of an audit, as floats in [0,1]. Those on the 8-bit grid are saved as PNG, and the others as .npy."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from carom.audits.budgets import ON_THE_GRID
from carom.data.images import BrokenImage, encode_png, read_image
from carom.runs.task import Task
from carom.store.folder import damaged, is_whole_png
from carom.store.schema import Norm


@dataclass(frozen=True)
class CleanImage:
    pixels: Tensor
    eight_bit: bool = True
    rounded: bool = False  # The data has it between grey levels, but it could not be kept so.


def read_clean(task: Task, index: int) -> CleanImage | str:
    """An image of the data, unrounded unless it had to be resized or converted. Or else why there is none."""
    levels = task.read(index)
    if isinstance(levels, str):
        return levels
    shades = task.data.samples[index].source.shades(task.data.pixel_max)
    if shades is None or np.abs(shades * 255 - np.round(shades * 255)).max() < ON_THE_GRID:
        return CleanImage(levels / 255)
    exact = torch.from_numpy(np.atleast_3d(shades)).permute(2, 0, 1).float().clamp(0, 1)
    if len(exact) == 1:
        exact = exact.expand(len(levels), -1, -1)
    was_only_rounded = exact.shape == levels.shape and (exact * 255 - levels).abs().max() < 0.5 + ON_THE_GRID
    if was_only_rounded:
        return CleanImage(exact.contiguous(), eight_bit=False)
    return CleanImage(levels / 255, rounded=True)


def to_levels(images: Tensor) -> Tensor:
    """The nearest 8-bit images."""
    return (images * 255).round().to(torch.uint8)


def distances(clean: Tensor, attacked: Tensor, norm: Norm) -> list[float]:
    changes = (attacked.double() - clean.double()).flatten(1)
    return torch.linalg.vector_norm(changes, torch.inf if norm == "linf" else 2, dim=1).tolist()


def encode(image: Tensor, path: Path) -> bytes:
    """The content of the file at `path`."""
    if path.suffix == ".png":
        return encode_png(to_levels(image))
    content = io.BytesIO()
    np.save(content, image.numpy())
    return content.getvalue()


def read_saved(path: Path, channels: int) -> Tensor:
    """What `encode` wrote. Floats keep their own channels."""
    try:
        if path.suffix == ".png":
            return read_image(path, channels=channels) / 255
        # Mapping checks the length of the file before any memory is set aside.
        values = np.load(path, mmap_mode="r", allow_pickle=False)
    except (BrokenImage, ValueError, EOFError, FileNotFoundError) as error:
        raise damaged(path) from error
    if getattr(values, "dtype", None) != np.float32 or values.ndim != 3 or len(values) not in (1, 3):
        raise damaged(path)
    return torch.from_numpy(np.array(values))


def is_whole(path: Path) -> bool:
    """Whether the file is there and was not cut short."""
    if path.suffix == ".png":
        return is_whole_png(path)
    try:
        np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError, FileNotFoundError):
        return False
    return True
