"""The study file that users write, and the index that a study's folder stores."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from carom.store.schema import Norm
from carom.syntax import Precision, parse_number, parse_size


def _expand(key: str) -> BeforeValidator:
    """Let a bare value stand for a table with that one key."""
    return BeforeValidator(lambda value: value if isinstance(value, dict) else {key: value})


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _number(value: Any) -> Any:
    return parse_number(str(value)) if isinstance(value, str | bool) else value


def _size(value: Any) -> Any:
    return parse_size(str(value)) if isinstance(value, str | int) else value


Number = Annotated[float, BeforeValidator(_number)]
Count = Annotated[PositiveInt, BeforeValidator(_number)]
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Value = bool | int | float | str


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)


class Settings(Section):
    """For the whole study, for one attack, or to sweep. The narrowest place wins."""

    eps: Number | None = None
    steps: Count | None = None
    alpha: Number | None = None
    norm: Annotated[Norm, BeforeValidator(_lower)] = "linf"
    loss: str | None = None
    gradients: Count | None = None  # as many steps as fit in this many gradients per image
    size: Annotated[tuple[int, int] | None, BeforeValidator(_size)] = None
    targeted: bool = False
    target: Annotated[Literal["data", "random", "least-likely"] | int | None, BeforeValidator(_lower)] = None
    precision: Annotated[Precision, BeforeValidator(_lower)] = "auto"


class Swept(Settings):
    # Each key is an option above, or fills a {key} in the attack's name. Several keys give their product.
    sweep: dict[str, Annotated[list[Value], Field(min_length=1)]] = {}


class AttackEntry(Swept):
    name: str  # "NGI(k={k})-MI"
    label: str | None = None  # for tables; by default the name
    baseline: str | None = None  # the label of the attack to compare it with


class SurrogateEntry(Section):
    members: Annotated[list[str], OneOrMore, Field(min_length=1)]
    weights: list[Number] | None = None
    name: str | None = None  # by default the members, joined by " + "


class ModelEntry(Section):
    spec: str | None = None  # by default the entry's own name; it may end with another entry's: "jpeg+Inc-v3"
    stand_in: str | None = None  # without one, --stand-ins leaves the model out


class StudyFile(Swept):
    title: str = ""
    description: str = ""
    attacks: Annotated[list[Annotated[AttackEntry, _expand("name")]], OneOrMore, Field(min_length=1)]
    surrogates: Annotated[list[Annotated[SurrogateEntry, _expand("members")]], OneOrMore, Field(min_length=1)]
    victims: Annotated[list[str], OneOrMore, Field(min_length=1)]  # a spec, a key of `models`, or "jpeg+KEY"
    seeds: Annotated[list[int], OneOrMore, Field(min_length=1)] = [0]
    models: dict[str, Annotated[ModelEntry, _expand("spec")]] = {}
    # Printed success in percent: paper.SURROGATE.ATTACK is a list in the order of `victims` (nan where none is
    # printed), or a table by victim. ATTACK is as in `Cell.attack`.
    paper: dict[str, dict[str, list[float] | dict[str, float]]] = {}


class StudyModel(BaseModel):
    name: str  # to show; a stand-in bears its own name, never the paper's
    role: str  # as the study file calls it
    specs: list[str]  # what was loaded; a victim has one, which is its key in each cell's results
    stand_in: bool  # replaced by --stand-ins or --model


class Cell(BaseModel):
    """One attack on one surrogate with one seed. Cells with the same settings share a folder."""

    folder: str  # a run folder, within the study's
    surrogate: str  # StudyModel.name
    attack: str  # unique per attack and sweep point: "NGI(k=3)-MI", "MI (eps=8/255)"
    series: str  # the same along a sweep: "NGI(k={k})-MI", "MI"
    point: dict[str, Value]  # the swept values, as written
    seed: int
    baseline: str | None  # the `attack` of the cell to compare with, at the same surrogate and seed
    paper: dict[str, float]  # printed success in percent, by victim's StudyModel.name


class StudyIndex(BaseModel):
    """study.json."""

    format: Literal[1] = 1
    title: str
    description: str
    data_digest: str
    surrogates: list[StudyModel]
    victims: list[StudyModel]
    left_out: list[str]  # roles that have no stand-in
    cells: list[Cell]
