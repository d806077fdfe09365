"""A study's results as pandas tables."""

from statistics import fmean
from typing import TYPE_CHECKING

from carom.statistics import mean_of_known
from carom.store import frames
from carom.store.frames import Line
from carom.store.schema import Results
from carom.studies.schema import Cell, StudyModel, equal_cost_rule

if TYPE_CHECKING:
    from pandas import DataFrame

    from carom.studies.folder import StudyFolder


def study_frame(study: "StudyFolder", per_image: bool, per_step: bool) -> "DataFrame":
    names = {victim.specs[0]: victim.name for victim in study.index().victims}
    cells = study.results()
    if per_step:
        frames.check_has_steps(results for _, results in cells)
    return frames.as_frame(
        _in_study(line, cell, names[line["victim"]])
        for cell, results in cells
        for line in frames.run_lines(results, per_image, per_step)
    )


def _in_study(line: Line, cell: Cell, victim: str) -> Line:
    """A run's line under the study's names, with a column for each swept key."""
    named = {"attack": cell.attack, "surrogate": cell.surrogate, "victim": victim, "seed": cell.seed}
    # The prefix keeps what a sweep asked for apart from what was measured, such as `gradients`.
    swept = {f"swept_{key}": value for key, value in cell.point.items()}
    return line | named | {"series": cell.series, "baseline": cell.baseline} | swept


def study_html(study: "StudyFolder") -> str:
    """How a notebook shows a study: attacks down, and victims across."""
    index = study.index()
    seeds: dict[tuple[str, str], list[Results]] = {}
    for cell, results in study.results():
        if all(victim.specs[0] in results.victims for victim in index.victims):
            seeds.setdefault((cell.surrogate, cell.attack), []).append(results)
    lines = [
        {"Surrogate": surrogate, "Attack": attack, **_means(runs, index.victims)}
        for (surrogate, attack), runs in seeds.items()
    ]

    finished = [results for runs in seeds.values() for results in runs]
    key = frames.key_to_marks(score for results in finished for score in results.victims.values())
    notes = ["Success in % of all images, as the mean over seeds.", key, equal_cost_rule(index.cells)]
    if len(finished) < len(index.cells):
        notes.append(f"This study is unfinished: {len(finished)} of {len(index.cells)} runs are scored.")
    notes += dict.fromkeys(note for results in finished for note in results.notes)
    return frames.notebook_table(index.title or study.path.name, lines, notes)


def _means(runs: list[Results], victims: list[StudyModel]) -> Line:
    """Each victim's success, the transfer mean and the cost, over the seeds of one attack."""
    line: Line = {}
    for victim in victims:
        scores = [results.victims[victim.specs[0]] for results in runs]
        line[victim.name] = frames.percent(fmean(score.success for score in scores)) + frames.mark(scores[0])

    means = [results.transfer_mean for results in runs]
    line[frames.TRANSFER_MEAN] = frames.percent(mean_of_known(means))
    gradients = mean_of_known(map(frames.known_gradients, runs))
    line["Gradients"] = "" if gradients is None else f"{gradients:,.0f}"
    return line
