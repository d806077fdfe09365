"""Plot success against gradients for several studies and runs, on the images that all of them share."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from carom.attacks.presets import PRESETS
from carom.report.plotting import style
from carom.store.folder import RunFolder
from carom.studies.folder import StudyFolder

CROWDED = 2.2  # Labels at one cost that are closer than this many points share a line.


def success_by_image(run):
    fooled = defaultdict(list)
    for victim in run.results().victims:
        for record in run.predictions(victim):
            fooled[record.id].append(record.fooled)
    return {image: 100 * np.mean(outcomes) for image, outcomes in fooled.items()}


def labels(points):
    """Neighbouring points, joined into one label each."""
    groups = []
    for name, (cost, rate) in sorted(points.items(), key=lambda item: (-item[1][1], item[1][0])):
        near = (group for group in groups if abs(np.log(cost / group[1])) < 0.35 and group[2] - rate < CROWDED)
        if group := next(near, None):
            group[0], group[1] = f"{group[0]}, {name}", max(cost, group[1])
        else:
            groups.append([name, cost, rate])
    return groups


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("studies", nargs="+", type=Path)
parser.add_argument("--out", type=Path, required=True)
options = parser.parse_args()

runs: dict[str, RunFolder] = {}
for study in map(StudyFolder, options.studies):
    for cell, results in study.results():
        if results.gradients:
            runs.setdefault(cell.attack.partition("(")[0].split()[0], study.run(cell))
rates = {name: success_by_image(run) for name, run in runs.items()}
shared = set.intersection(*map(set, rates.values()))
points = {name: (run.results().gradients, np.mean([rates[name][i] for i in shared])) for name, run in runs.items()}
presets = {name: points.pop(name) for name in PRESETS if name in points}

with style():
    figure = Figure((7, 4))
    axes = figure.add_subplot(xscale="log", xlabel="Gradients per image", ylabel="Success on black-box victims (%)")
    axes.set_title(f"The presets and the catalogue, on the same {len(shared)} images", loc="left")
    axes.scatter(*zip(*points.values(), strict=True), s=16, color="#6b7480")
    axes.plot(*zip(*presets.values(), strict=True), "o-", color="#c2410c")
    for name, cost, rate in labels(points):
        axes.annotate(name, (cost, rate), (5, -3), textcoords="offset points", fontsize=8)
    for name, point in presets.items():
        axes.annotate(name, point, (0, -13), textcoords="offset points", ha="center", color="#c2410c", weight="bold")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(axis="y")
    axes.set_axisbelow(True)
    figure.savefig(options.out, dpi=130)
print(*(f"{name}: {rate:.1f}" for name, (_, rate) in presets.items()), sep="\n")
