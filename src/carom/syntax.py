"""The `name(key=value, ...)` notation shared by attack parts, defences and models."""

import dataclasses
import math
import re
import types
import typing
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Literal, TypeVar

from carom.errors import CaromError, suggest

T = TypeVar("T")
Precision = Literal["auto", "full", "bf16", "fp16", "int8"]

_CALL = re.compile(r"([^()]+?)\s*(?:\((.*)\))?", re.DOTALL)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def split(text: str, separator: str) -> list[str]:
    """Split at each `separator` that is outside brackets and quotes."""
    pieces = []
    start = depth = 0
    quote = ""
    for position, character in enumerate(text):
        if quote:
            quote = "" if character == quote else quote
        elif character in "\"'" and text[:position].rstrip().endswith("="):
            quote = character
        elif character == separator and depth == 0:
            pieces.append(text[start:position].strip())
            start = position + 1
        else:
            depth += (character in "([") - (character in ")]")
    if depth or quote:
        raise CaromError(f"{text!r} has an unmatched bracket or quote.")
    return [*pieces, text[start:].strip()]


def parse_call(text: str) -> tuple[str, dict[str, str]]:
    """Read `name` or `name(key=value, ...)`. Keys are lower-cased; values stay text."""
    match = _CALL.fullmatch(text.strip())
    if not match:
        raise CaromError(f"Cannot read {text!r}. Write name or name(key=value, ...).")
    arguments: dict[str, str] = {}
    for pair in filter(None, split(match[2] or "", ",")):
        key, equals, value = (piece.strip() for piece in pair.partition("="))
        if not equals:
            raise CaromError(f"In {text!r}, the argument {pair!r} needs a name: write key=value.")
        if key.lower() in arguments:
            raise CaromError(f"In {text!r}, {key} is given twice.")
        arguments[key.lower()] = value
    return match[1], arguments


def parse_number(text: str) -> float:
    """Read a decimal or a fraction such as 16/255."""
    numerator, slash, denominator = text.partition("/")
    try:
        number = float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        number = math.nan
    if not math.isfinite(number):
        raise CaromError(f"{text!r} is not a number. Write a decimal such as 0.03 or a fraction such as 16/255.")
    return number


def parse_size(text: str) -> tuple[int, int]:
    """Read a side, or HEIGHTxWIDTH."""
    if not (match := re.fullmatch(r"\s*(\d+)\s*(?:[x×]\s*(\d+)\s*)?", text.lower())):
        raise CaromError(f"{text!r} is not a size. Write a side such as 224, or height and width such as 24x32.")
    return int(match[1]), int(match[2] or match[1])


def convert(text: str, kind: Any) -> Any:
    """Read `text` as the annotation `kind`: a scalar, a Literal, a tuple written [a,b], or a union of those."""
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        if type(None) in options and text.lower() == "none":
            return None
        *others, last = (option for option in options if option is not type(None))
        for option in others:
            try:
                return convert(text, option)
            except CaromError:
                continue
        return convert(text, last)
    if origin is tuple:
        return tuple(convert(item, options[0]) for item in split(text.strip("[]()"), ","))
    if kind is float:
        return parse_number(text)
    if kind is int:
        if not (number := parse_number(text)).is_integer():
            raise CaromError(f"{text!r} is not a whole number.")
        return int(number)
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1]
    if kind is bool or origin is Literal:
        choices = _BOOLEANS if kind is bool else {str(option).lower(): option for option in options}
        if text.lower() not in choices:
            raise CaromError(f"{text!r} is not one of {', '.join(choices)}.")
        return choices[text.lower()]
    return kind(text)


def argument_fields(cls: Any) -> list[dataclasses.Field[Any]]:
    """The dataclass fields that a name can set. Keyword-only fields are wiring, not arguments."""
    return [field for field in dataclasses.fields(cls) if field.init and not field.kw_only]


def argument(default: Any, meaning: str, low: float = 0, high: float = math.inf) -> Any:
    """A dataclass field with its meaning for `carom list`, and the range allowed for a number."""
    return dataclasses.field(default=default, metadata={"meaning": meaning, "range": (low, high)})


def check_ranges(name: str, instance: Any) -> None:
    """Refuse a number outside the range that its `argument` allows."""
    for field in argument_fields(instance):
        value = getattr(instance, field.name)
        low, high = field.metadata.get("range", (-math.inf, math.inf))
        for number in value if isinstance(value, tuple) else (value,):
            if isinstance(number, int | float) and not low <= number <= high:
                allowed = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
                raise CaromError(f"{name}({field.name}={number:g}): {field.name} must be {allowed}.")


def build(cls: type[T], name: str, arguments: Mapping[str, str], **wiring: Any) -> T:
    """Make the dataclass `cls` from parsed arguments, converting each by its annotation."""
    known = [field.name for field in argument_fields(cls)]
    hints = typing.get_type_hints(cls)
    values = {}
    for key, text in arguments.items():
        if key not in known:
            takes = ", ".join(known) or "no arguments"
            raise CaromError(f"{name} has no argument {key!r}.{suggest(key, known)} It takes {takes}.")
        try:
            values[key] = convert(text, hints[key])
        except CaromError as error:
            raise CaromError(f"{name}({key}=...): {error}") from None
    return cls(**values, **wiring)


def check_types(name: str, instance: Any) -> None:
    """Refuse an argument given from Python that its annotation would not allow in a name."""
    hints = typing.get_type_hints(type(instance))
    for field in argument_fields(instance):
        value = getattr(instance, field.name)
        try:
            read_back = convert(spell_value(value), hints[field.name])
        except CaromError as error:
            raise CaromError(f"{name}({field.name}=...): {error}") from None
        if read_back != value or (isinstance(read_back, int) and isinstance(value, float)):
            raise CaromError(f"{name}({field.name}={value!r}): write {read_back!r}.")


def spell(name: str, instance: Any, briefly: bool = False) -> str:
    """Write a dataclass in the form that `parse_call` and `build` read back: every argument, or those that were set."""
    values = {field: getattr(instance, field.name) for field in argument_fields(instance)}
    arguments = [
        f"{field.name}={spell_value(value)}"
        for field, value in values.items()
        if not briefly or spell_value(value) != spell_value(field.default)
    ]
    return f"{name}({','.join(arguments)})" if arguments else name


def spell_value(value: Any) -> str:
    """Write one argument without losing precision."""
    if isinstance(value, tuple):
        return f"[{','.join(map(spell_value, value))}]"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        if not math.isfinite(value):
            return str(value)
        value = float(value)  # NumPy's floats print their type.
        levels = float(Fraction(value * 255).limit_denominator(100))
        spellings = [f"{value:g}", f"{levels:g}/255", repr(value)]
        return next(spelling for spelling in spellings if parse_number(spelling) == value)
    return f'"{value}"' if re.search(r"[,()\[\]]", str(value)) else str(value)
