"""Attacking a batch of images at each budget in turn, for as long as they stand."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from carom.attacks.attack import Attack
from carom.attacks.crafting import Crafted
from carom.attacks.rounding import quantise
from carom.attacks.whitebox.stages import CLEAN
from carom.audits.budgets import is_whole_levels
from carom.audits.pixels import distances, to_levels
from carom.audits.schema import Attempt, AuditRecord
from carom.audits.verdicts import Verdicts
from carom.errors import CaromError
from carom.runs.task import Task
from carom.store.schema import ABSTAINED

LAST_VERDICT = "last verdict"
"""The stage of an image that the attack did not count as broken, as happens when a random model is asked again."""

_ROUNDING = 1e-5  # By how much float32 can overstep a budget of up to 1.


@dataclass
class Case:
    """An image on its way through the audit."""

    record: AuditRecord
    clean: Tensor
    worst: Tensor


@dataclass(frozen=True)
class Attacker:
    """`attacks` has one attack for each budget, from the smallest up."""

    task: Task
    attacks: Sequence[Attack]
    verdicts: Verdicts
    seed: int
    device: torch.device

    def __call__(self, cases: Sequence[Case], advance: Callable[[int], None]) -> None:
        """Complete cases of one shape, which are all 8-bit or all not. Reports 1 for each case and budget."""
        standing = self._judge_clean(cases)
        for attack in self.attacks:
            if standing and attack.eps > 0:
                self._attack(attack, standing)
                standing = [case for case in standing if not case.record.breaking]
            advance(len(cases))

    def _judge_clean(self, cases: Sequence[Case]) -> list[Case]:
        """Label the images if the data does not, and return those that the model gets right."""
        clean = torch.stack([case.clean for case in cases])
        if not self.task.data.labelled:
            for case, label in zip(cases, self.verdicts.labels(clean), strict=True):
                case.record.label = label
        verdicts = self.verdicts(clean, [case.record.label for case in cases], eps=0.0)
        for case, verdict in zip(cases, verdicts, strict=True):
            if case.record.label == ABSTAINED:
                case.record.skipped = "It has no label, and the model abstains on it."
            else:
                case.record.clean = verdict
        return [case for case in cases if case.record.clean and case.record.clean.correct]

    def _attack(self, attack: Attack, cases: Sequence[Case]) -> None:
        clean = torch.stack([case.clean for case in cases])
        labels = [case.record.label for case in cases]
        # Elsewhere rounding would shrink the budget, and the figure would be higher than the literature's.
        eight_bit = cases[0].record.eight_bit and is_whole_levels(attack.eps, attack.norm)
        start = time.perf_counter()
        crafted = attack.craft(
            self.task.surrogate.model,
            clean,
            labels,
            seed=self.seed,
            precision="full",
            device=self.device,
            partners=self.task.partners(self.seed, clean.shape[1:]) if attack.needs_partners else None,
            eight_bit=eight_bit,
        )
        seconds = (time.perf_counter() - start) / len(cases)
        worst = crafted.images
        if eight_bit:
            worst = quantise(to_levels(clean), worst, attack.eps, attack.norm) / 255
        lengths = distances(clean, worst, attack.norm)
        _check_budget(attack, lengths)

        signs = crafted.findings.get("signs", [None] * len(cases))
        for row, verdict in enumerate(self.verdicts(worst, labels, attack.eps)):
            attempt = Attempt(
                **dict(verdict),
                eps=attack.eps,
                eight_bit=eight_bit,
                distance=lengths[row],
                stage=None if verdict.correct else _stage(attack, crafted, row),
                signs=signs[row],
                flagged=bool(crafted.flagged[row]),
                gradients=float(crafted.spent[row]),
                forwards=float(crafted.forwards[row]),
                seconds=seconds,
            )
            cases[row].record.attempts.append(attempt)
            cases[row].worst = worst[row]
        cases[0].record.fallbacks.extend(crafted.notes)


def _check_budget(attack: Attack, lengths: Sequence[float]) -> None:
    limit = attack.eps + _ROUNDING * max(attack.eps, 1)
    for length in lengths:
        if not length <= limit:
            raise CaromError(
                f"{attack.name} moved an image by {length:g}, and the budget is {attack.eps:g}. "
                "Project the `answer` of the part that you wrote."
            )


def _stage(attack: Attack, crafted: Crafted, row: int) -> str:
    """An attack that reports no stages is a single one."""
    if "stage" not in crafted.findings:
        return attack.name
    stage = crafted.findings["stage"][row]
    return LAST_VERDICT if stage in (None, CLEAN) else stage
