"""What a part asks the engine, and what it gets back."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from torch import Tensor

from carom.draws import Draws, Indices, to_device
from carom.engine.unmasking import Through
from carom.errors import CaromError
from carom.sites.site import Site

T = TypeVar("T")

INPUT = "input"
"""As a place for the gradient: the images."""

REHEARSING = "rehearsing"
"""The key in `Passing.memo` that is true during a query's rehearsal."""


def take(values: Any, rows: Indices) -> Any:
    """Some rows of an array, or of each array in a tuple or a dict. Anything else is the same for all rows."""
    if isinstance(values, Tensor):
        return values[to_device(rows, values.device)]
    if isinstance(values, np.ndarray):
        return values[rows]
    if isinstance(values, dict):
        return {key: take(value, rows) for key, value in values.items()}
    if isinstance(values, tuple):
        taken = [take(value, rows) for value in values]
        return values._make(taken) if hasattr(values, "_make") else tuple(taken)
    return values


def along_rows(numbers: Tensor, like: Tensor) -> Tensor:
    """One number for each row, shaped to scale `like`."""
    return numbers.view(-1, *[1] * (like.dim() - 1))


@dataclass(frozen=True)
class Bound(Generic[T]):
    """A function that a part gave for the rows of its x, and which of those rows each present row stems from.

    On the way to the model, rows are repeated as neighbours and copies, and cut into chunks.
    """

    function: T
    rows: Indices

    def take(self, rows: Indices) -> Self:
        return replace(self, rows=self.rows[rows])


@dataclass(frozen=True)
class Passing:
    """What an edit knows about the rows that pass its site."""

    site: Site
    rows: Indices
    """The row of the part's x that each stems from."""
    draws: Draws
    """Fresh for each copy, step and site."""
    memo: dict[Any, Any]
    """Shared by all the edits of this one pass, forward and backward."""
    baseline: Tensor | None = None
    """The baseline's values at this site, if the query has one there."""

    def of(self, values: Any) -> Any:
        """Values that the part holds for each row of its x, lined up with the rows that pass."""
        return take(values, self.rows)


@dataclass(frozen=True)
class Edit:
    """A change at one site: to its values on the way forward, or to their gradient on the way back."""

    site: Site
    forward: Callable[[Tensor, Passing], Tensor] | None = None
    backward: Callable[[Tensor, Passing], Tensor] | None = None


@dataclass(frozen=True)
class Reading:
    """The answer to a query, with one row for each row of x. An objective gets it before it has a value."""

    labels: Tensor
    targets: Tensor | None
    images: Indices
    """Which of the attack's images each row stems from."""
    rows: Indices
    """The row of the asking part's x that each stems from."""
    outputs: Tensor | None = None
    """The logits, unless the pass stopped before them."""
    features: dict[str, Tensor] = field(default_factory=dict)
    """By the names that the query kept. In an ensemble, the members' features are flattened and joined."""
    values: Tensor | None = None
    """The objective's, once it has been computed."""
    gradients: dict[str, Tensor] = field(default_factory=dict)
    """By the names that the query gave as `wrt`."""
    by_site: dict[Site, Tensor] = field(default_factory=dict)
    """For objectives: the same features, site by site. Those of a skipped member are absent."""
    baseline: dict[Site, Tensor] = field(default_factory=dict)
    """For objectives: the features of the query's baseline."""
    origins: Tensor | None = None
    """For objectives: where each pixel came from, if the query asks and a view moves any. See `Chain.origins`."""

    @property
    def logits(self) -> Tensor:
        if self.outputs is None:
            raise CaromError("This pass stopped before the logits. Give the part needs_logits = True.")
        return self.outputs

    @property
    def value(self) -> Tensor:
        assert self.values is not None
        return self.values

    @property
    def gradient(self) -> Tensor:
        """The gradient, where the query asked for one."""
        (gradient,) = self.gradients.values()
        return gradient

    def of(self, values: Any) -> Any:
        """Values that the asking part holds for each row of its x, lined up with this reading's rows."""
        return take(values, self.rows)


Objective = Callable[[Reading], Tensor]
"""One number for each row, which the attack raises."""


class Baseline(NamedTuple):
    """An image for each row to compare it with. It goes through the same draws of the views, and through no edits."""

    images: Tensor
    layers: tuple[str, ...]


@dataclass(frozen=True)
class Query:
    """One question about each of a number of rows."""

    objective: Bound[Objective] | None
    keep: tuple[str, ...] = ()
    """The layers whose features the objective and the part get."""
    wrt: tuple[str, ...] = (INPUT,)
    """Where the objective's gradient is wanted: at the input, at layers, or nowhere."""
    logits: bool = True
    """If false, the pass stops after the last layer in `keep` or `wrt`."""
    edits: tuple[Bound[Edit], ...] = ()
    members: Tensor | None = None
    """(rows, members): weights in place of the ensemble's own. A zero skips that member's pass."""
    rehearsal: bool = False
    """Whether a first backward pass runs for the edits to watch. It counts as a gradient."""
    unmasked: Through | None = None
    """Which of the model's steps get a stand-in on the way back."""
    repeats: int = 1
    """Over how many calls of a random model to average. One call may make a single draw for its whole batch."""
    true_gradient: bool = False
    """Whether to leave out the attack's rewrites of the backward pass."""
    baseline: Baseline | None = None
    origins: bool = False
    """Whether the objective needs to know where the views moved the pixels."""

    @classmethod
    def of(cls, objective: Objective, rows: int, **others: Any) -> Self:
        return cls(Bound(objective, np.arange(rows)), **others)

    def take(self, rows: Indices) -> Self:
        """The same question about these rows, repeats allowed."""
        return replace(
            self,
            objective=self.objective and self.objective.take(rows),
            edits=tuple(edit.take(rows) for edit in self.edits),
            members=take(self.members, rows),
            baseline=take(self.baseline, rows),
        )


@dataclass(frozen=True)
class Batch:
    """Rows on their way into the model, with what is known of each."""

    inputs: Tensor
    labels: Tensor
    targets: Tensor | None
    images: Indices
    draws: Draws
    baseline: dict[Site, Tensor] = field(default_factory=dict)
    origins: Tensor | None = None

    def __len__(self) -> int:
        return len(self.images)

    def take(self, rows: Indices) -> "Batch":
        inputs, labels, targets = take((self.inputs, self.labels, self.targets), rows)
        baseline, origins = take((self.baseline, self.origins), rows)
        return Batch(inputs, labels, targets, self.images[rows], self.draws.take(rows), baseline, origins)
