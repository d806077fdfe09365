"""The `carom audit` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from carom.cli import options as o
from carom.cli import output
from carom.syntax import parse_size

if TYPE_CHECKING:
    from rich.table import Table

    from carom.audits.schema import AuditResults

BELOW_REQUIRED = 3  # An error exits with 1, and a wrong use of the options with 2.

_TAKE_SEVERAL = ("--model", "--eps")


class SeveralValues(TyperCommand):
    """Reads `--eps A B` as `--eps A --eps B`, so that a shell's `--model checkpoints/*` works."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled: list[str] = []
        option = ""
        for word in args:
            if word.startswith("-"):
                option = word.partition("=")[0]
            elif option in _TAKE_SEVERAL and spelled[-1] != option:
                spelled.append(option)
            spelled.append(word)
        return super().parse_args(ctx, spelled)


def audit(
    model: Annotated[list[str], o.option("The model to audit, or several to compare.", o.MODELS, metavar="MODEL...")],
    data: o.Data,
    out: o.Out,
    mean: o.Mean = None,
    std: o.Std = None,
    limit: o.Limit = None,
    size: Annotated[str | None, o.option("N or HxW pixels. By default each model's.", o.DATA, metavar="N")] = None,
    resize: o.Resize = "bilinear",
    labels: o.Labels = None,
    label_base: o.LabelBase = None,
    pixel_max: o.PixelMax = None,
    no_accuracy_check: o.NoAccuracyCheck = False,
    eps: Annotated[
        list[str] | None,
        o.option("One budget or several, with pixels in 0..1. By default 8/255 under linf.", o.ATTACK, metavar="E..."),
    ] = None,
    norm: o.Norm = "linf",
    require: Annotated[
        str | None,
        o.option("Exit with 3 if any model's robust accuracy, at any budget, is lower.", o.ATTACK, metavar="0.6"),
    ] = None,
    attack: Annotated[str, o.option("Such as AutoAttack: see carom list.", o.ATTACK)] = "audit",
    seed: o.Seed = 0,
    batch_size: o.BatchSize = None,
    device: o.Device = None,
    imports: o.Imports = None,
    verbose: o.Verbose = False,
) -> None:
    """Measure a model's robust accuracy against an attacker who has it."""
    budgets = [budget for text in eps or [] for budget in o.read("eps", text, tuple[float, ...])]
    required = _read_share(require)
    o.import_all(imports)
    from carom.audits.audit import audit

    models, _ = o.read_models(model, None, mean, std)
    with output.progress() as progress:
        results = audit(
            models,
            data=data,
            out=out,
            eps=budgets if eps else None,
            norm=norm,
            attack=attack,
            require=required,
            limit=limit,
            seed=seed,
            size=parse_size(size) if size else None,
            resize=resize,
            labels=labels,
            label_base=label_base,
            pixel_max=pixel_max,
            accuracy_check=not no_accuracy_check,
            batch_size=batch_size,
            device=device,
            progress=progress,
        )
    # torchrun stops every worker once one of them fails, and the leader has yet to write the report.
    if output.is_follower():
        return
    _print_audit(results)
    _write_report(out)
    if results.passed is False:
        raise typer.Exit(BELOW_REQUIRED)


def _read_share(text: str | None) -> float | None:
    if text is not None and text.endswith("%"):
        return o.read("require", f"{text.removesuffix('%')}/100", float)
    return o.read("require", text, float)


def _write_report(out: Path) -> None:
    from carom.report.page import write_report

    output.say(f"Saved in {out}. Report: {write_report(out)}")


def _print_audit(results: "AuditResults") -> None:
    from carom.report.audit_summary import requirement, summarise

    models = results.models.values()
    layouts = "; ".join(dict.fromkeys(model.data.layout for model in models))
    output.say(f"Attack: {results.attack.name}, seed {results.seed}")
    output.say(f"Data: {results.data.source} ({layouts})")
    output.say(_accuracies(results))
    if results.comparisons:
        output.say(_differences(results))
    for note in dict.fromkeys(note for model in models for note in model.fallbacks):
        output.say(note, "dim")
    for note in results.notes:
        output.say(f"Note: {note}", "yellow")
    for sentence in summarise(results):
        output.say(sentence)
    outcome = requirement(results)
    if outcome:
        output.say(outcome, "bold green" if results.passed else "bold red")


def _accuracies(results: "AuditResults") -> "Table":
    from carom.audits.budgets import name_budget

    budget = f"{results.norm.capitalize()} budget"
    table = output.new_table(["Model"], budget, "Accuracy % (95%)", "Images")
    for name, model in results.models.items():
        clean = output.percent(model.clean_accuracy, model.clean_interval)
        table.add_row(name, "clean", clean, f"{model.clean_correct} of {model.n}")
        for point in model.curve:
            robust = output.percent(point.robust_accuracy, point.robust_interval)
            table.add_row("", name_budget(point.eps, results.norm), robust, f"{point.robust} of {model.n}")
    return table


def _differences(results: "AuditResults") -> "Table":
    from carom.audits.budgets import name_budget
    from carom.report.audit_summary import model_names
    from carom.report.audit_tables import shown_comparisons

    names = model_names(results)
    table = output.new_table(["Model", "Against"], "Budget", "Difference in points (paired 95%)")
    for (model, baseline), comparisons in shown_comparisons(results).items():
        for comparison in comparisons:
            low, high = comparison.interval
            pair = [names[model], names[baseline]] if comparison is comparisons[0] else ["", ""]
            budget = name_budget(comparison.eps, results.norm) if comparison.eps else "clean"
            table.add_row(*pair, budget, f"{100 * comparison.difference:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})")
    return table
