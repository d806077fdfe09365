"""A run or a study in the one shape that the report draws from."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from carom.audits.folder import AuditFolder
from carom.audits.schema import AuditResults
from carom.errors import CaromError
from carom.report.names import plain_model, rename, short_names
from carom.report.rows import Row, Run, Victims
from carom.store.folder import RunFolder, within
from carom.store.frames import attack_name, surrogate_name
from carom.store.schema import Results
from carom.studies.folder import StudyFolder
from carom.studies.schema import Cell, StudyIndex, StudyModel

Reportable = str | PathLike[str] | Results | RunFolder | StudyFolder | AuditResults | AuditFolder

_ROWS_NAMED = 3  # before a note that concerns only some rows


class Group(NamedTuple):
    surrogate: StudyModel
    rows: list[Row]


@dataclass
class Findings:
    path: Path
    title: str
    description: str
    surrogates: Victims
    victims: Victims
    rows: list[Row]
    notes: list[str]

    def groups(self) -> list[Group]:
        """Each surrogate that has results, with its rows."""
        groups = [
            Group(surrogate, [row for row in self.rows if row.cell.surrogate == surrogate.name])
            for surrogate in self.surrogates
        ]
        return [group for group in groups if group.rows]

    @cached_property
    def short_names(self) -> dict[str, str]:
        """By the name of each surrogate and victim."""
        return short_names([*self.surrogates, *self.victims])

    def rename(self, names: Mapping[str, str]) -> None:
        """Replace some of the short names."""
        rename(self.short_names, names)

    @cached_property
    def _by_name(self) -> dict[tuple[str, str | None], Row]:
        return {(row.cell.surrogate, row.name): row for row in self.rows}

    def baseline(self, row: Row) -> Row | None:
        return self._by_name.get((row.cell.surrogate, row.cell.baseline))


def _path_of(folder: Reportable) -> Path:
    return Path(folder) if isinstance(folder, str | PathLike) else folder.path


def as_audit(folder: Reportable) -> AuditFolder | None:
    audit = AuditFolder(_path_of(folder))
    return audit if audit.manifest_file.is_file() else None


def read_findings(folder: Reportable) -> Findings:
    path = _path_of(folder)
    if StudyFolder(path).index_file.is_file():
        return _read_study(StudyFolder(path))
    if RunFolder(path).manifest_file.is_file():
        return _read_run(RunFolder(path))
    raise CaromError(f"{path} has no run.json or study.json, nor audit.json. Give the --out folder of a carom command.")


def _read_run(folder: RunFolder) -> Findings:
    """A run is read as a study of one cell."""
    results = folder.results()
    attack = attack_name(results)
    surrogate = plain_model(surrogate_name(results), [member.name for member in results.surrogates])
    victims = [plain_model(name, [name]) for name in results.victims]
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
    row = Row(cell, victims, [Run(folder, results)])
    return Findings(folder.path, title, "", [surrogate], victims, [row], results.notes)


def _read_study(study: StudyFolder) -> Findings:
    index = study.index()
    for cell in index.cells:
        within(study.path, study.run(cell).path)
    crafted = study.results()
    if not crafted:
        raise CaromError(f"The study in {study.path} has no finished run. Repeat the command that started it.")

    scored_everywhere = set.intersection(*(set(results.victims) for _, results in crafted))
    victims = [victim for victim in index.victims if victim.specs[0] in scored_everywhere]
    by_name: dict[tuple[str, str], Row] = {}
    for cell, results in crafted:
        row = by_name.setdefault((cell.surrogate, cell.attack), Row(cell, victims))
        row.runs.append(Run(study.run(cell), results))
    rows = list(by_name.values())

    notes = _study_notes(index, len(crafted), len(victims)) + _cost_notes(rows) + _run_notes(rows)
    title = index.title or study.path.resolve().name
    return Findings(study.path, title, index.description, index.surrogates, victims, rows, notes)


def _study_notes(index: StudyIndex, crafted: int, victims: int) -> list[str]:
    notes = []
    if crafted < len(index.cells) or victims < len(index.victims):
        notes.append(
            f"This study is unfinished: {crafted} of {len(index.cells)} runs are crafted, and {victims} of "
            f"{len(index.victims)} victims have scored them. Repeat its command to finish it."
        )
    if any(model.stand_in for model in (*index.surrogates, *index.victims)):
        notes.append("Other models stand in for some that the study names, so this does not reproduce its figures.")
    if index.left_out:
        notes.append(f"Left out for want of a stand-in: {', '.join(index.left_out)}.")
    return notes


def _cost_notes(rows: list[Row]) -> list[str]:
    """Another library's function cannot be held to a cost, so say where it went over."""
    return [
        f"{row.name} from {row.cell.surrogate} took {row.gradients:,.0f} gradients per image, where the study allows "
        f"{row.cell.gradients:,}."
        for row in rows
        if row.gradients and row.cell.gradients and row.cell.keep_step is None and row.gradients > row.cell.gradients
    ]


def _run_notes(rows: list[Row]) -> list[str]:
    """Each of the runs' notes once, with the rows that it concerns unless it concerns all."""
    concerned: dict[str, list[Row]] = {}
    for row in rows:
        for note in dict.fromkeys(note for run in row.runs for note in run.results.notes):
            concerned.setdefault(note, []).append(row)
    return [note if len(some) == len(rows) else f"{_name_rows(some)}: {note}" for note, some in concerned.items()]


def _name_rows(rows: list[Row]) -> str:
    named = "; ".join(f"{row.name} from {row.cell.surrogate}" for row in rows[:_ROWS_NAMED])
    others = len(rows) - _ROWS_NAMED
    return f"{named} and {others} more" if others > 0 else named
