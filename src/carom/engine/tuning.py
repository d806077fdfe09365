"""Choosing the fastest form of the surrogate that agrees with the user's module."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import nn

from carom.engine import tokens
from carom.engine.agreement import gradient_error, logit_error
from carom.engine.checking import Check
from carom.engine.copying import private_copy
from carom.engine.hardware import is_out_of_memory
from carom.engine.passes import PACKING, PASSES, Facts, Pass
from carom.engine.query import Batch, Objective
from carom.engine.reference import Reference
from carom.engine.surrogate import Surrogate
from carom.engine.tracing import has_own_code
from carom.errors import CaromError, describe
from carom.sites import taps
from carom.sites.members import samples_per_call
from carom.sites.site import Site
from carom.sites.survey import Survey, survey

_log = logging.getLogger(__name__)


class Rewrite(Protocol):
    """A lasting change to the backward pass of the private copy."""

    @property
    def required(self) -> bool: ...

    def __call__(self, model: nn.Module) -> None: ...


class Tapping(Protocol):
    """A part that works at sites inside the network."""

    def sites(self, survey: Survey) -> Sequence[Site]: ...


@dataclass(frozen=True)
class Needs:
    """What an attack asks of the form in which its surrogate runs."""

    device: torch.device
    precision: str
    chunk: int
    rewrites: tuple[Rewrite, ...] = ()
    tapping: tuple[Tapping, ...] = ()
    untuned: bool = False


class Tuner:
    """Tries forms of one model, each on a fresh copy, and keeps a note of each that it drops."""

    def __init__(self, reference: Reference, needs: Needs, batch: Batch, objective: Objective | None) -> None:
        self._needs = needs
        self._name = reference.name
        self._notes = list(reference.notes)
        self._own = Surrogate(reference.model, reference.device, reference.habits, needs.chunk)
        self._check = Check(self._own, batch, objective)
        self._own.no_gradient = self._check.no_gradient
        self._facts = Facts(self._check.few.inputs.to(needs.device))
        self._survey: Survey | None = None
        self._taps: list[taps.Tap] = []
        self._unused: Surrogate | None = None
        """A copy that has been measured but not changed, which saves making another."""

    def tune(self) -> Surrogate:
        try:
            self._examine(self._copy())
            chosen = self._in_lower_precision() or self._in_full_precision(whole=True)
        except _CannotStandIn as error:
            chosen = self._own_module(str(error))
        chosen.notes = tuple(dict.fromkeys(self._notes))
        chosen.chunk = min(chosen.chunk, self._check.largest_batch or chosen.chunk)
        _log.info(
            "%s runs in %s precision. Tuning: %s.", self._name, chosen.precision, ", ".join(chosen.tuning) or "none"
        )
        return chosen

    def _drop(self, note: str) -> None:
        _log.info("%s", note)
        self._notes.append(note)

    def _copy(self) -> Surrogate:
        own = self._own
        with _as_a_copy():
            model = private_copy(own.model, self._needs.device)
        return Surrogate(model, self._needs.device, own.habits, own.chunk, no_gradient=own.no_gradient, lifts=own.lifts)

    def _own_module(self, problem: str) -> Surrogate:
        """It holds a lock or a session, say, or depends on something outside itself. It still gives gradients."""
        needs = self._needs
        failure = f"{self._name} has no copy on {needs.device} that can stand in for it. {problem}"
        demanding = [*needs.tapping, *(rewrite for rewrite in needs.rewrites if rewrite.required)]
        if demanding:
            raise CaromError(f"{demanding[0]} works on a copy. {failure}")
        without = f" and without {', '.join(map(str, needs.rewrites))}" if needs.rewrites else ""
        self._drop(f"{failure} So the module itself runs on {self._own.device}, untuned{without}.")
        return self._own

    def _examine(self, plain: Surrogate) -> None:
        """Learn from a plain copy what the passes and the checks need to know."""
        needs = self._needs
        check = self._check
        with _as_a_copy():
            if plain.habits.random and plain.device != self._own.device:
                # Each device draws other numbers, so the copy can only be seen to run there.
                check.expected = check.read(plain, check.few)
            elif needs.rewrites or needs.tapping:  # Otherwise checking the tuned form checks the copy too.
                check.require(plain, whole=False)
        if needs.tapping:
            self._find_taps(plain)
        if needs.rewrites:
            plain = self._rewritten(plain)
        with _as_a_copy():
            self._find_tokens(plain)
        self._unused = plain

    def _rewritten(self, plain: Surrogate) -> Surrogate:
        """Apply the rewrites, and expect their gradient from now on. An optional one that breaks the model goes."""
        rewrites = self._needs.rewrites
        failure = self._failure_of(rewrites, plain)
        if failure is None:
            return plain
        kept: list[Rewrite] = []
        for rewrite in rewrites:
            failure = self._failure_of([*kept, rewrite], self._copy())
            if failure is None:
                kept.append(rewrite)
            elif rewrite.required:
                raise CaromError(f"{rewrite} cannot be applied to this model. {failure}")
            else:
                self._drop(f"{self._name} runs without {rewrite}. {failure}")
        self._needs = replace(self._needs, rewrites=tuple(kept))
        return self._rewritten(self._copy())

    def _failure_of(self, rewrites: Sequence[Rewrite], form: Surrogate) -> str | None:
        for rewrite in rewrites:
            rewrite(form.model)
        try:
            self._check.follow(form)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return describe(error)
        return None

    def _find_taps(self, plain: Surrogate) -> None:
        if samples_per_call(plain.model) > 1:
            raise CaromError(
                f"{self._needs.tapping[0]} needs one pass through the network for each image, and a random defence "
                "averages several. Give the defence samples=1."
            )
        with plain.one_pass():
            self._survey = survey(plain.model, self._facts.images)
        sites = [site for part in self._needs.tapping for site in part.sites(self._survey)]
        self._taps = list(dict.fromkeys((site.path, site.point) for site in sites))

    def _find_tokens(self, plain: Surrogate) -> None:
        hidden_layers = sum(type(layer) is nn.Linear for layer in plain.model.modules()) > 1
        if not hidden_layers or plain.dtype != torch.float32 or plain.no_gradient:
            return
        one = self._check.few.take(np.zeros(1, dtype=np.int64))
        with tokens.watching(plain.model) as reached:
            quiet = self._check.read(plain, one)
        # A tap may read tokens that the logits do not, and the user's own code may read them on other images.
        read = {} if self._taps or has_own_code(self._own.model) else tokens.leading(reached)
        if read:
            with tokens.noise_on_the_others(plain.model, read):
                noisy = self._check.read(plain, one)
            if logit_error(noisy.logits, quiet.logits) > 1e-5 or gradient_error(noisy.gradient, quiet.gradient) > 1e-4:
                read = {}
        self._facts = replace(self._facts, tokenwise=tuple(reached), read_tokens=tuple(read.items()))

    def _build(self, passes: Sequence[Pass], precision: str, whole: bool) -> Surrogate:
        """A copy after those of the passes that suit it. Raises if it fails or disagrees."""
        form = self._unused
        self._unused = None
        if form is None:
            form = self._copy()
            for rewrite in self._needs.rewrites:
                rewrite(form.model)
        form.precision = precision
        form.survey = self._survey
        form.taps = self._taps
        taps.wrap(form.model, self._taps)
        for each in passes:
            if each.suits(form, self._facts):
                each.apply(form, self._facts)
                form.tuning += (each.name,)
        taps.install(form.model, [tap for tap in self._taps if tap not in form.traced_taps])
        self._check.require(form, whole)
        return form

    def _attempt(self, passes: Sequence[Pass], precision: str, whole: bool) -> Surrogate | str:
        """The form, or why there is none."""
        try:
            return self._build(passes, precision, whole)
        except Exception as error:  # A model can refuse a pass in any way, as by calling `view` on an activation.
            if is_out_of_memory(error):
                raise
            return describe(error)

    def _in_full_precision(self, whole: bool) -> Surrogate:
        """All passes at once nearly always works. Otherwise add them one by one, and keep those that do."""
        best = self._attempt([] if self._needs.untuned else PASSES, "full", whole)
        if isinstance(best, Surrogate):
            return best
        best = self._attempt([], "full", whole)
        if isinstance(best, str):
            raise _CannotStandIn(best)
        kept: list[Pass] = []
        for each in PASSES:
            if each.suits(best, self._facts):
                form = self._attempt([*kept, each], "full", whole)
                if isinstance(form, str):
                    self._drop(f"{self._name} runs without {each.name}. {form}")
                else:
                    kept.append(each)
                    best = form
        return best

    def _in_lower_precision(self) -> Surrogate | None:
        """The passes are first checked in full precision, since rounding could hide a wrong one."""
        precision = self._needs.precision
        if precision == "full":
            return None
        exact = self._in_full_precision(whole=False)
        passes = [each for each in PASSES if each.rounds or each.name in exact.tuning]
        form = self._attempt(passes, precision, whole=True)
        if isinstance(form, str) and PACKING in passes:  # oneDNN has half-precision kernels only for some CPUs.
            unpacked = self._attempt([each for each in passes if each is not PACKING], precision, whole=True)
            if isinstance(unpacked, Surrogate):
                self._drop(f"{self._name} runs without {PACKING.name} in {precision}. {form}")
                form = unpacked
        if isinstance(form, Surrogate) and any(each.rounds and each.name in form.tuning for each in PASSES):
            return form
        reason = form if isinstance(form, str) else "It has no layer that this would speed up."
        self._drop(f"{self._name} runs in full precision, not in {precision}. {reason}")
        return None


class _CannotStandIn(Exception):
    """Even an untuned copy fails, or is not the user's model."""


@contextmanager
def _as_a_copy() -> Iterator[None]:
    """The user's module has done this without an error, so any error here is the copy's."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _CannotStandIn(describe(error)) from error
