"""Plots of rates, sized for a two-column paper, for any kind of report. They know nothing of runs or studies."""

import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike, NDArray

from carom.report.exports import Table, one_line

# In inches.
_COLUMN_WIDTH, _PAGE_WIDTH = 3.3, 6.9
_LETTER = 0.068  # the width of one, on average
_LINE = 0.16  # the height of one, in a legend
_Y_AXIS = 0.5  # its ticks and label
_MARKER = 0.075

_HEAT = colormaps["Blues"]
_DARK_FROM = 0.6
# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers and dashes do the same in grey print.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222"]
_MARKERS = "os^DvPX*"
_DASHES = ["--", ":", "-."]

_STYLE = {
    "text.parse_math": False,  # a $ in a name is a dollar
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "carom",
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a929c",
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "lines.linewidth": 1.2,
    "lines.markersize": 4.5,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 300,
}


@contextmanager
def style() -> Iterator[None]:
    """Draw inside this, so that the user's own matplotlib settings play no part."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The page's browser has the missing letters.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


class Plot(Figure):
    """A matplotlib figure that keeps carom's style when it is saved, and shows itself in a notebook."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with style():
            super().savefig(*arguments, **options)

    def encode(self, suffix: str, **options: Any) -> bytes:
        """The content of a file, without the date, so that the same results give the same bytes."""
        undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
        file = io.BytesIO()
        self.savefig(file, format=suffix, metadata=undated.get(suffix), **options)
        return file.getvalue()

    def _repr_png_(self) -> bytes:
        return self.encode("png", dpi=130)


class Point(NamedTuple):
    """A rate and its interval, as fractions, at the value `x`."""

    x: float
    mean: float
    low: float
    high: float


@dataclass
class Panel:
    title: str
    curves: dict[str, list[Point]] = field(default_factory=dict)
    levels: dict[str, float] = field(default_factory=dict)  # rates that have no place on the x axis


@dataclass(frozen=True)
class XAxis:
    label: str
    ticks: Mapping[float, str]  # every value that a point has, and its name
    categories: bool = False  # the values only number them, so nothing lies between two

    @property
    def logarithmic(self) -> bool:
        """Whether a logarithmic scale keeps the closest two values clearly further apart."""
        values = sorted(self.ticks)
        if self.categories or len(values) < 3 or values[0] <= 0:
            return False
        return bool(np.diff(_to_unit(np.log(values))).min() > 1.4 * np.diff(_to_unit(values)).min())

    def places(self) -> dict[float, float]:
        """Where each value lies, from 0 at the left to 1 at the right."""
        values = sorted(self.ticks)
        return dict(zip(values, _to_unit(np.log(values) if self.logarithmic else values), strict=True))


def _to_unit(values: ArrayLike) -> NDArray[np.float64]:
    from_zero = np.asarray(values, dtype=float) - np.min(values)
    return from_zero / (from_zero.max() or 1)


def heat_colour(shade: float) -> str:
    return "rgb({},{},{})".format(*_HEAT(shade, bytes=True))


def is_dark(shade: float | None) -> bool:
    """Whether text on this shade of the heat map should be white."""
    return shade is not None and shade > _DARK_FROM


def _wrap(text: str, inches: float, lines: int = 3) -> str:
    letters = max(6, int(inches / _LETTER))
    has_long_word = any(len(word) > letters for word in text.split())
    return textwrap.fill(one_line(text), letters, break_on_hyphens=has_long_word, max_lines=lines, placeholder="…")


def _line_height(names: Iterable[str]) -> float:
    """In inches, for a list in which the name of most lines has room."""
    return 0.05 + 0.125 * max(name.count("\n") + 1 for name in names)


def _inches(text: str) -> float:
    return _LETTER * max(map(len, text.split("\n")))


@style()
def curves(panels: Sequence[Panel], x_axis: XAxis, y_label: str) -> Plot:
    """A grid of panels with one y axis and one legend. A curve keeps its colour and marker throughout."""
    across = _panels_across(len(panels), x_axis)
    down = math.ceil(len(panels) / across)
    width = _COLUMN_WIDTH if len(panels) == 1 else _PAGE_WIDTH
    panel_width = (width - _Y_AXIS) / across - 0.15
    panel_height = 2.3 if across < 3 else 1.65

    looks = _looks(panels, x_axis)
    names = [_wrap(name, _COLUMN_WIDTH - 0.6) for name in looks]
    legend_columns = max(1, int(width / (max(map(_inches, names)) + 0.45)))
    legend_lines = math.ceil(sum(name.count("\n") + 1 for name in names) / legend_columns)
    plot = Plot((width, down * panel_height + 0.3 + legend_lines * _LINE))

    for number, panel in enumerate(panels):
        axes = plot.add_subplot(down, across, number + 1, sharey=plot.axes[0] if number else None)
        axes.set_title(_wrap(panel.title, 0.88 * panel_width))
        _draw_panel(axes, panel, x_axis, looks, panel_width)
        if number + across >= len(panels):
            axes.set_xlabel(one_line(x_axis.label) + (", log scale" if x_axis.logarithmic else ""))
        if number % across == 0:
            axes.set_ylabel(y_label)
        else:
            axes.tick_params(labelleft=False)

    handles = [Line2D([], [], **look) for look in looks.values()]
    plot.legend(handles, names, loc="outside lower center", ncols=legend_columns, columnspacing=1.2)
    return plot


def _panels_across(count: int, x_axis: XAxis) -> int:
    if count <= 3:
        return count
    if count == 4:
        return 2
    # Every category is named, which takes room.
    return 3 if x_axis.categories or count in (5, 6, 9) else 4


def _looks(panels: Sequence[Panel], x_axis: XAxis) -> dict[str, dict[str, Any]]:
    """How to draw each curve and level, by its name."""
    looks: dict[str, dict[str, Any]] = {}
    colours = itertools.cycle(_COLOURS)
    markers = itertools.cycle(_MARKERS)
    for panel in panels:
        for name, points in panel.curves.items():
            if name not in looks:
                joined = len(points) > 1 and not x_axis.categories
                looks[name] = {"color": next(colours), "marker": next(markers), "linestyle": "-" if joined else ""}
    level_names = dict.fromkeys(name for panel in panels for name in panel.levels)
    for number, name in enumerate(level_names):
        colour = "#6b7480" if number < len(_DASHES) else next(colours)
        looks[name] = {"color": colour, "linestyle": _DASHES[number % len(_DASHES)], "linewidth": 1}
    return looks


def _draw_panel(axes: Axes, panel: Panel, x_axis: XAxis, looks: dict[str, dict[str, Any]], width: float) -> None:
    places = x_axis.places()
    margin = 0.5 / max(len(places) - 1, 1) if x_axis.categories else 0.12
    unit = width / (1 + 2 * margin)  # inches from the first value to the last
    shifts = _shifts(panel, places, _MARKER / unit, margin)
    for name, points in panel.curves.items():
        points = sorted(points)
        xs = [places[point.x] + shifts[name, point.x] for point in points]
        lows = [100 * point.low for point in points]
        highs = [100 * point.high for point in points]
        axes.vlines(xs, lows, highs, color=looks[name]["color"], alpha=0.35, linewidth=1)
        axes.plot(xs, [100 * point.mean for point in points], **looks[name])
    for name, rate in panel.levels.items():
        axes.axhline(100 * rate, zorder=1, **looks[name])
    axes.set_xlim(-margin, 1 + margin)
    axes.grid(axis="y")
    axes.locator_params(axis="y", nbins=5, steps=[1, 2, 5, 10])
    _set_ticks(axes, x_axis, unit)


def _shifts(panel: Panel, places: dict[float, float], marker: float, margin: float) -> dict[tuple[str, float], float]:
    """How far to move each point sideways, so that those at one value stand side by side and hide none."""
    shifts = {}
    for x, place in places.items():
        names = [name for name, points in panel.curves.items() if any(point.x == x for point in points)]
        # A point must stay nearer to its own value than to the next, and within the panel.
        room = min([2 * margin, *(abs(place - other) for other in places.values() if other != place)])
        step = min(marker, 0.9 * room / max(len(names), 1))
        for number, name in enumerate(names):
            shifts[name, x] = (number - (len(names) - 1) / 2) * step
    return shifts


def _set_ticks(axes: Axes, x_axis: XAxis, unit: float) -> None:
    """A tick at every value. A number is named where there is room, and a category always, at a slant if need be."""
    places = x_axis.places()
    names = [_wrap(x_axis.ticks[x], 1.2, lines=2) for x in places]
    fitting = []
    free_from = -math.inf
    for name, place in zip(names, places.values(), strict=True):
        half = (_inches(name) + _LETTER) / 2 / unit
        fits = place - half >= free_from
        fitting.append(name if fits else "")
        if fits:
            free_from = place + half
    if x_axis.categories and fitting != names:
        axes.set_xticks(list(places.values()), names, rotation=40, ha="right", rotation_mode="anchor")
    else:
        axes.set_xticks(list(places.values()), fitting)


class Dot(NamedTuple):
    """A line of a dot plot: a name at the left, a rate with its interval, and a remark at the right."""

    name: str
    mean: float
    low: float
    high: float
    remark: str


@style()
def dots(panels: Mapping[str, Sequence[Dot]], x_label: str, remarks_label: str) -> Plot:
    """Each rate on a line of its own, for when there are too many to tell apart by colour. `panels` is by title."""
    across = min(len(panels), 2)
    down = math.ceil(len(panels) / across)
    names = {dot.name: _wrap(dot.name, 2.4 / across + 0.3) for panel in panels.values() for dot in panel}
    line = _line_height(names.values())
    narrow = across == 1 and max(map(_inches, names.values())) < 1.5
    width = _COLUMN_WIDTH if narrow else _PAGE_WIDTH
    plot = Plot((width, down * (0.7 + line * max(4, *map(len, panels.values())))))
    for number, (title, panel) in enumerate(panels.items()):
        axes = plot.add_subplot(down, across, number + 1, sharex=plot.axes[0] if number else None)
        ys = range(len(panel))
        axes.hlines(ys, [100 * dot.low for dot in panel], [100 * dot.high for dot in panel], _COLOURS[0], alpha=0.35)
        axes.plot([100 * dot.mean for dot in panel], ys, "o", color=_COLOURS[0])
        axes.set_title(_wrap(title, width / across - 1.8))
        axes.set_xlabel(x_label)
        axes.set_yticks(ys, [names[dot.name] for dot in panel])
        axes.set_ylim(len(panel) - 0.5, -0.5)
        axes.tick_params(axis="y", length=0)
        axes.grid()
        right = axes.secondary_yaxis("right", ylabel=remarks_label)
        right.set_ticks(ys, [dot.remark for dot in panel])
        right.tick_params(length=0)
        right.spines["right"].set_visible(False)
    return plot


@style()
def heat_map(table: Table, label: str) -> Plot:
    """A table's shaded rates, with a panel for each of its sections."""
    columns = [entry.short or entry.text for entry in table.header[1:] if "cost" not in entry.style]
    sections = [[line for line in section.lines if line[0].style != "aside"] for section in table.sections]
    names = {line[0].text: _wrap(line[0].text, 2.5) for lines in sections for line in lines}
    margins = max(map(_inches, names.values())) + 0.9  # the names and the colour bar
    cell_width = min(0.7, max(0.38, (_PAGE_WIDTH - margins) / len(columns)))
    cell_height = _line_height(names.values()) + 0.02
    heights = [len(lines) for lines in sections]
    slanted = max(map(_inches, columns)) > cell_width - 0.05
    below = 0.2 + (0.65 * min(1.5, max(map(_inches, columns))) if slanted else 0.1)
    plot = Plot((margins + cell_width * len(columns), below + max(1, cell_height * sum(heights) + 0.3 * len(heights))))

    panels = plot.subplots(len(sections), height_ratios=heights, sharex=True, squeeze=False)[:, 0]
    for axes, section, lines in zip(panels, table.sections, sections, strict=True):
        cells = [line[1 : 1 + len(columns)] for line in lines]
        shades = np.array([[entry.shade for entry in line] for line in cells], dtype=float)
        image = axes.imshow(100 * shades, cmap=_HEAT.with_extremes(bad="#eceef1"), vmin=0, vmax=100, aspect="auto")
        for y, line in enumerate(cells):
            for x, entry in enumerate(line):
                colour = "white" if is_dark(entry.shade) else "black"
                axes.text(x, y, entry.marked, ha="center", va="center", color=colour, size=7, in_layout=False)
        axes.set_title(_wrap(section.heading.short or section.heading.text, cell_width * len(columns), lines=2))
        axes.set_yticks(range(len(lines)), [names[line[0].text] for line in lines])
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
    slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    panels[-1].set_xticks(range(len(columns)), [_wrap(column, 1.5, lines=2) for column in columns], **slant)
    plot.colorbar(image, ax=panels, label=label, fraction=0.03, pad=0.02)
    return plot
