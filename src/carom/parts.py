"""Every registered part under its class name, as in `carom.parts.NGI(k=3)`."""

from typing import Any

from carom.attacks.names import PARTS
from carom.errors import suggest


def _classes() -> dict[str, Any]:
    classes = {part.__name__: part for part in PARTS.values()}
    return classes | {part.name: part for part in PARTS.values() if part.name.isidentifier()}


def __getattr__(name: str) -> Any:
    if name not in _classes():
        raise AttributeError(f"carom.parts has no part {name!r}.{suggest(name, _classes())}")
    return _classes()[name]


def __dir__() -> list[str]:
    return sorted(_classes())
