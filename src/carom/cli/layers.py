"""`carom layers`."""

from typing import Annotated

import typer
from rich import box
from rich.table import Column, Table

from carom.cli import options as o
from carom.cli import output
from carom.syntax import parse_size


def layers(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model, named as for carom run.")],
    size: Annotated[str | None, o.option("N or HxW pixels. By default the model's, or 224.", None, metavar="N")] = None,
    everything: Annotated[bool, o.option("Add each layer's input and attention weights.", None, "--all")] = False,
    verbose: o.Verbose = False,
) -> None:
    """Show the layers of a model that an attack's layer= can name."""
    wanted = parse_size(size) if size else None
    from carom.engine import outline
    from carom.loading import load_model

    loaded = load_model(model)
    height, width = outline.image_size(loaded, wanted)
    columns = (Column("Layer", overflow="fold"), "Kind", "Shape", Column("Depth", justify="right"), "Chosen by")
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for layer in outline.layers(loaded, (height, width), everything):
        shape = "×".join(map(str, layer.shape))
        style = "bold" if layer.percents else None
        table.add_row(layer.name, layer.kind, shape, f"{layer.depth:.0%}", _span(layer.percents), style=style)
    output.say(table)
    output.say(f"Shapes are for one image of {height}×{width}. Give a part a name or a depth, as in FIA(layer=40%).")


def _span(percents: range) -> str:
    if len(percents) > 1:
        return f"{percents[0]}% to {percents[-1]}%"
    return f"{percents[0]}%" if percents else ""
