"""An audit's results.json, derived from its records."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean

from carom.audits import masking
from carom.audits.folder import AuditFolder
from carom.audits.notes import write_notes
from carom.audits.schema import AuditRecord, AuditResults, ClassResult, Comparison, CurvePoint, ModelResult, Push
from carom.errors import CaromError
from carom.statistics import paired_difference, wilson
from carom.store.schema import ABSTAINED

# For each image's id, whether it stands: clean, and then at each budget.
Standing = Mapping[str, Sequence[bool]]


def summarise(folder: AuditFolder, names: Sequence[str], required: float | None) -> AuditResults:
    """The results of these models, whose records are complete."""
    manifest = folder.manifest()
    with_clean = sorted({0.0, *manifest.eps})
    models: dict[str, ModelResult] = {}
    standing: dict[str, Standing] = {}
    for name in names:
        records = list(folder.model(name).records())
        models[name] = _model_result(folder, name, records, manifest.eps)
        audited = (record for record in records if not record.skipped)
        standing[name] = {record.id: [record.verdict(eps).correct for eps in with_clean] for record in audited}

    lowest = min(model.robust_accuracy for model in models.values())
    results = AuditResults(
        **dict(manifest),
        robust_accuracy=lowest,
        required=required,
        passed=None if required is None else lowest >= required,
        models=models,
        comparisons=_comparisons(standing, with_clean),
        notes=[],
    )
    named = {folder.model(name) for name in names}
    results.notes = write_notes(results, left_out=len(set(folder.started_models()) - named))
    return results


def _model_result(
    folder: AuditFolder, name: str, records: Sequence[AuditRecord], budgets: Sequence[float]
) -> ModelResult:
    own = folder.model(name)
    skipped = {record.id: record.skipped for record in records if record.skipped}
    images = [record for record in records if not record.skipped]
    if not images:
        raise CaromError(f"No image could be audited for {name}. {records[0].id}: {records[0].skipped}")
    clean = _point(images, 0.0)
    curve = [_point(images, eps) for eps in budgets]
    attempts = [attempt for image in images for attempt in image.attempts]
    breaks = [(image.label, image.breaking) for image in images if image.breaking]
    pushes = Counter((label, attempt.prediction) for label, attempt in breaks)
    survivors = (image for image in images if image.attempts and not image.breaking)
    return ModelResult(
        **dict(own.manifest()),
        folder=own.path.relative_to(folder.path).as_posix(),
        n=len(images),
        skipped=skipped,
        clean_correct=clean.robust,
        clean_accuracy=clean.robust_accuracy,
        clean_interval=clean.robust_interval,
        clean_single_try_accuracy=clean.single_try_accuracy,
        robust=curve[-1].robust,
        robust_accuracy=curve[-1].robust_accuracy,
        robust_interval=curve[-1].robust_interval,
        curve=curve,
        by_class=_by_class(images, budgets, own.class_names()),
        pushes=[Push(label=label, prediction=to, images=count) for (label, to), count in pushes.most_common()],
        stages=dict(Counter(attempt.stage for _, attempt in breaks if attempt.stage).most_common()),
        masking=masking.assess(images),
        flagged=[image.id for image in survivors if image.attempts[-1].flagged],
        rounded=sum(image.rounded for image in images),
        abstained=sum(image.verdict(budgets[-1]).prediction == ABSTAINED for image in images),
        gradients=sum(attempt.gradients for attempt in attempts) / len(images),
        forwards=sum(attempt.forwards for attempt in attempts) / len(images),
        seconds=sum(attempt.seconds for attempt in attempts),
        fallbacks=list(dict.fromkeys(note for image in images for note in image.fallbacks)),
    )


def _point(images: Sequence[AuditRecord], eps: float) -> CurvePoint:
    verdicts = [image.verdict(eps) for image in images]
    attempts = [attempt for image in images for attempt in image.attempts if attempt.eps == eps]
    robust = sum(verdict.correct for verdict in verdicts)
    return CurvePoint(
        eps=eps,
        robust=robust,
        robust_accuracy=robust / len(images),
        robust_interval=wilson(robust, len(images)),
        single_try_accuracy=fmean(verdict.right for verdict in verdicts),
        attacked=len(attempts),
        as_floats=sum(not attempt.eight_bit for attempt in attempts),
    )


def _by_class(images: Sequence[AuditRecord], budgets: Sequence[float], names: list[str] | None) -> list[ClassResult]:
    members: dict[int, list[AuditRecord]] = defaultdict(list)
    for image in images:
        members[image.label].append(image)
    return [
        ClassResult(
            label=label,
            name=names[label] if names else None,
            n=len(group),
            clean_correct=sum(image.verdict(0.0).correct for image in group),
            robust=[sum(image.verdict(eps).correct for image in group) for eps in budgets],
        )
        for label, group in sorted(members.items())
    ]


def _comparisons(standing: Mapping[str, Standing], budgets: Sequence[float]) -> list[Comparison]:
    comparisons = []
    for baseline, model in combinations(standing, 2):
        shared = [image for image in standing[baseline] if image in standing[model]]
        for column, eps in enumerate(budgets if shared else []):
            difference, low, high = paired_difference(
                [standing[model][image][column] for image in shared],
                [standing[baseline][image][column] for image in shared],
            )
            comparisons.append(
                Comparison(
                    model=model, baseline=baseline, eps=eps, n=len(shared), difference=difference, interval=(low, high)
                )
            )
    return comparisons
