"""Adversarial images that another tool made, paired with their clean ones."""

import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from statistics import median_low

import xxhash
from torch import Tensor

from carom.attacks.rounding import grey_levels
from carom.data.dataset import Data, open_data
from carom.data.folders import FolderData
from carom.data.images import BrokenImage, Decoding
from carom.data.resizing import Resizing, usual_resizings
from carom.data.samples import File, Pixels
from carom.distributed import Worker
from carom.errors import CaromError
from carom.models.model import MAX_SIDE
from carom.runs.inputs import DataSource, Inputs
from carom.runs.job import Job
from carom.runs.regions import Region
from carom.runs.task import Target, Task
from carom.store.folder import RunFolder
from carom.store.schema import Norm

log = logging.getLogger(__name__)

_PAIRS_TRIED = 5


@dataclass(frozen=True)
class ImportedImages:
    data: Data
    index_of: dict[Pixels, int]  # by clean image


def open_imported(source: DataSource, clean: Inputs) -> ImportedImages:
    """Pair images by id or, since tools often flatten folders, by a file name that only one clean image has."""
    try:
        data = open_data(source)
    except CaromError as error:
        log.info("The adversarial images are read without their labels: %s", error)
        data = open_data(source, labels="model")
    # Names are matched among all the clean files, or one beyond the limit could pass for another.
    are_files = isinstance(clean.data.samples[0].source, File)
    all_clean = clean.reopen_whole() if clean.reopen_whole and are_files else clean.data
    by_id = {sample.id: sample for sample in all_clean.samples}
    uses = Counter(PurePosixPath(image_id).name for image_id in by_id)
    by_name = {PurePosixPath(sample.id).name: sample for sample in all_clean.samples}
    by_name = {name: sample for name, sample in by_name.items() if uses[name] == 1}

    index_of: dict[Pixels, int] = {}
    for index, sample in enumerate(data.samples):
        path = PurePosixPath(sample.id)
        # Some tools append to the name, as in photo.jpg.png.
        partner = by_id.get(sample.id) or by_name.get(path.name) or by_name.get(path.stem)
        if partner and partner.source in index_of:
            other = data.samples[index_of[partner.source]].id
            raise CaromError(f"{other} and {sample.id} both match the clean image {partner.id}. Keep only one.")
        if partner:
            index_of[partner.source] = index
        elif not clean.reopen_whole:
            raise CaromError(f"No clean image in {clean.source} has the name of {sample.id}. Give pairs one name.")
    return ImportedImages(data, index_of)


@dataclass(frozen=True)
class _Pair:
    index: int  # of the clean image
    adversarial: Tensor

    @property
    def size(self) -> tuple[int, int]:
        return self.adversarial.shape[1], self.adversarial.shape[2]


class Originals:
    """The clean pixels that the other tool started from.

    It may have resized the files with any filter, and ignored their colour profiles and orientation. Each of those
    would pass for a breach of the budget, so they are measured: the reading nearest to its images is the one it used.
    """

    def __init__(self, task: Task, eps: float, norm: Norm, pairs: Sequence[_Pair]) -> None:
        self._task = task
        self._norm = norm
        self._budget = grey_levels(eps)
        resized = [pair for pair in pairs if self._read(pair).shape != pair.adversarial.shape]
        self._measured = bool(resized)
        self.resizing: Resizing | None = None  # None is carom's own
        if resized:
            self.resizing, distance = self._nearest_resizing(resized)
            if distance > self._budget:
                raise self._unknown_resizing(resized[0], distance)

    def of(self, pair: _Pair) -> Tensor:
        clean = self._resized(pair, self.resizing, as_stored=False)
        if self._distance(clean, pair)[0] <= self._budget:
            return clean
        resizing = self.resizing
        if not self._measured and self._read(pair).shape != clean.shape:
            resizing, _ = self._nearest_resizing([pair])
        readings = [self._resized(pair, resizing, as_stored) for as_stored in (False, True)]
        return min(readings, key=lambda reading: self._distance(reading, pair))

    def _read(self, pair: _Pair, size: tuple[int, int] | None = None, as_stored: bool = False) -> Tensor:
        return self._task.data.read(pair.index, size, self._task.channels, as_stored=as_stored)

    def _resized(self, pair: _Pair, resizing: Resizing | None, as_stored: bool) -> Tensor:
        if resizing is None:
            return self._read(pair, pair.size, as_stored)
        whole = self._read(pair, as_stored=as_stored)
        return whole if whole.shape == pair.adversarial.shape else resizing.apply(whole, pair.size)

    def _distance(self, clean: Tensor, pair: _Pair) -> tuple[float, float]:
        """In grey levels: under the budget's norm, then under L2 to break ties."""
        change = pair.adversarial.double() - clean
        l2 = float(change.norm())
        return float(change.abs().max()) if self._norm == "linf" else l2, l2

    def _nearest_resizing(self, pairs: Sequence[_Pair]) -> tuple[Resizing | None, float]:
        """The resizing that is nearest for the median pair, so that a few true breaches do not sway it."""
        distances: dict[Resizing | None, list[tuple[float, float]]] = {None: []}
        distances |= {resizing: [] for resizing in usual_resizings()}
        for pair in pairs:
            upright = self._read(pair)
            stored = self._read(pair, as_stored=True)
            wholes = [upright] if upright.equal(stored) else [upright, stored]
            for resizing, found in distances.items():
                if resizing is None:
                    readings = [self._read(pair, pair.size, as_stored) for as_stored in (False, True)[: len(wholes)]]
                else:
                    readings = [resizing.apply(whole, pair.size) for whole in wholes]
                found.append(min(self._distance(reading, pair) for reading in readings))
        nearest = min(distances, key=lambda resizing: median_low(distances[resizing]))
        return nearest, median_low(distances[nearest])[0]

    def _unknown_resizing(self, pair: _Pair, distance: float) -> CaromError:
        _, height, width = self._read(pair).shape
        nearest = self.resizing.name if self.resizing else "Pillow's bilinear filter"
        return CaromError(
            f"The clean image {self._task.data.samples[pair.index].id} is {height}×{width} and its adversarial one "
            f"{pair.size[0]}×{pair.size[1]}, and no usual resizing brings the images within the budget of "
            f"{self._budget:.4g}/255. The nearest, {nearest}, leaves {distance:.4g}/255. "
            "Give --clean the resized images that the other tool started from, or give the --eps that it used."
        )


class ImportJob(Job):
    def __init__(
        self,
        folder: RunFolder,
        task: Task,
        worker: Worker,
        imported: ImportedImages,
        eps: float,
        norm: Norm,
        target: Target,
        has_surrogates: bool,
        seed: int = 0,
        region: Region | None = None,
    ) -> None:
        if target == "random" or (target == "least-likely" and not has_surrogates):
            raise CaromError(
                "The other tool's targets are unknown. Give --clean a CSV with targets, or --target CLASS."
            )
        if not 0 <= eps <= (1 if norm == "linf" else float("inf")):
            raise CaromError(f"eps={eps:g} is out of range: pixels are in [0,1], so write 16 grey levels as 16/255.")
        _refuse_lost_labels(task, imported)
        self.task = task
        self.imported = imported
        pairs = self._some_pairs()
        self.originals = Originals(task, eps, norm, pairs)

        settings: dict[str, object] = {"eps": eps, "norm": norm, "target": target, "seed": seed}
        digests = [task.info.digest, imported.data.digest()]
        layout = task.info.layout
        if resizing := self.originals.resizing:
            digests.append(xxhash.xxh3_64_hexdigest(resizing.name.encode()))
            layout += f", resized with {resizing.name}"
        if task.inputs.labeller and not has_surrogates:  # an earlier run's labels, rather than the first victim's
            task.assume_predictions(task.inputs.predictions)
            digests.append(xxhash.xxh3_64_hexdigest(ascii(task.inputs.predictions).encode()))
            settings["labeller"] = task.inputs.labeller
        settings["data"] = task.info.model_copy(update={"digest": " ".join(digests), "layout": layout})
        settings["size"] = self.size_of({pair.size for pair in pairs})
        super().__init__(folder, task, worker, has_surrogates, region, **settings, attack=None, precision="unknown")

    def size_of(self, sizes: set[tuple[int, int]]) -> tuple[int, int] | None:
        """The size to record, given those of a few images. None says that each keeps its own."""
        return None

    @property
    def clean_kind(self) -> Hashable:
        return self.folder  # The other tool may have read the files in its own way.

    def _pair(self, index: int) -> _Pair:
        position = self.imported.index_of.get(self.task.data.samples[index].source)
        if position is None:
            raise BrokenImage("It has no adversarial image.")
        # A profile that was copied from the clean file played no part in the attack.
        decoding = Decoding(channels=self.task.channels, to_srgb=False)
        adversarial = self.imported.data.samples[position].source.read(decoding)
        if max(adversarial.shape) > MAX_SIDE:
            raise BrokenImage(f"Its adversarial image is over {MAX_SIDE} pixels a side.")
        return _Pair(index, adversarial)

    def _some_pairs(self) -> list[_Pair]:
        """A few readable pairs from all over the data."""
        paired = [
            index for index, sample in enumerate(self.task.data.samples) if sample.source in self.imported.index_of
        ]
        pairs = []
        for index in paired[:: max(1, len(paired) // _PAIRS_TRIED)][:_PAIRS_TRIED]:
            try:
                pair = self._pair(index)
                self.task.data.read(index, pair.size)
            except BrokenImage:  # it is named when its turn comes
                continue
            pairs.append(pair)
        return pairs

    def read(self, index: int) -> tuple[Tensor, Tensor] | str:
        try:
            pair = self._pair(index)
            return self.originals.of(pair), pair.adversarial
        except BrokenImage as error:
            return str(error)


def _refuse_lost_labels(task: Task, imported: ImportedImages) -> None:
    came_labelled = imported.data.labelled and not isinstance(imported.data, FolderData)
    if came_labelled and not task.data.labelled and task.inputs.labels != "model":
        raise CaromError(
            f"The adversarial images have labels ({imported.data.layout}), but the clean ones have none. "
            "Give that file with --labels, or use --labels model."
        )
