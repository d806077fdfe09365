"""What was measured, and how."""

from collections.abc import Iterable

from carom.report.exports import Entry, Record, Section, Table
from carom.report.findings import Findings
from carom.report.rows import Row
from carom.report.tables import number
from carom.store.schema import ModelInfo, Results
from carom.studies import shipped
from carom.studies.schema import StudyModel, equal_cost_rule

_DIGITS_OF_DIGEST = 16


def distinct(values: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, values)))


def _goal(results: Results) -> str:
    if isinstance(results.target, int):
        return f"class {results.target}"
    goals = {None: "any class but the label", "data": "the data's target class"}
    return goals.get(results.target, f"a {results.target} target class")


def name_size(size: tuple[int, int] | None, resize: str = "bilinear") -> str:
    if size is None:
        return "own sizes"
    return "{}×{}".format(*size) + ("" if resize == "bilinear" else f" ({resize})")


def facts(findings: Findings) -> dict[str, str]:
    """The settings that every figure depends on. The data's path is left out, as the page is made to be sent."""
    runs = [run.results for row in findings.rows for run in row.runs]
    counts = distinct(f"{run.n:,}" for run in runs)
    seeds = dict.fromkeys(run.seed for run in runs)
    machines = distinct(f"{run.device} in {run.precision} precision" for run in runs if run.attack)
    cost_rule = equal_cost_rule(row.cell for row in findings.rows)
    return {
        "Images": f"{counts} at {distinct(name_size(run.size, run.resize) for run in runs)}",
        "Data": distinct(run.data.layout for run in runs),
        "Labels": "model-labelled" if runs[0].data.labels == "model" else "from the data",
        "Budget": distinct(row.budget for row in findings.rows),
        **({"Equal cost": cost_rule} if cost_rule else {}),
        "Success is": distinct(map(_goal, runs)),
        "Seeds" if len(seeds) > 1 else "Seed": distinct(seeds),
        "Crafted on": machines or "unknown",
    }


def setup_tables(findings: Findings) -> dict[str, Table]:
    tables = [_attacks(findings), _models(findings), _tuning(findings)]
    return {table.name: table for table in tables if table.records}


def _attacks(findings: Findings) -> Table:
    header = [
        Entry("Attack"),
        Entry("With every argument", style="words"),
        Entry("Budget"),
        Entry("Steps"),
        Entry("Step", "of 255"),
        Entry("Gradients", "per image"),
        Entry("Seconds", "per image"),
        Entry("Relative time"),
    ]
    table = Table("attacks", "Time is for crafting alone. Relative time is against the attack's baseline.", header)
    for surrogate, rows in findings.groups():
        crafted = [row for row in rows if row.results.attack]
        if crafted:
            lines = [_attack_line(findings, row) for row in crafted]
            table.sections.append(Section(Entry(f"From {surrogate.name}"), lines))
            table.records += [_attack_record(findings, row) for row in crafted]
    return table


def _ratio(seconds: float | None, baseline_seconds: float | None) -> float | None:
    return seconds / baseline_seconds if seconds and baseline_seconds else None


def _beside_paper(ours: float | None, printed: float | None, form: str) -> Entry:
    return Entry(number(ours, form), "" if printed is None else f"paper {printed:{form}}")


def _attack_line(findings: Findings, row: Row) -> list[Entry]:
    attack = row.results.attack
    assert attack
    baseline = findings.baseline(row)
    relative = _ratio(row.seconds, baseline.seconds) if baseline else None
    printed = shipped.printed(findings.title).seconds
    printed_relative = _ratio(printed.get(row.name), printed.get(baseline.name)) if baseline else None
    return [
        Entry(row.name),
        Entry(attack.recipe, style="words"),
        Entry(row.budget),
        Entry(number(attack.steps, "d")),
        Entry("" if attack.alpha is None else f"{attack.alpha * 255:.3g}"),
        Entry(number(row.gradients, ",.0f")),
        _beside_paper(row.seconds, printed.get(row.name), ".3g"),
        _beside_paper(relative, printed_relative, ".2f"),
    ]


def _attack_record(findings: Findings, row: Row) -> Record:
    attack = row.results.attack
    assert attack
    return {
        "surrogate": row.cell.surrogate,
        "attack": row.name,
        "recipe": attack.recipe,
        "norm": row.results.norm,
        "eps": row.results.eps,
        "steps": attack.steps,
        "alpha": attack.alpha,
        "gradients": row.gradients,
        "seconds_per_image": row.seconds,
        "paper_seconds_per_image": shipped.printed(findings.title).seconds.get(row.name),
    }


def _models(findings: Findings) -> Table:
    columns = {
        "model": "Model",
        "spec": "Loaded as",
        "behaviour": "Defences and preprocessing",
        "digest": "Digest of weights",
        "notes": "Notes",
    }
    header = [Entry(title, style="words") for title in columns.values()]
    table = Table("models", "Victims are scored in full precision, on the saved 8-bit images.", header)
    surrogates = [
        _model_record(surrogate.name, member)
        for surrogate, rows in findings.groups()
        for member in rows[0].results.surrogates
    ]
    victims = [
        _model_record(victim.name, findings.rows[0].score(victim), _victim_notes(findings, victim))
        for victim in findings.victims
    ]
    for use, records in {"Surrogates": surrogates, "Victims": victims}.items():
        if records:
            lines = [[_model_entry(record, key) for key in columns] for record in records]
            table.sections.append(Section(Entry(use), lines))
            table.records += [{"use": use, **record} for record in records]
    return table


def _model_entry(record: dict[str, str], key: str) -> Entry:
    note = f"weights: {record['origins']}" if key == "spec" and record["origins"] else ""
    return Entry(record[key], note, style="words")


def _victim_notes(findings: Findings, victim: StudyModel) -> list[str]:
    notes = []
    for surrogate, rows in findings.groups():
        for score in (row.score(victim) for row in rows):
            if score.white_box:
                notes.append(f"White-box for {surrogate.name}.")
            if score.grey_box:
                notes.append(f"Grey-box for {surrogate.name}.")
            if score.random:
                notes.append("Random, with fresh draws for each image.")
            notes += score.fallbacks
    return list(dict.fromkeys(notes))


def _model_record(name: str, info: ModelInfo, notes: Iterable[str] = ()) -> dict[str, str]:
    return {
        "model": name,
        "spec": info.spec or info.name,
        "behaviour": info.behaviour,
        "digest": info.digest[:_DIGITS_OF_DIGEST],
        "origins": ", ".join(info.origins),
        "notes": " ".join(notes),
    }


def _tuning(findings: Findings) -> Table:
    """What ran in each surrogate's place. Format 1 did not record it."""
    header = [Entry(title, style="words") for title in ("Surrogate", "Precision", "Made faster by", "Dropped, and why")]
    caption = "Whatever runs in a surrogate's place is checked against the model itself, and dropped if they disagree."
    table = Table("tuning", caption, header)
    lines = []
    for surrogate, rows in findings.groups():
        runs = [run.results for row in rows for run in row.runs]
        record = {
            "surrogate": surrogate.name,
            "precision": distinct(run.precision for run in runs if run.attack),
            "tuning": distinct(name for run in runs for name in run.tuning),
            "fallbacks": " ".join(dict.fromkeys(reason for run in runs for reason in run.fallbacks)),
        }
        if record["tuning"] or record["fallbacks"]:
            lines.append([Entry(text, style="words") for text in record.values()])
            table.records.append({**record})
    table.sections.append(Section(Entry("Crafting"), lines))
    return table
