"""results.json, derived from the records one line at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from carom.errors import CaromError
from carom.statistics import wilson
from carom.store.folder import RunFolder
from carom.store.identity import difference
from carom.store.schema import ABSTAINED, FORMAT, Distortion, Results, VictimInfo, VictimResult

_NAMES_SHOWN = 5


class _Means:
    """Running means by name. A value of None is left out."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.counts = Counter[str]()

    def add(self, **values: float | None) -> None:
        for name, value in values.items():
            if value is not None:
                self.sums[name] += value
                self.counts[name] += 1

    def get(self, name: str) -> float | None:
        return self.sums[name] / self.counts[name] if self.counts[name] else None


def summarise(folder: RunFolder) -> Results:
    """The results of a run whose images are made, before any victim."""
    skipped: dict[str, str] = {}
    flagged: list[str] = []
    over_budget: list[str] = []
    precisions: set[str] = set()
    tuning: dict[str, None] = {}
    fallbacks: dict[str, None] = {}
    means = _Means()
    linf = l2 = 0.0
    for record in folder.records():
        distortion = record.distortion
        if distortion is None:
            skipped[record.id] = record.skipped or ""
            continue
        if record.flagged:
            flagged.append(record.id)
        if record.over_budget:
            over_budget.append(record.id)
        precisions.add(record.precision)
        tuning |= dict.fromkeys(record.tuning)
        fallbacks |= dict.fromkeys(record.fallbacks)
        linf = max(linf, distortion.linf)
        l2 = max(l2, distortion.l2)
        means.add(rms=distortion.rms, psnr=distortion.psnr, ssim=distortion.ssim)
        means.add(gradients=record.gradients, seconds=record.seconds)
    n = means.counts["rms"]
    if not n:
        raise CaromError("No image could be attacked. {}: {}".format(*next(iter(skipped.items()))))
    manifest = folder.manifest()
    # A surrogate that disagrees with itself in the chosen precision ran in full.
    used = " and ".join(sorted(precisions)) or manifest.precision
    results = Results(
        **dict(manifest.model_copy(update={"precision": used})),
        n=n,
        skipped=skipped,
        flagged=flagged,
        over_budget=over_budget,
        gradients=means.sums["gradients"] / n,
        seconds=means.sums["seconds"],
        tuning=list(tuning),
        fallbacks=list(fallbacks),
        distortion=Distortion(
            linf=linf, l2=l2, rms=means.sums["rms"] / n, psnr=means.get("psnr"), ssim=means.get("ssim")
        ),
        victims={},
        transfer_mean=None,
        notes=[],
    )
    return derived(results)


def derived(results: Results) -> Results:
    """`results` with the transfer mean and the notes that follow from its victims."""
    return results.model_copy(
        update={"transfer_mean": transfer_mean(results.victims.values()), "notes": _notes(results)}
    )


def with_only(results: Results, names: Iterable[str]) -> Results:
    """`results` as if no other victims than these had been scored."""
    victims = {name: results.victims[name] for name in names if name in results.victims}
    if victims.keys() == results.victims.keys():
        return results
    return derived(results.model_copy(update={"victims": victims}))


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
    n = counts["n"]
    correct = counts["clean_correct"]
    of_correct = counts["fooled_of_correct"]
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
    results.format = FORMAT
    return derived(results)


def transfer_victims(victims: Iterable[VictimResult]) -> list[VictimResult]:
    """The victims that count in the transfer mean: the black boxes, with a model that was named twice counted once."""
    counted: list[VictimResult] = []
    for victim in victims:
        is_black_box = not (victim.white_box or victim.grey_box)
        if is_black_box and not any(_is_same_model(victim, other) for other in counted):
            counted.append(victim)
    return counted


def _is_same_model(one: VictimResult, other: VictimResult) -> bool:
    if (one.fooled, one.clean_correct) != (other.fooled, other.clean_correct) and not (one.random and other.random):
        return False
    if not one.fingerprints and not other.fingerprints:
        return (one.digest, one.behaviour) == (other.digest, other.behaviour)
    return difference(one, other) is None


def transfer_mean(victims: Iterable[VictimResult]) -> float | None:
    """The mean success rate over the victims that count. None if there is none."""
    counted = transfer_victims(victims)
    return fmean(victim.success for victim in counted) if counted else None


def first_few(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more (see results.json)" if more > 0 else "")


def skipped_note(skipped: Mapping[str, str], total: int) -> str:
    """`skipped` gives the reason for each id."""
    reasons = [f"{image} ({why.rstrip('.')})" for image, why in skipped.items()]
    return f"{len(reasons)} of {total} images were skipped: {first_few(reasons)}."


def flagged_note(flagged: Sequence[str], total: int) -> str:
    return (
        f"{len(flagged)} of {total} images had a zero or non-finite gradient, so a failure on them says nothing about "
        f"robustness: {first_few(flagged)}."
    )


def _notes(results: Results) -> list[str]:
    notes = []
    if results.data.labels == "model":
        notes.append(
            "The data has no labels, so the images are model-labelled: each label is the clean prediction of "
            f"{results.labeller}, and clean accuracy is agreement with it."
        )
    if results.skipped:
        notes.append(skipped_note(results.skipped, results.data.count))
    if results.flagged:
        notes.append(flagged_note(results.flagged, results.n))
    levels = results.eps * 255
    if results.attack and results.norm == "linf" and abs(levels - round(levels)) > 0.01:
        notes.append(f"The budget is {levels:.2f} grey levels, of which the saved 8-bit images can use {int(levels)}.")
    if results.mask:
        notes.append(f"A mask confines the change to {results.mask.share:.0%} of each image.")
    if results.over_budget:
        or_the_mask = " or the mask" if results.mask else ""
        notes.append(
            f"{len(results.over_budget)} of {results.n} images break the {results.norm} budget of "
            f"{results.eps * 255:g}/255{or_the_mask}, and are counted all the same: {first_few(results.over_budget)}."
        )
    is_format_1 = not all(surrogate.fingerprints for surrogate in results.surrogates)
    if is_format_1 and any(victim.fingerprints for victim in transfer_victims(results.victims.values())):
        notes.append(
            "This run knows its surrogate only by its weights, as format 1 did. A copy of it in another precision or "
            "file format would count in the transfer mean."
        )
    for name, victim in results.victims.items():
        if victim.random:
            notes.append(f"{name} is random. Each image got fresh draws, so its rates are those of a single try.")
        if wilson(victim.clean_correct, victim.n)[0] <= 1 / results.classes and victim.clean_accuracy <= 0.5:
            notes.append(
                f"{name} classifies only {victim.clean_correct} of {victim.n} clean images correctly, which may be "
                "chance, so its success rate means little. Check its class order, mean and deviation."
            )
        if victim.abstained:
            notes.append(f"{name} abstained on {victim.abstained} adversarial images. An abstention is not correct.")
    return notes
