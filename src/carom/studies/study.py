"""`carom study`, as a function."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from carom.distributed import Progress, Worker
from carom.errors import CaromError
from carom.runs.craft import CleanFolders, craft
from carom.runs.inputs import DataSource, Inputs, open_inputs
from carom.runs.job import AttackJob, Job
from carom.runs.score import check_victims, score_all
from carom.runs.surrogates import LoadedSurrogate
from carom.runs.task import Task
from carom.store.files import Scratch, check_folder
from carom.store.folder import RunFolder
from carom.studies.file import StudySource, read_study
from carom.studies.folder import StudyFolder
from carom.studies.jobs import make_job, open_image_folders
from carom.studies.plan import Plan, SurrogateKey, plan_study
from carom.studies.schema import StudyIndex
from carom.studies.values import Modules

_log = logging.getLogger(__name__)

CellKey = tuple[str, str, int]  # the surrogate's role, the attack's label, and the seed


class Study:
    """A study that is planned and checked. Nothing is written until `run`."""

    def __init__(
        self,
        file: StudySource,
        *,
        data: DataSource,
        out: str | Path,
        limit: int | None = None,
        stand_ins: bool = False,
        models: Mapping[str, str | nn.Module] | None = None,
        labels: str | Path | None = None,
        label_base: int | None = None,
        pixel_max: float | None = None,
        accuracy_check: bool = True,
        batch_size: int | None = None,
        device: str | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._modules = Modules()
        described = read_study(self._modules.named_in(file) if isinstance(file, Mapping) else file)
        replacements = {role: self._modules.name(model) for role, model in (models or {}).items()}
        self.folder = StudyFolder(Path(out))
        check_folder(self.folder.path, self.folder.index_file.name)
        self.plan = self._plan(partial(plan_study, described, stand_ins, replacements))

        self._accuracy_check = accuracy_check
        self._checked_shapes: set[object] = set()
        self.worker = Worker(device, batch_size, progress)
        self.inputs: Inputs = open_inputs(data, limit, label_base, labels, pixel_max)
        self.index = self.plan.index.model_copy(update={"data_digest": self.inputs.digest})
        self._check_extends()
        self._images = open_image_folders(self.plan, self.inputs)
        self.victims = [self._modules.model(victim.specs[0]) for victim in self.index.victims]
        specs = (spec for model in self.index.surrogates + self.index.victims for spec in model.specs)
        for spec in dict.fromkeys(specs):
            self._modules.model(spec).check()

    def _plan(self, planner: Callable[..., Plan]) -> Plan:
        """Plan the study. A folder whose cells were fitted to their cost by format 1's rule goes on with that rule."""
        plan = planner(keep_step=True)
        if not self.folder.index_file.exists() or self.folder.index().keep_step:
            return plan
        former = planner(keep_step=False)
        begun = self._begun().items()
        only_by_former_rule = _folders(former.index).items() - _folders(plan.index).items()
        if only_by_former_rule.isdisjoint(begun):
            return plan
        _log.info("%s was begun with steps that shrink at equal cost, so it goes on with those.", self.folder.path)
        return former

    def _begun(self) -> dict[CellKey, str]:
        """The stored cells that hold any images, with their folders."""
        stored = _folders(self.folder.index()) if self.folder.index_file.exists() else {}
        return {cell: path for cell, path in stored.items() if self._run(path).started()}

    def _run(self, path: str) -> RunFolder:
        return RunFolder(self.folder.path / path)

    def _check_extends(self) -> None:
        """Refuse a folder whose cells would come to mean something else. Adding and dropping cells is fine."""
        begun = self._begun()
        if not begun:
            return
        stored = self.folder.index()
        planned = _folders(self.index)
        changed = [cell for cell, path in begun.items() if planned.get(cell, path) != path]
        fix = "Give another folder."
        if stored.data_digest != self.index.data_digest:
            problem = "was made with other data, or another --limit"
        elif changed:
            surrogate, attack, _ = changed[0]
            problem = f"has {attack} on {surrogate} with other settings, code or models"
            fix = (
                "If the study is the same, your own part, loss, function or mask has changed, or this version of carom "
                "defines the attack differently. Give another folder, or give that attack a new label."
            )
        elif set(_folders(stored).values()).isdisjoint(planned.values()):
            problem = "holds another study"
        else:
            return
        raise CaromError(f"{self.folder.path} {problem}, and was left untouched. {fix}")

    def jobs(self, key: SurrogateKey) -> list[Job]:
        """Load one surrogate, and check every run on it."""
        members = [self._modules.model(spec) for spec in key.specs]
        surrogate = LoadedSurrogate(members, key.weights, self.worker)
        tasks: dict[object, Task] = {}
        jobs = []
        for path, run in self.plan.runs[key].items():
            settings = run.variant.settings
            reading = (settings.size, settings.resize)
            if reading not in tasks:
                tasks[reading] = Task(self.inputs, surrogate, settings.size, settings.resize)
            jobs.append(make_job(run, self._run(path), tasks[reading], self.worker, self._images))
        if self._accuracy_check and not any(job.folder.started() for job in jobs):
            jobs[0].task.check_accuracy()
        # Only running another library's attack shows whether it works, so that comes first.
        return sorted(jobs, key=lambda job: isinstance(job, AttackJob))

    def _check_later_surrogates(self) -> None:
        """Refuse an edited surrogate before the folder changes. The first is checked as its work begins."""
        for key in list(self.plan.runs)[1:]:
            is_own = any(self._modules.model(spec).is_own for spec in key.specs)
            if is_own and any(self._run(path).started() for path in self.plan.runs[key]):
                self.jobs(key)

    def _check_victims(self, jobs: list[Job], folders: list[RunFolder]) -> None:
        """Try the user's own victims once on each shape of image that is still to be crafted."""
        for job in jobs:
            shape = (job.task.example.shape, job.task.classes)
            if shape not in self._checked_shapes and not job.folder.results_file.exists():
                self._checked_shapes.add(shape)
                check_victims(self.victims, job.task, job.probes, self.worker, earlier=folders)

    def run(self) -> StudyFolder:
        worker = self.worker
        scratch = Scratch(self.folder.path)
        folders = [self._run(path) for runs in self.plan.runs.values() for path in runs]
        clean_folders: CleanFolders = {}
        with worker.holding(self.folder.path):
            worker.on_leader(self._check_extends)
            self._check_later_surrogates()
            for number, key in enumerate(self.plan.runs, 1):
                jobs = self.jobs(key)
                self._check_victims(jobs, folders)
                if number == 1:
                    worker.on_leader(lambda: scratch.write_json(self.folder.index_file, self.index))
                place = f" ({number} of {len(self.plan.runs)})" if len(self.plan.runs) > 1 else ""
                craft(jobs, worker, f"Crafting on {' + '.join(key.specs)}{place}", clean_folders)
                del jobs  # one surrogate in memory at a time
            score_all(folders, self.victims, worker)
            worker.on_leader(scratch.clear)
        return self.folder


def _folders(index: StudyIndex) -> dict[CellKey, str]:
    roles = {surrogate.name: surrogate.role for surrogate in index.surrogates}
    return {(roles[cell.surrogate], cell.attack, cell.seed): cell.folder for cell in index.cells}


def study(file: StudySource, **options: Any) -> StudyFolder:
    """Run a study: a dict, a TOML file, or a shipped study's name. Calling it again resumes or extends it.

    In a dict, models may be modules, and attacks may be parts, lists of parts, `Attack`s and functions. The options are
    those of `Study`.
    """
    return Study(file, **options).run()
