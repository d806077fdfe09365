"""Options that several commands share, and reading their text."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from carom.errors import CaromError
from carom.syntax import convert


def option(text: str, panel: str | None, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel=panel)


def _show_log(asked: bool) -> None:
    if asked:
        logging.getLogger("carom").setLevel(logging.INFO)


DATA = "Data"
ATTACK = "Attack"
MODELS = "Models"
MACHINE = "Machine"

Verbose = Annotated[
    bool, Option("--verbose", "-v", callback=_show_log, is_eager=True, help="Say what is tried and dropped, and why.")
]

Data = Annotated[
    Path, option("A folder of images, a label file, .npz, .npy, Parquet, or a CIFAR or MNIST folder.", DATA)
]
Out = Annotated[Path, option("The output folder. Repeating a command continues where it stopped.", DATA)]
Limit = Annotated[int | None, option("Use only this many images.", DATA, metavar="N")]
Resize = Annotated[
    Literal["bilinear", "bicubic", "lanczos", "nearest"], option("The filter that brings images to that size.", DATA)
]
Labels = Annotated[
    str | None,
    option("A label file apart from the images; folders; or model, to ignore the data's.", DATA, metavar="FILE"),
]
PixelMax = Annotated[float | None, option("White in deep images, such as 4095 for 12 bits.", DATA, metavar="N")]
LabelBase = Annotated[int | None, option("Where the data's labels start.", DATA, metavar="0|1")]
NoAccuracyCheck = Annotated[bool, option("Go on though clean accuracy is near chance.", DATA, "--no-accuracy-check")]

Eps = Annotated[
    str | None, option("The budget, with pixels in 0..1. By default 16/255 under linf.", ATTACK, metavar="NUMBER")
]
Norm = Annotated[Literal["linf", "l2"], Option(help="The budget's norm.", case_sensitive=False, rich_help_panel=ATTACK)]
Seed = Annotated[int, option("Decides every random draw.", ATTACK)]
Targeted = Annotated[bool, option("Aim at the data's targets, or else at random ones.", ATTACK, "--targeted")]
Target = Annotated[str | None, option("Aim at a class index, random, least-likely, or data.", ATTACK, metavar="CLASS")]

Victims = Annotated[list[str] | None, option("A model to score; repeat for several.", MODELS, metavar="MODEL")]
Mean = Annotated[str | None, option("Input mean of your own models: 0.5, or R,G,B.", MODELS, metavar="NUMBERS")]
Std = Annotated[str | None, option("Input deviation of your own models.", MODELS, metavar="NUMBERS")]

BatchSize = Annotated[int | None, option("Images at a time.", MACHINE, metavar="N")]
Device = Annotated[str | None, option("cuda, cuda:1, mps or cpu. By default the best there is.", MACHINE)]
Imports = Annotated[
    list[str] | None,
    option("Import this first, to register your own parts.", MACHINE, "--import", metavar="FILE_OR_MODULE"),
]


def read(name: str, text: str | None, kind: Any) -> Any:
    try:
        return None if text is None else convert(text, kind)
    except CaromError as error:
        raise CaromError(f"--{name}: {error}") from None


def read_target(text: str | None) -> Any:
    return read("target", text, int | Literal["data", "random", "least-likely"])


def read_models(
    surrogates: list[str] | None, victims: list[str] | None, mean: str | None, std: str | None
) -> list[dict[str, str]]:
    from carom.runs.sources import normalised

    numbers = tuple[float, ...]
    return normalised(
        [surrogates or [], victims or []], mean=read("mean", mean, numbers), std=read("std", std, numbers)
    )


def read_replacements(texts: list[str] | None) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts or []]
    for name, _, spec in pairs:
        if not spec:
            raise CaromError(f"--model {name}: write NAME=SPEC, where NAME is one of the study's models.")
    return {name.strip(): spec.strip() for name, _, spec in pairs}


def import_all(names: list[str] | None) -> None:
    for name in names or []:
        from carom.models.from_factory import import_code

        import_code(name)
