"""A DataLoader's images, one at a time and in a fixed order."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, default_collate

from carom.errors import CaromError


def indices_of(loader: DataLoader[Any]) -> list[int]:
    """The items that its sampler covers, sorted: a run must see the same images when it resumes."""
    sampler: Any = loader.sampler
    if isinstance(loader.batch_sampler, BatchSampler):
        sampler = loader.batch_sampler.sampler
    if isinstance(sampler, DistributedSampler):  # carom shares out the work itself
        return list(range(len(sampler.dataset)))  # type: ignore[arg-type]

    def one_epoch() -> list[int]:
        if loader.batch_sampler is None or isinstance(loader.batch_sampler, BatchSampler):
            return sorted(map(int, sampler))
        return sorted(map(int, chain.from_iterable(loader.batch_sampler)))

    with torch.random.fork_rng(devices=[]):
        indices = one_epoch()
        if indices != one_epoch() or getattr(sampler, "replacement", False):
            raise CaromError("The DataLoader's sampler draws other images each time. Give its dataset, or a Subset.")
    return list(dict.fromkeys(indices))


class Collated:
    """A loader's dataset as the loader gives it, since a `collate_fn` of the user's may do the preprocessing."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader

    def __getitem__(self, index: int) -> Any:
        item = self.loader.dataset[index]
        if self.loader.collate_fn is default_collate:
            return item
        if self.loader.batch_sampler is None:
            return self.loader.collate_fn(item)
        return next(_unbatch(self.loader.collate_fn([item])))


def stream(loader: DataLoader[Any]) -> Iterator[Any]:
    """The items of a loader whose dataset can only be iterated."""
    if loader.batch_sampler is None:
        return iter(loader)
    return chain.from_iterable(map(_unbatch, loader))


def _unbatch(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping):
        return (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
    if isinstance(batch, tuple | list) and not _is_list_of_items(batch):
        return zip(*batch, strict=True)
    return iter(batch)


def _is_list_of_items(batch: Any) -> bool:
    """`[(image, label), ...]`, as `collate_fn=list` gives, rather than `(images, labels)`."""
    first = batch[0]
    if isinstance(first, tuple | list):
        return len({getattr(value, "ndim", type(value)) for value in first}) > 1
    return isinstance(first, Mapping) or not hasattr(first, "__len__")
