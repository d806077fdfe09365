"""Finding and reading a study file."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from carom.data.table import read_text
from carom.errors import CaromError, suggest
from carom.studies import shipped
from carom.studies.schema import AttackEntry, ModelEntry, StudyFile, SurrogateEntry

Checked = TypeVar("Checked", bound=BaseModel)

_KEYS = {key for table in (StudyFile, AttackEntry, SurrogateEntry, ModelEntry) for key in table.model_fields}


def read_study(file_or_name: str | Path) -> StudyFile:
    """Read a TOML file, or the shipped study of that name."""
    path = Path(file_or_name)
    if not path.is_file():
        name = str(file_or_name).lower()
        if name not in shipped.names():
            raise CaromError(
                f"{file_or_name} is neither a file nor a shipped study.{suggest(name, shipped.names())} "
                "`carom list` shows the shipped studies."
            )
        path = shipped.path(name)
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise CaromError(
            f'{path} is not valid TOML: {error}. Text and fractions need straight quotes, as in eps = "16/255", '
            "and Windows paths need single ones, as in 'C:\\models'."
        ) from None
    return validate(StudyFile, {"title": path.stem} | table, str(path))


def validate(kind: type[Checked], table: dict[str, Any], where: str) -> Checked:
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        problem = error.errors()[0]
    place = ".".join(str(key + 1 if isinstance(key, int) else key) for key in problem["loc"])
    if problem["type"] == "extra_forbidden":
        key = str(problem["loc"][-1])
        hint = " Keys for the whole study go above the first [table]." if key in _KEYS else suggest(key, _KEYS)
        raise CaromError(f"In {where}, {place} is not a known key.{hint}")
    if problem["type"] == "missing":
        raise CaromError(f"In {where}, {place} is missing. Keys for the whole study go above the first [table].")
    raise CaromError(f"In {where}, {place} = {problem['input']!r}: {problem['msg'].removeprefix('Value error, ')}")
