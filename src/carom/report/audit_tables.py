"""The tables of an audit's report."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from carom.attacks.whitebox.audit import STAGES
from carom.audits.attacking import LAST_VERDICT
from carom.audits.budgets import name_budget, name_norm
from carom.audits.frames import model_lines
from carom.audits.schema import AuditResults, ClassResult, Comparison, ModelResult
from carom.report.exports import Entry, Record, Section, Table
from carom.report.names import ClassNames
from carom.report.tables import number, percent
from carom.report.wording import count, listing
from carom.store.schema import Interval

_CLASSES_SHOWN = 12
_DESTINATIONS_SHOWN = 6
_SOURCES_SHOWN = 3
_ALL_PAIRS_UP_TO = 4  # models
_DIGITS_OF_DIGEST = 16

_MEANINGS = STAGES | {LAST_VERDICT: "The attack did not count it as broken, but the model was wrong when asked again."}


def shown_comparisons(results: AuditResults) -> dict[tuple[str, str], list[Comparison]]:
    """By model and baseline: every pair of a few models, and else each model against the first."""
    first = next(iter(results.models))
    pairs: dict[tuple[str, str], list[Comparison]] = {}
    for comparison in results.comparisons:
        if len(results.models) <= _ALL_PAIRS_UP_TO or comparison.baseline == first:
            pairs.setdefault((comparison.model, comparison.baseline), []).append(comparison)
    return pairs


def _rate(rate: float, interval: Interval | None = None) -> Entry:
    limits = "–".join(percent(limit, ".0f") for limit in interval or ())
    return Entry(percent(rate), interval=limits, shade=rate)


def _difference(comparison: Comparison) -> Entry:
    low, high = comparison.interval
    style = "gain" if low > 0 else "loss" if high < 0 else ""
    limits = f"{percent(low, '+.1f')} to {percent(high, '+.1f')}"
    return Entry(percent(comparison.difference, "+.1f"), limits, style=style)


@dataclass
class AuditTables:
    results: AuditResults
    short_names: Mapping[str, str]
    class_names: Mapping[str, ClassNames]  # by model

    def __post_init__(self) -> None:
        self._budgets = [eps for eps in self.results.eps if eps > 0]
        self._largest = f"{name_norm(self.results.norm)} {name_budget(self.results.eps[-1], self.results.norm)}"

    def build(self) -> dict[str, Table]:
        """By name. A table that would be empty is left out."""
        tables = [
            self._accuracy(),
            self._differences(),
            self._classes(),
            self._pushes(),
            self._stages(),
            self._models(),
        ]
        return {table.name: table for table in tables if table.records}

    def _columns(self) -> list[Entry]:
        return [Entry("Clean"), *(Entry(name_budget(eps, self.results.norm)) for eps in self._budgets)]

    def _heading(self, model: ModelResult, note: str = "") -> Entry:
        return Entry(self.short_names[model.name], note)

    def _accuracy(self) -> Table:
        caption = "Accuracy in % of all images, clean and at each budget. Robust accuracy is an upper bound."
        table = Table("accuracy", caption, [Entry("Model"), *self._columns()], records=list(model_lines(self.results)))
        lines = []
        for name, model in self.results.models.items():
            attacked = [_rate(point.robust_accuracy, point.robust_interval) for point in model.curve if point.eps > 0]
            lines.append([Entry(self.short_names[name]), _rate(model.clean_accuracy, model.clean_interval), *attacked])
        heading = Entry(f"{name_norm(self.results.norm)} budgets", f"attack: {self.results.attack.name}")
        table.sections.append(Section(heading, lines))
        return table

    def _differences(self) -> Table:
        caption = (
            "Accuracy minus that of the model in the heading, in points, with a 95% interval paired over images. It is "
            "not corrected for many comparisons."
        )
        table = Table("differences", caption, [Entry("Model"), *self._columns()])
        sections: dict[str, list[list[Entry]]] = {}
        for (name, baseline), comparisons in shown_comparisons(self.results).items():
            sections.setdefault(baseline, []).append([Entry(self.short_names[name]), *map(_difference, comparisons)])
        table.sections = [
            Section(Entry(f"Against {self.short_names[name]}"), lines) for name, lines in sections.items()
        ]
        for comparison in self.results.comparisons:
            low, high = comparison.interval
            table.records.append(comparison.model_dump(exclude={"interval"}) | {"low": low, "high": high})
        return table

    def _classes(self) -> Table:
        caption = "Accuracy in % of each class's images, the weakest class first. Small classes vary widely by chance."
        table = Table("classes", caption, [Entry("Class"), Entry("Images", style="cost"), *self._columns()])
        for name, model in self.results.models.items():
            ranked = sorted(model.by_class, key=_weakness)
            lines = [self._class_line(name, each) for each in ranked[:_CLASSES_SHOWN]]
            note = f"{len(lines)} of {len(ranked):,} classes; the CSV has all" if len(lines) < len(ranked) else ""
            table.sections.append(Section(self._heading(model, note), lines))
            table.records += self._class_records(model)
        return table

    def _class_line(self, model: str, result: ClassResult) -> list[Entry]:
        attacked = [robust for eps, robust in zip(self.results.eps, result.robust, strict=True) if eps > 0]
        rates = [_rate(right / result.n) for right in (result.clean_correct, *attacked)]
        return [Entry(self.class_names[model][result.label]), Entry(f"{result.n:,}", style="cost"), *rates]

    def _class_records(self, model: ModelResult) -> Iterator[Record]:
        for result in model.by_class:
            for eps, robust in zip(self.results.eps, result.robust, strict=True):
                yield {
                    "model": model.name,
                    "label": result.label,
                    "class": self.class_names[model.name][result.label],
                    "images": result.n,
                    "clean_accuracy": result.clean_correct / result.n,
                    "eps": eps,
                    "robust_accuracy": robust / result.n,
                }

    def _pushes(self) -> Table:
        caption = f"What the model answered for the images that were broken, at budgets up to {self._largest}."
        header = [Entry("Pushed to"), Entry("Images"), Entry("% of the broken"), Entry("From", style="words")]
        table = Table("pushes", caption, header)
        for name, model in self.results.models.items():
            names = self.class_names[name]
            arrivals = Counter[int]()
            for push in model.pushes:
                arrivals[push.prediction] += push.images
                table.records.append(
                    {"model": name, **push.model_dump(), "from": names[push.label], "to": names[push.prediction]}
                )
            lines = []
            for to, images in arrivals.most_common(_DESTINATIONS_SHOWN):
                sources = [f"{names[push.label]} ({push.images:,})" for push in model.pushes if push.prediction == to]
                origin = Entry(listing(sources, _SOURCES_SHOWN), style="words")
                lines.append([Entry(names[to]), Entry(f"{images:,}"), _rate(images / arrivals.total()), origin])
            note = f"{len(lines)} of {len(arrivals):,} answers; the CSV has all" if len(lines) < len(arrivals) else ""
            if lines:
                table.sections.append(Section(self._heading(model, note), lines))
        return table

    def _stages(self) -> Table:
        caption = f"What became of each image, at budgets up to {self._largest}. A stage gets only what is left to it."
        header = [Entry("Stage"), Entry("Images"), Entry("% of all"), Entry("Meaning", style="words")]
        table = Table("stages", caption, header)
        for name, model in self.results.models.items():
            outcomes = [
                ("Wrong when clean", model.n - model.clean_correct, "No attack was needed."),
                *((stage, model.stages[stage], _MEANINGS.get(stage, "")) for stage in _in_order(list(model.stages))),
                ("Still standing", model.robust, "No stage broke it."),
            ]
            lines = [
                [Entry(stage), Entry(f"{images:,}"), _rate(images / model.n), Entry(meaning, style="words")]
                for stage, images, meaning in outcomes
            ]
            table.sections.append(Section(self._heading(model), lines))
            table.records += [
                {"model": name, "stage": stage, "images": images, "share": images / model.n}
                for stage, images, _ in outcomes
            ]
        return table

    def _models(self) -> Table:
        header = [
            Entry("Model"),
            Entry("Loaded as", style="words"),
            Entry("Weights", style="words"),
            Entry("Gradients", "per image"),
            Entry("Forward passes", "per image"),
            Entry("Seconds", "in all"),
        ]
        table = Table("models", "Cost and time are for the attack alone, over all budgets.", header)
        lines = []
        for name, model in self.results.models.items():
            loaded = "; ".join(filter(None, [model.spec or name, model.behaviour]))
            lines.append(
                [
                    Entry(self.short_names[name], f"{count(model.n, 'image')} on {model.device}"),
                    Entry(loaded, "\n".join(model.fallbacks), style="words"),
                    Entry(model.digest[:_DIGITS_OF_DIGEST], "\n".join(model.origins), style="words"),
                    Entry(number(model.gradients, ",.0f")),
                    Entry(number(model.forwards, ",.0f")),
                    Entry(number(model.seconds, ",.1f")),
                ]
            )
            costs = {"gradients": model.gradients, "forwards": model.forwards, "seconds": model.seconds}
            table.records.append({"model": name, "loaded": loaded, "digest": model.digest, **costs})
        table.sections.append(Section(Entry(self.results.attack.recipe), lines))
        return table


def _weakness(result: ClassResult) -> tuple[list[float], int]:
    """By the largest budget, then by the smaller ones, and of equal classes the larger first."""
    rates = [right / result.n for right in (*reversed(result.robust), result.clean_correct)]
    return rates, -result.n


def _in_order(stages: Sequence[str]) -> list[str]:
    """The audit's stages as they run. Another attack's keep their order, which is by images broken."""
    return [stage for stage in _MEANINGS if stage in stages] + [stage for stage in stages if stage not in _MEANINGS]
