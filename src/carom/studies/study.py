"""`carom study`, as a function."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from carom.distributed import Progress, Worker
from carom.errors import CaromError
from carom.runs.craft import CleanFolders, craft
from carom.runs.inputs import DataSource, Inputs, open_inputs
from carom.runs.job import AttackJob
from carom.runs.score import check_victims, score_all
from carom.runs.sources import NamedModel
from carom.runs.surrogates import LoadedSurrogate
from carom.runs.task import Task
from carom.store.files import Scratch, check_folder
from carom.store.folder import RunFolder
from carom.studies.file import read_study
from carom.studies.folder import StudyFolder
from carom.studies.plan import Plan, SurrogateKey, plan_study
from carom.studies.schema import StudyFile, StudyIndex


class Study:
    """A study that is planned and checked. Nothing is written until `run`."""

    def __init__(
        self,
        file: str | Path | StudyFile,
        *,
        data: DataSource,
        out: str | Path,
        limit: int | None = None,
        stand_ins: bool = False,
        models: Mapping[str, str] | None = None,
        labels: str | Path | None = None,
        label_base: int | None = None,
        pixel_max: float | None = None,
        accuracy_check: bool = True,
        batch_size: int | None = None,
        device: str | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.plan: Plan = plan_study(file if isinstance(file, StudyFile) else read_study(file), stand_ins, models)
        self.folder = StudyFolder(Path(out))
        self._accuracy_check = accuracy_check
        self._checked_shapes: set[object] = set()
        check_folder(self.folder.path, self.folder.index_file.name)
        self.worker = Worker(device, batch_size, progress)
        self.inputs: Inputs = open_inputs(data, limit, label_base, labels, pixel_max)
        self.index = self.plan.index.model_copy(update={"data_digest": self.inputs.digest})
        self._check_extends()
        self.victims = [NamedModel(victim.specs[0], victim.specs[0]) for victim in self.index.victims]
        for spec in dict.fromkeys(spec for model in self.index.surrogates + self.index.victims for spec in model.specs):
            NamedModel(spec, spec).check()

    def _check_extends(self) -> None:
        """Refuse a folder whose cells would come to mean something else. Adding and dropping cells is fine."""
        if not self.folder.index_file.exists():
            return
        stored = self.folder.index()
        if not any(self.folder.run(cell).started() for cell in stored.cells):
            return
        there = _folders(stored)
        here = _folders(self.index)
        changed = [key for key in there if key in here and here[key] != there[key]]
        fix = "Give another folder."
        if stored.data_digest != self.index.data_digest:
            problem = "was made with other data, or another --limit"
        elif changed:
            surrogate, attack, _ = changed[0]
            problem = f"has {attack} on {surrogate} with other settings or models"
            fix = (
                "If the file is the same, the source of your own part or loss has changed, or this version of carom "
                "defines the attack differently. Give another folder, or give that attack a new label."
            )
        elif not set(there.values()) & set(here.values()):
            problem = "holds another study"
        else:
            return
        raise CaromError(f"{self.folder.path} {problem}, and was left untouched. {fix}")

    def jobs(self, key: SurrogateKey) -> list[AttackJob]:
        """Load one surrogate, and check every run on it."""
        specs, weights = key
        surrogate = LoadedSurrogate([NamedModel(spec, spec) for spec in specs], weights, self.worker)
        runs = self.plan.runs[key]
        tasks = {size: Task(self.inputs, surrogate, size) for size in {run.settings.size for run in runs.values()}}
        jobs = []
        for path, run in runs.items():
            folder = RunFolder(self.folder.path / path)
            task = tasks[run.settings.size]
            target = task.resolve_target(run.settings.targeted, run.settings.target)
            jobs.append(AttackJob(folder, task, self.worker, run.attack, run.seed, target, run.settings.precision))
        if self._accuracy_check and not any(job.folder.started() for job in jobs):
            jobs[0].task.check_accuracy()
        return jobs

    def _check_victims(self, jobs: list[AttackJob]) -> None:
        """Try the user's own victims once on each shape of image that is still to be crafted."""
        for job in jobs:
            shape = (job.task.example.shape, job.task.classes)
            if shape not in self._checked_shapes and not job.folder.results_file.exists():
                self._checked_shapes.add(shape)
                check_victims(self.victims, job.task, job.probes, self.worker)

    def run(self) -> StudyFolder:
        worker = self.worker
        scratch = Scratch(self.folder.path)
        clean_folders: CleanFolders = {}
        with worker.holding(self.folder.path):
            worker.on_leader(self._check_extends)
            for number, key in enumerate(self.plan.runs, 1):
                jobs = self.jobs(key)
                self._check_victims(jobs)
                if number == 1:
                    worker.on_leader(lambda: scratch.write_json(self.folder.index_file, self.index))
                place = f" ({number} of {len(self.plan.runs)})" if len(self.plan.runs) > 1 else ""
                craft(jobs, worker, f"Crafting on {' + '.join(key[0])}{place}", clean_folders)
                del jobs  # one surrogate in memory at a time
            folders = [RunFolder(self.folder.path / path) for runs in self.plan.runs.values() for path in runs]
            score_all(folders, self.victims, worker)
            worker.on_leader(scratch.clear)
        return self.folder


def _folders(index: StudyIndex) -> dict[tuple[str, str, int], str]:
    roles = {surrogate.name: surrogate.role for surrogate in index.surrogates}
    return {(roles[cell.surrogate], cell.attack, cell.seed): cell.folder for cell in index.cells}


def study(file: str | Path | StudyFile, **options: Any) -> StudyFolder:
    """Run a study file, or a shipped study by name. Calling it again resumes or extends it. Options are `Study`'s."""
    return Study(file, **options).run()
