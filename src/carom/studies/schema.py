"""The study file that users write, and the index that a study's folder stores."""

from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

from carom.store.schema import Norm, Resize
from carom.syntax import Precision, parse_number, parse_size


def _expand(key: str) -> BeforeValidator:
    """Let a bare value stand for a table with that one key."""
    return BeforeValidator(lambda value: value if isinstance(value, Mapping) else {key: value})


def _as_entry(value: Any) -> Any:
    """Let a bare attack or function stand for its table."""
    if isinstance(value, Mapping | BaseModel):
        return value
    # Attacks and some parts can be called too.
    is_function = callable(value) and not any(hasattr(value, sign) for sign in ("recipe", "implies"))
    return {"function" if is_function else "name": value}


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _text(value: Any) -> Any:
    """Tidy a value that may be text, a path, or any Python object."""
    return fspath(value).strip() if isinstance(value, str | PathLike) else value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _number(value: Any) -> Any:
    return parse_number(str(value)) if isinstance(value, str | bool) else value


def _size(value: Any) -> Any:
    return parse_size(str(value)) if isinstance(value, str | int) else value


Number = Annotated[float, BeforeValidator(_number)]
Count = Annotated[PositiveInt, BeforeValidator(_number)]
OneOrMore = BeforeValidator(_listed)
TextOrObject = Annotated[Any, BeforeValidator(_text)]
Value = bool | int | float | str


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)


class Settings(Section):
    """For the whole study, for one attack, or to sweep. The narrowest place wins."""

    eps: Number | None = None
    steps: Count | None = None
    alpha: Number | None = None
    norm: Annotated[Norm, BeforeValidator(_lower)] = "linf"
    loss: TextOrObject = None
    gradients: Count | None = None  # as many steps as fit in this many gradients per image
    keep_step: bool = True  # with `gradients`: whether an attack keeps its own step size
    mask: TextOrObject = None  # an image file or a tensor
    score_steps: TextOrObject = None  # "all", or numbers of steps
    size: Annotated[tuple[int, int] | None, BeforeValidator(_size)] = None
    resize: Annotated[Resize, BeforeValidator(_lower)] = "bilinear"
    targeted: bool = False
    target: Annotated[Literal["data", "random", "least-likely"] | int | None, BeforeValidator(_lower)] = None
    precision: Annotated[Precision, BeforeValidator(_lower)] = "auto"


class Swept(Settings):
    # Each key is an option above, or fills a {key} in the attack's name. Several keys give their product.
    sweep: dict[str, Annotated[list[Value], Field(min_length=1)]] = {}


class AttackEntry(Swept):
    """It has one of `name`, `function` and `images`."""

    # "NGI(k={k})-MI" or, from Python, a part, a list of parts and names, or an `Attack`
    name: TextOrObject = Field(None, validation_alias=AliasChoices("name", "attack"))
    function: TextOrObject = None  # "file.py:craft", or the function
    options: dict[str, Any] = {}  # more arguments for it
    images: Annotated[str | None, BeforeValidator(_text)] = None  # a folder that another tool filled
    surrogate: str | None = None  # the only one of the study's that it runs on, or that those images came from
    label: str | None = None  # for tables; by default the name
    baseline: str | None = None  # the label of the attack to compare it with

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(source is not None for source in (self.name, self.function, self.images)) != 1:
            raise ValueError("Give it one of name, function and images. To name it in tables, use label.")
        if not (self.function is None or isinstance(self.function, str) or callable(self.function)):
            raise ValueError("function is a function, or its place as in file.py:craft.")
        if self.options and self.function is None:
            raise ValueError("options are for a function. A part's arguments go in its name, as in NGI(k=3).")
        return self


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
    protocol: str | None = None  # a shipped study, whose settings and models are this one's unless it gives its own
    attacks: Annotated[list[Annotated[AttackEntry, BeforeValidator(_as_entry)]], OneOrMore, Field(min_length=1)]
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
    gradients: int | None = None  # what the study allows it for each image
    keep_step: bool | None = None  # whether it kept its step size; None unless carom fitted its steps to `gradients`


class StudyIndex(BaseModel):
    """study.json."""

    format: Literal[1, 2] = 2
    title: str
    description: str
    data_digest: str
    surrogates: list[StudyModel]
    victims: list[StudyModel]
    left_out: list[str]  # roles that have no stand-in
    cells: list[Cell]
    keep_step: bool = False  # where the study does not say. Format 1 had no such rule, and reads as false


def equal_cost_rule(cells: Iterable[Cell]) -> str:
    """How attacks were fitted to a number of gradients, in words. Empty if none was."""
    keeps_step = {cell.attack: cell.keep_step for cell in cells if cell.keep_step is not None}
    if not keeps_step:
        return ""
    opening = "At equal cost, each attack takes as many steps as fit"
    own = "keeps its own step size, enlarged only where fewer steps could not reach ε"
    shrunk = "has the default step size for that many steps, which is usually ε ÷ steps"
    shrinking = [attack for attack, keeps in keeps_step.items() if not keeps]
    if len(shrinking) == len(keeps_step):
        return f"{opening} and, unless it was given one, {shrunk}."
    exceptions = f" But each of {', '.join(shrinking)} {shrunk}." if shrinking else ""
    return f"{opening} and {own}.{exceptions}"
