"""The commands. Each reads its options, calls one function, and prints the result."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from carom.cli import options as o
from carom.cli import output
from carom.cli.audit import SeveralValues, audit
from carom.cli.layers import layers
from carom.errors import CaromError
from carom.syntax import Precision, parse_size

app = typer.Typer(
    help="Measure how well adversarial images crafted on one classifier fool others, and audit a model's robustness.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        import carom

        print(f"carom {carom.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
    verbose: o.Verbose = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The output folder.")] = Path("runs/demo"),
    device: o.Device = None,
    verbose: o.Verbose = False,
) -> None:
    """Compare three attacks on a few photographs, and write a report."""
    from carom.demo import run_demo
    from carom.studies.folder import StudyFolder

    with output.progress() as progress:
        page = run_demo(out, device=device, progress=progress)
    output.print_study(StudyFolder(out))
    output.say(f"Report: {page}")


app.command(cls=SeveralValues)(audit)


@app.command()
def run(
    surrogate: Annotated[
        list[str], o.option("The model to craft on; repeat for an ensemble.", o.MODELS, metavar="MODEL")
    ],
    data: o.Data,
    out: o.Out,
    victim: o.Victims = None,
    weights: Annotated[str | None, o.option("The ensemble's weights: 2,1,1.", o.MODELS, metavar="NUMBERS")] = None,
    mean: o.Mean = None,
    std: o.Std = None,
    limit: o.Limit = None,
    size: Annotated[str | None, o.option("N or HxW pixels. By default the surrogate's.", o.DATA, metavar="N")] = None,
    resize: o.Resize = "bilinear",
    labels: o.Labels = None,
    label_base: o.LabelBase = None,
    pixel_max: o.PixelMax = None,
    no_accuracy_check: o.NoAccuracyCheck = False,
    attack: Annotated[str, o.option("A preset, or parts joined by hyphens: see carom list.", o.ATTACK)] = "fast",
    eps: o.Eps = None,
    norm: o.Norm = "linf",
    steps: Annotated[int | None, o.option("By default 10, or the method's own.", o.ATTACK)] = None,
    alpha: Annotated[
        str | None, o.option("The step size. By default the method's own.", o.ATTACK, metavar="NUMBER")
    ] = None,
    loss: Annotated[str | None, o.option("ce, logit, po-trip or rce.", o.ATTACK)] = None,
    targeted: o.Targeted = False,
    target: o.Target = None,
    mask: Annotated[Path | None, o.option("An image that is white where the attack may act.", o.ATTACK)] = None,
    score_steps: Annotated[
        str | None, o.option("Also score the images after these steps: 1,2,5 or all.", o.ATTACK, metavar="STEPS")
    ] = None,
    seed: o.Seed = 0,
    precision: Annotated[Precision, o.option("Of crafting. Victims always get full.", o.MACHINE)] = "auto",
    batch_size: o.BatchSize = None,
    device: o.Device = None,
    imports: o.Imports = None,
    verbose: o.Verbose = False,
) -> None:
    """Craft adversarial images on a surrogate, and score them on victims."""
    budget = {"eps": o.read("eps", eps, float), "alpha": o.read("alpha", alpha, float)}
    o.import_all(imports)
    from carom.attacks.attack import attack as named_attack
    from carom.runs.run import run

    with output.progress() as progress:
        results = run(
            named_attack(attack, **budget, steps=steps, norm=norm, loss=loss),
            *o.read_models(surrogate, victim, mean, std),
            data=data,
            out=out,
            limit=limit,
            seed=seed,
            size=parse_size(size) if size else None,
            resize=resize,
            mask=mask,
            score_steps=o.read("score-steps", score_steps, Literal["all"] | tuple[int, ...]),
            targeted=targeted,
            target=o.read_target(target),
            weights=o.read("weights", weights, tuple[float, ...]),
            labels=labels,
            label_base=label_base,
            pixel_max=pixel_max,
            accuracy_check=not no_accuracy_check,
            precision=precision,
            batch_size=batch_size,
            device=device,
            progress=progress,
        )
    output.print_run(results, out)


@app.command()
def evaluate(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run, or with --clean, another tool's images.")],
    victim: Annotated[list[str], o.option("A model to score; repeat for several.", o.MODELS, metavar="MODEL")],
    surrogate: Annotated[
        list[str] | None, o.option("What the other tool crafted on, to mark it white-box.", o.MODELS, metavar="MODEL")
    ] = None,
    mean: o.Mean = None,
    std: o.Std = None,
    clean: Annotated[Path | None, o.option("The clean images that the other tool attacked.", o.DATA)] = None,
    out: Annotated[Path | None, o.option("The run folder to make from the other tool's images.", o.DATA)] = None,
    limit: o.Limit = None,
    labels: o.Labels = None,
    label_base: o.LabelBase = None,
    pixel_max: o.PixelMax = None,
    no_accuracy_check: o.NoAccuracyCheck = False,
    eps: o.Eps = None,
    norm: o.Norm = "linf",
    targeted: o.Targeted = False,
    target: o.Target = None,
    batch_size: o.BatchSize = None,
    device: o.Device = None,
    imports: o.Imports = None,
    verbose: o.Verbose = False,
) -> None:
    """Add victims to a run, or score another tool's images."""
    about_images = (out, surrogate, limit, eps, targeted, target, labels, label_base, pixel_max, norm != "linf")
    if clean is None and any(about_images):
        raise CaromError(
            "A run keeps its own data and attack. Those options go with --clean, for another tool's images."
        )
    if clean and not out:
        raise CaromError("Give --out too: the folder in which to make a run from these images.")
    o.import_all(imports)
    from carom.runs.run import evaluate, evaluate_images

    with output.progress() as progress:
        surrogates, victims = o.read_models(surrogate, victim, mean, std)
        common: dict[str, Any] = {"batch_size": batch_size, "device": device, "progress": progress}
        if clean and out:
            results = evaluate_images(
                folder,
                victims,
                clean=clean,
                out=out,
                eps=o.read("eps", eps, float),
                norm=norm,
                surrogates=surrogates,
                limit=limit,
                targeted=targeted,
                target=o.read_target(target),
                labels=labels,
                label_base=label_base,
                pixel_max=pixel_max,
                accuracy_check=not no_accuracy_check,
                **common,
            )
        else:
            results = evaluate(folder, victims, **common)
    output.print_run(results, out or folder)


@app.command()
def study(
    file: Annotated[str, typer.Argument(metavar="FILE_OR_NAME", help="A TOML file, or a study from carom list.")],
    data: o.Data,
    out: o.Out,
    limit: o.Limit = None,
    labels: o.Labels = None,
    label_base: o.LabelBase = None,
    pixel_max: o.PixelMax = None,
    no_accuracy_check: o.NoAccuracyCheck = False,
    stand_ins: Annotated[bool, o.option("Use the study's stand-in models.", o.MODELS, "--stand-ins")] = False,
    model: Annotated[list[str] | None, o.option("Replace one of its models.", o.MODELS, metavar="NAME=SPEC")] = None,
    dry_run: Annotated[bool, o.option("Only estimate gradients, time and disk.", None, "--dry-run")] = False,
    batch_size: o.BatchSize = None,
    device: o.Device = None,
    imports: o.Imports = None,
    verbose: o.Verbose = False,
) -> None:
    """Run a grid of attacks, surrogates, victims and seeds."""
    o.import_all(imports)
    from carom.studies.estimate import estimate
    from carom.studies.study import Study

    with output.progress() as progress:
        planned = Study(
            file,
            data=data,
            out=out,
            limit=limit,
            stand_ins=stand_ins,
            models=o.read_replacements(model),
            labels=labels,
            label_base=label_base,
            pixel_max=pixel_max,
            accuracy_check=not no_accuracy_check,
            batch_size=batch_size,
            device=device,
            progress=progress,
        )
        output.print_roles(planned.index)
        if dry_run:
            return output.print_estimate(estimate(planned))
        folder = planned.run()
    return output.print_study(folder)


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run, a study or an audit.")],
    grad_cam: Annotated[
        list[str] | None, o.option("Draw Grad-CAM for this model; repeat for several.", None, metavar="MODEL")
    ] = None,
    verbose: o.Verbose = False,
) -> None:
    """Write one HTML page, with tables and figures to export."""
    from carom.report.page import write_report

    output.say(f"Report: {write_report(folder, grad_cam or ())}")


app.command()(layers)


@app.command()
def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run or a study.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    verbose: o.Verbose = False,
) -> None:
    """Copy the images and labels in the layout that TransferAttack's evaluator reads."""
    from carom.studies.export import export

    for path in export(folder, out):
        output.say(str(path))
    output.say("Give TransferAttack's main.py --eval --input_dir FOLDER --output_dir FOLDER/adversarial")


@app.command("list")
def list_parts(imports: o.Imports = None, verbose: o.Verbose = False) -> None:
    """Show the attack parts, defences, models and shipped studies."""
    from carom.cli.listing import print_listing

    o.import_all(imports)
    print_listing()
