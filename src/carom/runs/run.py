"""`carom run` and `carom evaluate`, as functions. Under torchrun, every worker calls them with the same arguments."""

from collections.abc import Sequence
from pathlib import Path

from carom.attacks.attack import Attack
from carom.attacks.attack import attack as named_attack
from carom.attacks.budget import default_eps
from carom.attacks.names import Description
from carom.attacks.rounding import whole_levels
from carom.distributed import Progress, Worker
from carom.errors import CaromError
from carom.models.ensemble import checked_weights
from carom.models.model import Size
from carom.runs.craft import craft
from carom.runs.imported import ImportJob, open_imported
from carom.runs.inputs import DataSource, open_inputs
from carom.runs.job import AttackJob, ScoreSteps, steps_to_score
from carom.runs.pixels import check_budget
from carom.runs.regions import MaskSource, open_region
from carom.runs.score import check_victims, score_all
from carom.runs.sources import Models, NamedModel, name_models, normalised_like
from carom.runs.surrogates import LoadedSurrogate
from carom.runs.task import Target, Task
from carom.store.files import check_folder
from carom.store.folder import RunFolder
from carom.store.schema import Norm, Resize, Results


def run(
    attack: Description | Attack,
    surrogates: Models,
    victims: Models = (),
    *,
    data: DataSource,
    out: str | Path,
    limit: int | None = None,
    seed: int = 0,
    size: int | Size | None = None,
    resize: Resize = "bilinear",
    mask: MaskSource | None = None,
    score_steps: ScoreSteps = None,
    targeted: bool = False,
    target: Target = None,
    weights: Sequence[float] | None = None,
    labels: str | Path | None = None,
    label_base: int | None = None,
    pixel_max: float | None = None,
    accuracy_check: bool = True,
    precision: str = "auto",
    batch_size: int | None = None,
    device: str | None = None,
    progress: Progress | None = None,
) -> Results:
    """Craft adversarial images into the folder `out`, and score the victims on them. Calling it again resumes.

    Several surrogates are one ensemble. `data` is a path or a torch Dataset. The options are those of `carom run`.
    """
    attack = attack if isinstance(attack, Attack) else named_attack(attack)
    attack = attack.for_files()
    check_budget(attack.eps)
    region = open_region(mask)
    scored_steps = steps_to_score(attack, score_steps)
    members = name_models(surrogates)
    judges = name_models(victims)
    if not members:
        raise CaromError("Give at least one surrogate: the model that the images are crafted on.")
    checked_weights(weights, len(members))
    folder = _output(out)
    worker = Worker(device, batch_size, progress)
    inputs = open_inputs(data, limit, label_base, labels, pixel_max)
    _check([*members, *judges])

    task = Task(inputs, LoadedSurrogate(members, weights, worker), size, resize)
    target = task.resolve_target(targeted, target)
    job = AttackJob(folder, task, worker, attack, seed, target, precision, region, scored_steps)
    if accuracy_check and not folder.started():
        task.check_accuracy()
    if not folder.results_file.exists():
        check_victims(judges, task, job.probes, worker)
    with worker.holding(folder.path):
        craft([job], worker, "Crafting")
        del job, task  # frees the surrogate's memory for the victims
        score_all([folder], judges, worker)
        return folder.results()


def evaluate(
    folder: str | Path,
    victims: Models,
    *,
    batch_size: int | None = None,
    device: str | None = None,
    progress: Progress | None = None,
) -> Results:
    """Add victims to a run. The user's own models get the --mean and --std that the run was given."""
    run_folder = RunFolder(Path(folder))
    if not run_folder.manifest_file.exists():
        raise CaromError(
            f"{folder} is not a run folder: it has no run.json. For another tool's images, give --clean and --out. "
            "For a study, add the victim to its file and run it again."
        )
    stored = run_folder.results()
    run_folder.check_images()
    judges = normalised_like(name_models(victims), stored)
    worker = Worker(device, batch_size, progress)
    _check(judges)
    with worker.holding(_owner(run_folder.path)):
        score_all([run_folder], judges, worker)
        return run_folder.results()


def evaluate_images(
    adversarial: DataSource,
    victims: Models,
    *,
    clean: DataSource,
    out: str | Path,
    eps: float | None = None,
    norm: Norm = "linf",
    surrogates: Models = (),
    limit: int | None = None,
    targeted: bool = False,
    target: Target = None,
    labels: str | Path | None = None,
    label_base: int | None = None,
    pixel_max: float | None = None,
    accuracy_check: bool = True,
    batch_size: int | None = None,
    device: str | None = None,
    progress: Progress | None = None,
) -> Results:
    """Make a run folder from another tool's images, name those that break the budget, and score the victims.

    `surrogates` are only used to mark white-box victims, and to label data that has no labels.
    """
    members = name_models(surrogates)
    judges = name_models(victims)
    if isinstance(clean, str | Path) and Path(clean).name == "clean":
        earlier = RunFolder(Path(clean).parent)
        if earlier.manifest_file.exists() and earlier.results_file.exists():
            members = normalised_like(members, earlier.results())
            judges = normalised_like(judges, earlier.results())
    if not judges:
        raise CaromError("Give at least one victim.")
    folder = _output(out)
    worker = Worker(device, batch_size, progress)
    inputs = open_inputs(clean, limit, label_base, labels, pixel_max)
    imported = open_imported(adversarial, inputs)
    eps = default_eps(norm) if eps is None else eps
    eps = whole_levels(eps) if norm == "linf" else eps
    _check([*members, *judges])

    task = Task(inputs, LoadedSurrogate(members or judges[:1], None, worker), None)
    target = task.resolve_target(targeted, target)
    job = ImportJob(folder, task, worker, imported, eps, norm, target, has_surrogates=bool(members))
    if accuracy_check and not folder.started():
        task.check_accuracy()
    if not folder.results_file.exists():
        check_victims(judges, task, job.probes, worker)
    with worker.holding(folder.path):
        craft([job], worker, "Comparing")
        del job, task
        score_all([folder], judges, worker)
        return folder.results()


def _output(out: str | Path) -> RunFolder:
    folder = RunFolder(Path(out))
    check_folder(folder.path, folder.manifest_file.name)
    if folder.manifest_file.exists():
        folder.manifest()  # another program's run.json must not be overwritten
    return folder


def _check(models: Sequence[NamedModel]) -> None:
    for model in models:
        model.check()


def _owner(path: Path) -> Path:
    """The folder whose lock guards the run at `path`: a study's, if the run is one of its cells."""
    study = path.resolve().parent.parent
    return study if (study / "study.json").exists() else path
