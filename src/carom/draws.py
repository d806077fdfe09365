"""Random numbers keyed by (seed, image, place), never by batch position or a global generator.

The generator is a counter-based integer hash, so a whole batch is drawn at once and every device gives the same bits.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

Keys = NDArray[np.uint64]
Indices = NDArray[np.int64]
Shape = tuple[int, ...]

_BITS = 23


def to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Send a small host array to `device` without waiting for the work queued there."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def _mix(keys: Keys) -> Keys:
    """The SplitMix64 finaliser."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


@lru_cache(maxsize=64)
def _counters(count: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return to_device(_mix(np.arange(1, count + 1, dtype=np.uint64)).astype(np.int32), device)


@dataclass(frozen=True)
class Draws:
    """One random stream per row. It has no state: asking for the same name twice gives the same numbers."""

    keys: Keys
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, images: Tensor, seed: int) -> Self:
        """Streams keyed by each image's 8-bit content, so that callers need no ids."""
        pixels = (images.detach().float() * 255).round().to(torch.int16).cpu().contiguous().numpy()
        keys = np.array([xxhash.xxh3_64_intdigest(image) for image in pixels], dtype=np.uint64)
        return cls(keys, images.device, torch.promote_types(images.dtype, torch.float32)).at("seed", int(seed))

    def at(self, *place: str | int) -> Self:
        """Independent streams for a named place."""
        return replace(self, keys=_mix(self.keys ^ np.uint64(xxhash.xxh3_64_intdigest(repr(place).encode()))))

    def take(self, rows: Indices) -> Self:
        """The streams of the given rows, repeats allowed."""
        return replace(self, keys=self.keys[rows])

    def each(self, index: Indices) -> Self:
        """Independent streams for copy `index[row]` of each row."""
        return replace(self, keys=_mix(self.keys + _mix(index.astype(np.uint64) + np.uint64(1))))

    def uniform(self, name: str, shape: Shape = (), low: float = 0.0, high: float = 1.0) -> Tensor:
        """Uniform numbers strictly between `low` and `high`, of shape (rows, *shape)."""
        halves = to_device(self.at(name).keys.view(np.int32).reshape(-1, 2), self.device)
        bits = _counters(math.prod(shape), self.device) ^ halves[:, :1]
        bits *= 0x7FEB352D
        bits ^= (bits >> 15).bitwise_and_(0x1FFFF)
        bits += halves[:, 1:]
        bits *= 0x21F0AAAD
        # The high bits are the well-mixed ones; as a signed number they are centred on zero.
        centred = (bits >> (32 - _BITS)).to(self.dtype).add_(0.5)
        return centred.mul_((high - low) / 2**_BITS).add_((low + high) / 2).view(len(self.keys), *shape)

    def normal(self, name: str, shape: Shape = (), sigma: float = 1.0) -> Tensor:
        """Gaussian numbers with mean 0."""
        return self.uniform(name, shape, -1, 1).erfinv_().mul_(sigma * math.sqrt(2))

    def integers(self, name: str, count: int | Tensor, shape: Shape = ()) -> Tensor:
        """Integers in 0..count-1. A tensor `count` broadcasts against the result."""
        return (self.uniform(name, shape) * count).long().clamp(max=count - 1)

    def coin(self, name: str, probability: float, shape: Shape = ()) -> Tensor:
        """True with the given probability."""
        return self.uniform(name, shape) < probability


_LENT: ContextVar[Draws | None] = ContextVar("lent", default=None)


@contextmanager
def lending(draws: Draws) -> Iterator[None]:
    """Have any random defence that runs meanwhile draw from these streams, one for each row."""
    token = _LENT.set(draws)
    try:
        yield
    finally:
        _LENT.reset(token)


def defence_draws(images: Tensor) -> Draws:
    """A victim's draws depend on the image alone. An attack lends other ones, so it cannot select for the victim's."""
    own = Draws.of(images, 0)
    lent = _LENT.get()
    return own if lent is None else own.each(np.resize(lent.keys, len(images)).astype(np.int64))
