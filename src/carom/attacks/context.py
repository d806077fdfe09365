"""Where in an attack a part is being called, and all that it may ask from there."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from carom.attacks.budget import Ball, Norm, masked, unit
from carom.attacks.copies import Chain, Drawn
from carom.attacks.part import Part
from carom.attacks.partners import Partners
from carom.attacks.views.base import View
from carom.draws import Draws, Indices, to_device
from carom.engine.engine import Engine
from carom.engine.judge import Judge
from carom.engine.query import INPUT, Baseline, Bound, Edit, Objective, Query, Reading, take
from carom.engine.unmasking import Through
from carom.errors import CaromError
from carom.sites.site import Site
from carom.sites.survey import Survey

Layers = str | Sequence[str] | None


@dataclass(frozen=True)
class Context:
    """It has one row for each row of x. It is never part of a part's state, so a fork replays no noise.

    Nothing changes it: each method that narrows or extends it returns another.
    """

    engine: Engine
    judge: Judge
    query: Query
    """What the next gradient will ask. It starts as the gradient of the attack's loss at the input."""
    images: Indices
    """Which of the engine's images each row stems from."""
    draws: Draws
    eps: float
    """The budget per pixel. Under L2 it is a root mean square, so that noise radii keep their meaning."""
    alpha: float
    """The step per pixel."""
    norm: Norm
    ball: Ball | None
    """Where the loop keeps x. A roll-out has none."""
    originals: Tensor
    """The clean form of the engine's images."""
    masks: Tensor | None = None
    """Where each of the engine's images may change. A roll-out leaves the ball, but not these."""
    partners: Partners | None = None
    set_ups: dict[str, Any] = field(default_factory=dict)
    """What each part's `prepare` gave, by the part's name, with one row for each of the engine's images."""
    findings: dict[str, dict[int, Any]] = field(default_factory=dict)
    """What parts have reported, by topic and image."""
    step: int = 0
    steps: int = 1
    depth: int = 0
    """How many loops are running around this call."""
    views: tuple[Drawn, ...] = ()
    """Views that wrappers put before the base's own."""
    look_ahead: Tensor | None = None
    """How far a look-ahead has put x in front of the iterate."""
    strength: Tensor | None = None
    """For each row, how much of their full range the views that can be weakened are to use."""
    active: NDArray[np.bool_] | None = None
    """The rows that still need work, once some are done. The engine skips the others, and reads zeros for them."""

    # What is known of each row

    @property
    def clean(self) -> Tensor:
        return take(self.originals, self.images)

    @property
    def mask(self) -> Tensor | None:
        return take(self.masks, self.images)

    @property
    def labels(self) -> Tensor:
        return take(self.engine.labels, self.images)

    @property
    def targets(self) -> Tensor | None:
        return take(self.engine.targets, self.images)

    @property
    def has_work(self) -> bool:
        """Whether any row is active."""
        return self.active is None or bool(self.active.any())

    def prepared(self, part: Part) -> Any:
        """What the part's `prepare` gave, lined up with the rows."""
        return take(self.set_ups[part.name], self.images)

    # What is known of the model

    @property
    def members(self) -> tuple[float, ...]:
        """The weight of each member of the ensemble. A single model is one member."""
        return self.engine.members

    @property
    def survey(self) -> Survey:
        """All the model's sites. Only those that a part named in its `sites` can be read or edited."""
        return self.engine.survey

    def sites(self, layer: str) -> tuple[Site, ...]:
        """What a name or a depth stands for: one site, or one in each member of an ensemble."""
        return self.engine.sites(layer)

    # The budget

    def direction(self, gradient: Tensor) -> Tensor:
        """sign(gradient), or its counterpart under an L2 budget. It is zero outside the mask."""
        return unit(masked(gradient, self.mask), self.norm)

    def project(self, x: Tensor) -> Tensor:
        return self.ball.project(x) if self.ball else x

    def noise(self, x: Tensor, radius: float) -> Tensor:
        """Uniform noise within ±radius·ε, shaped like x."""
        return self.draws.uniform("noise", x.shape[1:], -radius * self.eps, radius * self.eps)

    # Other contexts

    def at(self, *place: str | int) -> Self:
        """The same, with independent draws."""
        return replace(self, draws=self.draws.at(*place))

    def through(self, view: View) -> Self:
        """The same, with one draw of `view` in front of every gradient."""
        return replace(self, views=(*self.views, Drawn(view, self.draws.at("wrapper"))))

    def raising(self, objective: Objective, keep: Layers = None, logits: bool = True) -> Self:
        """The same, with another objective, which may read the layers in `keep`."""
        bound = Bound(objective, np.arange(len(self.images)))
        return replace(self, query=replace(self.query, objective=bound, keep=_listed(keep), logits=logits))

    def pursuing(self, part: Any) -> Self:
        """The same, with a part's `objective(reading, prepared)`."""
        prepared = self.set_ups.get(part.name)

        def objective(reading: Reading) -> Tensor:
            return part.objective(reading, take(prepared, reading.images))

        return self.raising(objective, part.layers, part.needs_logits)

    def editing(self, *edits: Edit) -> Self:
        """The same, with these edits in every pass."""
        bound = [Bound(edit, np.arange(len(self.images))) for edit in edits]
        return replace(self, query=replace(self.query, edits=(*self.query.edits, *bound)))

    def repeated(self, count: int) -> Self:
        """The same, with every reading a mean over `count` times as many calls of the model."""
        return replace(self, query=replace(self.query, repeats=self.query.repeats * count))

    def unmasked(self, through: Through) -> Self:
        """The same, with stand-ins for the steps that hide the gradient. The part must set `runs_untuned`."""
        return replace(self, query=replace(self.query, unmasked=through))

    def with_true_gradient(self) -> Self:
        """The same, without the attack's `Backward` parts. The first use has the engine tune a second copy."""
        return replace(self, query=replace(self.query, true_gradient=True))

    def comparing(self, images: Tensor, layers: Layers) -> Self:
        """The same, with these images' features as `reading.baseline` and `passing.baseline`, copy by copy."""
        return replace(self, query=replace(self.query, baseline=Baseline(images, _listed(layers))))

    def with_origins(self) -> Self:
        """The same, with `reading.origins` telling the objective where the views moved the pixels."""
        return replace(self, query=replace(self.query, origins=True))

    def weighing(self, weights: Tensor) -> Self:
        """The same, with these (rows, members) weights on the members' logits. A zero skips that member's pass."""
        if len(self.members) < 2:
            raise CaromError("A part of this attack weighs an ensemble's members. Give several surrogates.")
        weights = weights.detach().expand(len(self.images), len(self.members))
        return replace(self, query=replace(self.query, members=weights))

    def member(self, number: int | Tensor) -> Self:
        """The same, on one member of the ensemble alone. A tensor picks one for each row."""
        chosen = torch.as_tensor(number, device=self.originals.device).view(-1, 1)
        return self.weighing((chosen == torch.arange(len(self.members), device=chosen.device)).to(self.draws.dtype))

    def take(self, rows: Indices) -> Self:
        """The context for `x[rows]`, repeats allowed."""
        return replace(
            self,
            query=self.query.take(rows),
            images=self.images[rows],
            draws=self.draws.take(rows),
            ball=self.ball and self.ball.take(rows),
            views=tuple(Drawn(view, draws.take(rows)) for view, draws in self.views),
            look_ahead=take(self.look_ahead, rows),
            strength=take(self.strength, rows),
            active=take(self.active, rows),
        )

    def stacked(self, samples: Indices) -> Self:
        """The context for `x.repeat(len(samples), 1, 1, 1)`, where each sample has its own draws."""
        rows = np.tile(np.arange(len(self.images)), len(samples))
        tiled = replace(self, ball=None, look_ahead=None).take(rows)
        return replace(tiled, draws=tiled.draws.each(samples.repeat(len(self.images))))

    def among(self, rows: Tensor) -> Self:
        """The same, with only those active rows left active for which `rows` is true."""
        wanted = rows.cpu().numpy()
        return replace(self, active=wanted if self.active is None else wanted & self.active)

    # Questions

    def read(self, x: Tensor, objective: Objective | None = None, keep: Layers = None, wrt: Layers = INPUT) -> Reading:
        """Ask the model about x: the mean over the copies that this context's views make.

        The reading has the logits, the objective's value, the features of the layers in `keep`, and the gradient at
        each place in `wrt`. The objective is by default the attack's. With `wrt=None` there is no backward pass.
        """
        context = self.raising(objective, keep) if objective else self
        kept = tuple(dict.fromkeys((*context.query.keep, *_listed(keep))))
        return context._ask(x, replace(context.query, keep=kept, wrt=_listed(wrt)), brief=False)

    def features(self, x: Tensor, *layers: str) -> dict[str, Tensor]:
        """The features of these layers, from a forward pass that stops after the last of them."""
        query = replace(self.query, objective=None, keep=layers, wrt=(), logits=False)
        return self._ask(x, query, brief=False).features

    def gradient(self, x: Tensor) -> Tensor:
        """`read(x).gradient`, without the work of gathering the rest."""
        return self._ask(x, self.query, brief=True).gradient

    def success(self, x: Tensor) -> Tensor:
        """How often each row does what the attack is after: 0 or 1, or for a random model a share of fresh draws.

        The user's own module decides, on the image as it will be handed over. Rows that are not active get 0.
        """
        rows = np.arange(len(x)) if self.active is None else np.flatnonzero(self.active)
        shares = x.new_zeros(len(x))
        if len(rows):
            verdicts = self.judge.success(take(x, rows), self.images[rows], self.draws.take(rows))
            shares[to_device(rows, x.device)] = verdicts.to(x.dtype)
        return shares

    def fools(self, x: Tensor) -> Tensor:
        """Whether each row succeeds more often than not."""
        return self.success(x) > 0.5

    def report(self, topic: str, values: Sequence[Any]) -> None:
        """Tell the caller something about each active row's image. It appears in `Crafted.findings[topic]`."""
        for row, (image, value) in enumerate(zip(self.images.tolist(), values, strict=True)):
            if self.active is None or self.active[row]:
                self.findings.setdefault(topic, {})[image] = value

    def _ask(self, x: Tensor, query: Query, brief: bool) -> Reading:
        groups = self._groups(query)
        if len(groups) == 1 and len(groups[0]) == len(x):
            chain = Chain(self.views, self.eps, self.labels, self.partners, self.strength)
            return self.engine.read(x, query, self.images, self.draws, chain, brief)
        whole = replace(self, query=query, ball=None, active=None)
        readings = []
        for rows in groups:
            part = whole.take(rows)
            readings.append(part._ask(take(x, rows), part.query, brief))
        return self._gathered(readings, np.concatenate(groups))

    def _groups(self, query: Query) -> list[Indices]:
        """The active rows, grouped so that each group skips the same members. One row runs even if none is active."""
        rows = np.arange(len(self.images)) if self.active is None else np.flatnonzero(self.active)
        rows = rows if len(rows) else np.zeros(1, dtype=np.int64)
        if query.members is None:
            return [rows]
        patterns, kinds = np.unique((query.members != 0).cpu().numpy()[rows], axis=0, return_inverse=True)
        if not patterns.any(1).all():
            raise CaromError("A part gave every member of the ensemble the weight 0.")
        return [rows[kinds.ravel() == kind] for kind in range(len(patterns))]

    def _gathered(self, readings: Sequence[Reading], rows: Indices) -> Reading:
        """One reading for all rows, from those of the groups."""

        def spread(pieces: Sequence[Any]) -> Any:
            if isinstance(pieces[0], dict):
                return {key: spread([piece[key] for piece in pieces]) for key in pieces[0]}
            if pieces[0] is None:
                return None
            values = torch.cat(list(pieces))
            everything = values.new_zeros(len(self.images), *values.shape[1:])
            return everything.index_copy_(0, to_device(rows, values.device), values)

        names = ("outputs", "features", "values", "gradients")
        answers = {name: spread([getattr(reading, name) for reading in readings]) for name in names}
        return Reading(self.labels, self.targets, self.images, np.arange(len(self.images)), **answers)


def _listed(layers: Layers) -> tuple[str, ...]:
    return (layers,) if isinstance(layers, str) else tuple(layers or ())
