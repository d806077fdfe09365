import itertools

import numpy as np
import pytest

from carom.report.figures import build_charts
from carom.report.findings import read_findings
from carom.report.paper import plot
from carom.report.plotting import Panel, Point, XAxis, curves
from carom.report.rows import Outcomes
from carom.report.tables import build_tables


def heights(axes):
    return np.array([line.get_ydata() for line in axes.lines if line.get_marker() != "None"])


def test_a_plot_against_eps_counts_the_same_images_at_every_point(budgets):
    findings = read_findings(budgets)
    # One attack at one budget lacks the first eight images.
    (row,) = (row for row in findings.rows if row.name == "MI (eps=4/255)")
    row.outcomes = Outcomes(*(column[8:] for column in row.outcomes))
    kept = budgets.to_frame(per_image=True).query("image >= '08'")
    kept = kept.assign(eps=kept.swept_eps.str.removesuffix("/255").astype(int))

    panels = {axes.get_title("left"): axes for axes in build_charts(findings, {})["sweep-1"].draw().axes}
    assert list(panels) == ["Transfer mean", "Own*", "jpeg+Own†", "<b>Other", "Third"]
    for title, rows in {"Transfer mean": kept[kept.in_transfer_mean], "Own*": kept[kept.white_box]}.items():
        expected = 100 * rows.pivot_table("success", "series", "eps").loc[["Noise", "MI"]].to_numpy()
        assert heights(panels[title]) == pytest.approx(expected)
        no_attack = panels[title].lines[-1].get_ydata()[0]
        assert no_attack == pytest.approx(100 * (1 - rows.clean_correct.mean()))


def test_an_unknown_cost_is_left_blank(budgets):
    findings = read_findings(budgets)
    findings.rows = [row for row in findings.rows if row.cell.point["eps"] == "4/255"]
    for run in findings.rows[1].runs:
        run.results.attack = None
    tables = build_tables(findings)
    column = [entry.text for entry in tables["success"].header].index("Gradients")
    assert [line[column].text for line in tables["success"].sections[0].lines[1:]] == ["0", ""]
    (costs,) = build_charts(findings, tables)["gradients"].draw().axes[0].child_axes
    assert [label.get_text() for label in costs.get_yticklabels()] == ["0", ""]


@pytest.mark.parametrize(
    "axis",
    [
        XAxis("beta", {x: f"{x:g}" for x in (0.25, 0.5, 0.75, 1, 1.25, 1.5, 2)}),
        XAxis("gradients", {x: f"{x:,}" for x in (10, 15, 20, 1000, 1200, 20_000)}),
    ],
)
def test_ticks_do_not_collide_and_equal_points_stand_apart(axis):
    equal = {name: [Point(x, 0.5, 0.4, 0.6) for x in axis.ticks] for name in "abc"}
    figure = curves([Panel("One", equal)], axis, "Success")
    figure.draw_without_rendering()
    (axes,) = figure.axes
    boxes = [label.get_window_extent() for label in axes.get_xticklabels() if label.get_text()]
    assert len(boxes) >= 3
    assert all(left.x1 < right.x0 for left, right in itertools.pairwise(boxes))
    # From left to right come a, b and c at the first value, then at the second, and so on.
    xs = np.array([line.get_xdata() for line in axes.lines]).T.flatten()
    assert (np.diff(xs) > 0).all()


def test_a_figure_saved_by_the_user_has_fonts_that_publishers_take(budgets, tmp_path):
    plot(budgets, "gradients").savefig(tmp_path / "figure.pdf")
    content = (tmp_path / "figure.pdf").read_bytes()
    assert b"/CIDFontType2" in content
    assert b"/Type3" not in content
