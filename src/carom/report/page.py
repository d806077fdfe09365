"""Write report.html and the exports of a run or a study."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from carom.report import figures
from carom.report.exports import FORMATS
from carom.report.findings import read_findings, within
from carom.report.gallery import KEEP, Gallery, data_uri, thumbnail
from carom.report.setup import facts, setup_tables
from carom.report.tables import build_tables
from carom.store.files import Scratch


def write_report(folder: str | Path, grad_cam: Sequence[str] = ()) -> Path:
    """Write `report.html` and `exports/` into a run's or a study's folder, and return the page's path.

    `grad_cam` names the models to draw Grad-CAM for. By default they are those of the folder's models that are
    published and already downloaded: a factory or a file that the folder names is never opened.
    """
    findings = read_findings(Path(folder))
    gallery = Gallery(findings)
    attention, attention_notes = gallery.attention(grad_cam)
    tables = build_tables(findings) | setup_tables(findings)
    files = {
        f"{name}.{suffix}": write(table).encode() for name, table in tables.items() for suffix, write in FORMATS.items()
    }

    def export(name: str, figure: Figure) -> Figure:
        files.update({f"{name}.{suffix}": figures.save(figure, suffix) for suffix in ("png", "pdf")})
        return figure

    def show(name: str, figure: Figure) -> str:
        return data_uri("svg+xml", figures.save(export(name, figure), "svg"))

    with figures.style():
        if "success" in tables:
            export("heat-map", figures.heat_map(tables["success"]))
        cost = show("gradients", figure) if (figure := figures.against_gradients(findings)) else None
        sweeps = [(title, show(f"sweep-{n}", plot)) for n, (title, plot) in enumerate(figures.sweeps(findings), 1)]

    templates = Environment(
        loader=PackageLoader("carom.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    page = templates.get_template("page.html").render(
        findings=findings,
        facts=facts(findings),
        tables=tables,
        cost=cost,
        sweeps=sweeps,
        gallery=gallery,
        attention=attention,
        attention_notes=attention_notes,
        keep=KEEP,
        thumbnail=thumbnail,
        heat=figures.heat_colour,
        dark_from=figures.DARK_FROM,
        version=version("carom"),
    )
    exports = Scratch(within(findings.path, findings.path / "exports"))
    for name, content in files.items():
        exports.write(exports.folder / name, [content])
    exports.write(path := findings.path / "report.html", [page.encode()])
    exports.clear()
    return path
