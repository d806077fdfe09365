"""From a study's `attacks` to each attack that they stand for, with its settings settled."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from carom.attacks.attack import Attack, attack
from carom.attacks.losses import CE
from carom.attacks.names import name_of, read_parts
from carom.errors import CaromError, suggest
from carom.runs.functions import FunctionAttack, function_name
from carom.runs.job import steps_to_score
from carom.runs.pixels import check_budget
from carom.runs.regions import Region, open_region
from carom.store.schema import Norm
from carom.studies.file import validate
from carom.studies.schema import AttackEntry, Settings, StudyFile, Value

MAX_CELLS = 10_000

_BLANK = re.compile(r"\{(\w+)\}")
_FILLED_BY_CELL = {"surrogate", "seed"}

# The settings that mean something for each kind of entry.
_FOR_ALL = set(Settings.model_fields)
_FOR_IMAGES = {"eps", "norm", "mask", "size", "resize", "targeted", "target"}
_TOLD_TO_FUNCTIONS = ("steps", "alpha", "loss", "gradients")
_FOR_FUNCTIONS = _FOR_IMAGES | set(_TOLD_TO_FUNCTIONS)


@dataclass(frozen=True)
class ReadyImages:
    """Images that another tool made, and the budget that they are checked against."""

    path: str  # in a plan's variants, it may still have {surrogate} and {seed}
    eps: float
    norm: Norm


@dataclass(frozen=True)
class Variant:
    """An entry of `attacks` at one point of its sweep."""

    entry: AttackEntry
    label: str
    series: str
    point: dict[str, Value]
    attack: Attack | FunctionAttack | ReadyImages
    settings: Settings
    region: Region | None
    score_steps: list[int]

    def identity(self) -> str:
        """All that decides its images. A cell's folder is named after this, so stored studies depend on its form."""
        settings = self.settings
        options: dict[str, Any] = {
            "size": settings.size,
            "target": settings.target,
            "precision": settings.precision,
            "targeted": settings.targeted or settings.target is not None,
        }
        if settings.resize != "bilinear":
            options["resize"] = settings.resize
        if self.region:
            options["mask"] = self.region.info.digest
        if self.score_steps:
            options["score_steps"] = self.score_steps
        return json.dumps([self._attack_identity(), options], sort_keys=True)

    def _attack_identity(self) -> dict[str, Any]:
        if isinstance(self.attack, Attack):
            return self.attack.settings()
        if isinstance(self.attack, FunctionAttack):
            return self.attack.info().settings
        return vars(self.attack)

    @property
    def recipe(self) -> str:
        return self._attack_identity().get("recipe", "images")


def fill(template: str, values: Mapping[str, Value]) -> str:
    return _BLANK.sub(lambda match: str(values.get(match[1], match[0])), template)


def all_variants(study: StudyFile, keep_step: bool) -> list[Variant]:
    """`keep_step` holds where the study does not say."""
    _check_sweep(study.sweep, {key for entry in study.attacks for key in _blanks(entry)})
    sweeps = [_sweep(study, entry) for entry in study.attacks]
    points = sum(math.prod(map(len, sweep.values())) for sweep in sweeps)
    cells = points * len(study.surrogates) * len(study.seeds)
    if cells > MAX_CELLS:
        raise CaromError(f"The study has {cells:,} cells, and the limit is {MAX_CELLS:,}. Shorten its sweeps.")

    by_label: dict[str, Variant] = {}
    regions = _Regions()
    for entry, sweep in zip(study.attacks, sweeps, strict=True):
        for variant in _variants(study, entry, sweep, keep_step, regions):
            first = by_label.setdefault(variant.label, variant)
            is_repeat = first.identity() == variant.identity() and first.entry.surrogate == entry.surrogate
            if not is_repeat:
                raise CaromError(f"Two different attacks are both called {variant.label}. Give one of them a label.")
    return list(by_label.values())


class _Regions:
    """Reads each mask once, however many variants have it."""

    def __init__(self) -> None:
        self._opened: dict[object, Region | None] = {}

    def open(self, mask: Any) -> Region | None:
        key = mask if isinstance(mask, str) else id(mask)
        if key not in self._opened:
            self._opened[key] = open_region(mask)
        return self._opened[key]


def _name(entry: AttackEntry) -> str:
    """What an entry without a label is called."""
    if entry.images is not None:
        return entry.images
    if entry.function is not None:
        return function_name(entry.function)
    if isinstance(entry.name, Attack):
        return entry.name.name
    for piece in _pieces(entry.name):
        if not isinstance(piece, str):  # Text is checked once its blanks are filled.
            read_parts(piece)
    return name_of(entry.name)


def _pieces(description: Any) -> list[Any]:
    return list(description) if isinstance(description, list | tuple) else [description]


def _blanks(entry: AttackEntry) -> set[str]:
    """The keys that a sweep fills in the entry's name or path."""
    blanks = set(_BLANK.findall(_name(entry)))
    return blanks if entry.images is None else blanks - _FILLED_BY_CELL


def _applicable(entry: AttackEntry) -> set[str]:
    if entry.images is not None:
        return _FOR_IMAGES
    return _FOR_ALL if entry.function is None else _FOR_FUNCTIONS


def _stated(section: Settings) -> dict[str, Any]:
    return {key: getattr(section, key) for key in section.model_fields_set & _FOR_ALL}


def _own_settings(entry: AttackEntry) -> dict[str, Any]:
    """What the entry states, over what was given to `carom.attack` if it holds an `Attack`."""
    if not isinstance(entry.name, Attack):
        return _stated(entry)
    given = entry.name
    built_in: dict[str, Any] = {"steps": given.given_steps, "alpha": given.given_alpha}
    if not given.has_default_eps:
        built_in |= {"eps": given.eps, "norm": given.norm}
    return {key: value for key, value in built_in.items() if value is not None} | _stated(entry)


def _sweep(study: StudyFile, entry: AttackEntry) -> dict[str, list[Value]]:
    """The entry's own sweep, and as much of the study's as applies to it."""
    blanks = _blanks(entry)
    own = _own_settings(entry)
    for key in sorted((own.keys() | entry.sweep.keys() & _FOR_ALL) - _applicable(entry) - blanks):
        raise CaromError(f"{_name(entry)} is not crafted by carom, so `{key}` would change nothing. Leave it out.")
    open_to_study = blanks | (_applicable(entry) - own.keys())
    sweep = {key: values for key, values in study.sweep.items() if key in open_to_study} | entry.sweep
    for key in sorted(blanks - sweep.keys()):
        raise CaromError(f"{_name(entry)} has {{{key}}}, but no values for it. Add sweep.{key} = [...].")
    if entry.function is None:  # Any other key in a function's sweep is one of its arguments.
        _check_sweep(entry.sweep, blanks)
    return sweep


def _check_sweep(sweep: Mapping[str, object], blanks: set[str]) -> None:
    known = blanks | _FOR_ALL
    for key in sorted(sweep.keys() - known):
        raise CaromError(
            f"sweep.{key} changes nothing.{suggest(key, known)} To sweep a part's argument, "
            f"write it in the attack's name, as in PART({key}={{{key}}})."
        )


def _settings(study: StudyFile, entry: AttackEntry, point: Mapping[str, Value], keep_step: bool) -> Settings:
    """The study's settings, under the entry's, under the swept values."""
    # A blank in an attack's name is a part's argument, even if a setting has that name. One in a path is the setting.
    arguments = _blanks(entry) if entry.images is None else set()
    swept = {key: value for key, value in point.items() if key not in arguments}
    merged: dict[str, Any] = {"keep_step": keep_step}
    for narrower in (_stated(study), _own_settings(entry), swept):
        if "steps" in narrower:  # Steps and gradients both set the length, so the narrower place wins.
            merged.pop("gradients", None)
        merged |= narrower
    applicable = {key: value for key, value in merged.items() if key in _applicable(entry)}
    return validate(Settings, applicable, f"the sweep of {entry.label or _name(entry)}")


def _variants(
    study: StudyFile, entry: AttackEntry, sweep: dict[str, list[Value]], keep_step: bool, regions: _Regions
) -> Iterator[Variant]:
    series = entry.label or _name(entry)
    for values in product(*sweep.values()):
        point = dict(zip(sweep, values, strict=True))
        unnamed = ", ".join(f"{key}={value}" for key, value in point.items() if f"{{{key}}}" not in series)
        label = fill(series, point) + (f" ({unnamed})" if unnamed else "")
        settings = _settings(study, entry, point, keep_step)
        try:
            made = _attack(entry, point, settings)
            check_budget(made.eps)
            score_steps = steps_to_score(made, settings.score_steps) if isinstance(made, Attack) else []
        except CaromError as error:
            raise CaromError(f"In the study's attack {label}: {error}") from error.__cause__
        yield Variant(entry, label, series, point, made, settings, regions.open(settings.mask), score_steps)


def _attack(entry: AttackEntry, point: dict[str, Value], settings: Settings) -> Attack | FunctionAttack | ReadyImages:
    if entry.name is not None:
        made = _from_parts(entry.name, point, settings).for_files()
        return made.with_cost(settings.gradients, settings.keep_step) if settings.gradients and made.cost else made

    budget = attack("Noise", eps=settings.eps, norm=settings.norm).for_files()  # checked as any attack's is
    if entry.images is not None:
        return ReadyImages(Path(fill(entry.images, point)).as_posix(), budget.eps, budget.norm)
    told = {key: getattr(settings, key) for key in _TOLD_TO_FUNCTIONS if getattr(settings, key) is not None}
    own = {key: value for key, value in told.items() if key in entry.model_fields_set | entry.sweep.keys()}
    own |= entry.options | {key: value for key, value in point.items() if key not in _FOR_ALL}
    return FunctionAttack.of(entry.function, budget.eps, budget.norm, own, shared=told)


def _from_parts(given: Any, point: Mapping[str, Value], settings: Settings) -> Attack:
    options = {key: getattr(settings, key) for key in ("eps", "steps", "alpha", "norm", "loss")}
    if not isinstance(given, Attack):
        filled = [fill(piece, point) if isinstance(piece, str) else piece for piece in _pieces(given)]
        return attack(filled, **options)
    if settings.loss is not None and given.parts.loss == CE():
        parts = [part for part in given.parts.parts() if part is not given.parts.loss]
        return replace(attack(parts, **options), name=given.name)
    return replace(attack("MI", **options), name=given.name, parts=given.parts)
