"""A run or a study in the one shape that the report draws from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from carom.errors import CaromError
from carom.statistics import mean_and_deviation, wilson
from carom.store.folder import RunFolder
from carom.store.schema import Distortion, Results, VictimResult
from carom.studies.folder import StudyFolder
from carom.studies.schema import Cell, StudyModel

Victims = Sequence[StudyModel]


class Rate(NamedTuple):
    mean: float  # over seeds
    deviation: float | None
    low: float
    high: float


@dataclass(eq=False)
class Row:
    """One attack on one surrogate, over all its seeds."""

    cell: Cell  # of the first seed
    victims: Victims
    runs: list[tuple[RunFolder, Results]] = field(default_factory=list)

    @property
    def folder(self) -> RunFolder:
        return self.runs[0][0]

    @property
    def results(self) -> Results:
        return self.runs[0][1]

    def score(self, victim: StudyModel) -> VictimResult:
        return self.results.victims[victim.specs[0]]

    @cached_property
    def black_box(self) -> Victims:
        """The victims of the transfer mean. A model that was named twice counts once."""
        scores = [(self.score(victim), victim) for victim in self.victims]
        return list({(score.digest, score.behaviour): one for score, one in scores if not score.white_box}.values())

    @property
    def gradients(self) -> float | None:
        """Per image and surrogate. Another tool's images have no known cost."""
        return fmean(results.gradients for _, results in self.runs) if self.results.attack else None

    @property
    def seconds(self) -> float:
        return fmean(results.seconds / results.n for _, results in self.runs)

    @cached_property
    def distortion(self) -> Distortion:
        merged = {}
        for name in Distortion.model_fields:
            values = [value for _, results in self.runs if (value := getattr(results.distortion, name)) is not None]
            merged[name] = (max if name in ("linf", "l2") else fmean)(values) if values else None
        return Distortion.model_validate(merged)

    def by_seed(self, victims: Victims, of_correct: bool = False) -> list[float]:
        """Mean success over `victims`, for each seed at which it is defined."""
        rates = [
            [
                getattr(results.victims[one.specs[0]], "success_of_correct" if of_correct else "success")
                for one in victims
            ]
            for _, results in self.runs
        ]
        return [fmean(seed) for seed in rates if seed and None not in seed]

    def rate(self, victims: Victims, of_correct: bool = False) -> Rate | None:
        """Seeds and victims see the same images, so the interval counts each image once."""
        if not (rates := self.by_seed(victims, of_correct)):
            return None
        n = min(score.clean_correct if of_correct else score.n for score in map(self.score, victims))
        mean, deviation = mean_and_deviation(rates)
        return Rate(mean, deviation, *wilson(mean * n, n))

    @cached_property
    def by_image(self) -> tuple[NDArray[np.str_], NDArray[np.float64]]:
        """The ids, and for each image and victim the share of seeds at which it was fooled."""
        totals: dict[str, list[float]] = {}
        seeds: dict[str, int] = {}
        for folder, _ in self.runs:
            for column, victim in enumerate(self.victims):
                for record in folder.predictions(victim.specs[0]):
                    totals.setdefault(record.id, [0.0] * len(self.victims))[column] += record.fooled
                    seeds[record.id] = seeds.get(record.id, 0) + (column == 0)
        return np.array(list(totals)), np.array(list(totals.values())) / np.array(list(seeds.values()))[:, None]


@dataclass
class Findings:
    path: Path
    title: str
    description: str
    surrogates: Victims
    victims: Victims
    rows: list[Row]
    notes: list[str]

    def groups(self) -> list[tuple[StudyModel, list[Row]]]:
        """Each surrogate that has results, with its rows."""
        groups = [(one, [row for row in self.rows if row.cell.surrogate == one.name]) for one in self.surrogates]
        return [(surrogate, rows) for surrogate, rows in groups if rows]

    def baseline(self, row: Row) -> Row | None:
        wanted = (row.cell.surrogate, row.cell.baseline)
        return next((other for other in self.rows if (other.cell.surrogate, other.cell.attack) == wanted), None)


def read_findings(path: Path) -> Findings:
    if StudyFolder(path).index_file.is_file():
        return _read_study(StudyFolder(path))
    if RunFolder(path).manifest_file.is_file():
        return _read_run(RunFolder(path))
    raise CaromError(f"{path} has no run.json or study.json. Give the --out folder of carom run or carom study.")


def within(root: Path, path: Path) -> Path:
    """A folder may come from a stranger, so its names and links must not lead out of it."""
    if not path.resolve().is_relative_to(root.resolve()):
        raise CaromError(f"{path} leads outside {root}. Put the file itself there, and not a link to it.")
    return path


def _named(specs: list[str]) -> StudyModel:
    name = " + ".join(specs) or "unknown"
    return StudyModel(name=name, role=name, specs=specs, stand_in=False)


def _read_run(folder: RunFolder) -> Findings:
    results = folder.results()
    surrogate = _named([member.name for member in results.surrogates])
    victims = [_named([name]) for name in results.victims]
    attack = results.attack.name if results.attack else "Another tool's images"
    cell = Cell(
        folder=".",
        surrogate=surrogate.name,
        attack=attack,
        series=attack,
        point={},
        seed=results.seed,
        baseline=None,
        paper={},
    )
    title = f"{attack} from {surrogate.name}" if surrogate.specs else attack
    rows = [Row(cell, victims, [(folder, results)])]
    return Findings(folder.path, title, "", [surrogate], victims, rows, results.notes)


def _read_study(study: StudyFolder) -> Findings:
    index = study.index()
    for cell in index.cells:
        within(study.path, study.run(cell).path)
    if not (done := study.results()):
        raise CaromError(f"The study in {study.path} has no finished run. Repeat the command that started it.")
    victims = [one for one in index.victims if all(one.specs[0] in results.victims for _, results in done)]
    rows: dict[tuple[str, str], Row] = {}
    sources: dict[str, list[Row]] = {}
    for cell, results in done:
        row = rows.setdefault((cell.surrogate, cell.attack), Row(cell, victims))
        row.runs.append((study.run(cell), results))
        for note in results.notes:
            if row not in sources.setdefault(note, []):
                sources[note].append(row)

    notes = []
    if len(done) < len(index.cells) or len(victims) < len(index.victims):
        notes.append(
            f"This study is unfinished: {len(done)} of {len(index.cells)} runs are crafted, and {len(victims)} of "
            f"{len(index.victims)} victims have scored them. Repeat its command to finish it."
        )
    if any(model.stand_in for model in (*index.surrogates, *index.victims)):
        notes.append("Other models stand in for some that the study names, so this does not reproduce its figures.")
    if index.left_out:
        notes.append(f"Left out for want of a stand-in: {', '.join(index.left_out)}.")
    for note, affected in sources.items():
        where = "; ".join(f"{row.cell.attack} from {row.cell.surrogate}" for row in affected[:3])
        more = f" and {len(affected) - 3} more" if len(affected) > 3 else ""
        notes.append(note if len(affected) == len(rows) else f"{where}{more}: {note}")
    title = index.title or study.path.resolve().name
    return Findings(study.path, title, index.description, index.surrogates, victims, list(rows.values()), notes)
