"""From a study file to the runs that it needs, without loading any model."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from carom.attacks.attack import Attack, attack
from carom.errors import CaromError, suggest
from carom.models.ensemble import checked_weights
from carom.runs.job import describe
from carom.runs.pixels import check_budget
from carom.store.folder import file_name
from carom.studies.file import validate
from carom.studies.roles import Roles, surrogate_role
from carom.studies.schema import AttackEntry, Cell, Settings, StudyFile, StudyIndex, StudyModel, Value

MAX_CELLS = 10_000

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_ARGUMENTS = re.compile(r"\([^()]*\)")


@dataclass(frozen=True)
class Variant:
    """An attack entry at one point of its sweep."""

    label: str
    series: str
    point: dict[str, Value]
    baseline: str | None  # as the file gives it
    attack: Attack
    settings: Settings


@dataclass(frozen=True)
class PlannedRun:
    """What to craft into one folder."""

    attack: Attack
    settings: Settings
    seed: int


# The members' specs, and their weights.
SurrogateKey = tuple[tuple[str, ...], tuple[float, ...] | None]


@dataclass(frozen=True)
class Plan:
    index: StudyIndex  # still without the data's digest
    runs: dict[SurrogateKey, dict[str, PlannedRun]]  # by surrogate, then by folder


def _fill(template: str, point: Mapping[str, Value]) -> str:
    return _PLACEHOLDER.sub(lambda match: str(point.get(match[1], match[0])), template)


def _sweep(study: StudyFile, entry: AttackEntry) -> dict[str, list[Value]]:
    """The entry's own sweep, and as much of the study's as applies to it."""
    blanks = set(_PLACEHOLDER.findall(entry.name))
    open_to_study = blanks | (Settings.model_fields.keys() - entry.model_fields_set)
    sweep = {key: values for key, values in study.sweep.items() if key in open_to_study} | entry.sweep
    for key in blanks - sweep.keys():
        raise CaromError(f"{entry.name} has {{{key}}}, but no values for it. Add sweep.{key} = [...].")
    _check_sweep(entry.sweep, blanks)
    return sweep


def _check_sweep(sweep: Mapping[str, object], blanks: set[str]) -> None:
    known = blanks | Settings.model_fields.keys()
    for key in sweep.keys() - known:
        raise CaromError(
            f"sweep.{key} changes nothing.{suggest(key, known)} To sweep a part's argument, "
            f"write it in the attack's name, as in PART({key}={{{key}}})."
        )


def _merged(study: StudyFile, entry: AttackEntry, swept: Mapping[str, Value], series: str) -> Settings:
    """The study's settings, under the entry's, under the swept values."""
    keys = set(Settings.model_fields)
    merged: dict[str, object] = {}
    for section in (study, entry):
        merged = _overridden(merged, section.model_dump(include=keys, exclude_unset=True))
    return validate(Settings, _overridden(merged, swept), f"the sweep of {series}")


def _overridden(wider: dict[str, object], narrower: Mapping[str, object]) -> dict[str, object]:
    # Steps and gradients both set the length, so the narrower place wins.
    cancelled = {"gradients": None} if "steps" in narrower else {}
    return {**wider, **cancelled, **narrower}


def _variants(study: StudyFile, entry: AttackEntry, sweep: dict[str, list[Value]]) -> Iterator[Variant]:
    series = entry.label or entry.name
    blanks = _PLACEHOLDER.findall(entry.name)
    for values in product(*sweep.values()):
        point = dict(zip(sweep, values, strict=True))
        unnamed = ", ".join(f"{key}={value}" for key, value in point.items() if f"{{{key}}}" not in series)
        label = _fill(series, point) + (f" ({unnamed})" if unnamed else "")
        settings = _merged(study, entry, {key: value for key, value in point.items() if key not in blanks}, series)
        try:
            made = attack(
                _fill(entry.name, point), **settings.model_dump(include={"eps", "steps", "alpha", "norm", "loss"})
            )
            made = made.with_cost(settings.gradients) if settings.gradients and made.cost else made
            check_budget(made.eps)
        except CaromError as error:
            raise CaromError(f"In the study's attack {label}: {error}") from None
        yield Variant(label, series, point, entry.baseline, made, settings)


def _all_variants(study: StudyFile) -> list[Variant]:
    _check_sweep(study.sweep, {key for entry in study.attacks for key in _PLACEHOLDER.findall(entry.name)})
    sweeps = [(entry, _sweep(study, entry)) for entry in study.attacks]
    points = sum(math.prod(map(len, sweep.values())) for _, sweep in sweeps)
    if (cells := points * len(study.surrogates) * len(study.seeds)) > MAX_CELLS:
        raise CaromError(f"The study has {cells:,} cells, and the limit is {MAX_CELLS:,}. Shorten its sweeps.")
    variants: dict[str, Variant] = {}
    for variant in (variant for entry, sweep in sweeps for variant in _variants(study, entry, sweep)):
        if _identity(variants.setdefault(variant.label, variant)) != _identity(variant):
            raise CaromError(f"Two different attacks are both called {variant.label}. Give one of them a label.")
    return list(variants.values())


def _identity(variant: Variant) -> str:
    options = variant.settings.model_dump(include={"size", "target", "precision"})
    options["targeted"] = variant.settings.targeted or variant.settings.target is not None
    return json.dumps([describe(variant.attack).settings, options], sort_keys=True)


def _baseline(variant: Variant, variants: list[Variant]) -> str | None:
    """The label of the variant's baseline: where both are swept over the same thing, at the same value."""
    if variant.baseline is None:
        return None
    wanted = _fill(variant.baseline, variant.point)
    matches = [other.label for other in variants if other.label == wanted] or [
        other.label for other in variants if other.series == wanted and other.point.items() <= variant.point.items()
    ]
    if not matches:
        labels = [other.label for other in variants]
        raise CaromError(f"The baseline of {variant.label}, {wanted!r}, is not in the study.{suggest(wanted, labels)}")
    return None if matches[0] == variant.label else matches[0]


def _paper(study: StudyFile, labels: list[str]) -> dict[tuple[str, str], dict[str, float]]:
    """Printed figures by (surrogate's role, attack), then by victim's role."""
    figures = {}
    roles = [surrogate_role(entry) for entry in study.surrogates]
    for role, rows in study.paper.items():
        for label, row in rows.items():
            if isinstance(row, list) and len(row) != len(study.victims):
                raise CaromError(f"paper.{role}.{label} needs one figure for each of the {len(study.victims)} victims.")
            row = dict(zip(study.victims, row, strict=True)) if isinstance(row, list) else row
            for name, known in [(role, roles), (label, labels), *((victim, study.victims) for victim in row)]:
                if name not in known:
                    raise CaromError(f"paper.{role}.{label}: {name!r} is not in the study.{suggest(name, known)}")
            figures[role, label] = {victim: figure for victim, figure in row.items() if not math.isnan(figure)}
    return figures


def plan_study(study: StudyFile, stand_ins: bool = False, models: Mapping[str, str] | None = None) -> Plan:
    roles = Roles(study, stand_ins, models or {})
    variants = _all_variants(study)
    paper = _paper(study, [variant.label for variant in variants])
    baselines = {variant.label: _baseline(variant, variants) for variant in variants}
    left_out: list[str] = []
    # Where one model plays several roles, it is listed once, under the first.
    victims: dict[str, StudyModel] = {}
    for role in study.victims:
        if victim := roles.model(role):
            victims.setdefault(victim.specs[0], victim)
        else:
            left_out.append(role)

    surrogates: dict[str, StudyModel] = {}
    runs: dict[SurrogateKey, dict[str, PlannedRun]] = {}
    cells = []
    for entry in study.surrogates:
        checked_weights(entry.weights, len(entry.members))
        if not (surrogate := roles.surrogate(entry)):
            left_out.append(surrogate_role(entry))
        if not surrogate or surrogates.setdefault(surrogate.name, surrogate) is not surrogate:
            continue
        key = tuple(surrogate.specs), tuple(entry.weights) if entry.weights else None
        for variant, seed in product(variants, dict.fromkeys(study.seeds)):
            readable = f"{_ARGUMENTS.sub('', variant.attack.recipe)} seed {seed}"
            folder = f"cells/{file_name(readable, json.dumps([key, _identity(variant), seed]))}"
            runs.setdefault(key, {}).setdefault(folder, PlannedRun(variant.attack, variant.settings, seed))
            printed = paper.get((surrogate.role, variant.label), {})
            cell = Cell(
                folder=folder,
                surrogate=surrogate.name,
                attack=variant.label,
                series=variant.series,
                point=variant.point,
                seed=seed,
                baseline=baselines[variant.label],
                paper={victim.name: printed[victim.role] for victim in victims.values() if victim.role in printed},
            )
            cells.append(cell)
    if not cells or not victims:
        raise CaromError(f"Nothing is left to run, as {', '.join(left_out)} have no stand-in. Use --model NAME=SPEC.")
    index = StudyIndex(
        title=study.title,
        description=study.description,
        data_digest="",
        surrogates=list(surrogates.values()),
        victims=list(victims.values()),
        left_out=list(dict.fromkeys(left_out)),
        cells=cells,
    )
    return Plan(index, runs)
