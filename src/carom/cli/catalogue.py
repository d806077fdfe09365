"""Describing the parts and defences that are registered.

`python -m carom.cli.catalogue` stores the built-in ones, so that `carom list` need not import torch, and rewrites the
tables in docs/methods.md. A part's class is the only place where its description is written by hand.
"""

import inspect
import json
import re
from pathlib import Path
from typing import Any

from carom.attacks.attack import attack
from carom.attacks.backward import Backward
from carom.attacks.estimators.base import Estimator
from carom.attacks.losses import Loss
from carom.attacks.names import PAIRS
from carom.attacks.part import PARTS, Part
from carom.attacks.presets import PRESETS
from carom.attacks.rules.base import Rule, Wrapper
from carom.attacks.views.base import View
from carom.cli.entries import STORED, Catalogue, Entry
from carom.defences.registry import DEFENCES
from carom.syntax import argument_fields, spell_value

_SECTIONS: dict[str, type[Part]] = {
    "Wrappers": Wrapper,
    "Update rules": Rule,
    "Estimators": Estimator,
    "Views": View,
    "Backward passes": Backward,
    "Losses": Loss,
}


def _entry(name: str, summary: str, *classes: Any, cost: int | None = None, paper: str = "") -> Entry:
    fields = [field for cls in classes for field in argument_fields(cls)]
    arguments = {f"{field.name}={spell_value(field.default)}": field.metadata.get("meaning", "") for field in fields}
    return Entry(name=name, summary=summary, arguments=arguments, cost=cost, paper=paper)


def _summary(cls: type) -> str:
    return (inspect.getdoc(cls) or "").partition("\n")[0]


def describe() -> Catalogue:
    catalogue: Catalogue = {"Presets": [_entry(name, text, cost=attack(name).cost) for name, text in PRESETS.items()]}
    catalogue |= {section: [] for section in _SECTIONS}
    for part in sorted(set(PARTS.values()), key=lambda part: part.name.lower()):
        section = next(section for section, kind in _SECTIONS.items() if issubclass(part, kind))
        names = ", ".join((part.name, *part.aliases))
        catalogue[section].append(_entry(names, _summary(part), part, cost=attack(part.name).cost, paper=part.paper))
    for name, (estimator, rule) in PAIRS.items():
        summary = f"{estimator.name}-{rule.name}."
        cost = attack(name).cost
        catalogue["Estimators"].append(_entry(name, summary, estimator, rule, cost=cost, paper=estimator.paper))
    catalogue["Defences"] = [_entry(name, _summary(defence), defence) for name, defence in DEFENCES.items()]
    return catalogue


def _table(section: str, entries: list[Entry]) -> str:
    if section == "Presets":
        rows = [["Name", "Stands for", "Cost"], ["---"] * 3]
        rows += [[f"`{entry['name']}`", f"`{entry['summary']}`", f"{entry['cost']:,}"] for entry in entries]
    else:
        rows = [["Name", "Rule", "Defaults", "Cost", "Paper"], ["---"] * 5]
        for entry in entries:
            names = ", ".join(f"`{name}`" for name in entry["name"].split(", "))
            defaults = " ".join(f"`{argument}`" for argument in entry["arguments"])
            rows.append([names, entry["summary"], defaults, f"{entry['cost']:,}", entry["paper"]])
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in rows)


def with_tables(page: str, catalogue: Catalogue) -> str:
    """The page, with the table under each section's heading written afresh."""

    def fresh(match: re.Match[str]) -> str:
        section = match[1]
        return f"## {section}\n\n{_table(section, catalogue[section])}" if section in catalogue else match[0]

    return re.sub(r"^## (.+)\n\n(?:\|.*\n)+", fresh, page, flags=re.MULTILINE)


if __name__ == "__main__":
    built_in = describe()
    STORED.write_text(json.dumps(built_in, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    methods = Path(__file__).parents[3] / "docs" / "methods.md"
    methods.write_text(with_tables(methods.read_text(encoding="utf-8"), built_in), encoding="utf-8")
