"""One process among those that torchrun started, or the only one.

Workers exchange nothing but barriers and progress counts, through torchrun's own key-value store. Their results meet
in the output folder, so there is no process group, and the same code runs on any device.
"""

import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import TypeVar

import torch
from torch import distributed

from carom.engine.hardware import pick_device
from carom.errors import CaromError
from carom.store.files import locked

T = TypeVar("T")

# Called with a stage's description, the work done in it so far, and its total.
Progress = Callable[[str, int, int], None]

THREADS = min(8, os.cpu_count() or 1)  # for decoding and encoding, which release the GIL


def _wait(ready: Callable[[], bool]) -> None:
    # The store's own wait would time out and ignore Ctrl-C. If a worker dies, torchrun stops the others.
    while not ready():
        time.sleep(0.02)


def ahead(items: Iterable[T]) -> Iterator[T]:
    """Make each item one step before it is used, so that the reads it starts overlap the work on the last."""
    waiting: list[T] = []
    for item in items:
        waiting.append(item)
        if len(waiting) > 1:
            yield waiting.pop(0)
    yield from waiting


def _agree_on_prefix(store: distributed.Store, rank: int, count: int) -> str:
    """A prefix for keys that no earlier start of these workers has used.

    The store outlives workers that torchrun restarts, so whatever it holds may be stale. Each follower therefore asks
    under a name that it has just made up, and trusts only the answer to that name. The answer is the leader's own
    new name, which is the prefix.
    """
    name = uuid.uuid4().hex
    if rank != 0:
        store.set(f"carom/asks/{rank}", name)
        _wait(lambda: store.check([f"carom/answers/{name}"]))
        prefix = store.get(f"carom/answers/{name}").decode()
        store.add(f"{prefix}/joined", 1)
        return prefix

    def answer_until_all_have_joined() -> bool:
        for follower in range(1, count):
            if store.check([f"carom/asks/{follower}"]):
                asker = store.get(f"carom/asks/{follower}").decode()
                store.set(f"carom/answers/{asker}", name)
        return store.add(f"{name}/joined", 0) == count - 1

    _wait(answer_until_all_have_joined)
    return name


class Worker:
    def __init__(self, device: str | None = None, batch_size: int | None = None, progress: Progress | None = None):
        if batch_size is not None and batch_size < 1:
            raise CaromError(f"The batch size must be at least 1, not {batch_size}.")
        self.device = pick_device(device)
        self.batch_size = batch_size
        self.rank = 0
        self.count = 1
        self._progress = progress
        self._counters = 0
        self._store: distributed.Store | None = None
        if "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1:
            if self.device.type == "cuda" and ":" not in str(device):
                self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
                torch.cuda.set_device(self.device)
            store, self.rank, self.count = next(distributed.rendezvous("env://"))
            self._store = distributed.PrefixStore(_agree_on_prefix(store, self.rank, self.count), store)

    @property
    def is_leader(self) -> bool:
        """The leader holds the lock, and writes every file that is not part of a unit."""
        return self.rank == 0

    def _counter(self) -> Callable[[int], int]:
        """A new counter that all workers add to. They must ask for counters in the same order."""
        self._counters += 1
        key = str(self._counters)
        store = self._store
        total = 0

        def add(amount: int) -> int:
            nonlocal total
            total = store.add(key, amount) if store else total + amount
            return total

        return add

    def _meet(self) -> None:
        arrive = self._counter()
        arrive(1)
        _wait(lambda: arrive(0) == self.count)

    def on_leader(self, action: Callable[[], object]) -> None:
        """Wait for all workers, then have the leader act while the others wait."""
        self._meet()
        if self.is_leader:
            action()
        self._meet()

    def on_leader_for_each(self, action: Callable[[T], object], items: Iterable[T]) -> None:
        self.on_leader(lambda: list(map(action, items)))

    def share(self, units: Iterable[T]) -> Iterator[T]:
        """This worker's part of a sequence that all workers list alike."""
        return islice(units, self.rank, None, self.count)

    @contextmanager
    def holding(self, path: Path) -> Iterator[None]:
        with ExitStack() as stack:
            self.on_leader(lambda: stack.enter_context(locked(path)))
            yield

    def stage(self, description: str, amount: int) -> Callable[[int], None]:
        """Start a stage in which this worker has `amount` to do. Returns the function that reports work done."""
        total = self._counter()
        done = self._counter()
        total(amount)
        self._meet()
        whole = total(0)

        def advance(amount: int) -> None:
            so_far = done(amount)
            if self._progress and self.is_leader and whole:
                self._progress(description, so_far, whole)

        advance(0)
        return advance
