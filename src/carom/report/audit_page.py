"""Write report.html and the exports of an audit."""

from collections.abc import Mapping
from pathlib import Path

from carom.audits.budgets import name_budget, name_norm
from carom.audits.folder import AuditFolder
from carom.audits.schema import AuditResults
from carom.report import plotting
from carom.report.audit_gallery import most_fragile
from carom.report.audit_summary import model_names, requirement, summarise
from carom.report.audit_tables import AuditTables
from carom.report.document import Document
from carom.report.exports import Table
from carom.report.latex import to_float
from carom.report.names import ClassNames, rename
from carom.report.plotting import Panel, Plot, Point, XAxis
from carom.report.setup import distinct, name_size
from carom.store.folder import within

_EXPORTS = "table|accuracy|differences|classes|pushes|stages|models|curve"
_FRAGILE_OF_ONE_MODEL = 6
_FRAGILE_OF_EACH_MODEL = 3


class AuditReport:
    def __init__(self, folder: AuditFolder, names: Mapping[str, str] | None = None) -> None:
        """`names` gives models short names of the user's own."""
        self.folder = folder
        self.results = folder.results()
        self.short_names = model_names(self.results)
        rename(self.short_names, names or {})
        self.class_names = {}
        for name in self.results.models:
            own = folder.model(name)
            within(folder.path, own.path)
            self.class_names[name] = ClassNames(own.class_names())

    def tables(self) -> dict[str, Table]:
        return AuditTables(self.results, self.short_names, self.class_names).build()

    def curve(self) -> Plot:
        """Each model's accuracy, from no attack to the largest budget."""
        results = self.results
        panel = Panel("")
        for name, model in results.models.items():
            attacked = [
                Point(each.eps, each.robust_accuracy, *each.robust_interval) for each in model.curve if each.eps
            ]
            panel.curves[self.short_names[name]] = [Point(0.0, model.clean_accuracy, *model.clean_interval), *attacked]
        plot = plotting.curves([panel], _budget_axis(results), "Robust accuracy (%)")
        plot.axes[0].set_ylim(-3, 103)
        return plot

    def write(self) -> Path:
        results = self.results
        document = Document(self.folder.path, _EXPORTS)
        tables = self.tables()
        for table in tables.values():
            document.add_table(table)
        document.files["table.tex"] = to_float(tables["accuracy"], self.folder.path.resolve().name, True).encode()
        names = list(results.models)
        shown = _FRAGILE_OF_ONE_MODEL if len(names) == 1 else _FRAGILE_OF_EACH_MODEL
        return document.write(
            "audit.html",
            title=names[0] if len(names) == 1 else f"{len(names)} models",
            description="",
            facts=_facts(results),
            notes=results.notes,
            measured=results,
            summary=summarise(results),
            requirement=requirement(results),
            curve=document.show_plot("curve", self.curve()),
            tables=tables,
            fragile={name: most_fragile(self.folder, name, shown) for name in names},
            short_names=self.short_names,
            class_names=self.class_names,
            name_budget=name_budget,
        )


def _budget_axis(results: AuditResults) -> XAxis:
    label = f"{name_norm(results.norm)} budget"
    ticks = {eps: name_budget(eps, results.norm) for eps in results.eps if eps}
    if ticks and all(name.endswith("/255") for name in ticks.values()):
        label += ", of 255"
        ticks = {eps: name.removesuffix("/255") for eps, name in ticks.items()}
    return XAxis(label, {0.0: "0"} | ticks)


def _facts(results: AuditResults) -> dict[str, str]:
    """The settings that every figure depends on. The data's path is left out, as the page is made to be sent."""
    models = results.models.values()
    counts = distinct(f"{model.n:,}" for model in models)
    budgets = distinct(name_budget(eps, results.norm) for eps in results.eps)
    return {
        "Images": f"{counts} at {distinct(name_size(model.size, results.resize) for model in models)}",
        "Data": distinct(model.data.layout for model in models),
        "Labels": distinct("model-labelled" if model.model_labelled else "from the data" for model in models),
        "Budget": f"{name_norm(results.norm)} {budgets}",
        "Attack": results.attack.name,
        "Seed": str(results.seed),
    }
