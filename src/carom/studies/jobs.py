"""The job that fills each planned folder."""

from collections.abc import Mapping

from torch import Tensor

from carom.attacks.attack import Attack
from carom.distributed import Worker
from carom.errors import CaromError
from carom.models.model import Size
from carom.runs.functions import FunctionAttack, FunctionJob
from carom.runs.imported import ImportedImages, ImportJob, open_imported
from carom.runs.inputs import Inputs
from carom.runs.job import AttackJob, Job
from carom.runs.task import Task
from carom.store.folder import RunFolder
from carom.studies.plan import Plan, PlannedRun
from carom.studies.variants import ReadyImages


def open_image_folders(plan: Plan, inputs: Inputs) -> dict[str, ImportedImages]:
    """The plan's ready-made images, paired with the data, by path."""
    opened: dict[str, ImportedImages] = {}
    clean = {sample.source for sample in inputs.data.samples}
    for variant, _ in (run for runs in plan.runs.values() for run in runs.values()):
        source = variant.attack
        if not isinstance(source, ReadyImages) or source.path in opened:
            continue
        try:
            opened[source.path] = open_imported(source.path, inputs)
        except CaromError as error:
            raise CaromError(f"In the study's attack {variant.label}: {error}") from None
        if clean.isdisjoint(opened[source.path].index_of):
            raise CaromError(f"No image in {source.path} has the name of one of the study's. Give pairs one name.")
    return opened


def make_job(
    run: PlannedRun, folder: RunFolder, task: Task, worker: Worker, images: Mapping[str, ImportedImages]
) -> Job:
    variant, seed = run
    source = variant.attack
    settings = variant.settings
    region = variant.region
    target = task.resolve_target(settings.targeted, settings.target)
    if isinstance(source, Attack):
        return AttackJob(folder, task, worker, source, seed, target, settings.precision, region, variant.score_steps)
    if isinstance(source, FunctionAttack):
        return FunctionJob(folder, task, worker, source, seed, target, region)
    imported = images[source.path]
    return _ImageRowJob(
        folder, task, worker, imported, source.eps, source.norm, target, has_surrogates=True, seed=seed, region=region
    )


class _ImageRowJob(ImportJob):
    """Ready-made images beside other rows, with which they must share what they can."""

    def size_of(self, sizes: set[Size]) -> Size | None:
        # Only rows of one size are ranked against each other.
        return self.task.size if sizes == {self.task.size} else None

    def to_label(self, index: int, clean: Tensor) -> Tensor:
        # The other tool may have resized the image differently, and a model's label could follow that.
        if self.task.data.labelled and self.manifest.target != "least-likely":
            return clean
        ours = self.task.read(index)
        return clean if isinstance(ours, str) else ours
