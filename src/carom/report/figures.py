"""The figures of a run or a study.

Within a panel, every point is a share of the same images and a mean over the same victims. Were it otherwise, a curve
could rise or two could cross only because what is counted had changed.
"""

import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from carom.errors import CaromError
from carom.report import plotting
from carom.report.exports import Table
from carom.report.findings import Findings, Group
from carom.report.plotting import Dot, Panel, Plot, Point, XAxis
from carom.report.rows import ImageIds, Row, Victims, shared_images, shared_transfer_victims
from carom.report.wording import count
from carom.store.frames import TRANSFER_MEAN, WHITE_BOX, mark
from carom.syntax import parse_number

_SUCCESS = "Success (%)"
_INTERVALS = "Bars are 95% intervals over images."
_SIDE_BY_SIDE = "Points at one value are set side by side."
_MOST_CURVES = 14  # that colours and markers tell apart
_MOST_LEVELS = 6
_MOST_LINES = 200  # in a figure that has one for each row
_APART = 1.2  # the ratio of two costs from which their points do not touch

_log = logging.getLogger(__name__)


class Chart(NamedTuple):
    """A figure that is yet to be drawn, as drawing is slow."""

    title: str
    caption: str
    draw: Callable[[], Plot]


def build_charts(findings: Findings, tables: Mapping[str, Table]) -> dict[str, Chart]:
    """The figures that have something to show, by the name of their files."""
    charts = {}
    has_lines_for_all = len(findings.rows) <= _MOST_LINES
    if not has_lines_for_all:
        _log.info("There are over %d rows, so the heat map and the plot against cost are left out.", _MOST_LINES)
    if "success" in tables and has_lines_for_all:
        success = tables["success"]
        charts["heat-map"] = Chart("Success", success.caption, partial(plotting.heat_map, success, _SUCCESS))
    cost = _against_cost(findings) if has_lines_for_all else None
    if cost:
        charts["gradients"] = cost
    for number, sweep in enumerate(_sweeps(findings), 1):
        charts[f"sweep-{number}"] = sweep
    for number, steps in enumerate(_against_steps(findings), 1):
        charts[f"steps-{number}"] = steps
    return charts


@dataclass(frozen=True)
class _Sample:
    """The images and victims that a panel counts."""

    images: ImageIds
    victims: Victims

    def point(self, x: float, row: Row) -> Point:
        rate = row.rate_on(self.images, self.victims)
        return Point(x, rate.mean, rate.low, rate.high)

    def level(self, row: Row) -> float:
        return row.rate_on(self.images, self.victims).mean


def _curve_name(row: Row, along: str | None) -> str:
    """What a sweep's points share: `NGI(k={k},p={p})-MI` along k, at p = 0.9, is `NGI(k,p=0.9)-MI`."""
    name = row.cell.series
    others = []
    for key, value in row.cell.point.items():
        blank = f"{{{key}}}"
        if key == along:
            name = re.sub(rf"\w+\s*=\s*{re.escape(blank)}", blank, name).replace(blank, key)
        elif blank in name:
            name = name.replace(blank, str(value))
        else:
            others.append(f"{key}={value}")
    return f"{name} ({', '.join(others)})" if others else name


def _by_curve(rows: Sequence[Row], along: str | None = None) -> dict[str, list[Row]]:
    """Rows that differ only in the swept key `along`, which is by default their last."""
    curves: dict[str, list[Row]] = {}
    for row in rows:
        last_key = next(reversed(row.cell.point), None)
        curves.setdefault(_curve_name(row, along or last_key), []).append(row)
    return curves


def _cost_curves(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """A sweep is one curve if it changes the cost. Otherwise each of its distinct runs stands alone."""
    curves = {}
    for name, curve in _by_curve(rows).items():
        costs = {row.gradients for row in curve}
        if len({row.cell.folder for row in curve}) == 1:
            curves[name if len(curve) > 1 else curve[0].name] = curve[:1]
        elif len(costs) == len(curve) and all(costs):
            curves[name] = curve
        else:
            curves |= {row.name: [row] for row in curve}
    return curves


class _CostPanel(NamedTuple):
    sample: _Sample
    curves: dict[str, list[Row]]


def _against_cost(findings: Findings) -> Chart | None:
    """The transfer mean against gradients, with a panel for each surrogate."""
    panels: dict[str, _CostPanel] = {}
    for surrogate, rows in findings.groups():
        sample = _Sample(shared_images(rows), shared_transfer_victims(rows))
        if len(rows) > 1 and sample.victims and len(sample.images):
            panels[f"From {findings.short_names[surrogate.name]}"] = _CostPanel(sample, _cost_curves(rows))
    if not panels:
        return None

    title = "Success against cost"
    if not all(_has_room(panel.curves) for panel in panels.values()):
        caption = f"The transfer mean, from the cheapest attack to the dearest. {_INTERVALS}"
        return Chart(title, caption, partial(_cost_dots, panels))
    caption = f"Higher and further left is better. {_INTERVALS} {_SIDE_BY_SIDE}"
    return Chart(title, caption, partial(_cost_plot, panels))


def _has_room(curves: Mapping[str, list[Row]]) -> bool:
    """Whether the attacks can share an axis of cost without hiding one another."""
    costs = {row.gradients for rows in curves.values() for row in rows if row.gradients}
    lone_costs = sorted(rows[0].gradients for rows in curves.values() if len(rows) == 1 and rows[0].gradients)
    crowded = any(dearer < _APART * cheaper for cheaper, dearer in itertools.pairwise(lone_costs))
    return len(costs) > 1 and len(curves) <= _MOST_CURVES and not crowded


def _cost_plot(panels: Mapping[str, _CostPanel]) -> Plot:
    drawn = []
    for title, (sample, curves) in panels.items():
        panel = Panel(title)
        for name, rows in curves.items():
            points = [sample.point(row.gradients, row) for row in rows if row.gradients]
            if points:
                panel.curves[name] = points
            else:
                cost = "cost unknown" if rows[0].gradients is None else "no gradients"
                panel.levels[f"{name} ({cost})"] = sample.level(rows[0])
        drawn.append(panel)
    ticks = {point.x: f"{point.x:,.0f}" for panel in drawn for points in panel.curves.values() for point in points}
    return plotting.curves(drawn, XAxis("Gradients per image", ticks), f"{TRANSFER_MEAN} (%)")


def _cost_dots(panels: Mapping[str, _CostPanel]) -> Plot:
    drawn: dict[str, list[Dot]] = {}
    for title, (sample, curves) in panels.items():
        named = [(row.name if len(rows) > 1 else name, row) for name, rows in curves.items() for row in rows]
        named.sort(key=lambda pair: (pair[1].gradients is None, pair[1].gradients))
        drawn[title] = []
        for name, row in named:
            rate = row.rate_on(sample.images, sample.victims)
            cost = "" if row.gradients is None else f"{row.gradients:,.0f}"
            drawn[title].append(Dot(name, rate.mean, rate.low, rate.high, cost))
    return plotting.dots(drawn, f"{TRANSFER_MEAN} (%)", "Gradients")


def _panel_victims(findings: Findings, rows: Sequence[Row], with_white_boxes: bool) -> dict[str, Victims]:
    """The victims of each panel, by its title: the transfer mean, and each victim alone."""
    black_boxes = shared_transfer_victims(rows)
    titles = {TRANSFER_MEAN: black_boxes} if len(black_boxes) > 1 else {}
    for victim in findings.victims:
        signs = {mark(row.score(victim)) for row in rows}
        if with_white_boxes or not black_boxes or WHITE_BOX not in signs:
            titles[findings.short_names[victim.name] + "".join(sorted(signs))] = [victim]
    return titles


def _against_steps(findings: Findings) -> Iterator[Chart]:
    """A figure for each surrogate whose attacks were scored along the way."""
    for surrogate, rows in findings.groups():
        walks = [row for row in rows if len(row.results.score_steps) > 1]
        if not walks or not findings.victims or not len(shared_images(rows)):
            continue
        for start in range(0, len(walks), _MOST_CURVES):
            # An attack with no steps to show, such as Noise or another library's, is a level.
            levels = [row for row in rows if row not in walks][:_MOST_LEVELS]
            caption = "Each curve follows one run, so its points are not attacks that were planned for fewer steps. "
            caption += f"Steps may differ in cost. {_INTERVALS}"
            if levels:
                caption += " A broken line is an attack that was scored only at its end."
            draw = partial(_steps_plot, findings, walks[start : start + _MOST_CURVES], levels)
            yield Chart(f"Success against steps, from {surrogate.name}", caption, draw)


def _steps_plot(findings: Findings, walks: list[Row], levels: list[Row]) -> Plot:
    images = shared_images(walks + levels)
    along_the_way = {row.name: row.along_the_way() for row in walks}
    panels = []
    for title, victims in _panel_victims(findings, walks + levels, with_white_boxes=True).items():
        sample = _Sample(images, victims)
        panel = Panel(title, levels={row.name: sample.level(row) for row in levels})
        for name, by_step in along_the_way.items():
            panel.curves[name] = [sample.point(step, row) for step, row in by_step.items()]
        panels.append(panel)
    ticks = {float(step): str(step) for by_step in along_the_way.values() for step in by_step}
    return plotting.curves(panels, XAxis("Steps", ticks), _SUCCESS)


def _sweeps(findings: Findings) -> Iterator[Chart]:
    """A figure for each surrogate and swept key."""
    for group in findings.groups():
        for key in dict.fromkeys(key for row in group.rows for key in row.cell.point):
            chart = _Sweep(findings, group, key).chart()
            if chart:
                yield chart


class _Sweep:
    """Success against one swept key, on each victim and on their mean."""

    def __init__(self, findings: Findings, group: Group, key: str) -> None:
        self.findings = findings
        self.surrogate = group.surrogate
        self.key = key
        self.swept = [row for row in group.rows if key in row.cell.point]
        self.unswept = [row for row in group.rows if not row.cell.point]
        self.of_budget = key == "eps" and len({row.results.eps for row in self.swept}) > 1
        if self.of_budget:
            # A budget in another norm has no place on this axis.
            norms = {row.results.norm for row in self.swept}
            self.unswept = [row for row in self.unswept if row.results.norm in norms]
        self.rows = self.swept + self.unswept
        self.images = shared_images(self.rows)

    def chart(self) -> Chart | None:
        values = {str(row.cell.point[self.key]) for row in self.swept}
        if len(values) < 2 or not self.findings.victims or not len(self.images):
            return None
        caption = f"Every point is a share of the same {count(len(self.images), 'image')}, with those that a victim "
        caption += f"gets wrong when clean. {_INTERVALS} {_SIDE_BY_SIDE}"
        if self.unswept and not self.of_budget:
            caption += " A broken line is an attack that is not swept."
        return Chart(f"Success against {self.key}, from {self.surrogate.name}", caption, self.draw)

    def draw(self) -> Plot:
        axis, xs = self._budget_axis() if self.of_budget else self._axis()
        # A white box is near 100% and would flatten the rest, except against the budget.
        titles = _panel_victims(self.findings, self.rows, with_white_boxes=self.of_budget)
        panels = [self._panel(title, _Sample(self.images, victims), xs) for title, victims in titles.items()]
        return plotting.curves(panels, axis, _SUCCESS)

    def _budget_axis(self) -> tuple[XAxis, dict[Row, float]]:
        """An attack that is not swept holds only at its own budget, so it too is a point."""
        xs = {row: row.results.eps for row in self.rows}
        if all(row.results.norm == "linf" for row in self.rows):
            return XAxis("ε × 255", {eps: f"{eps * 255:.3g}" for eps in xs.values()}), xs
        return XAxis("ε", {eps: f"{eps:.3g}" for eps in xs.values()}), xs

    def _axis(self) -> tuple[XAxis, dict[Row, float]]:
        written = {row: str(row.cell.point[self.key]) for row in self.swept}
        values = list(dict.fromkeys(written.values()))
        numbers = _as_numbers(values)
        places = dict(zip(values, numbers or range(len(values)), strict=True))
        axis = XAxis(self.key, {x: value for value, x in places.items()}, categories=numbers is None)
        return axis, {row: places[value] for row, value in written.items()}

    def _panel(self, title: str, sample: _Sample, xs: Mapping[Row, float]) -> Panel:
        panel = Panel(title)
        for name, rows in _by_curve(self.swept, self.key).items():
            panel.curves[name] = [sample.point(xs[row], row) for row in rows]
        for row in self.unswept:
            if row in xs:
                panel.curves[row.name] = [sample.point(xs[row], row)]
            else:
                panel.levels[row.name] = sample.level(row)
        if self.of_budget and not any(row.targeted for row in self.rows):
            panel.levels["No attack"] = float(self.rows[0].by_image(sample.images, sample.victims, clean=True).mean())
        return panel


def _as_numbers(values: Sequence[str]) -> list[float] | None:
    """None where the values are names, such as those of losses."""
    try:
        return [parse_number(value) for value in values]
    except CaromError:
        return None
