"""Finding and reading a study."""

import tomllib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from carom.data.table import read_text
from carom.errors import CaromError, suggest
from carom.studies import shipped
from carom.studies.schema import AttackEntry, ModelEntry, Settings, StudyFile, SurrogateEntry

Checked = TypeVar("Checked", bound=BaseModel)
StudySource = str | PathLike[str] | Mapping[str, Any] | StudyFile

_KEYS = {key for table in (StudyFile, AttackEntry, SurrogateEntry, ModelEntry) for key in table.model_fields}
_OF_A_PROTOCOL = {*Settings.model_fields, "surrogates", "victims", "models"}


def read_study(source: StudySource) -> StudyFile:
    """Read a dict, a TOML file, or the shipped study of that name."""
    if isinstance(source, StudyFile):
        return source
    if isinstance(source, Mapping):
        return validate(StudyFile, _with_protocol(dict(source)), "the study")
    if not isinstance(source, str | PathLike):
        raise CaromError(f"A study is a dict, a TOML file or a shipped study's name, not a {type(source).__name__}.")
    path = _locate(source)
    return validate(StudyFile, {"title": path.stem} | _with_protocol(_read_toml(path)), str(path))


def _locate(file_or_name: str | PathLike[str]) -> Path:
    if Path(file_or_name).is_file():
        return Path(file_or_name)
    name = str(file_or_name).lower()
    if name not in shipped.names():
        raise CaromError(
            f"{file_or_name} is neither a file nor a shipped study.{suggest(name, shipped.names())} "
            "`carom list` shows the shipped studies."
        )
    return shipped.path(name)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise CaromError(
            f'{path} is not valid TOML: {error}. Text and fractions need straight quotes, as in eps = "16/255", '
            "and Windows paths need single ones, as in 'C:\\models'."
        ) from None


def _with_protocol(table: dict[str, Any]) -> dict[str, Any]:
    """The table over the settings and models of the shipped study that it names as its protocol."""
    if "protocol" not in table:
        return table
    whole = _with_protocol(_read_toml(shipped.path(str(table["protocol"]).strip().lower())))
    protocol = {key: value for key, value in whole.items() if key in _OF_A_PROTOCOL}
    merged = protocol | table
    if isinstance(table.get("models"), Mapping):
        merged["models"] = {**protocol.get("models", {}), **table["models"]}
    return merged


def validate(kind: type[Checked], table: dict[str, Any], where: str) -> Checked:
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        problems = error.errors()
    # A mistyped key also makes the right one missing, and is the better thing to name.
    problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
    place = ".".join(str(key + 1 if isinstance(key, int) else key) for key in problem["loc"])
    if problem["type"] == "extra_forbidden":
        key = str(problem["loc"][-1])
        hint = " Keys for the whole study go above the first [table]." if key in _KEYS else suggest(key, _KEYS)
        raise CaromError(f"In {where}, {place} is not a known key.{hint}")
    if problem["type"] == "missing":
        raise CaromError(f"In {where}, {place} is missing. Keys for the whole study go above the first [table].")
    raise CaromError(f"In {where}, {place} = {problem['input']!r:.100}: {problem['msg'].removeprefix('Value error, ')}")
