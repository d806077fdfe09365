"""`audit` beside the original AutoAttack: survivors and process time, on one thread and the same images.

    python benchmarks/audit.py [--only NAME ...] [--imagenet NIPS_FOLDER] [--with AutoAttack]

Trained weights and the references' results are kept in benchmarks/.audit_cache. Delete it to measure them again.
"""

import argparse
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import carom
from audit_models import HELD_OUT, TESTED, TUNED, Case, imagenet_case, soft_vote
from audit_references import Measured, closed_form, measure, original, pgd_eot, remembered

SLACK = 0.005
"""The share of images by which `audit` may be behind."""
SPEED_UP = {"robust": 10}
"""How many times faster it must be, by the kind of model. On the other kinds it must not be slower."""


def within_budget(attack: Callable[[], Tensor], clean: Tensor, case: Case) -> Tensor:
    adversarial = attack()
    sizes = (adversarial - clean).flatten(1).norm(p=torch.inf if case.norm == "linf" else 2, dim=1)
    assert sizes.max() <= case.eps * (1 + 1e-5) + 1e-7 and adversarial.min() >= 0 and adversarial.max() <= 1
    return adversarial


def row(case: Case, name: str) -> str:
    model = case.build()
    clean = case.data().images[:TESTED]
    labels = case.data().labels[:TESTED]
    random = case.kind == "random"
    job = (clean, labels, case.eps, case.norm)

    def measured(attack: Callable[[], Tensor]) -> Measured:
        return measure(model, clean, labels, partial(within_budget, attack, clean, case), random)

    theirs = remembered(case.name, partial(measured, partial(original, model, *job, random)))
    name = "AutoAttack(version=rand)" if name == "AutoAttack" and random else name
    ours = measured(partial(carom.attack(name, eps=case.eps, norm=case.norm), model, clean, labels))

    other = ""
    limit = theirs.survivors + SLACK * len(clean)
    if case.kind == "linear":
        limit = closed_form(model[1], *job)
        other = f"closed form {limit}"
    elif random:
        reference = remembered(f"{case.name} PGD", partial(measured, partial(pgd_eot, model, *job)))
        limit = min(limit, reference.survivors)
        other = f"PGD with EOT {reference.survivors:g}"
    elif case.kind == "vote":
        on_mean_logits = partial(original, soft_vote(soft=False), *job, random)
        reference = remembered(f"{case.name} mean", partial(measured, on_mean_logits))
        limit = min(limit, reference.survivors)
        other = f"on mean logits {reference.survivors:g}"

    speed_up = theirs.seconds / ours.seconds
    met = {"survivors": ours.survivors <= limit, "time": speed_up >= SPEED_UP.get(case.kind, 1)}
    missed = [target for target in met if not met[target]]
    budget = f"L∞ {case.eps * 255:.3g}/255" if case.norm == "linf" else f"L2 {case.eps:g}"
    cells = [case.name, budget, f"{ours.survivors:g}", f"{theirs.survivors:g}", other]
    cells += [f"{ours.seconds:.1f}", f"{theirs.seconds:.1f}", f"{speed_up:.1f}×", ", ".join(missed)]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the models, as the table names them")
    parser.add_argument("--imagenet", type=Path, help="a folder with the NIPS 2017 set's images/ and images.csv")
    parser.add_argument("--with", dest="attack", default="audit", help="another of carom's attacks in audit's place")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("auto-attack").setLevel(logging.ERROR)

    cases = [*TUNED, *HELD_OUT, *([imagenet_case(options.imagenet)] if options.imagenet else [])]
    counts = f"`{options.attack}` leaves | The original leaves | Other reference"
    print(f"| Model | ε | {counts} | Seconds | The original's | Ratio | audit's targets missed |")
    print("|---" * 9 + "|")
    for case in cases:
        if not options.only or case.name in options.only:
            print(row(case, options.attack), flush=True)


if __name__ == "__main__":
    main()
