"""Attacks that edit a transformer's blocks. The papers number ViT-B's twelve, and other depths are scaled to that."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.estimators.base import State
from carom.attacks.inside.editing import Editor
from carom.attacks.inside.patches import as_pixels
from carom.attacks.part import register
from carom.draws import to_device
from carom.engine.query import REHEARSING, Edit, Passing, along_rows
from carom.errors import CaromError
from carom.sites.site import Site
from carom.sites.structure import Block, Residual
from carom.sites.survey import Survey
from carom.syntax import argument

AT_ATTENTION = "factor on the gradient at the attention scores"
AT_QKV = "factor at the queries, keys and values"
AT_MLP = "factor at the MLP"


@dataclass(frozen=True)
class _OnBlocks(Editor):
    needs = "a transformer's attention"


def _detach(weights: Tensor, _: Passing) -> Tensor:
    return weights.detach()


@register
@dataclass(frozen=True)
class PNA(_OnBlocks):
    """Pass no gradient through the attention weights, so that attention is differentiated only through its values."""

    paper = "Wei et al. 2022, arXiv 2109.04176"

    def edits_in(self, survey: Survey, member: int) -> list[Edit]:
        return [Edit(block.weights, forward=_detach) for block in survey.structures[member].blocks]


Weaken = Callable[[Tensor, Tensor], Tensor]
"""Multiplies a gradient's extremes by a factor for each row."""


def _with_rows(axis: int) -> int:
    """An axis of one image's values, as an axis of a tensor with a row for each image."""
    return axis if axis < 0 else axis + 1


def _marks(values: Tensor, axis: int, extremes: Sequence[Tensor], factors: Tensor) -> Tensor:
    """Ones shaped like `values`, multiplied by each row's factor at each of these indices along the axis."""
    marks = torch.ones_like(values)
    for index in extremes:
        marks.scatter_(axis, index, marks.gather(axis, index) * along_rows(factors, index))
    return marks


def _weaken_lines(gradient: Tensor, factors: Tensor) -> Tensor:
    """The rows and columns of each attention map's largest and smallest entry."""
    entries = gradient.flatten(-2)
    extremes = [entries.max(-1, keepdim=True).indices, entries.min(-1, keepdim=True).indices]
    width = gradient.shape[-1]
    rows = _marks(gradient[..., 0], -1, [index // width for index in extremes], factors)
    columns = _marks(gradient[..., 0, :], -1, [index % width for index in extremes], factors)
    return (gradient * rows[..., None]).mul_(columns[..., None, :])


def _weaken_tokens(channel_axis: int, gradient: Tensor, factors: Tensor) -> Tensor:
    """The largest and the smallest entry of each channel."""
    channels_last = gradient.movedim(_with_rows(channel_axis), -1)
    tokens = channels_last.reshape(len(gradient), -1, channels_last.shape[-1])
    extremes = [tokens.max(1, keepdim=True).indices, tokens.min(1, keepdim=True).indices]
    weakened = _marks(tokens, 1, extremes, factors).mul_(tokens)
    return weakened.reshape(channels_last.shape).movedim(-1, _with_rows(channel_axis))


class _Place(NamedTuple):
    """Where TGR and ATT act in a block."""

    site: Site
    role: str
    scale: float
    weaken: Weaken


def _places(block: Block, attention: float, qkv: float, mlp: float) -> list[_Place]:
    places = [_Place(block.scores, "attention", attention, _weaken_lines)]
    for number, each in enumerate(block.projections):
        places.append(_Place(each.site, f"projection {number}", qkv, partial(_weaken_tokens, each.channel_axis)))
    if block.mlp:
        last = block.mlp.products[-1]
        places.append(_Place(last.site, "mlp", mlp, partial(_weaken_tokens, last.channel_axis)))
    return places


@register
@dataclass(frozen=True)
class TGR(_OnBlocks):
    """In each block, scale the gradient at the attention scores, at qkv and at the MLP, and zero its extremes."""

    paper = "Zhang et al. 2023, arXiv 2303.15754"
    attention: float = argument(0.25, AT_ATTENTION, high=1)
    qkv: float = argument(0.75, AT_QKV, high=1)
    mlp: float = argument(0.5, AT_MLP, high=1)

    def edits_in(self, survey: Survey, member: int) -> list[Edit]:
        def regularise(place: _Place, gradient: Tensor, _: Passing) -> Tensor:
            return place.weaken(gradient, gradient.new_zeros(len(gradient))).mul_(place.scale)

        blocks = survey.structures[member].blocks
        places = [place for block in blocks for place in _places(block, self.attention, self.qkv, self.mlp)]
        return [Edit(place.site, backward=partial(regularise, place)) for place in places]


@register
@dataclass(frozen=True)
class ATT(_OnBlocks):
    """TGR with extremes only weakened, no gradient through the last attentions, and patches of δ left out."""

    paper = "Ming et al. 2024, Adaptive Token Tuning, NeurIPS"
    attention: float = argument(0.45, AT_ATTENTION, high=1)
    qkv: float = argument(0.7, AT_QKV, high=1)
    mlp: float = argument(0.65, AT_MLP, high=1)
    cut: float = argument(0.167, "share of the blocks, from the last, whose attention passes no gradient", high=1)
    adapt: float = argument(0.01, "λ, by which the variance moves the factor on the extremes from 0.5")
    mask: bool = argument(True, "drop patches of δ, the less important ones more often")

    def edits_in(self, survey: Survey, member: int) -> list[Edit]:
        blocks = survey.structures[member].blocks
        first_cut = len(blocks) - round(self.cut * len(blocks))
        edits = [Edit(block.weights, forward=_detach) for block in blocks[first_cut:]]
        for number, block in enumerate(blocks):
            for place in _places(block, self.attention, self.qkv, self.mlp):
                edits.append(Edit(place.site, backward=partial(self._regularise, place, number)))
        return edits

    def _regularise(self, place: _Place, block: int, gradient: Tensor, passing: Passing) -> Tensor:
        gradient = gradient * place.scale
        factors = gradient.new_full((len(gradient),), 0.5)
        later = passing.memo.get((self.name, place.site.member, place.role, block + 1))
        if later is not None:
            adapted = 0.5 + self.adapt * (1 - _deviation(gradient) / later)
            factors = adapted.clamp(0, 1).where(later > 0, factors)
        gradient = place.weaken(gradient, factors)
        passing.memo[self.name, place.site.member, place.role, block] = _deviation(gradient)
        return gradient

    def _scored(self, survey: Survey) -> Residual:
        """The end of block 10 of 12, among the blocks whose tokens all attend to each other."""
        for structure in survey.structures:
            ends = [block.mlp or block.attention for block in structure.blocks if block.weights.shape[-2] > 1]
            found = [end for end in ends if end]
            if found:
                return found[max(0, min(round(len(found) * 11 / 12), len(found) - 1) - 1)]
        raise CaromError("ATT scores patches in a residual block, and the surrogate has none. Use ATT(mask=false).")

    def sites(self, survey: Survey) -> Sequence[Site]:
        return [*super().sites(survey), *([self._scored(survey).output] if self.mask else [])]

    def set_up_cost(self, steps: int) -> int:
        return int(self.mask)

    def prepare(self, clean: Tensor, context: Context) -> Tensor | None:
        """Each patch's chance of being kept at the last step."""
        if not self.mask:
            return None
        end = self._scored(context.survey)
        layer = end.output.name
        reading = context.read(clean, lambda reading: reading.logits.sum(1), keep=layer, wrt=layer)
        scores = _as_grid((reading.features[layer] * reading.gradient).sum(_with_rows(end.channel_axis)), clean)
        scores = scores - scores.amin((1, 2), keepdim=True)
        return 0.4 + 0.4 * scores / scores.amax((1, 2), keepdim=True).clamp_min(torch.finfo(scores.dtype).tiny)

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        if not self.mask:
            return super().estimate(x, state, context)
        last = context.prepared(self)
        chance = 0.99 - (0.99 - last) * (context.step + 1) / context.steps
        mask = as_pixels(context.draws.uniform("kept patches", last.shape[1:]) < chance, x)
        gradient, state = super().estimate(torch.lerp(context.clean, x, mask), state, context)
        return mask * gradient, state


def _deviation(gradient: Tensor) -> Tensor:
    return gradient.flatten(1).std(1)


def _as_grid(scores: Tensor, images: Tensor) -> Tensor:
    """A sequence of tokens as a grid that is square or shaped like the images, without the class tokens in front."""
    if scores.dim() == 3:
        return scores
    scores = scores.flatten(1)
    tokens = scores.shape[1]
    height, width = images.shape[2:]
    rows = min(max(1, math.isqrt(tokens * height // width)), tokens)
    grids = [(rows, min(max(1, round(rows * width / height)), tokens // rows)), (math.isqrt(tokens),) * 2]
    grid = max(grids, key=math.prod)
    return scores[:, tokens - math.prod(grid) :].unflatten(1, grid)


@register
@dataclass(frozen=True)
class VDC(_OnBlocks):
    """Record the gradients in each block, then go back again, adding the later blocks' records to damped gradients."""

    paper = "Zhang et al. 2024, Virtual Dense Connection, AAAI"
    attention: float = argument(0.25, AT_ATTENTION, high=1)
    mlp: float = argument(0.5, AT_MLP, high=1)
    weight: float = argument(0.1, "factor on the records")
    decay: float = argument(0.5, "by which each earlier block's record counts less", high=1)

    def cost(self, step: int, steps: int) -> int:
        return 2 * self.base.cost(step, steps)

    def editing(self, context: Context, edits: Sequence[Edit]) -> Context:
        return super().editing(replace(context, query=replace(context.query, rehearsal=True)), edits)

    def edits_in(self, survey: Survey, member: int) -> list[Edit]:
        blocks = survey.structures[member].blocks
        mlps = [block.mlp for block in blocks if block.mlp and block.mlp.entries]
        edits = [Edit(block.scores, backward=partial(self._connect, "attention", self.attention)) for block in blocks]
        edits += [Edit(mlp.entries[0], backward=partial(self._connect, "mlp", self.mlp)) for mlp in mlps]
        return edits + [Edit(mlp.branch, backward=self._start) for mlp in mlps[-1:]]

    def _stage(self, role: str, passing: Passing) -> tuple[Any, ...]:
        """Only blocks of one shape can be connected."""
        return (self.name, role, passing.site.member, passing.site.shape)

    def _start(self, gradient: Tensor, passing: Passing) -> Tensor:
        """The gradient that reaches the last block is the first record for the MLPs."""
        if passing.memo[REHEARSING]:
            passing.memo[self._stage("mlp", passing)] = (self.weight * self.decay * gradient, 0)
        return gradient

    def _connect(self, role: str, scale: float, gradient: Tensor, passing: Passing) -> Tensor:
        memo = passing.memo
        if not memo[REHEARSING]:
            return scale * gradient + memo[self.name, passing.site]
        stage = self._stage(role, passing)
        total, recorded = memo.get(stage, (0, 0))
        memo[self.name, passing.site] = total
        memo[stage] = (total + self.weight * self.decay**recorded * gradient, recorded + 1)
        return gradient


class _Traces:
    """FPR's value at each site for each row of x: that of the last step, and the mean over this step's copies."""

    def __init__(self, before: dict[Site, Tensor], rows: int) -> None:
        self.before = before
        self._rows = rows
        self._totals: dict[Site, Tensor] = {}
        self._counts: dict[Site, Tensor] = {}

    def add(self, values: Tensor, passing: Passing) -> None:
        site = passing.site
        if site not in self._totals:
            self._totals[site] = values.new_zeros(self._rows, *values.shape[1:])
            self._counts[site] = values.new_zeros(self._rows)
        rows = to_device(passing.rows, values.device)
        self._totals[site].index_add_(0, rows, values.detach())
        self._counts[site].index_add_(0, rows, values.new_ones(len(rows)))

    def after(self) -> dict[Site, Tensor]:
        """A row that skipped a site keeps its value there."""
        after = dict(self.before)
        for site, total in self._totals.items():
            counts = along_rows(self._counts[site], total)
            after[site] = torch.where(counts > 0, total / counts, self.before.get(site, 0))
        return after


@register
@dataclass(frozen=True)
class FPR(_OnBlocks):
    """Shake the attention weights of some blocks, and give each attention's and MLP's output a momentum over steps."""

    paper = "Ren et al. 2025, arXiv 2503.15404"
    blocks: tuple[int, ...] = argument((0, 1, 4, 9, 11), "the blocks to shake, as if there were 12", high=11)
    spread: float = argument(25.0, "d, for factors in 1 ± d on the weights before a second softmax")
    scale: float = argument(0.8, "factor on each output", high=1)
    momentum: float = argument(0.3, "factor on its value at the step before", high=1)

    def edits_in(self, survey: Survey, member: int, traces: _Traces | None = None) -> list[Edit]:
        blocks = survey.structures[member].blocks
        shaken = {round(number * (len(blocks) - 1) / 11) for number in self.blocks}
        edits = [Edit(block.weights, forward=self._shake) for number, block in enumerate(blocks) if number in shaken]
        ends = dict.fromkeys(each.branch for block in blocks for each in (block.attention, block.mlp) if each)
        return edits + [Edit(end, forward=partial(self._carry, traces)) for end in ends]

    def _shake(self, weights: Tensor, passing: Passing) -> Tensor:
        factors = passing.draws.uniform("factor", weights.shape[1:], 1 - self.spread, 1 + self.spread)
        return (weights * factors).softmax(-1)

    def _carry(self, traces: Any, values: Tensor, passing: Passing) -> Tensor:
        values = self.scale * values
        if passing.site in traces.before:
            values = values.add(passing.of(traces.before[passing.site]), alpha=self.momentum)
        traces.add(values, passing)
        return values

    def estimate(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        before, below = state or ({}, None)
        traces = _Traces(before, len(x))
        survey = context.survey
        edits = [edit for member in range(survey.members) for edit in self.edits_in(survey, member, traces)]
        gradient, below = self.base.estimate(x, below, self.editing(context, edits))
        return gradient, (traces.after(), below)
