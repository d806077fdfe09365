"""`carom list`."""

import json
import sys

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from carom.cli.entries import STORED, Catalogue


def _catalogue() -> Catalogue:
    if "carom.attacks.part" not in sys.modules:  # Then no part of the user's can have been registered.
        return json.loads(STORED.read_bytes())
    from carom.cli.catalogue import describe

    return describe()


def print_listing() -> None:
    from carom.models.papers import MODELS
    from carom.studies.shipped import names

    console = Console(highlight=False)

    def show(text: Text | str, indent: int) -> None:
        console.print(Padding(Text.assemble(text), (0, 0, 0, indent), expand=False))

    show("Join parts with hyphens, as in NGI(k=3)-SI-TI-DIM. Costs are gradients per image, at the defaults.", 0)
    for section, entries in _catalogue().items():
        console.print(f"\n{section}", style="bold underline")
        for entry in entries:
            cost = "" if entry["cost"] is None else f"  cost {entry['cost']:,}"
            show(Text.assemble((entry["name"], "bold cyan"), cost, (f"  {entry['paper']}".rstrip(), "dim")), 2)
            show(entry["summary"], 4)
            for argument, meaning in entry["arguments"].items():
                show(Text.assemble((argument, "green"), f"  {meaning}".rstrip()), 6)
    for section, words in (("The papers' models", list(MODELS)), ("Shipped studies", names())):
        console.print(f"\n{section}", style="bold underline")
        show(", ".join(words), 2)
