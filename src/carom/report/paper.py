"""A table or a figure for a paper, in one call."""

from collections.abc import Mapping
from typing import TypeVar

from carom.errors import CaromError, suggest
from carom.report.audit_page import AuditReport
from carom.report.figures import build_charts
from carom.report.findings import Findings, Reportable, as_audit, read_findings
from carom.report.latex import to_float
from carom.report.plotting import Plot
from carom.report.setup import setup_tables
from carom.report.tables import build_tables

T = TypeVar("T")


def to_latex(
    folder: Reportable,
    table: str | None = None,
    *,
    intervals: bool = False,
    distortion: bool = False,
    names: Mapping[str, str] | None = None,
) -> str:
    """A table of a run, a study or an audit, as a float for a two-column paper. It needs only the package booktabs.

    `table` is a name from `exports/`, by default `success` or an audit's `accuracy`. `intervals` adds each rate's 95%
    interval, and `distortion` the columns L∞, RMS, PSNR and SSIM. `names` gives models short names of your own.
    """
    audit = as_audit(folder)
    if audit:
        chosen = _pick(AuditReport(audit, names).tables(), table or "accuracy", "table")
        return to_float(chosen, audit.path.resolve().name, intervals)
    findings = _read(folder, names)
    tables = build_tables(findings) | setup_tables(findings)
    return to_float(_pick(tables, table or "success", "table"), findings.path.resolve().name, intervals, distortion)


def plot(folder: Reportable, figure: str | None = None, *, names: Mapping[str, str] | None = None) -> Plot:
    """A matplotlib figure of a run, a study or an audit, sized for a two-column paper.

    `figure` is a name from `exports/`. By default it is the first of `sweep-1`, `steps-1`, `gradients` and `heat-map`
    that the results have, or an audit's `curve`. `names` gives models short names of your own.
    """
    audit = as_audit(folder)
    if audit:
        return _pick({"curve": AuditReport(audit, names).curve}, figure or "curve", "figure")()
    findings = _read(folder, names)
    charts = build_charts(findings, build_tables(findings))
    if figure is None:
        figure = next((name for name in ("sweep-1", "steps-1", "gradients") if name in charts), "heat-map")
    return _pick(charts, figure, "figure").draw()


def _read(folder: Reportable, names: Mapping[str, str] | None) -> Findings:
    findings = read_findings(folder)
    if not findings.victims:
        raise CaromError("No victim has scored these images yet. Add one with carom evaluate, or finish the study.")
    findings.rename(names or {})
    return findings


def _pick(choices: Mapping[str, T], name: str, kind: str) -> T:
    if name not in choices:
        others = ", ".join(choices) or "none"
        raise CaromError(f"These results have no {kind} {name!r}.{suggest(name, choices)} They have: {others}.")
    return choices[name]
