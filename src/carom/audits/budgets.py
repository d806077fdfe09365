"""The budgets of an audit: reading them, naming them, and knowing which of them 8 bits can express."""

from collections.abc import Iterable
from typing import Any

from carom.attacks.budget import check_length
from carom.errors import CaromError
from carom.store.schema import Norm
from carom.syntax import parse_number, spell_value

Budgets = float | str | Iterable[float | str]

USUAL_LINF = 8 / 255  # RobustBench's for CIFAR
ON_THE_GRID = 1e-3  # In grey levels: how far from a whole level float32, or seven typed digits, can leave a value.


def is_whole_levels(eps: float, norm: Norm) -> bool:
    """Whether the corners of the budget round an 8-bit image are 8-bit images too."""
    levels = eps * 255
    return norm == "linf" and round(levels) > 0 and abs(levels - round(levels)) < ON_THE_GRID


def read_budgets(given: Budgets, norm: Norm) -> list[float]:
    """Each budget once, from the smallest up. They may be numbers, arrays, or text such as "8/255"."""
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    budgets = {_read_one(value, norm) for value in values}
    if not budgets:
        raise CaromError("Give at least one budget, as in eps=[8/255].")
    return sorted({round(eps * 255) / 255 if is_whole_levels(eps, norm) else eps for eps in budgets})


def _read_one(value: Any, norm: Norm) -> float:
    number = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(number, str):
        number = parse_number(number)
    check_length("eps", number, norm)
    return float(number)


def name_budget(eps: float, norm: Norm) -> str:
    """As the field writes it: 8/255, 0.5/255, or 0.3."""
    spelled = spell_value(eps)
    return spelled if norm == "linf" and "/" in spelled else f"{eps:.6g}"


def name_norm(norm: Norm) -> str:
    return "L∞" if norm == "linf" else "L2"
