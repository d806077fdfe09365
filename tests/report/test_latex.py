import re
import shutil
import subprocess

import pytest

from carom.errors import CaromError
from carom.report.exports import Entry, Section, Table
from carom.report.latex import escape, to_float, to_tabular
from carom.report.names import short_names
from carom.report.paper import to_latex
from carom.studies.schema import StudyModel


def table(attacks, victims):
    rates = [Entry("100.0", interval="96–100", mark="*", best=True)] * len(victims)
    lines = [[Entry(attack), *rates] for attack in attacks]
    return Table("t", f"About {attacks[0]}", [Entry("Attack"), *map(Entry, victims)], [Section(Entry("From"), lines)])


def test_every_special_character_is_escaped():
    assert escape("%_&$x$# ±γλ") == r"\%\_\&\$x\$\# $\pm$$\gamma$$\lambda$"
    assert escape("\\input{x}~^") == r"\textbackslash{}input\{x\}\textasciitilde{}\textasciicircum{}"
    assert escape("[1]<a>\n\\end") == r"{[}1{]}\textless{}a\textgreater{} \textbackslash{}end"


def test_the_best_of_each_budget_is_bold_and_white_boxes_are_starred(budgets):
    frame = budgets.to_frame()
    means = (100 * frame.groupby(["swept_eps", "series", "victim"]).success.mean()).round(1)
    lines = {cells[0]: cells[1:] for cells in (line.split(" & ") for line in to_latex(budgets).splitlines())}
    for (eps, attack, victim), mean in means.items():
        cell = lines[f"{attack} (eps={eps})"][["Own", "jpeg+Own", "<b>Other", "Third"].index(victim)]
        rival = means[eps, "MI" if attack == "Noise" else "Noise", victim]
        assert cell.startswith(rf"\textbf{{{mean}}}" if mean > rival else str(mean))
        assert ("^{*}" in cell, "dagger" in cell) == (victim == "Own", victim == "jpeg+Own")


def test_options(budgets):
    plain = to_latex(budgets)
    full = to_latex(budgets, intervals=True, distortion=True, names={"Third": "Mine"})
    for added in (r"\textendash", "SSIM", "& Mine &"):
        assert added in full
        assert added not in plain
    with pytest.raises(CaromError, match="Did you mean differences"):
        to_latex(budgets, "difference")
    with pytest.raises(CaromError, match="Did you mean Third"):
        to_latex(budgets, names={"Thrid": "Mine"})


def test_a_table_takes_one_column_if_it_can_and_loses_no_cell_if_it_cannot():
    assert r"\begin{table}" in to_float(table(["MI"], "ABCD"), "out")
    large = to_float(table([f"attack {n}" for n in range(70)], [f"victim {n}" for n in range(20)]), "out")
    assert large.count(r"\begin{table*}") == 4
    assert large.count("100.0") == 70 * 20


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_it_compiles_and_fits_a_two_column_paper(budgets, tmp_path):
    awkward = ["[x] * \\input{x} ^^5c #1 a--b %_&$", "−1.0–2.0 × β ’ é <a>|", "W" * 90]
    tables = [table(awkward, awkward), table([f"attack {n}" for n in range(70)], [f"victim {n}" for n in range(20)])]
    # Each number of victims up to the first that needs a second block, so that both limits are met closely.
    tables += [table(["NGI-MI"], ["RN50"] * count) for count in range(1, 18)]
    floats = [to_float(one, str(number), intervals=True) for number, one in enumerate(tables)]
    floats += [to_latex(budgets, name) for name in ("success", "differences", "attacks", "models")]
    floats += [to_latex(budgets, intervals=True, distortion=True)]
    floats += [r"\begin{table}" + to_tabular(table(["MI"], "ABCD")) + r"\end{table}"]
    body = "\\clearpage\n".join(floats)
    paper = rf"\documentclass[twocolumn]{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "paper.tex").write_text(paper, encoding="utf-8")
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], cwd=tmp_path, capture_output=True)
    log = done.stdout.decode(errors="replace")
    assert done.returncode == 0, log
    assert re.findall(r"Overfull.*|Float too large.*", log) == []


@pytest.mark.parametrize(
    "expected",
    [
        {"resnet50.tv_in1k": "RN50", "microsoft/swin-tiny-patch4-window7-224": "Swin-T", "Inc-v3-ens3": "Inc-v3-ens3"},
        {"vit_base_patch16_224.augreg2_in21k_ft_in1k": "ViT-B", "jpeg(quality=50)+densenet121.tv_in1k": "jpeg+DN121"},
        {"resnet50.tv_in1k": "RN50 tv", "resnet50.a1_in1k": "RN50 a1"},
        {"src/net.py:build(weights=runs/best.pth)": "build best", "src/net.py:build(weights=last.pth)": "build last"},
        {"a/net.py:build": "a/net.py:build", "b/net.py:build": "b/net.py:build"},
    ],
)
def test_short_names_tell_models_apart(expected):
    assert short_names([StudyModel(name=name, role=name, specs=[], stand_in=False) for name in expected]) == expected


def test_a_stand_in_is_not_shortened_to_the_papers_name():
    stand_in = StudyModel(name="inception_v3.tv_in1k", role="Inc-v3", specs=[], stand_in=True)
    assert short_names([stand_in]) == {"inception_v3.tv_in1k": "IncV3 tv"}
