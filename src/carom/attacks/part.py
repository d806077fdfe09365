"""What all parts of an attack share, and the registry that gives them names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from torch import Tensor

from carom.errors import CaromError
from carom.sites.site import Site
from carom.sites.survey import Survey
from carom.syntax import argument, check_ranges, spell

if TYPE_CHECKING:
    from carom.attacks.context import Context

MAX_COST = 100_000
"""The most gradients that an attack may spend on one image."""

INSIDE = 90
"""The stage of estimators that work inside the network. They come last, just before the views."""

LAYER = "a layer's name, or a depth such as 40%"


def count(default: int, meaning: str, low: int = 1) -> Any:
    """An argument that multiplies the cost."""
    return argument(default, meaning, low, MAX_COST)


@dataclass(frozen=True)
class Part:
    """A frozen dataclass whose fields are the arguments that its name takes."""

    name: ClassVar[str] = ""
    aliases: ClassVar[tuple[str, ...]] = ()
    paper: ClassVar[str] = ""
    stage: ClassVar[int] = 50
    """Views and estimators act in rising order of stage, and as typed within a stage."""
    default_steps: ClassVar[int | None] = None
    stops_early: ClassVar[bool] = False
    """Whether it may spend less than its cost."""
    runs_untuned: ClassVar[bool] = False
    """Whether it needs the model as written: in its own precision, and with no layers fused."""
    tied_to_positions: ClassVar[bool] = False
    """Whether it compares a layer with the clean image's, position by position."""
    needs_partners: ClassVar[bool] = False
    """Whether it draws on the pool of other clean images."""

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        cls.aliases = vars(cls).get("aliases", ())

    def __post_init__(self) -> None:
        check_ranges(self.name, self)

    def __str__(self) -> str:
        return spell(self.name, self)

    @property
    def moves_pixels(self) -> bool:
        """Whether the model sees pixels in other places than they have in x."""
        return False

    @property
    def layers(self) -> tuple[str, ...]:
        """The layers whose features its objective reads: its argument `layer`, if it has one."""
        return (self.layer,) if hasattr(self, "layer") else ()

    @property
    def has_sites(self) -> bool:
        return bool(self.layers) or type(self).sites is not Part.sites

    def sites(self, survey: Survey) -> Sequence[Site]:
        """Every site that it will read or edit. The engine puts a tap at each before it tunes the model."""
        return [site for layer in self.layers for site in survey.find(layer)]

    def prepare(self, clean: Tensor, context: "Context") -> Any:
        """Work done once from the clean images: a tensor with one row for each, or a tuple or dict of such tensors.

        Like draws it is not state, so NGI's branches and LFF's roll-outs share it.
        """
        return None

    def set_up_cost(self, steps: int) -> int:
        """The gradients that `prepare` takes for each image, in an attack of this many steps."""
        return 0

    def implies(self) -> tuple["Part", ...]:
        """Parts that the method includes, unless the name brings its own."""
        return ()

    def default_alpha(self, eps: float, steps: int) -> float | None:
        """The method's step size, where it is not eps / steps."""
        return None


PARTS: dict[str, type[Part]] = {}
P = TypeVar("P", bound=type[Part])


def register(part: P) -> P:
    """Class decorator that makes a part usable in attack names, under its class name."""
    if not (isinstance(part, type) and issubclass(part, Part) and "__dataclass_fields__" in vars(part)):
        raise CaromError("Put @carom.register above @dataclass(frozen=True), on a part such as a carom.View.")
    for name in (part.name, *part.aliases):
        if not re.fullmatch(r"[\w+]+(-[\w+]+)?", name):
            raise CaromError(f"{name!r} cannot be a part's name: use letters and digits.")
        # A notebook cell that is run again may redefine its own part.
        holder = PARTS.get(name.lower(), part)
        if holder.__module__ != part.__module__:
            raise CaromError(f"The name {name} is taken by a part in {holder.__module__}. Choose another.")
        PARTS[name.lower()] = part
    return part
