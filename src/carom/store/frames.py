"""A run's results as pandas tables. Rates are fractions, and distances are on the [0,1] pixel scale."""

import html
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from carom.errors import CaromError
from carom.store.folder import RunFolder
from carom.store.schema import Results, VictimInfo
from carom.store.summary import transfer_victims, with_only

if TYPE_CHECKING:
    from pandas import DataFrame

Line = dict[str, Any]  # of a frame, by column

FOREIGN_ATTACK = "Another tool's images"
TRANSFER_MEAN = "Transfer mean"
WHITE_BOX = "*"
GREY_BOX = "†"
_MEANINGS = {
    WHITE_BOX: "a white-box victim, which is a surrogate",
    GREY_BOX: "a grey-box victim, which has a surrogate's weights behind something that the attack did not see",
}

_KEYS = ["attack", "surrogate", "victim", "seed", "success"]
# Without this, a column in which every value is missing would not be numeric.
_MAY_BE_MISSING = ["success_of_correct", "gradients", "steps", "alpha", "seconds_per_image", "psnr", "ssim"]


def attack_name(results: Results) -> str:
    return results.attack.name if results.attack else FOREIGN_ATTACK


def surrogate_name(results: Results) -> str:
    return " + ".join(member.name for member in results.surrogates) or "unknown"


def known_gradients(results: Results) -> float | None:
    """Gradients per image and surrogate. None where another tool made the images and they could not be counted."""
    if results.attack is None:
        return None
    # A function in which no gradient was seen may have taken them through a model of its own.
    is_function = results.attack.cost is None
    return None if is_function and not results.gradients else results.gradients


def known_seconds(results: Results) -> float | None:
    """Seconds of crafting per image. None for images that came ready made."""
    return results.seconds / results.n if results.attack else None


def mark(victim: VictimInfo) -> str:
    """The sign after the rate of a victim that is not a black box."""
    if victim.white_box:
        return WHITE_BOX
    return GREY_BOX if victim.grey_box else ""


def key_to_marks(victims: Iterable[VictimInfo]) -> str:
    """What the signs of these victims mean. Empty if none has one."""
    used = {mark(victim) for victim in victims}
    sentences = [f"{sign} marks {meaning}." for sign, meaning in _MEANINGS.items() if sign in used]
    return " ".join([*sentences, "Marked victims are left out of the transfer mean."]) if sentences else ""


def _keys(results: Results, victim: str) -> Line:
    return {
        "attack": attack_name(results),
        "surrogate": surrogate_name(results),
        "victim": victim,
        "seed": results.seed,
    }


def victim_lines(results: Results) -> Iterator[Line]:
    counted = {score.name for score in transfer_victims(results.victims.values())}
    for score in results.victims.values():
        low, high = score.success_interval
        yield {
            **_keys(results, score.name),
            "success": score.success,
            "low": low,
            "high": high,
            "success_of_correct": score.success_of_correct,
            "clean_accuracy": score.clean_accuracy,
            "white_box": score.white_box,
            "grey_box": score.grey_box,
            "in_transfer_mean": score.name in counted,
            "images": score.n,
            "targeted": results.target is not None,
            "norm": results.norm,
            "eps": results.eps,
            "steps": results.attack.steps if results.attack else None,
            "alpha": results.attack.alpha if results.attack else None,
            "gradients": known_gradients(results),
            "seconds_per_image": known_seconds(results),
            **results.distortion.model_dump(),
        }


def image_lines(folder: RunFolder, results: Results) -> Iterator[Line]:
    """A line for each victim and each image that was attacked."""
    counted = {score.name for score in transfer_victims(results.victims.values())}
    images = list(folder.images())
    distortions = [image.distortion.model_dump() if image.distortion else {} for image in images]
    for victim, score in results.victims.items():
        keys = _keys(results, victim)
        for image, distortion, answer in zip(images, distortions, folder.predictions(victim), strict=True):
            yield {
                **keys,
                "success": answer.fooled,
                "image": image.id,
                "label": image.label,
                "target": image.target,
                "clean_prediction": answer.clean,
                "adversarial_prediction": answer.adversarial,
                "clean_correct": answer.clean_correct,
                "white_box": score.white_box,
                "grey_box": score.grey_box,
                "in_transfer_mean": victim in counted,
                "flagged": image.flagged,
                "over_budget": image.over_budget,
                **distortion,
            }


def as_frame(lines: Iterable[Line]) -> "DataFrame":
    from pandas import DataFrame

    frame = DataFrame(lines)
    if frame.empty:
        return DataFrame(columns=_KEYS)
    return frame.astype({column: float for column in _MAY_BE_MISSING if column in frame})


def run_lines(results: Results, per_image: bool, per_step: bool) -> Iterator[Line]:
    """A line for each victim and, on request, for each image and each step that was scored."""
    if not per_step:
        yield from image_lines(RunFolder(results.path), results) if per_image else victim_lines(results)
        return
    for step, folder in RunFolder(results.path).along_the_way(results).items():
        earlier = with_only(folder.results(), results.victims)
        yield from (line | {"step": step} for line in run_lines(earlier, per_image, per_step=False))


def check_has_steps(runs: Iterable[Results]) -> None:
    if not any(results.score_steps for results in runs):
        raise CaromError('No step along the way was scored. Run the attack with score_steps="all", or a list of steps.')


def run_frame(results: Results, per_image: bool = False, per_step: bool = False) -> "DataFrame":
    if per_step:
        check_has_steps([results])
    return as_frame(run_lines(results, per_image, per_step))


def percent(rate: float | None) -> str:
    return "" if rate is None else f"{100 * rate:.1f}"


def notebook_table(heading: str, lines: Sequence[Line], notes: Iterable[str]) -> str:
    """HTML in which every name stays text. Each of `lines` has the same columns."""
    from pandas import DataFrame

    table = DataFrame(lines).to_html(index=False, border=0, na_rep="") if lines else "<p>There are no scores yet.</p>"
    small_print = "".join(f"<p><small>{html.escape(note)}</small></p>" for note in notes if note)
    # The classes stop a notebook from reading a $ in a name as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(heading)}</b></p>{table}{small_print}</div>'


def run_html(results: Results) -> str:
    """How a notebook shows a run."""
    lines: list[Line] = []
    for score in results.victims.values():
        low, high = score.success_interval
        lines.append(
            {
                "Victim": score.name + mark(score),
                "Success (%)": percent(score.success),
                "95% interval": f"{percent(low)}–{percent(high)}",
                "Of correct (%)": percent(score.success_of_correct),
                "Clean accuracy (%)": percent(score.clean_accuracy),
            }
        )
    if results.transfer_mean is not None:
        lines.append({"Victim": TRANSFER_MEAN, "Success (%)": percent(results.transfer_mean)})

    notes = [key_to_marks(results.victims.values()), *results.notes]
    heading = f"{attack_name(results)} from {surrogate_name(results)}, on {results.n:,} images"
    return notebook_table(heading, lines, notes)
