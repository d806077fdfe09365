"""The report's tables of results. Each has attacks down, victims across, and cost and distortion at the right."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import ClassVar, NamedTuple

from carom.report.exports import Entry, Record, Section, Table
from carom.report.findings import Findings, Group
from carom.report.rows import Rate, Row, Victims, rivals, shared_transfer_victims
from carom.statistics import FEWEST_SEEDS
from carom.store.frames import TRANSFER_MEAN, WHITE_BOX, key_to_marks, mark
from carom.studies import shipped
from carom.studies.schema import StudyModel

_MISSING = Entry("–")
_EMPTY = Entry("")


class _Cost(NamedTuple):
    """A column at the right of a table."""

    heading: Entry
    key: str  # in `_cost_record`
    form: str


_GRADIENTS = _Cost(Entry("Gradients", short="Grad.", style="cost"), "gradients", ",.0f")
_LINF = _Cost(Entry("L∞", "of 255", style="cost distortion"), "linf_of_255", ".0f")
_RMS = _Cost(Entry("RMS", "of 255", style="cost distortion"), "rms_of_255", ".1f")
_PSNR = _Cost(Entry("PSNR", "dB", style="cost distortion"), "psnr", ".1f")
_SSIM = _Cost(Entry("SSIM", style="cost distortion"), "ssim", ".3f")


def build_tables(findings: Findings) -> dict[str, Table]:
    """The tables that have something to show."""
    layouts = [_Success(findings), _SuccessOfCorrect(findings), _Differences(findings), _BesideThePaper(findings)]
    tables = [layout.table() for layout in layouts]
    return {table.name: table for table in tables if table.records}


def number(value: float | None, form: str) -> str:
    """Blank where the value is unknown."""
    return "" if value is None else format(value, form).replace("-", "−")


def percent(value: float, form: str = ".1f") -> str:
    return number(100 * value, form)


class _Column(NamedTuple):
    """One victim, or those of the transfer mean."""

    name: str
    victims: Victims

    @property
    def role(self) -> str:
        """What a paper calls it."""
        return self.name if self.name == TRANSFER_MEAN else self.victims[0].role


class _Measured(NamedTuple):
    """What a table says of one row and one column."""

    entry: Entry
    record: Record
    printed: Entry | None = None  # the paper's figure, which goes on a line of its own


@dataclass
class _Layout(ABC):
    """What the tables share. Each says how to measure one row at one column."""

    findings: Findings

    name = ""
    caption = ""
    marks_best = False
    costs: ClassVar[Sequence[_Cost]] = (_GRADIENTS, _RMS)

    @abstractmethod
    def measure(self, row: Row, column: _Column) -> _Measured | None: ...

    def names_roles(self) -> bool:
        """Whether to say which of a paper's models each stand-in replaces."""
        return False

    def mean_victims(self, row: Row) -> Victims:
        return row.transfer_victims

    def row_notes(self, row: Row) -> list[str]:
        facts = {"targeted": row.targeted, "over budget": row.over_budget}
        return [fact for fact, holds in facts.items() if holds]

    def opening_lines(self, group: Group) -> list[list[Entry]]:
        return []

    def table(self) -> Table:
        victims = [self._model_entry(victim) for victim in self.findings.victims]
        costs = [cost.heading for cost in self.costs]
        header = [Entry("Attack"), *victims, Entry(TRANSFER_MEAN, short="Mean"), *costs]
        key = key_to_marks(row.score(victim) for row in self.findings.rows for victim in row.victims)
        table = Table(self.name, f"{self.caption} {key}".strip(), header)
        for group in self.findings.groups():
            self._add_section(table, group)
        return table

    def _model_entry(self, model: StudyModel, before: str = "") -> Entry:
        note = f"in place of {model.role}" if model.stand_in and self.names_roles() else ""
        return Entry(before + model.name, note, short=before + self.findings.short_names[model.name])

    def _columns(self, row: Row) -> list[_Column]:
        victims = [_Column(victim.name, [victim]) for victim in self.findings.victims]
        return [*victims, _Column(TRANSFER_MEAN, self.mean_victims(row))]

    def _add_section(self, table: Table, group: Group) -> None:
        measured = {
            row: [self.measure(row, column) if column.victims else None for column in self._columns(row)]
            for row in group.rows
        }
        shown = [row for row in group.rows if any(measured[row])]
        if not shown:
            return
        if self.marks_best:
            for rows in rivals(shown):
                _mark_best([measured[row] for row in rows])

        lines = self.opening_lines(group)
        for row in shown:
            lines += self._lines(row, measured[row])
            table.records += self._records(row, measured[row])
        table.sections.append(Section(self._model_entry(group.surrogate, before="From "), lines))

    def _lines(self, row: Row, measured: list[_Measured | None]) -> list[list[Entry]]:
        name = Entry(row.name, "\n".join(self.row_notes(row)))
        entries = [one.entry if one else _MISSING for one in measured]
        spent = _cost_record(row)
        costs = [Entry(number(spent[cost.key], cost.form), style="cost") for cost in self.costs]
        lines = [[name, *entries, *costs]]

        printed = [one.printed if one else None for one in measured]
        if any(printed):
            lines.append(self._aside(Entry("in the paper"), [entry or _MISSING for entry in printed]))
        return lines

    def _aside(self, name: Entry, entries: list[Entry]) -> list[Entry]:
        """A line that is not an attack's, filled up to the table's width."""
        width = len(self.findings.victims) + 1 + len(self.costs)
        entries = entries + [_EMPTY] * (width - len(entries))
        return [replace(entry, style="aside") for entry in [name, *entries]]

    def _records(self, row: Row, measured: list[_Measured | None]) -> list[Record]:
        records = []
        for column, one in zip(self._columns(row), measured, strict=True):
            if one is None:
                continue
            place: Record = {
                "surrogate": row.cell.surrogate,
                "attack": row.name,
                "victim": column.name,
                "white_box": row.score(column.victims[0]).white_box,
                "grey_box": row.score(column.victims[0]).grey_box,
                "targeted": row.targeted,
                "images": row.results.n,
                "seeds": len(row.runs),
            }
            records.append({**place, **one.record, **_cost_record(row)})
        return records


def _mark_best(lines: list[list[_Measured | None]]) -> None:
    """Mark the highest rate, as printed, in each column. A column in which all are equal has no best."""
    for column in range(len(lines[0])):
        rates = [float(one.entry.text) for line in lines if (one := line[column])]
        if len(set(rates)) < 2:
            continue
        highest = max(rates)
        for line in lines:
            one = line[column]
            if one and float(one.entry.text) == highest:
                line[column] = one._replace(entry=replace(one.entry, best=True))


def _cost_record(row: Row) -> dict[str, float | None]:
    return {
        "gradients": row.gradients,
        "linf_of_255": row.distortion.linf * 255,
        "rms_of_255": row.distortion.rms * 255,
        "psnr": row.distortion.psnr,
        "ssim": row.distortion.ssim,
        "seconds_per_image": row.seconds,
    }


def _mark(row: Row, column: _Column) -> str:
    return mark(row.score(column.victims[0]))


def _rate_entry(rate: Rate, sign: str) -> Entry:
    deviation = "" if rate.deviation is None else f"± {percent(rate.deviation)}"
    return Entry(percent(rate.mean), deviation=deviation, mark=sign)


class _Success(_Layout):
    name = "success"
    caption = "Success in % of all images."
    marks_best = True
    costs = (_GRADIENTS, _LINF, _RMS, _PSNR, _SSIM)
    of_correct = False

    def measure(self, row: Row, column: _Column) -> _Measured | None:
        rate = row.rate(column.victims, self.of_correct)
        if rate is None:
            return None
        sign = _mark(row, column)
        entry = replace(
            _rate_entry(rate, sign),
            interval=f"{percent(rate.low, '.0f')}–{percent(rate.high, '.0f')}",
            shade=None if sign == WHITE_BOX else rate.mean,
            style="white-box" if sign == WHITE_BOX else "",
        )
        record: Record = {
            "success": rate.mean,
            "deviation": rate.deviation,
            "low": rate.low,
            "high": rate.high,
            "clean_accuracy": fmean(row.score(victim).clean_accuracy for victim in column.victims),
        }
        return _Measured(entry, record)

    def opening_lines(self, group: Group) -> list[list[Entry]]:
        accuracies = [Entry(_clean_accuracy(group.rows, victim)) for victim in self.findings.victims]
        return [self._aside(Entry("Clean accuracy", short="Clean acc."), accuracies)]


class _SuccessOfCorrect(_Success):
    name = "success-of-correct"
    caption = "Success in % of the images that each victim classified correctly when clean."
    of_correct = True

    def opening_lines(self, group: Group) -> list[list[Entry]]:
        return []


def _clean_accuracy(rows: list[Row], victim: StudyModel) -> str:
    """One figure, or a range where the rows differ in image size or in the images that they skip."""
    accuracies = [row.score(victim).clean_accuracy for row in rows]
    lowest = percent(min(accuracies))
    highest = percent(max(accuracies))
    return lowest if lowest == highest else f"{lowest}–{highest}"


class _Differences(_Layout):
    name = "differences"
    caption = (
        "Success minus the baseline's, in points, with a 95% interval paired over images. Where rates vary over at "
        f"least {FEWEST_SEEDS} seeds, p is from a one-sided bootstrap over seeds, and speaks only of these images. "
        "Neither is corrected for many comparisons."
    )

    def names_roles(self) -> bool:
        return bool(shipped.printed(self.findings.title).p)

    def mean_victims(self, row: Row) -> Victims:
        return shared_transfer_victims([row, self.findings.baseline(row) or row])

    def row_notes(self, row: Row) -> list[str]:
        baseline = self.findings.baseline(row)
        assert baseline
        cost = "" if baseline.gradients is None else f"{baseline.gradients:,.0f} gradients, "
        return [*super().row_notes(row), f"against {baseline.name}", f"{cost}RMS {baseline.distortion.rms * 255:.1f}"]

    def measure(self, row: Row, column: _Column) -> _Measured | None:
        baseline = self.findings.baseline(row)
        if baseline is None:
            return None
        difference = row.minus(baseline, column.victims)
        if difference is None:
            return None
        p = row.p_against(baseline, column.victims)
        paper_p = shipped.printed(self.findings.title).p.get(row.name, {}).get(column.role)

        notes = [f"{percent(difference.low, '+.1f')} to {percent(difference.high, '+.1f')}"]
        if p is not None:
            notes.append(f"p = {p:.4f}")
        if paper_p is not None:
            notes.append(f"paper {paper_p:g}")
        entry = Entry(
            percent(difference.mean, "+.1f"),
            "\n".join(notes),
            mark=_mark(row, column),
            style=difference.verdict,
        )
        record: Record = {
            "baseline": baseline.name,
            "baseline_gradients": baseline.gradients,
            "difference": difference.mean,
            "low": difference.low,
            "high": difference.high,
            "p": p,
            "paper_p": paper_p,
        }
        return _Measured(entry, record)


class _BesideThePaper(_Layout):
    name = "paper"
    caption = (
        "Success in % as measured here, then as the paper prints it for its own models and images. "
        "Both transfer means are over the black-box victims shown, so the paper's is not its printed average."
    )

    def names_roles(self) -> bool:
        return True

    def measure(self, row: Row, column: _Column) -> _Measured | None:
        rate = row.rate(column.victims)
        if rate is None or any(victim.name not in row.cell.paper for victim in column.victims):
            return None
        # Papers print percentages.
        paper_rate = fmean(row.cell.paper[victim.name] for victim in column.victims) / 100
        paper_deviation = shipped.printed(self.findings.title).deviation.get(row.name, {}).get(column.role)
        if paper_deviation is None:
            printed = Entry(percent(paper_rate))
        else:
            printed = Entry(percent(paper_rate, ".2f"), deviation=f"± {paper_deviation:.2f}")

        surrogate = next(model for model in self.findings.surrogates if model.name == row.cell.surrogate)
        record: Record = {
            "success": rate.mean,
            "deviation": rate.deviation,
            "paper_surrogate": surrogate.role,
            "paper_victim": ", ".join(victim.role for victim in column.victims),
            "paper_success": paper_rate,
            "paper_deviation": None if paper_deviation is None else paper_deviation / 100,
            "stand_in": any(model.stand_in for model in (surrogate, *column.victims)),
        }
        return _Measured(_rate_entry(rate, _mark(row, column)), record, printed)
