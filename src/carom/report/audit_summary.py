"""An audit in three sentences, for someone who decides on a release."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from carom.audits.budgets import name_budget
from carom.audits.schema import AuditResults, ModelResult
from carom.report.names import plain_model, short_names
from carom.report.wording import count, listing, share, with_interval

_MODELS_LISTED = 3


class Summary(NamedTuple):
    clean: str
    robust: str
    trust: str


def model_names(results: AuditResults) -> dict[str, str]:
    """A short name for each model."""
    return short_names([plain_model(name, [name]) for name in results.models])


def summarise(results: AuditResults) -> Summary:
    names = model_names(results)
    models = {names[name]: model for name, model in results.models.items()}
    return Summary(_clean(models), _robust(results, models), _trust(results, models))


def requirement(results: AuditResults) -> str | None:
    """Whether the audit passed, if any accuracy was required."""
    if results.required is None:
        return None
    wanted = f"the required robust accuracy of {100 * results.required:g}%"
    names = model_names(results)
    failed = [names[name] for name, model in results.models.items() if model.robust_accuracy < results.required]
    if len(results.models) == 1:
        (model,) = results.models.values()
        outcome = "Failed: the model is below" if failed else "Passed: the model reaches"
        sentence = f"{outcome} {wanted}, with {model.robust:,} of {count(model.n, 'image')}."
    elif failed:
        sentence = f"Failed: {listing(failed)} {'is' if len(failed) == 1 else 'are'} below {wanted}."
    else:
        sentence = f"Passed: every model reaches {wanted}."
    lowest = min(model.robust_interval[0] for model in results.models.values())
    if not failed and lowest < results.required:
        sentence += " The interval reaches below that, so other images might not pass."
    return sentence


def _figures(
    models: Mapping[str, ModelResult], rate: Callable[[ModelResult], float], write: Callable[[ModelResult], str]
) -> str:
    """Each model's figure or, for many models, the two extremes."""
    figures = {name: f"{write(model)} for {name}" for name, model in models.items()}
    if len(models) <= _MODELS_LISTED:
        return listing(list(figures.values()))
    ranked = sorted(models, key=lambda name: rate(models[name]))
    if rate(models[ranked[0]]) == rate(models[ranked[-1]]):
        return f"{write(models[ranked[0]])} for all {len(models)} models"
    return f"between {figures[ranked[0]]} and {figures[ranked[-1]]}"


def _clean(models: Mapping[str, ModelResult]) -> str:
    first = next(iter(models.values()))
    images = count(max(model.n for model in models.values()), "image")
    if all(model.model_labelled for model in models.values()):
        whose = "the model's" if len(models) == 1 else "each model's"
        return f"Clean accuracy is not known: the {images} came without labels, so {whose} own answers are the labels."
    if len(models) == 1:
        return f"With no attack, the model is right on {share(first.clean_accuracy)} of {images}."
    figures = _figures(models, lambda model: model.clean_accuracy, lambda model: share(model.clean_accuracy))
    return f"With no attack, accuracy on {images} is {figures}."


def _robust(results: AuditResults, models: Mapping[str, ModelResult]) -> str:
    def write(model: ModelResult) -> str:
        return with_interval(model.robust_accuracy, *model.robust_interval)

    budget = name_budget(results.eps[-1], results.norm)
    if results.norm == "linf":
        attacker = f"If an attacker who has the model may change each pixel by up to {budget} of its range"
    else:
        attacker = f"If an attacker who has the model may change an image by an L2 distance of up to {budget}"
    if len(models) > 1:
        return f"{attacker}, robust accuracy is {_figures(models, lambda model: model.robust_accuracy, write)}."
    (model,) = models.values()
    outcome = "keeps its answer" if model.model_labelled else "stays right"
    sentence = f"{attacker}, it {outcome} on {write(model)}, which is its robust accuracy"
    smallest = next((point for point in model.curve[:-1] if point.eps), None)
    if smallest:
        sentence += f"; at {name_budget(smallest.eps, results.norm)} that is {share(smallest.robust_accuracy)}"
    return f"{sentence}."


def _trust(results: AuditResults, models: Mapping[str, ModelResult]) -> str:
    one = len(models) == 1
    bound = "That figure is an upper bound" if one else "Those figures are upper bounds"
    attack = results.attack.name

    def subject(names: list[str]) -> str:
        return "the model" if one else listing(names)

    standing = {name: model for name, model in models.items() if model.robust}
    masked = [name for name, model in models.items() if model.masking.found]
    flagged = [name for name, model in models.items() if model.flagged]
    signs = list(dict.fromkeys(sign for name in masked for sign in models[name].masking.signs))
    finding = f"{subject(masked)} showed masked gradients" if masked else ""
    finding += f" ({listing(signs, 4)})" if signs else ""
    if not standing:
        remark = f"; {finding}" if masked else ""
        return f"{bound}, but no stronger attack could go lower, as no image is left standing{remark}."
    if results.eps[-1] == 0:
        return f"{bound} for any larger budget, and with a budget of 0 no attack was run."
    if flagged:
        return (
            f"{bound}, and may be far too high: {attack} got no usable gradient from {subject(flagged)} on some "
            "images, so repeat this with the default attack, audit."
        )
    if masked:
        return (
            f"{bound}, to be treated with care: {finding}, which mislead ordinary attacks, so an attack made for "
            "the purpose may break more images than those tried here."
        )
    if all(model.masking.tested for model in standing.values()):
        return (
            f"{bound}, as a stronger attack could break more images, but the audit tested for masked gradients, "
            "the usual cause of a figure that is far too high, and found none to speak of."
        )
    return (
        f"{bound}: only {attack} was run, without the audit's tests for masked gradients, and a stronger attack could "
        "break more images."
    )
