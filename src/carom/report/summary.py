"""The few plain sentences with which the report of a run or a study opens."""

import math
from collections import Counter
from statistics import fmean
from typing import NamedTuple

from carom.report.findings import Findings, Group
from carom.report.rows import Row, rivals, shared_images, shared_transfer_victims
from carom.report.wording import count, listing, share, with_interval
from carom.store.frames import GREY_BOX, WHITE_BOX, mark
from carom.studies.schema import StudyModel

_SURROGATES_NAMED = 4
_NOT_BLACK_BOXES = {
    WHITE_BOX: "White-box success was",
    GREY_BOX: "Where the attack had the weights but not the whole model, success was",
}
_DEARER = 1.05  # the ratio of gradients from which two attacks no longer cost the same


class Summary(NamedTuple):
    sentences: list[str]
    own_models: list[str]  # victims that have a surrogate's weights, whose robustness only an audit measures


def summarise(findings: Findings) -> Summary:
    if not findings.victims:
        return Summary(["No victim has scored these images yet."], [])
    sentences = _one_attack(findings, findings.rows[0]) if len(findings.rows) == 1 else _many_attacks(findings)
    own = [victim.name for victim in findings.victims if any(mark(row.score(victim)) for row in findings.rows)]
    return Summary(sentences, own)


def _success(row: Row, victim: StudyModel) -> float:
    return fmean(row.by_seed([victim]))


def _setting(row: Row) -> str:
    return f"{row.budget}, targeted" if row.targeted else row.budget


def _one_attack(findings: Findings, row: Row) -> list[str]:
    images = count(row.results.n, "image")
    if row.results.attack:
        sentences = [f"{row.name} was run on {images} with {row.cell.surrogate} as the surrogate, at {_setting(row)}."]
    else:
        sentences = [f"{images} from another tool were scored, at {_setting(row)}."]
    outcome = "gave the target class for" if row.targeted else "misclassified"

    black_boxes = row.transfer_victims
    rate = row.rate(black_boxes)
    if rate:
        who = black_boxes[0].name if len(black_boxes) == 1 else f"On average, the {len(black_boxes)} black-box victims"
        clean_error = 1 - fmean(row.score(victim).clean_accuracy for victim in black_boxes)
        before = "" if row.targeted else f", against {share(clean_error)} before the attack"
        sentences.append(f"{who} {outcome} {with_interval(rate.mean, rate.low, rate.high)} of the images{before}.")
        ranked = sorted(black_boxes, key=lambda victim: _success(row, victim))
        least = share(_success(row, ranked[0]))
        most = share(_success(row, ranked[-1]))
        if least != most:
            sentences.append(f"Success ranged from {least} on {ranked[0].name} to {most} on {ranked[-1].name}.")
    else:
        sentences.append("No victim is a black box, so this says nothing about transfer.")

    for sign, opening in _NOT_BLACK_BOXES.items():
        marked = [victim for victim in findings.victims if mark(row.score(victim)) == sign]
        rates = [f"{share(_success(row, victim))} on {victim.name}" for victim in marked]
        if rates:
            sentences.append(f"{opening} {listing(rates)}.")
    return sentences


def _many_attacks(findings: Findings) -> list[str]:
    groups = findings.groups()
    attacks = count(len({row.name for row in findings.rows}), "attack")
    images = count(max(row.results.n for row in findings.rows), "image")
    victims = count(len(findings.victims), "victim")
    sentences = [f"This study ran {attacks} from {count(len(groups), 'surrogate')} on {images}, against {victims}."]
    if not any(row.transfer_victims for row in findings.rows):
        sentences.append("No victim is a black box, so it says nothing about transfer.")
    for group in groups[:_SURROGATES_NAMED]:
        sentences += _best_attack(group)
    return sentences + _against_baselines(findings)


def _best_attack(group: Group) -> list[str]:
    """The highest transfer mean among the most attacks that can be ranked, and whether its lead is more than chance."""
    sets = rivals(group.rows)
    if not sets:
        return []
    rows = max(reversed(sets), key=len)
    victims = shared_transfer_victims(rows)
    images = shared_images(rows)
    if not victims or not len(images):
        return []
    best, *others = sorted(rows, key=lambda row: row.rate_on(images, victims).mean, reverse=True)
    rate = best.rate_on(images, victims)

    where = f"From {group.surrogate.name}" + (f" at {_setting(best)}" if len(sets) > 1 else "")
    interval = with_interval(rate.mean, rate.low, rate.high)
    cost = "" if best.gradients is None else f" for {count(round(best.gradients), 'gradient')} per image"
    if not others:
        return [f"{where}, {best.name} has a transfer mean of {interval}{cost}."]
    lead = best.minus(others[0], victims)
    if lead and math.isclose(lead.mean, 0, abs_tol=1e-9):
        return [f"{where}, {best.name} and {others[0].name} share the highest transfer mean: {interval}."]
    clear = lead is not None and lead.verdict == "gain"
    verdict = (
        f"It is clearly ahead of {others[0].name}"
        if clear
        else f"These images do not separate it from {others[0].name}"
    )
    return [f"{where}, {best.name} has the highest transfer mean: {interval}{cost}. {verdict}."]


def _against_baselines(findings: Findings) -> list[str]:
    verdicts = Counter[str]()
    dearer_gains = 0
    for row in findings.rows:
        baseline = findings.baseline(row)
        if baseline is None:
            continue
        difference = row.minus(baseline, shared_transfer_victims([row, baseline]))
        if difference is None:
            continue
        verdicts[difference.verdict] += 1
        if difference.verdict == "gain" and row.gradients and baseline.gradients:
            dearer_gains += row.gradients > _DEARER * baseline.gradients
    if not verdicts:
        return []

    words = {"gain": "clearly better", "loss": "clearly worse", "unclear": "too close to call"}
    tally = listing([f"{word} in {verdicts[verdict]}" for verdict, word in words.items() if verdicts[verdict]])
    sentence = f"Of {count(verdicts.total(), 'comparison')} with a baseline, the attack is {tally}."
    if dearer_gains:
        sentence += f" In {dearer_gains} of those where it is better, it also spends more gradients."
    return [sentence]
