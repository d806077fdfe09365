"""Attacks that give ReLUs and max pools another slope, and leave the forward pass alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from carom.attacks.context import Context
from carom.attacks.inside.editing import Editor
from carom.attacks.part import register
from carom.engine.query import Edit, Passing, along_rows
from carom.errors import CaromError
from carom.sites.operations import Operation
from carom.sites.site import Site
from carom.sites.structure import Residual, Step
from carom.sites.survey import Survey
from carom.syntax import argument

AFTER = "the ReLUs after this layer change: its name, or a depth"

PullBack = Callable[[Tensor, Tensor, Operation, Passing], Tensor]
"""From the gradient at a step's output, and the step's input, to the gradient at that input."""


class _Rerouted(torch.autograd.Function):
    """Has the value of `result()`, and sends its gradient to `source` through a function."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, result: Callable[[], Tensor], pull_back: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(source)
        ctx.pull_back = pull_back
        return result()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.pull_back(gradient, *ctx.saved_tensors), None, None


def _with_slope(step: Step, pull_back: PullBack) -> list[Edit]:
    def hold(values: Tensor, passing: Passing) -> Tensor:
        passing.memo[step] = values.clone()  # A later layer may overwrite them.
        return values.detach()

    def rejoin(values: Tensor, passing: Passing) -> Tensor:
        def way_back(gradient: Tensor, source: Tensor) -> Tensor:
            return pull_back(gradient, source, step.operation, passing)

        return _Rerouted.apply(passing.memo.pop(step), values.detach, way_back)

    return [Edit(step.input, forward=hold), Edit(step.output, forward=rejoin)]


@dataclass(frozen=True)
class _Slopes(Editor):
    layer: str = argument("50%", AFTER)

    def later(self, relus: tuple[Step, ...], survey: Survey, member: int) -> list[Step]:
        """Those after `layer`. A shallow network may have none after a depth, and then its last one counts."""
        starts = [site for site in survey.find(self.layer) if site.member == member]
        later = [relu for relu in relus for start in starts if survey.is_after(relu.input, start)]
        return list(relus[-1:]) if not later and self.layer.endswith("%") else later

    def prepare(self, clean: Tensor, context: Context) -> None:
        rivals = [name for name in ("BPA", "LinBP", "Soften") if name in context.set_ups]
        if rivals:
            raise CaromError(f"{self.name} and {rivals[0]} both set the slope of the ReLUs. Keep one.")


@register
@dataclass(frozen=True)
class BPA(_Slopes):
    """Give the later ReLUs the slope of SiLU, and share the first max pool's gradient out by a softmax."""

    paper = "Wang et al. 2023, arXiv 2306.12685"
    needs = "a ReLU after its layer or a max pool"
    temperature: float = argument(10.0, "factor on a window's values before the softmax")

    def edits_in(self, survey: Survey, member: int) -> list[Edit]:
        structure = survey.structures[member]
        edits = [edit for pool in structure.pools[:1] for edit in _with_slope(pool, self._shared_out)]
        for relu in self.later(structure.relus, survey, member):
            edits += _with_slope(relu, _as_silu)
        return edits

    def _shared_out(self, gradient: Tensor, source: Tensor, pool: Operation, _: Passing) -> Tensor:
        window = pool.window
        assert window is not None
        top, left = window.padding
        # The extra stride of zeros holds the last window of a pool that rounds its size up.
        padded = pad(source, (left, left + window.stride[1], top, top + window.stride[0]))

        def along(axis: int) -> list[slice]:
            """For each cell of a window, where it lies in all the windows."""
            stride = window.stride[axis]
            starts = [cell * window.dilation[axis] for cell in range(window.size[axis])]
            return [slice(start, start + stride * (gradient.shape[axis - 2] - 1) + 1, stride) for start in starts]

        cells = [(..., rows, columns) for rows, columns in product(along(0), along(1))]
        largest = padded[cells[0]]
        for cell in cells[1:]:
            largest = largest.maximum(padded[cell])
        # exp is slow where it underflows, and a share of e⁻⁶⁰ is nothing.
        shares = [(padded[cell] - largest).mul_(self.temperature).clamp_(min=-60).exp_() for cell in cells]
        per_share = gradient / sum(shares)
        spread = torch.zeros_like(padded)
        for cell, share in zip(cells, shares, strict=True):
            spread[cell].addcmul_(share, per_share)
        return spread[..., top : top + source.shape[-2], left : left + source.shape[-1]]


def _as_silu(gradient: Tensor, source: Tensor, relu: Operation, _: Passing) -> Tensor:
    gradient = torch.ops.aten.silu_backward(gradient, source)
    return gradient if relu.ceiling == math.inf else gradient * (source < relu.ceiling)


@dataclass
class _Norms:
    """What LinBP's edits share in one pass."""

    measuring: bool = False
    """True while a branch's ordinary gradient is taken."""
    ordinary: dict[Site, Tensor] = field(default_factory=dict)
    """The length of that gradient at each entry, for each row."""

    @staticmethod
    def of(passing: Passing) -> "_Norms":
        return passing.memo.setdefault(_Norms, _Norms())


def _length(gradient: Tensor) -> Tensor:
    """Of each row. It is scaled first, since the squares of a small gradient would underflow."""
    largest = gradient.flatten(1).abs().amax(1).clamp_min(torch.finfo(gradient.dtype).tiny)
    return (gradient.flatten(1) / largest[:, None]).norm(dim=1) * largest


@register
@dataclass(frozen=True)
class LinBP(_Slopes):
    """Give the later ReLUs in residual branches a slope of 1, and each such branch's gradient its ordinary length."""

    paper = "Guo et al. 2020, Backpropagating Linearly Improves Transferability of Adversarial Examples"
    needs = "a ReLU after its layer"

    def edits_in(self, survey: Survey, member: int) -> list[Edit]:
        structure = survey.structures[member]
        in_branches = {relu for residual in structure.residuals for relu in residual.relus}
        candidates = tuple(relu for relu in structure.relus if relu in in_branches or not structure.residuals)
        relus = self.later(candidates, survey, member)
        edits = []
        for residual in structure.residuals:
            if set(residual.relus) & set(relus):
                edits += [Edit(entry, forward=_enter) for entry in residual.entries]
                edits.append(Edit(residual.branch, forward=partial(_leave, residual)))
        return edits + [edit for relu in relus for edit in _with_slope(relu, _as_linear)]


def _as_linear(gradient: Tensor, source: Tensor, relu: Operation, passing: Passing) -> Tensor:
    return gradient * ((source > 0) & (source < relu.ceiling)) if _Norms.of(passing).measuring else gradient


def _enter(values: Tensor, passing: Passing) -> Tensor:
    """At a branch's start, the gradient gets the length that was measured at its end."""
    norms = _Norms.of(passing)
    site = passing.site

    def rescale(gradient: Tensor) -> Tensor:
        if norms.measuring or site not in norms.ordinary:
            return gradient
        length = _length(gradient)
        return gradient * along_rows(norms.ordinary[site] / length.where(length > 0, 1), gradient)

    if not values.requires_grad:
        return values
    entered = values.clone()
    entered.register_hook(rescale)
    passing.memo[_enter, site] = entered
    return entered.clone()  # The branch may work in place.


def _leave(residual: Residual, values: Tensor, passing: Passing) -> Tensor:
    """At a branch's end, the incoming gradient first takes the ordinary way through the branch."""
    norms = _Norms.of(passing)
    entries = {site: passing.memo.pop((_enter, site)) for site in residual.entries if (_enter, site) in passing.memo}

    def measure(gradient: Tensor, end: Tensor) -> Tensor:
        if entries and not norms.measuring:
            norms.measuring = True
            ordinary = torch.autograd.grad(end, list(entries.values()), gradient, retain_graph=True)
            norms.measuring = False
            norms.ordinary.update(zip(entries, map(_length, ordinary), strict=True))
        return gradient

    return _Rerouted.apply(values, values.detach, measure)
