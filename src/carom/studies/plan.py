"""From a study file to the runs that it needs, without loading any model."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from carom.attacks.attack import Attack
from carom.errors import CaromError, suggest
from carom.models.ensemble import checked_weights
from carom.store.folder import file_name
from carom.studies.roles import Roles, surrogate_role
from carom.studies.schema import Cell, StudyFile, StudyIndex, StudyModel
from carom.studies.variants import ReadyImages, Variant, all_variants, fill

_ARGUMENTS = re.compile(r"\([^()]*\)")

PrintedFigures = dict[
    tuple[str, str], dict[str, float]
]  # by the surrogate's role and the attack, then by victim's role


class PlannedRun(NamedTuple):
    """What to put into one folder."""

    variant: Variant
    seed: int


class SurrogateKey(NamedTuple):
    specs: tuple[str, ...]
    weights: tuple[float, ...] | None


@dataclass(frozen=True)
class Plan:
    index: StudyIndex  # still without the data's digest
    runs: dict[SurrogateKey, dict[str, PlannedRun]]  # by surrogate, then by folder


def plan_study(
    study: StudyFile, stand_ins: bool = False, models: Mapping[str, str] | None = None, keep_step: bool = True
) -> Plan:
    """`keep_step` holds where the study does not say."""
    roles = Roles(study, stand_ins, models or {})
    variants = all_variants(study, keep_step)
    _check_surrogates(study, variants)
    paper = _printed_figures(study, [variant.label for variant in variants])
    baselines = {variant.label: _baseline(variant, variants) for variant in variants}
    victims, victims_left_out = _victims(study, roles)
    surrogates, surrogates_left_out = _surrogates(study, roles)
    left_out = list(dict.fromkeys(victims_left_out + surrogates_left_out))

    runs: dict[SurrogateKey, dict[str, PlannedRun]] = {}
    cells = []
    for surrogate, key in surrogates:
        for run in _runs_on(surrogate, variants, study.seeds):
            variant = run.variant
            readable = f"{_ARGUMENTS.sub('', variant.recipe)} seed {run.seed}"
            folder = f"cells/{file_name(readable, json.dumps([key, variant.identity(), run.seed]))}"
            runs.setdefault(key, {}).setdefault(folder, run)
            printed = paper.get((surrogate.role, variant.label), {})
            is_fitted = isinstance(variant.attack, Attack) and variant.settings.gradients and variant.attack.cost
            cell = Cell(
                folder=folder,
                surrogate=surrogate.name,
                attack=variant.label,
                series=variant.series,
                point=variant.point,
                seed=run.seed,
                baseline=baselines[variant.label],
                paper={victim.name: printed[victim.role] for victim in victims if victim.role in printed},
                gradients=variant.settings.gradients,
                keep_step=variant.settings.keep_step if is_fitted else None,
            )
            cells.append(cell)
    if not cells or not victims:
        raise CaromError(f"Nothing is left to run, as {', '.join(left_out)} have no stand-in. Use --model NAME=SPEC.")
    index = StudyIndex(
        title=study.title,
        description=study.description,
        data_digest="",
        surrogates=[surrogate for surrogate, _ in surrogates],
        victims=victims,
        left_out=left_out,
        cells=cells,
        keep_step=keep_step,
    )
    return Plan(index, runs)


def _victims(study: StudyFile, roles: Roles) -> tuple[list[StudyModel], list[str]]:
    """The victims, and the roles that are left out. A model that plays several roles is listed under the first."""
    by_spec: dict[str, StudyModel] = {}
    left_out = []
    for role in study.victims:
        victim = roles.model(role)
        if victim:
            by_spec.setdefault(victim.specs[0], victim)
        else:
            left_out.append(role)
    return list(by_spec.values()), left_out


def _surrogates(study: StudyFile, roles: Roles) -> tuple[list[tuple[StudyModel, SurrogateKey]], list[str]]:
    """Like `_victims`, with the key of each."""
    by_name: dict[str, tuple[StudyModel, SurrogateKey]] = {}
    left_out = []
    for entry in study.surrogates:
        checked_weights(entry.weights, len(entry.members))
        surrogate = roles.surrogate(entry)
        if surrogate:
            key = SurrogateKey(tuple(surrogate.specs), tuple(entry.weights) if entry.weights else None)
            by_name.setdefault(surrogate.name, (surrogate, key))
        else:
            left_out.append(surrogate_role(entry))
    return list(by_name.values()), left_out


def _check_surrogates(study: StudyFile, variants: list[Variant]) -> None:
    """A row may name its one surrogate. Ready-made images must, since that decides which victims are black boxes."""
    roles = list(dict.fromkeys(map(surrogate_role, study.surrogates)))
    for variant in variants:
        named = variant.entry.surrogate
        if named is not None and named not in roles:
            raise CaromError(
                f"The surrogate of {variant.label}, {named!r}, is not in the study.{suggest(named, roles)}"
            )
        if not isinstance(variant.attack, ReadyImages):
            continue
        if named is None and len(roles) > 1 and "{surrogate}" not in variant.attack.path:
            raise CaromError(
                f"The study has several surrogates, so say which one {variant.label} was crafted on: add "
                f'surrogate = "{roles[0]}" to it, or write {{surrogate}} in its path.'
            )


def _runs_on(surrogate: StudyModel, variants: list[Variant], seeds: list[int]) -> Iterator[PlannedRun]:
    for variant in variants:
        source = variant.attack
        if variant.entry.surrogate not in (None, surrogate.role):
            continue
        if not isinstance(source, ReadyImages):
            yield from (PlannedRun(variant, seed) for seed in dict.fromkeys(seeds))
        else:
            # One set of images is one sample. Counted once for each seed, it would seem not to vary.
            for seed in dict.fromkeys(seeds if "{seed}" in source.path else seeds[:1]):
                path = fill(source.path, {"surrogate": surrogate.role, "seed": seed})
                yield PlannedRun(replace(variant, attack=replace(source, path=path)), seed)


def _baseline(variant: Variant, variants: list[Variant]) -> str | None:
    """The label of the variant's baseline: where both are swept over the same thing, at the same value."""
    if variant.entry.baseline is None:
        return None
    wanted = fill(variant.entry.baseline, variant.point)
    matches = [other for other in variants if other.label == wanted]
    if not matches:
        matches = [
            other for other in variants if other.series == wanted and other.point.items() <= variant.point.items()
        ]
    if not matches:
        labels = [other.label for other in variants]
        raise CaromError(f"The baseline of {variant.label}, {wanted!r}, is not in the study.{suggest(wanted, labels)}")
    return None if matches[0] is variant else matches[0].label


def _printed_figures(study: StudyFile, labels: list[str]) -> PrintedFigures:
    figures = {}
    roles = [surrogate_role(entry) for entry in study.surrogates]
    for role, rows in study.paper.items():
        for label, row in rows.items():
            place = f"paper.{role}.{label}"
            if isinstance(row, list):
                if len(row) != len(study.victims):
                    raise CaromError(f"{place} needs one figure for each of the {len(study.victims)} victims.")
                row = dict(zip(study.victims, row, strict=True))
            _check_known(role, roles, place)
            _check_known(label, labels, place)
            for victim in row:
                _check_known(victim, study.victims, place)
            figures[role, label] = {victim: figure for victim, figure in row.items() if not math.isnan(figure)}
    return figures


def _check_known(name: str, known: list[str], place: str) -> None:
    if name not in known:
        raise CaromError(f"{place}: {name!r} is not in the study.{suggest(name, known)}")
