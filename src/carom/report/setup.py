"""What was measured, and how."""

from collections.abc import Iterable

from carom.report.exports import Entry, Record, Table
from carom.report.findings import Findings
from carom.report.tables import number
from carom.store.schema import Results, SurrogateInfo, VictimInfo
from carom.studies import shipped


def _distinct(values: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, values)))


def _budget(results: Results) -> str:
    return f"L∞ {results.eps * 255:.4g}/255" if results.norm == "linf" else f"L2 {results.eps:.4g}"


def _goal(results: Results) -> str:
    goals = {None: "any class but the label", "data": "the data's target class", "random": "a random target class"}
    return goals.get(results.target, f"class {results.target}")  # type: ignore[arg-type]


def facts(findings: Findings) -> dict[str, str]:
    """The settings that every figure depends on. The data's path is left out, as the page is made to be sent."""
    runs = [results for row in findings.rows for _, results in row.runs]
    sizes = ("own sizes" if run.size is None else "{}×{}".format(*run.size) for run in runs)
    return {
        "Images": f"{_distinct(f'{run.n:,}' for run in runs)} at {_distinct(sizes)}",
        "Data": _distinct(run.data.layout for run in runs),
        "Labels": "model-labelled" if runs[0].data.labels == "model" else "from the data",
        "Budget": _distinct(map(_budget, runs)),
        "Success is": _distinct(map(_goal, runs)),
        "Seeds" if len({run.seed for run in runs}) > 1 else "Seed": _distinct(run.seed for run in runs),
        "Crafted on": _distinct(f"{run.device} in {run.precision} precision" for run in runs if run.attack)
        or "unknown",
    }


def setup_tables(findings: Findings) -> dict[str, Table]:
    return {table.name: table for table in (_attacks(findings), _models(findings)) if table.records}


def _attacks(findings: Findings) -> Table:
    printed = shipped.printed(findings.title).seconds
    header = [Entry("Attack"), Entry("With every argument", style="words"), Entry("Budget"), Entry("Steps")]
    header += [Entry("Step", "of 255"), Entry("Gradients", "per image"), Entry("Seconds", "per image")]
    caption = "Time is for crafting alone. Relative time is against the attack's baseline."
    table = Table("attacks", caption, [*header, Entry("Relative time")])
    for surrogate, rows in findings.groups():
        lines = []
        for row in rows:
            if not (attack := row.results.attack):
                continue
            baseline = findings.baseline(row)
            relative = row.seconds / baseline.seconds if baseline and baseline.seconds else None
            paper, paper_baseline = printed.get(row.cell.attack), printed.get(row.cell.baseline or "")
            lines.append(
                [
                    Entry(row.cell.attack),
                    Entry(attack.recipe, style="words"),
                    Entry(_budget(row.results)),
                    Entry(str(attack.steps)),
                    Entry(f"{attack.alpha * 255:.3g}"),
                    Entry(number(row.gradients, ",.0f")),
                    Entry(f"{row.seconds:.3g}", f"paper {paper:.3g}" if paper else ""),
                    Entry(
                        number(relative, ".2f"),
                        f"paper {paper / paper_baseline:.2f}" if paper and paper_baseline else "",
                    ),
                ]
            )
            record: Record = {"surrogate": surrogate.name, "attack": row.cell.attack, "recipe": attack.recipe}
            record |= {"norm": row.results.norm, "eps": row.results.eps, "steps": attack.steps, "alpha": attack.alpha}
            record |= {"gradients": row.gradients, "seconds_per_image": row.seconds, "paper_seconds_per_image": paper}
            table.records.append(record)
        table.groups.append((f"From {surrogate.name}", lines))
    return table


def _models(findings: Findings) -> Table:
    columns = ["Model", "Loaded as", "Defences and preprocessing", "Digest of weights"]
    header = [Entry(column, style="words") for column in columns]
    table = Table("models", "Victims are scored in full precision, on the saved 8-bit images.", header)
    first = findings.rows[0]
    uses: dict[str, list[tuple[str, SurrogateInfo | VictimInfo]]] = {
        "Surrogates": [(model.name, info) for model, rows in findings.groups() for info in rows[0].results.surrogates],
        "Victims": [(victim.name, first.score(victim)) for victim in findings.victims],
    }
    for use, models in uses.items():
        lines = [(name, info.spec or info.name, info.behaviour, info.digest[:16]) for name, info in models]
        if lines:
            table.groups.append((use, [[Entry(text, style="words") for text in line] for line in lines]))
        keys = ("use", "model", "spec", "behaviour", "digest")
        table.records += [dict(zip(keys, (use, *line), strict=True)) for line in lines]
    return table
