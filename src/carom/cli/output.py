"""What the commands print. Markup is off, so users' names stay text."""

import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from rich import box, filesize
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

if TYPE_CHECKING:
    from carom import distributed
    from carom.store.schema import Interval, Results, VictimResult
    from carom.studies.estimate import Estimate
    from carom.studies.folder import StudyFolder
    from carom.studies.schema import StudyIndex

_LOG_SECONDS = 60
_LOG_WIDTH = 200


def is_follower() -> bool:
    """Whether this is one of torchrun's workers, and not the first."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0"


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False, quiet=is_follower())
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    return console


def say(text: RenderableType, style: str | None = None) -> None:
    _console().print(text, style=style, soft_wrap=isinstance(text, str))


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


@contextmanager
def progress() -> Iterator["distributed.Progress"]:
    """Bars on a terminal, and a line a minute in a log."""
    console = _console(stderr=True)
    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=2,
        speed_estimate_period=600,
        transient=True,
    )
    tasks: dict[str, TaskID] = {}
    logged = time.monotonic()

    def show(description: str, done: int, total: int) -> None:
        nonlocal logged
        is_new = description not in tasks
        if is_new:
            tasks[description] = bars.add_task(description, total=total)
            if console.is_terminal:
                bars.start()
        bars.update(tasks[description], completed=done)
        if not console.is_terminal and (is_new or time.monotonic() - logged > _LOG_SECONDS):
            logged = time.monotonic()
            left = bars.tasks[-1].time_remaining
            console.print(f"{description}: {done / total:.0%}" + (f", about {_duration(left)} left" if left else ""))

    try:
        yield show
    except KeyboardInterrupt:
        console.print("Interrupted. Repeat the command to continue.")
        raise
    finally:
        if bars.live.is_started:
            bars.stop()


def new_table(names: list[str], *figures: str) -> Table:
    columns = [Column(name, overflow="fold") for name in names]
    columns += [Column(name, justify="right", overflow="fold") for name in figures]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))


def percent(rate: float | None, interval: "Interval | None" = None) -> str:
    if rate is None:
        return "-"
    return f"{100 * rate:.1f}" + (f" ({100 * interval[0]:.0f}-{100 * interval[1]:.0f})" if interval else "")


def _mark(victim: "VictimResult") -> str:
    return "*" if victim.white_box else "~" if victim.grey_box else ""


def _details(victim: "VictimResult") -> list[str]:
    """What the victim's name leaves unsaid."""
    details = [victim.defences] if victim.defences else []
    if victim.spec and victim.spec != victim.name:
        details.append(victim.spec)
    return details


def print_run(results: "Results", folder: Path) -> None:
    attack = results.attack
    distortion = results.distortion
    budget = f"Linf {results.eps * 255:.4g}/255" if results.norm == "linf" else f"L2 {results.eps:g}"
    goal = "untargeted" if results.target is None else f"targeted ({results.target})"
    if attack:
        surrogates = " + ".join(surrogate.name for surrogate in results.surrogates)
        say(f"{attack.name} on {surrogates}: {results.n} images, {budget}, {goal}, seed {results.seed}", "bold")
        say(f"{attack.recipe}, {attack.steps} steps", "dim")
        machine = f"{results.device} ({results.precision})"
        say(f"Cost: {results.gradients:g} gradients per image, {_duration(results.seconds)} in all on {machine}")
    else:
        say(f"Another tool's images: {results.n} images, {budget}, {goal}", "bold")
    if results.flagged:
        say(f"No usable gradient for {len(results.flagged)} of {results.n} images: success is understated.", "bold red")
    say(f"Data: {results.data.source} ({results.data.layout})")
    quality = f", PSNR {distortion.psnr:.1f} dB" if distortion.psnr else ""
    quality += f", SSIM {distortion.ssim:.3f}" if distortion.ssim else ""
    say(f"Distortion: Linf {distortion.linf * 255:.0f}/255, RMS {distortion.rms * 255:.1f}/255{quality}")
    if results.victims:
        success = "Success" if results.target is None else "Hit target"
        table = new_table(["Victim"], "Clean accuracy %", f"{success} % (95%)", "Of correct % (95%)")
        for name, victim in results.victims.items():
            table.add_row(
                "\n  ".join([f"{name} {_mark(victim)}".rstrip(), *_details(victim)]),
                percent(victim.clean_accuracy),
                percent(victim.success, victim.success_interval),
                percent(victim.success_of_correct, victim.success_of_correct_interval),
            )
        if results.transfer_mean is not None:
            table.add_row("Transfer mean", "", percent(results.transfer_mean), "", style="bold")
        say(table)
    _print_footer([results], folder)


def _print_footer(runs: list["Results"], folder: Path) -> None:
    victims = [victim for results in runs for victim in results.victims.values()]
    if any(victim.white_box for victim in victims):
        say("* White-box: it is a surrogate, so it is left out of the transfer mean.")
    if any(victim.grey_box for victim in victims):
        say(
            "~ Grey-box: it has a surrogate's weights, but also a defence, preprocessing or model that the attack did "
            "not see. It is left out of the transfer mean."
        )
    if any(victim.white_box or victim.grey_box for victim in victims):
        say("One attack does not show how robust such a model is. For that: carom audit --model MODEL")
    fallbacks = [f"Crafting: {note}" for results in runs for note in results.fallbacks]
    fallbacks += [f"Scoring: {note}" for victim in victims for note in victim.fallbacks]
    for note in dict.fromkeys(fallbacks):
        say(note, "dim")
    for note in dict.fromkeys(note for results in runs for note in results.notes):
        say(f"Note: {note}", "yellow")
    say(f"Saved in {folder}. For a page with figures: carom report {shlex.quote(str(folder))}")


def print_roles(index: "StudyIndex") -> None:
    say(index.title, "bold")
    for role, name in {model.role: model.name for model in index.surrogates + index.victims if model.stand_in}.items():
        say(f"{name} is used in place of {role}.")
    if index.left_out:
        say(f"Left out, having no stand-in: {', '.join(index.left_out)}. Supply them with --model NAME=SPEC.", "yellow")


def print_estimate(estimate: "Estimate") -> None:
    say(f"Cells:     {estimate.cells} in {estimate.runs} runs, {estimate.runs_left} still to craft")
    say(f"Gradients: {estimate.gradients:,}")
    say(f"Time:      about {_duration(estimate.seconds)} on one device like this one")
    say(f"Disk:      about {filesize.decimal(estimate.disk)}")


def _study_row(attack: str, seeds: list["Results"], specs: list[str]) -> list[str]:
    from carom.store.frames import known_gradients

    first = seeds[0]
    if first.target is not None:
        attack += " (targeted)"
    flagged = max(len(run.flagged) for run in seeds)
    if flagged:
        attack += f" (no gradient for {flagged} of {first.n})"
    if any(run.over_budget for run in seeds):
        attack += " (over budget)"
    gradients = known_gradients(first)
    cost = "" if gradients is None else f"{round(gradients, 1):g}"
    rms = 255 * fmean(run.distortion.rms for run in seeds)
    rates = [percent(fmean(run.victims[spec].success for run in seeds)) + _mark(first.victims[spec]) for spec in specs]
    means = [run.transfer_mean for run in seeds if run.transfer_mean is not None]
    return [attack, cost, f"{rms:.1f}", *rates, percent(fmean(means) if means else None)]


def print_study(folder: "StudyFolder") -> None:
    from carom.studies.schema import equal_cost_rule

    index = folder.index()
    cells = folder.results()
    rows: dict[str, dict[str, list[Results]]] = {}
    for cell, results in cells:
        rows.setdefault(cell.surrogate, {}).setdefault(cell.attack, []).append(results)
    specs = [victim.specs[0] for victim in index.victims]
    numbers = [f"V{number}" for number in range(1, len(specs) + 1)]
    for surrogate, attacks in rows.items():
        table = new_table(["Attack"], "Gradients", "RMS/255", *numbers, "Transfer")
        for attack, seeds in attacks.items():
            table.add_row(*_study_row(attack, seeds, specs))
        fullest = max(attacks.values(), key=len)  # Ready-made images have one seed.
        say(f"\nSuccess % from {surrogate}: {fullest[0].n} images, mean of {len(fullest)} seed(s)", "bold")
        say(table)
    for number, victim in zip(numbers, index.victims, strict=True):
        say(f"{number}: {victim.name}")
    rule = equal_cost_rule(index.cells)
    if rule:
        say(rule)
    _print_footer([results for _, results in cells], folder.path)
