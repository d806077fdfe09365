"""`carom audit`, as a function. Under torchrun, every worker calls it with the same arguments."""

from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path

from carom.attacks.attack import Attack
from carom.attacks.attack import attack as named_attack
from carom.attacks.names import Description
from carom.audits import resuming
from carom.audits.budgets import USUAL_LINF, Budgets, read_budgets
from carom.audits.folder import AuditFolder
from carom.audits.job import ModelJob, Plan
from carom.audits.schema import AuditManifest, AuditResults, DataSummary
from carom.audits.summary import summarise
from carom.distributed import Progress, Worker
from carom.errors import CaromError
from carom.models.model import Size
from carom.runs.inputs import DataSource, open_inputs
from carom.runs.job import describe, versions
from carom.runs.sources import Models, NamedModel, name_models
from carom.runs.task import check_resize
from carom.store.files import Scratch, check_folder
from carom.store.schema import Resize


def audit(
    model: Models,
    *,
    data: DataSource,
    out: str | Path,
    eps: Budgets | None = None,
    norm: str | None = None,
    attack: Description | Attack = "audit",
    require: float | None = None,
    limit: int | None = None,
    seed: int = 0,
    size: int | Size | None = None,
    resize: Resize = "bilinear",
    labels: str | Path | None = None,
    label_base: int | None = None,
    pixel_max: float | None = None,
    accuracy_check: bool = True,
    batch_size: int | None = None,
    device: str | None = None,
    progress: Progress | None = None,
) -> AuditResults:
    """Measure the robust accuracy of a model, or of several, into the folder `out`. Calling it again resumes.

    `eps` is one budget or several, in `norm`. They default to L∞ 8/255, or to those of an `Attack`. The result's
    `passed` says whether every model keeps the accuracy `require` at every budget. The other options are those of
    `carom audit`.
    """
    attacks = _at_each_budget(attack, eps, norm)
    _check_numbers(require, seed)
    check_resize(resize)
    models = name_models(model)
    if not models:
        raise CaromError("Give at least one model to audit.")
    folder = AuditFolder(Path(out))
    check_folder(folder.path, folder.manifest_file.name)
    if folder.manifest_file.exists():
        folder.manifest()  # Another program's audit.json must not be overwritten.
    worker = Worker(device, batch_size, progress)
    inputs = open_inputs(data, limit, label_base, labels, pixel_max)
    for named in models:
        named.check()
    manifest = AuditManifest(
        attack=describe(attacks[-1]),
        eps=[each.eps for each in attacks],
        norm=attacks[-1].norm,
        seed=seed,
        resize=resize,
        data=DataSummary(source=inputs.source, digest=inputs.digest),
        versions=versions(),
    )
    resuming.check_settings(folder, manifest)

    # Every model is checked before the long work, with one in memory at a time.
    plan = Plan(folder, inputs, attacks, int(seed), size, resize, worker)
    first, *others = models
    for named in others:
        _checked_job(named, plan, accuracy_check)
    job = _checked_job(first, plan, accuracy_check)
    with worker.holding(folder.path):
        worker.on_leader(lambda: _begin(folder, manifest))
        job.run()
        del job
        for named in others:
            ModelJob(named, plan).run()
        worker.on_leader(lambda: _finish(folder, [named.name for named in models], require))
        return folder.results()


def _at_each_budget(attack: Description | Attack, eps: Budgets | None, norm: str | None) -> list[Attack]:
    if isinstance(attack, Attack):
        if norm is not None and str(norm).lower() != attack.norm:
            raise CaromError(f"The attack was made for the norm {attack.norm}, not {norm}. Give the norm only once.")
        template = attack
    else:
        template = named_attack(attack, eps=USUAL_LINF, norm=norm or "linf")
        if eps is None and template.norm != "linf":
            raise CaromError("An L2 audit needs its own eps, which depends on the image size: 0.5 is usual for CIFAR.")
    budgets = read_budgets(template.eps if eps is None else eps, template.norm)
    return [replace(template, eps=budget) for budget in budgets]


def _check_numbers(require: float | None, seed: int) -> None:
    if not isinstance(seed, Integral):
        raise CaromError(f"The seed must be a whole number, not {seed!r}.")
    if require is None or (isinstance(require, Real) and 0 <= require <= 1):
        return
    is_percentage = isinstance(require, Real) and 1 < require <= 100
    hint = f"Did you mean {require / 100:g}?" if is_percentage else "Write 60% as 0.6."
    raise CaromError(f"The required robust accuracy must be a share from 0 to 1, not {require!r}. {hint}")


def _checked_job(named: NamedModel, plan: Plan, accuracy_check: bool) -> ModelJob:
    job = ModelJob(named, plan)
    if accuracy_check and not job.folder.started():
        try:
            job.task.check_accuracy()
        except CaromError as error:
            raise CaromError(f"{named.name}: {error}") from None
    return job


def _begin(folder: AuditFolder, manifest: AuditManifest) -> None:
    resuming.check_settings(folder, manifest)  # Another command may have had the folder in the meantime.
    if not folder.started_models():
        folder.results_file.unlink(missing_ok=True)
        Scratch(folder.path).write_json(folder.manifest_file, manifest)


def _finish(folder: AuditFolder, names: list[str], require: float | None) -> None:
    scratch = Scratch(folder.path)
    scratch.write_json(folder.results_file, summarise(folder, names, require))
    scratch.clear()
