"""One attack on one surrogate over all its seeds, and the rates and differences that follow from its records."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from carom.statistics import mean_and_deviation, mean_of_known, p_over_seeds, paired_difference, wilson
from carom.store.folder import RunFolder, within
from carom.store.frames import known_gradients, known_seconds
from carom.store.schema import Distortion, Results, VictimResult
from carom.store.summary import transfer_victims
from carom.studies.schema import Cell, StudyModel

Victims = Sequence[StudyModel]
ImageIds = NDArray[np.str_]


class Run(NamedTuple):
    folder: RunFolder
    results: Results


class Rate(NamedTuple):
    """A share of images, with its 95% interval."""

    mean: float
    deviation: float | None  # over seeds
    low: float
    high: float


class Difference(NamedTuple):
    """One rate minus another, with its 95% interval paired over images."""

    mean: float
    low: float
    high: float

    @property
    def verdict(self) -> Literal["gain", "loss", "unclear"]:
        if self.low > 0:
            return "gain"
        return "loss" if self.high < 0 else "unclear"


class Outcomes(NamedTuple):
    """Shares of seeds, with a row for each image and a column for each victim."""

    ids: ImageIds  # sorted
    fooled: NDArray[np.float64]
    wrong_when_clean: NDArray[np.float64]


@dataclass(eq=False)
class Row:
    cell: Cell  # of the first seed
    victims: Victims
    runs: list[Run] = field(default_factory=list)  # one for each seed

    @property
    def name(self) -> str:
        return self.cell.attack

    @property
    def folder(self) -> RunFolder:
        return self.runs[0].folder

    @property
    def results(self) -> Results:
        return self.runs[0].results

    @property
    def targeted(self) -> bool:
        return self.results.target is not None

    @property
    def budget(self) -> str:
        eps = self.results.eps
        return f"L∞ {eps * 255:.4g}/255" if self.results.norm == "linf" else f"L2 {eps:.4g}"

    @property
    def over_budget(self) -> bool:
        return any(run.results.over_budget for run in self.runs)

    @property
    def gradients(self) -> float | None:
        """Per image and surrogate, where they are known."""
        return mean_of_known(known_gradients(run.results) for run in self.runs)

    @property
    def seconds(self) -> float | None:
        """Per image, where they are known."""
        return mean_of_known(known_seconds(run.results) for run in self.runs)

    @cached_property
    def distortion(self) -> Distortion:
        seeds = [run.results.distortion for run in self.runs]
        return Distortion(
            linf=max(seed.linf for seed in seeds),
            l2=max(seed.l2 for seed in seeds),
            rms=fmean(seed.rms for seed in seeds),
            psnr=mean_of_known(seed.psnr for seed in seeds),
            ssim=mean_of_known(seed.ssim for seed in seeds),
        )

    def along_the_way(self) -> dict[int, "Row"]:
        """The row as it stood after each step that was scored."""
        rows: dict[int, Row] = {}
        for run in self.runs:
            for step, folder in run.folder.along_the_way(run.results).items():
                within(run.folder.path, folder.path)
                rows.setdefault(step, Row(self.cell, self.victims)).runs.append(Run(folder, folder.results()))
        return rows

    def score(self, victim: StudyModel) -> VictimResult:
        """At the first seed."""
        return self.results.victims[victim.specs[0]]

    @cached_property
    def transfer_victims(self) -> Victims:
        """The victims that count in the transfer mean."""
        counted = set()
        for run in self.runs:
            scores = [run.results.victims[victim.specs[0]] for victim in self.victims]
            counted |= {score.name for score in transfer_victims(scores)}
        return [victim for victim in self.victims if self.score(victim).name in counted]

    def by_seed(self, victims: Victims, of_correct: bool = False) -> list[float]:
        """Mean success over `victims`, for each seed at which all of them have a rate."""
        means = []
        for run in self.runs:
            scores = [run.results.victims[victim.specs[0]] for victim in victims]
            rates = [score.success_of_correct if of_correct else score.success for score in scores]
            defined = [rate for rate in rates if rate is not None]
            if defined and len(defined) == len(rates):
                means.append(fmean(defined))
        return means

    def rate(self, victims: Victims, of_correct: bool = False) -> Rate | None:
        """Mean success over `victims` and seeds. All of them see the same images, so each image counts once."""
        rates = self.by_seed(victims, of_correct)
        if not rates:
            return None
        scores = [self.score(victim) for victim in victims]
        images = min(score.clean_correct if of_correct else score.n for score in scores)
        mean, deviation = mean_and_deviation(rates)
        return Rate(mean, deviation, *wilson(mean * images, images))

    @cached_property
    def outcomes(self) -> Outcomes:
        seeds = Counter(image.id for run in self.runs for image in run.folder.images())
        ids = sorted(seeds)
        places = {image: place for place, image in enumerate(ids)}
        fooled = np.zeros((len(ids), len(self.victims)))
        wrong_when_clean = np.zeros_like(fooled)
        for run in self.runs:
            for column, victim in enumerate(self.victims):
                for record in run.folder.predictions(victim.specs[0]):
                    fooled[places[record.id], column] += record.fooled
                    wrong_when_clean[places[record.id], column] += not record.clean_correct
        counts = np.array([[seeds[image]] for image in ids])
        return Outcomes(np.array(ids), fooled / counts, wrong_when_clean / counts)

    def by_image(self, ids: ImageIds, victims: Victims, clean: bool = False) -> NDArray[np.float64]:
        """For each of `ids`, the share of `victims` and seeds that were fooled or, with `clean`, wrong before."""
        shares = self.outcomes.wrong_when_clean if clean else self.outcomes.fooled
        places = np.searchsorted(self.outcomes.ids, ids)
        columns = [self.victims.index(victim) for victim in victims]
        return shares[places][:, columns].mean(axis=1)

    def rate_on(self, ids: ImageIds, victims: Victims) -> Rate:
        """Like `rate`, over some of the images."""
        mean = float(self.by_image(ids, victims).mean())
        return Rate(mean, None, *wilson(mean * len(ids), len(ids)))

    def minus(self, other: "Row", victims: Victims) -> Difference | None:
        """How much more often this attack succeeds than `other`. None if they share no image or victim."""
        ids = shared_images([self, other])
        if not len(ids) or not victims:
            return None
        return Difference(*paired_difference(self.by_image(ids, victims), other.by_image(ids, victims)))

    def p_against(self, other: "Row", victims: Victims) -> float | None:
        return p_over_seeds(other.by_seed(victims), self.by_seed(victims))


def shared_images(rows: Iterable[Row]) -> ImageIds:
    """The images that every row attacked. Rows may differ in those that they skip."""
    return reduce(np.intersect1d, (row.outcomes.ids for row in rows))


def shared_transfer_victims(rows: Sequence[Row]) -> Victims:
    """The victims that count in every row's transfer mean."""
    return [victim for victim in rows[0].victims if all(victim in row.transfer_victims for row in rows)]


def rivals(rows: Iterable[Row]) -> list[list[Row]]:
    """The rows of one surrogate, in sets that can be ranked: those that kept to one budget, mask, goal and size."""
    sets: dict[tuple[object, ...], list[Row]] = {}
    for row in rows:
        if not row.over_budget:
            results = row.results
            mask = results.mask.digest if results.mask else None
            sets.setdefault((row.budget, mask, results.target, results.size), []).append(row)
    return list(sets.values())
