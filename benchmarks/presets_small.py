"""Attacks beside the best of PGD, MI and DI on small images: white-box, and in transfer to two victims.

    python benchmarks/presets_small.py [--attacks NAME ...] [--only DOMAIN ...] [--images N]

Each cell holds three figures: for the surrogate, for a victim of another build, and for the surrogate's twin.
The first column is the share of images misclassified, in percent, under whichever baseline is best for that figure.
The others are each attack's lead over it, in points. It exits with 1 if any is more than three points behind.
"""

import argparse

import torch
from torch import Tensor, nn

import carom
from audit_models import TESTED, Data, eight_bits
from small_domains import HELD_OUT, TUNED

BASELINES = ("PGD", "MI", "DI")
SLACK = 3.0


def success(name: str, levels: int, models: list[nn.Sequential], data: Data) -> Tensor:
    """For each model, the percentage that it gets wrong of the 8-bit images that were crafted on the first."""
    adversarial = eight_bits(carom.attack(name, eps=levels / 255)(models[0], data.images, data.labels))
    wrong = torch.stack([model(adversarial).argmax(1) != data.labels for model in models])
    return 100 * wrong.sum(1).double() / len(data.labels)


def cell(figures: Tensor, style: str = "+.1f") -> str:
    return " / ".join(format(figure, style) for figure in figures.tolist())


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--attacks", nargs="+", default=["fast"])
    parser.add_argument("--only", nargs="+", choices=[domain.name for domain in TUNED + HELD_OUT], metavar="DOMAIN")
    parser.add_argument("--images", type=int, default=TESTED, choices=range(1, TESTED + 1), metavar="N")
    options = parser.parse_args()

    print_row("Domain", "ε", "Best baseline", *options.attacks)
    print_row(*["---"] * (3 + len(options.attacks)))
    rows = []
    for domain in TUNED + HELD_OUT:
        if options.only and domain.name not in options.only:
            continue
        models = domain.models()
        data = Data(domain.data().images[: options.images], domain.data().labels[: options.images])
        for levels in domain.budgets:
            best = torch.stack([success(name, levels, models, data) for name in BASELINES]).amax(0)
            leads = torch.stack([success(name, levels, models, data) - best for name in options.attacks])
            print_row(domain.name, levels, cell(best, ".1f"), *map(cell, leads))
            rows.append(leads)
    table = torch.stack(rows)
    print_row("Mean", "", "", *map(cell, table.mean(0)))
    print_row("Worst", "", "", *map(cell, table.amin(0)))
    if table.min() < -SLACK:
        raise SystemExit(f"An attack is more than {SLACK:g} points behind.")


if __name__ == "__main__":
    main()
