"""results.json, derived from the records one line at a time."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from carom.errors import CaromError
from carom.statistics import wilson
from carom.store.folder import RunFolder, read_lines
from carom.store.schema import ABSTAINED, Distortion, ImageRecord, Results, VictimInfo, VictimResult

_NAMES_SHOWN = 5


def summarise(folder: RunFolder) -> Results:
    """The results of a run whose images are made, before any victim."""
    skipped, flagged, over_budget, precisions = {}, [], [], set()
    sums, counts, linf, l2 = Counter[str](), Counter[str](), 0.0, 0.0
    for record in read_lines(ImageRecord, folder.images_file):
        if not (distortion := record.distortion):
            skipped[record.id] = record.skipped or ""
            continue
        flagged += [record.id] * record.flagged
        over_budget += [record.id] * record.over_budget
        precisions.add(record.precision)
        linf, l2 = max(linf, distortion.linf), max(l2, distortion.l2)
        values = distortion.model_dump(exclude_none=True) | {"gradients": record.gradients, "seconds": record.seconds}
        sums.update(values)
        counts.update(values.keys())
    if not counts:
        raise CaromError("No image could be attacked. {}: {}".format(*next(iter(skipped.items()))))
    means = {key: sums[key] / count for key, count in counts.items()}
    manifest = folder.manifest()
    # A surrogate that disagrees with itself in the chosen precision ran in full.
    used = " and ".join(sorted(precisions)) or manifest.precision
    results = Results(
        **dict(manifest.model_copy(update={"precision": used})),
        n=counts["rms"],
        skipped=skipped,
        flagged=flagged,
        over_budget=over_budget,
        gradients=means["gradients"],
        seconds=sums["seconds"],
        distortion=Distortion(linf=linf, l2=l2, rms=means["rms"], psnr=means.get("psnr"), ssim=means.get("ssim")),
        victims={},
        transfer_mean=None,
        notes=[],
    )
    return results.model_copy(update={"notes": _notes(results)})


def with_victim(folder: RunFolder, victim: VictimInfo) -> Results:
    """The folder's results, with a victim whose records are complete."""
    counts = Counter[str]()
    for image, record in zip(folder.images(), folder.predictions(victim.name), strict=True):
        counts["n"] += 1
        counts["fooled"] += record.fooled
        counts["clean_correct"] += record.clean_correct
        counts["fooled_of_correct"] += record.fooled and record.clean_correct
        counts["misclassified"] += record.adversarial != image.label
        counts["abstained"] += record.adversarial == ABSTAINED
    n, correct, of_correct = counts["n"], counts["clean_correct"], counts["fooled_of_correct"]
    results = folder.results()
    fields: dict[str, Any] = {**dict(victim), **counts}
    results.victims[victim.name] = VictimResult(
        **fields,
        records=folder.victim_file(victim.name).relative_to(folder.path).as_posix(),
        clean_accuracy=correct / n,
        success=counts["fooled"] / n,
        success_interval=wilson(counts["fooled"], n),
        success_of_correct=of_correct / correct if correct else None,
        success_of_correct_interval=wilson(of_correct, correct) if correct else None,
    )
    results.transfer_mean = transfer_mean(results.victims.values())
    results.notes = _notes(results)
    return results


def transfer_victims(victims: Iterable[VictimResult]) -> list[VictimResult]:
    """The victims that count in the transfer mean: the black boxes, with a model that was named twice counted once."""
    distinct: dict[tuple[object, ...], VictimResult] = {}
    for victim in victims:
        if not victim.white_box:
            distinct.setdefault((victim.digest, victim.behaviour, victim.fooled), victim)
    return list(distinct.values())


def transfer_mean(victims: Iterable[VictimResult]) -> float | None:
    """The mean success rate over the victims that count. None if there is none."""
    counted = transfer_victims(victims)
    return fmean(victim.success for victim in counted) if counted else None


def _listing(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more (see results.json)" if more > 0 else "")


def _notes(results: Results) -> list[str]:
    notes = []
    if results.data.labels == "model":
        notes.append(
            "The data has no labels, so the images are model-labelled: each label is the clean prediction of "
            f"{results.labeller}, and clean accuracy is agreement with it."
        )
    if skipped := [f"{image} ({why.rstrip('.')})" for image, why in results.skipped.items()]:
        notes.append(f"{len(skipped)} of {results.data.count} images were skipped: {_listing(skipped)}.")
    if results.flagged:
        notes.append(
            f"{len(results.flagged)} of {results.n} images had a zero or non-finite gradient, so a failure on them "
            f"says nothing about robustness: {_listing(results.flagged)}."
        )
    if results.over_budget:
        notes.append(
            f"{len(results.over_budget)} of {results.n} images break the {results.norm} budget of "
            f"{results.eps * 255:g}/255, and are counted all the same: {_listing(results.over_budget)}."
        )
    for name, victim in results.victims.items():
        if wilson(victim.clean_correct, victim.n)[0] <= 1 / results.classes and victim.clean_accuracy <= 0.5:
            notes.append(
                f"{name} classifies only {victim.clean_correct} of {victim.n} clean images correctly, which may be "
                "chance, so its success rate means little. Check its class order, mean and deviation."
            )
        if victim.abstained:
            notes.append(f"{name} abstained on {victim.abstained} adversarial images. An abstention is not correct.")
    return notes
