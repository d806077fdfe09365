"""Write report.html and the exports of a run, a study or an audit."""

from collections.abc import Sequence
from pathlib import Path

from carom.errors import CaromError
from carom.report import saliency
from carom.report.audit_page import AuditReport
from carom.report.document import Document
from carom.report.figures import build_charts
from carom.report.findings import Reportable, as_audit, read_findings
from carom.report.gallery import Gallery
from carom.report.latex import to_float
from carom.report.setup import facts, setup_tables
from carom.report.summary import summarise
from carom.report.tables import build_tables
from carom.report.wording import listing

_EXPORTS = (
    r"table|success|success-of-correct|differences|paper|attacks|models|tuning|heat-map|gradients|(sweep|steps)-\d+"
)


def write_report(folder: Reportable, grad_cam: Sequence[str] = ()) -> Path:
    """Write `report.html` and `exports/` into the folder of a run, a study or an audit, and return the page's path.

    `grad_cam` names the models to draw Grad-CAM for. By default they are those of the folder's models that are
    published and already downloaded: a factory or a file that the folder names is never opened.
    """
    audit = as_audit(folder)
    if audit and grad_cam:
        raise CaromError("An audit's report has no Grad-CAM maps. Leave out --grad-cam.")
    if audit:
        return AuditReport(audit).write()
    findings = read_findings(folder)
    gallery = Gallery(findings)
    explained = saliency.explain(gallery, grad_cam)
    document = Document(findings.path, _EXPORTS)

    tables = build_tables(findings) | setup_tables(findings)
    for table in tables.values():
        document.add_table(table)
    if "success" in tables:
        document.files["table.tex"] = to_float(tables["success"], findings.path.resolve().name).encode()

    plots = []
    for name, chart in build_charts(findings, tables).items():
        if name == "heat-map":  # the page has the table itself
            document.add_plot(name, chart.draw())
        else:
            plots.append((chart, document.show_plot(name, chart.draw())))

    return document.write(
        "transfer.html",
        title=findings.title,
        description=findings.description,
        facts=facts(findings),
        notes=findings.notes,
        measured=findings.rows[0].results,
        summary=summarise(findings),
        listing=listing,
        tables=tables,
        plots=plots,
        gallery=gallery,
        saliency=explained,
        keep=saliency.KEEP,
    )
