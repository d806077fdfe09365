"""The sentences that a reader of an audit's figures must see."""

from collections.abc import Iterator

from carom.attacks.whitebox.signs import SIGNS
from carom.audits.budgets import is_whole_levels, name_budget
from carom.audits.schema import AuditResults, ModelResult
from carom.store.summary import first_few, flagged_note, skipped_note

_FEWEST_FOR_ONE_CLASS = 10


def write_notes(results: AuditResults, left_out: int) -> list[str]:
    """`left_out` counts the folder's other models. A note names its models, unless it concerns them all."""
    concerned: dict[str, list[str]] = {}
    for name, model in results.models.items():
        for note in (*_about_masking(model), *_about_the_model(model), *_about_the_images(results, model)):
            concerned.setdefault(note, []).append(name)
    everyone = len(results.models)
    notes = [note if len(names) == everyone else f"{first_few(names)}: {note}" for note, names in concerned.items()]
    notes += _about_the_budgets(results)
    if left_out:
        notes.append(f"The folder also has the records of {left_out} more model(s). Name those too to compare them.")
    return notes


def _about_the_budgets(results: AuditResults) -> Iterator[str]:
    between = [name_budget(eps, results.norm) for eps in results.eps if eps and not is_whole_levels(eps, results.norm)]
    if between:
        budgets = "an L2 budget" if results.norm == "l2" else f"a budget of {' or '.join(between)}"
        yield (
            f"8 bits cannot express {budgets}, so there the images were judged and saved as floats, as the literature "
            "does. An attacker who must send 8-bit files may break fewer."
        )


def _about_masking(model: ModelResult) -> Iterator[str]:
    masking = model.masking
    for sign, images in masking.signs.items():
        seen = f"{sign}, on {images:,} of the {masking.tested:,} images that were tested"
        if masking.found:
            yield f"A sign of masked gradients: {seen}. {SIGNS.get(sign, '')}".rstrip()
        else:
            yield f"A stray sign of masked gradients, as any model can show: {seen}."
    if masking.found and masking.worked_around:
        yield (
            f"{masking.worked_around:,} of {model.n:,} images fell only to attacks that do not rely on the model's own "
            "gradient. An attack that does would overstate its robustness."
        )
    if model.flagged:
        yield flagged_note(model.flagged, model.n)


def _about_the_model(model: ModelResult) -> Iterator[str]:
    if model.random:
        yield (
            f"The model is random, so an image counts as right if most of {model.draws} fresh draws give its label. "
            f"Asked only once, it is right on {model.clean_single_try_accuracy:.1%} of the clean images, and on "
            f"{model.curve[-1].single_try_accuracy:.1%} of the worst cases."
        )
    if model.abstained:
        yield f"The model abstained or gave NaN on {model.abstained:,} of {model.n:,} images, which count as wrong."


def _about_the_images(results: AuditResults, model: ModelResult) -> Iterator[str]:
    if model.model_labelled:
        yield (
            "The data has no labels, so the images are model-labelled: each label is the model's own clean "
            "prediction. The figures say how often it keeps its answer, and not how often it is right."
        )
        if len(model.by_class) == 1 and model.n >= _FEWEST_FOR_ONE_CLASS:
            yield "The model gives every clean image the same class. Check its mean, deviation and input size."
    if model.skipped:
        yield skipped_note(model.skipped, model.data.count)
    if any(point.as_floats for point in model.curve if is_whole_levels(point.eps, results.norm)):
        yield "The data lies between grey levels, so it was attacked, judged and saved as floats, without rounding."
    if model.rounded:
        yield (
            f"{model.rounded:,} of {model.n:,} images have more than 8 bits, and were rounded to 8 to be resized or "
            "converted. To audit them unrounded, give them at the model's size and with its channels."
        )
