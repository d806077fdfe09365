"""Numbers and lists as they are written in a sentence."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def share(rate: float) -> str:
    return f"{100 * rate:.1f}%"


def with_interval(rate: float, low: float, high: float) -> str:
    return f"{share(rate)} (95% interval {100 * low:.0f}–{100 * high:.0f})"


def listing(names: Sequence[str], most: int = 3) -> str:
    """`a, b and c`, or `a, b, c and 2 more`."""
    shown = list(names)
    if len(names) > most + 1:
        shown[most:] = [f"{len(names) - most} more"]
    *first, last = shown
    return f"{', '.join(first)} and {last}" if first else last
