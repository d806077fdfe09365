"""The report's tables. Each has attacks down, victims across, and cost and distortion at the right."""

from collections.abc import Callable, Iterable
from itertools import zip_longest
from statistics import fmean

import numpy as np

from carom.report.exports import Entry, Record, Table
from carom.report.findings import Findings, Rate, Row, Victims
from carom.statistics import bootstrap_p, paired_difference
from carom.studies import shipped
from carom.studies.schema import StudyModel

# What to show and to export for one row and some victims: a single one, or all that are black-box.
# A second entry is the paper's figure, and goes on a line of its own.
Measure = Callable[[Row, Victims], tuple[list[Entry], Record] | None]

MEAN = "Transfer mean"
_BLANK = Entry("–")
_COSTS = {"Gradients": "per image", "L∞": "of 255", "RMS": "of 255", "PSNR": "dB", "SSIM": ""}


def build_tables(findings: Findings) -> dict[str, Table]:
    """The tables that have something to show."""
    tables = [_success(findings, False), _success(findings, True), _differences(findings), _paper(findings)]
    return {table.name: table for table in tables if table.records}


def number(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form).replace("-", "−")


def _percent(value: float, form: str = ".1f") -> str:
    return number(100 * value, form)


def _costs(row: Row) -> tuple[list[Entry], Record]:
    seen = row.distortion
    values: dict[str, tuple[float | None, str]] = {
        "gradients": (row.gradients, ",.0f"),
        "linf_of_255": (seen.linf * 255, ".0f"),
        "rms_of_255": (seen.rms * 255, ".1f"),
        "psnr": (seen.psnr, ".1f"),
        "ssim": (seen.ssim, ".3f"),
    }
    entries = [Entry(number(*pair), style="cost") for pair in values.values()]
    return entries, {**{name: value for name, (value, _) in values.items()}, "seconds_per_image": row.seconds}


def _tabulate(
    findings: Findings,
    name: str,
    caption: str,
    measure: Measure,
    about: Callable[[Row], str] = lambda row: "",
    name_roles: bool = False,
) -> Table:
    def about_model(model: StudyModel) -> str:
        return f"in place of {model.role}" if name_roles and model.stand_in else ""

    header = [Entry("Attack"), *(Entry(victim.name, about_model(victim)) for victim in findings.victims), Entry(MEAN)]
    table = Table(name, caption, header + [Entry(*pair, style="cost") for pair in _COSTS.items()])
    for surrogate, rows in findings.groups():
        lines = []
        for row in rows:
            columns = [(victim.name, [victim]) for victim in findings.victims] + [(MEAN, list(row.black_box))]
            measured = [measure(row, victims) if victims else None for _, victims in columns]
            if not any(measured):
                continue
            costs, cost_record = _costs(row)
            targeted = row.results.target is not None
            note = ", ".join(filter(None, ["targeted" * targeted, about(row)]))
            ours, *printed = zip_longest(*(pair[0] if pair else [] for pair in measured), fillvalue=_BLANK)
            lines.append([Entry(row.cell.attack, note), *ours, *costs])
            lines += [[Entry("in the paper", style="aside"), *line, *[Entry("")] * len(costs)] for line in printed]
            for (column, victims), pair in zip(columns, measured, strict=True):
                if pair:
                    place: Record = {"surrogate": surrogate.name, "attack": row.cell.attack, "victim": column}
                    place |= {"white_box": row.score(victims[0]).white_box, "targeted": targeted}
                    table.records.append(
                        place | {"images": row.results.n, "seeds": len(row.runs)} | pair[1] | cost_record
                    )
        if lines:
            note = about_model(surrogate)
            table.groups.append((f"From {surrogate.name}{f' ({note})' if note else ''}", lines))
    return table


def _mark(row: Row, victims: Victims) -> str:
    return "*" if row.score(victims[0]).white_box else ""


def _deviation(rate: Rate) -> str:
    return "" if rate.deviation is None else f"± {_percent(rate.deviation)}"


def _success(findings: Findings, of_correct: bool) -> Table:
    def measure(row: Row, victims: Victims) -> tuple[list[Entry], Record] | None:
        if not (rate := row.rate(victims, of_correct)):
            return None
        mark = _mark(row, victims)
        entry = Entry(
            _percent(rate.mean) + mark,
            _deviation(rate),
            f"{_percent(rate.low, '.0f')}–{_percent(rate.high, '.0f')}",
            None if mark else rate.mean,
            "white-box" if mark else "",
        )
        accuracy = fmean(row.score(victim).clean_accuracy for victim in victims)
        figures = {"deviation": rate.deviation, "low": rate.low, "high": rate.high, "clean_accuracy": accuracy}
        return [entry], {"success": rate.mean, **figures}

    images = "the images that each victim classified correctly when clean" if of_correct else "all images"
    caption = (
        f"Success in % of {images}; ± is the standard deviation over seeds, where there are several. "
        "* marks a white-box victim, which has a surrogate's weights and is left out of the transfer mean."
    )
    table = _tabulate(findings, "success-of-correct" if of_correct else "success", caption, measure)
    if table.records and not of_correct:
        for (_, lines), (_, rows) in zip(table.groups, findings.groups(), strict=True):
            clean = [Entry(_accuracy(rows, victim), style="aside") for victim in findings.victims]
            lines.insert(0, [Entry("Clean accuracy", style="aside"), *clean, *[Entry("")] * (1 + len(_COSTS))])
    return table


def _accuracy(rows: Iterable[Row], victim: StudyModel) -> str:
    """One figure, unless the rows differ in image size or in the images that they skip."""
    seen = [row.score(victim).clean_accuracy for row in rows]
    return "–".join(dict.fromkeys([_percent(min(seen)), _percent(max(seen))]))


def _differences(findings: Findings) -> Table:
    printed = shipped.printed(findings.title).p

    def measure(row: Row, victims: Victims) -> tuple[list[Entry], Record] | None:
        if not (baseline := findings.baseline(row)):
            return None
        (ids, ours), (baseline_ids, theirs) = row.by_image, baseline.by_image
        _, left, right = np.intersect1d(ids, baseline_ids, return_indices=True)
        columns = [findings.victims.index(victim) for victim in victims]
        mean, low, high = paired_difference(ours[left][:, columns].mean(1), theirs[right][:, columns].mean(1))
        before, after = baseline.by_seed(victims), row.by_seed(victims)
        # Seeds of two attacks that draw nothing are copies, and would make any difference look significant.
        p = bootstrap_p(before, after) if len(set(before)) + len(set(after)) > 2 else None
        paper_p = printed.get(row.cell.attack, {}).get(victims[0].role) if len(victims) == 1 else None
        notes = [f"{_percent(low, '+.1f')} to {_percent(high, '+.1f')}"]
        notes += [] if p is None else [f"p = {p:.4f}"]
        notes += [] if paper_p is None else [f"paper {paper_p:g}"]
        style = "gain" if low > 0 else "loss" if high < 0 else ""
        entry = Entry(_percent(mean, "+.1f") + _mark(row, victims), "\n".join(notes), style=style)
        figures = {"difference": mean, "low": low, "high": high, "p": p, "paper_p": paper_p}
        return [entry], {"baseline": baseline.cell.attack, "baseline_gradients": baseline.gradients, **figures}

    def about(row: Row) -> str:
        baseline = findings.baseline(row)
        assert baseline
        cost = f"{number(baseline.gradients, ',.0f')} gradients, RMS {baseline.distortion.rms * 255:.1f}"
        return f"against {baseline.cell.attack}\n{cost}"

    caption = (
        "Success minus the baseline's, in points, with a 95% interval paired over images. Where rates vary with the "
        "seed, p is from a one-sided bootstrap over seeds with 10,000 resamples, and speaks only of these images. "
        "Neither is corrected for many comparisons."
    )
    return _tabulate(findings, "differences", caption, measure, about, name_roles=bool(printed))


def _paper(findings: Findings) -> Table:
    deviations = shipped.printed(findings.title).deviation

    def measure(row: Row, victims: Victims) -> tuple[list[Entry], Record] | None:
        if not all(victim.name in row.cell.paper for victim in victims) or not (rate := row.rate(victims)):
            return None
        printed = fmean(row.cell.paper[victim.name] for victim in victims) / 100
        spread = deviations.get(row.cell.attack, {}).get(victims[0].role) if len(victims) == 1 else None
        ours = Entry(_percent(rate.mean) + _mark(row, victims), _deviation(rate))
        theirs = Entry(_percent(printed), style="aside")
        if spread is not None:
            theirs = Entry(_percent(printed, ".2f"), f"± {spread:.2f}", style="aside")
        surrogate = next(model for model in findings.surrogates if model.name == row.cell.surrogate)
        return [ours, theirs], {
            "success": rate.mean,
            "deviation": rate.deviation,
            "paper_surrogate": surrogate.role,
            "paper_victim": ", ".join(victim.role for victim in victims),
            "paper_success": printed,
            "paper_deviation": None if spread is None else spread / 100,
            "stand_in": any(model.stand_in for model in (surrogate, *victims)),
        }

    caption = (
        "Success in % as measured here, then as the paper prints it for its own models and images. "
        "Both transfer means are over the black-box victims shown, so the paper's is not its printed average."
    )
    return _tabulate(findings, "paper", caption, measure, name_roles=True)
