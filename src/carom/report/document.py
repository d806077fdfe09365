"""What every kind of report shares: the page's templates, the exported files, and how they are written."""

import re
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from carom.report import pictures, plotting
from carom.report.exports import Table, to_csv, to_markdown
from carom.report.latex import to_tabular
from carom.report.plotting import Plot
from carom.store.files import Scratch
from carom.store.folder import within

_TABLE_FORMATS = {"csv": to_csv, "md": to_markdown, "tex": to_tabular}
_PLOT_FORMATS = ["png", "pdf"]


class Picture(NamedTuple):
    """A plot, for the page."""

    source: str
    inches: float  # its width in print


@dataclass
class Document:
    """A report in the making. Add its tables and plots, then `write` it."""

    folder: Path
    names: str  # a pattern for the name, without its suffix, of every file that this kind of report can export
    files: dict[str, bytes] = field(default_factory=dict)

    def add_table(self, table: Table) -> None:
        for suffix, write in _TABLE_FORMATS.items():
            self.files[f"{table.name}.{suffix}"] = write(table).encode()

    def add_plot(self, name: str, plot: Plot) -> None:
        for suffix in _PLOT_FORMATS:
            self.files[f"{name}.{suffix}"] = plot.encode(suffix)
            # Laying out takes most of the time, and once is enough.
            plot.set_layout_engine("none")

    def show_plot(self, name: str, plot: Plot) -> Picture:
        """Add a plot that also goes on the page."""
        self.add_plot(name, plot)
        return Picture(pictures.data_uri("svg+xml", plot.encode("svg")), plot.get_figwidth())

    def write(self, template: str, **content: Any) -> Path:
        """Write `exports/` and `report.html`, from a template that extends base.html. Return the page's path."""
        page = _templates().get_template(template).render(content)
        exports = Scratch(within(self.folder, self.folder / "exports"))
        for name, file in self.files.items():
            exports.write(exports.folder / name, [file])
        self._remove_outdated(exports.folder)
        path = self.folder / "report.html"
        exports.write(path, [page.encode()])
        exports.clear()
        return path

    def _remove_outdated(self, exports: Path) -> None:
        """Remove what an earlier report exported and this one does not. The user's own files stay."""
        suffixes = "|".join([*_TABLE_FORMATS, *_PLOT_FORMATS])
        for path in exports.glob("*"):
            if re.fullmatch(rf"({self.names})\.({suffixes})", path.name) and path.name not in self.files:
                path.unlink()


def _templates() -> Environment:
    loader = PackageLoader("carom.report")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    templates.globals.update(
        version=version("carom"),
        thumbnail=pictures.thumbnail,
        perturbation=pictures.perturbation,
        heat_colour=plotting.heat_colour,
        is_dark=plotting.is_dark,
    )
    return templates
