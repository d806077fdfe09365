"""An audit's results as pandas tables. Rates are fractions, and distances are on the [0,1] pixel scale."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from carom.audits.budgets import name_budget, name_norm
from carom.audits.folder import AuditFolder
from carom.audits.schema import Attempt, AuditResults
from carom.store.frames import Line, notebook_table, percent

if TYPE_CHECKING:
    from pandas import DataFrame

_UPPER_BOUND = "Robust accuracy is an upper bound: a stronger attack could lower it."


def model_lines(results: AuditResults) -> Iterator[Line]:
    """A line for each model and budget."""
    for name, model in results.models.items():
        for point in model.curve:
            low, high = point.robust_interval
            yield {
                "model": name,
                "norm": results.norm,
                "eps": point.eps,
                "robust_accuracy": point.robust_accuracy,
                "low": low,
                "high": high,
                "clean_accuracy": model.clean_accuracy,
                "single_try_accuracy": point.single_try_accuracy,
                "images": model.n,
                "model_labelled": model.model_labelled,
                "masked_gradients": model.masking.found,
                "attack": results.attack.name,
                "seed": results.seed,
            }


def _image_lines(results: AuditResults) -> Iterator[Line]:
    folder = AuditFolder(results.path)
    for name in results.models:
        images = list(folder.model(name).images())
        for eps in results.eps:
            for image in images:
                clean = image.verdict(0.0)
                worst = image.verdict(eps)
                yield {
                    "model": name,
                    "eps": eps,
                    "image": image.id,
                    "robust": worst.correct,
                    "label": image.label,
                    "clean_prediction": clean.prediction,
                    "adversarial_prediction": worst.prediction,
                    "clean_correct": clean.correct,
                    "stage": worst.stage if isinstance(worst, Attempt) else None,
                    "distance": worst.distance if isinstance(worst, Attempt) else 0.0,
                }


def audit_frame(results: AuditResults, per_image: bool) -> "DataFrame":
    from pandas import DataFrame

    return DataFrame(_image_lines(results) if per_image else model_lines(results))


def audit_html(results: AuditResults) -> str:
    """How a notebook shows an audit."""
    lines = [
        {
            "Model": line["model"],
            f"{name_norm(results.norm)} budget": name_budget(line["eps"], results.norm),
            "Clean accuracy (%)": percent(line["clean_accuracy"]),
            "Robust accuracy (%)": percent(line["robust_accuracy"]),
            "95% interval": f"{percent(line['low'])}–{percent(line['high'])}",
        }
        for line in model_lines(results)
    ]
    heading = f"Robust accuracy against {results.attack.name}"
    if results.required is not None:
        heading += f": the required {percent(results.required)}% is {'met' if results.passed else 'not met'}"
    return notebook_table(heading, lines, [_UPPER_BOUND, *results.notes])
