"""Adversarial images that another tool made, paired with their clean ones."""

from collections import Counter
from dataclasses import dataclass
from pathlib import PurePosixPath

from torch import Tensor

from carom.data.dataset import Data, open_data
from carom.data.images import BrokenImage
from carom.distributed import Worker
from carom.errors import CaromError
from carom.runs.job import Job
from carom.runs.task import DataSource, Inputs, Target, Task
from carom.store.folder import RunFolder
from carom.store.schema import Norm


@dataclass(frozen=True)
class Foreign:
    data: Data
    index_of: dict[str, int]  # by the id of the clean image


def open_foreign(source: DataSource, clean: Inputs, limited: bool) -> Foreign:
    """Pair images by id or, since tools often flatten folders, by a file name that only one clean image has."""
    data = open_data(source)
    ids = {sample.id for sample in clean.data.samples}
    names = Counter(PurePosixPath(image_id).name for image_id in ids)
    by_name = {name: image_id for image_id in ids if names[name := PurePosixPath(image_id).name] == 1}
    index_of: dict[str, int] = {}
    for index, sample in enumerate(data.samples):
        path = PurePosixPath(sample.id)
        # Some tools append to the name, as in photo.jpg.png.
        partner = sample.id if sample.id in ids else by_name.get(path.name) or by_name.get(path.stem)
        if partner in index_of:
            other = data.samples[index_of[partner]].id
            raise CaromError(f"{other} and {sample.id} both match the clean image {partner}. Keep only one.")
        if partner:
            index_of[partner] = index
        elif not limited:
            raise CaromError(f"No clean image in {clean.source} has the name of {sample.id}. Give pairs one name.")
    return Foreign(data, index_of)


class ForeignJob(Job):
    def __init__(
        self,
        folder: RunFolder,
        task: Task,
        worker: Worker,
        foreign: Foreign,
        eps: float,
        norm: Norm,
        target: Target,
        has_surrogates: bool,
    ) -> None:
        if target == "random":
            raise CaromError(
                "The other tool's targets are unknown. Give --clean a CSV with targets, or --target CLASS."
            )
        if not 0 <= eps <= (1 if norm == "linf" else float("inf")):
            raise CaromError(f"eps={eps:g} is out of range: pixels are in [0,1], so write 16 grey levels as 16/255.")
        self.foreign = foreign
        data = task.info.model_copy(update={"digest": f"{task.info.digest} {foreign.data.digest()}"})
        settings = {"eps": eps, "norm": norm, "target": target, "data": data}
        super().__init__(folder, task, worker, has_surrogates, **settings, attack=None, size=None, precision="unknown")

    def read(self, index: int) -> tuple[Tensor, Tensor] | str:
        position = self.foreign.index_of.get(self.task.data.samples[index].id)
        if position is None:
            return "It has no adversarial image."
        try:
            adversarial = self.foreign.data.read(position, None, self.task.channels)
        except BrokenImage as error:
            return str(error)
        clean = self.task.read(index, (adversarial.shape[1], adversarial.shape[2]))
        return clean if isinstance(clean, str) else (clean, adversarial)
