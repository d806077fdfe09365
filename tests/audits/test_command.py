"""`carom audit`, its exit status, and its report."""

import csv
import html
import json
import re
import shutil

import pytest

import carom
from audits.support import examples, linear, radii, save_examples, sibling, spec, survivors
from carom.cli import main


def status(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["audit", *map(str, arguments)])
    return stop.value.code


def test_the_status_is_3_only_below_the_required_accuracy(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("carom.report.page.write_report", lambda folder: folder)
    common = ["--data", save_examples(tmp_path / "set.npz"), "--out", tmp_path / "out", "--attack", "FGSM"]
    strong, weak = (survivors(model, *examples(), [4 / 255])[0] for model in (linear(), sibling()))
    assert weak < strong

    one = [*common, "--model", spec("linear"), "--eps", "4/255", "2/255"]
    assert status(*one, "--require", f"{strong}/40") == 0
    assert f"{strong} of 40" in capsys.readouterr().out
    assert status(*one, "--require", f"{100 * strong / 40 + 0.1}%") == 3
    assert "Failed" in capsys.readouterr().out
    stored = json.loads((tmp_path / "out/results.json").read_text())
    assert (stored["robust_accuracy"], stored["passed"], stored["eps"]) == (strong / 40, False, [2 / 255, 4 / 255])

    # However the values are written, it is the same audit.
    for both in (
        ["--model", spec("linear"), spec("sibling"), "--eps=2/255", "4/255"],
        ["--eps", "2/255", "--model", spec("linear"), "--eps", "4/255", "--model", spec("sibling")],
        ["--model", spec("sibling"), spec("linear"), "--eps", "2/255,4/255"],
    ):
        assert status(*both, *common, "--require", strong / 40) == 3
        assert "sibling is below" in capsys.readouterr().out
    assert status(*both, *common, "--require", weak / 40) == 0

    assert status(*one, "--require", "60").startswith("error:")
    assert status(*one, "--seed", "1", "2") == 2


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    model = carom.Model(linear(), class_names=["<b>cat</b>", "=dog"])
    out = tmp_path_factory.mktemp("audit")
    return carom.audit({"<script>": model}, data=examples(), out=out, eps=[2 / 255, 8 / 255], require=0.9)


def test_the_report_opens_with_the_figures_and_shows_the_most_fragile_images(results, cli):
    assert not cli("report", results.path).failed
    page = (results.path / "report.html").read_text()
    images, labels = examples()
    (robust,) = survivors(linear(), images, labels, [8 / 255])
    clean, attacked, trust = map(html.unescape, re.findall(r"<p>(.*?)</p>", page)[:3])
    assert "right on 90.0% of 40 images" in clean
    assert f"8/255 of its range, it stays right on {100 * robust / 40:.1f}% (95% interval" in attacked
    assert "upper bound" in trust
    assert "Failed: the model is below the required robust accuracy of 90%" in page

    distances = radii(linear(), images, labels)
    nearest = [index for index in distances.argsort().tolist() if distances[index] > 0]
    assert list(map(int, re.findall(r"<h3>(\d+) ", page))) == nearest[:6]
    with (results.path / "exports/stages.csv").open(encoding="utf-8-sig") as file:
        stages = {row["stage"]: int(row["images"]) for row in csv.DictReader(file)}
    assert stages == {"Wrong when clean": 4, "margin": 36 - robust, "Still standing": robust}

    for text in (page, results._repr_html_()):
        assert "<script>" not in text and "<b>cat" not in text
        assert "&lt;script&gt;" in text
    assert "'=dog" in (results.path / "exports/classes.csv").read_text(encoding="utf-8")


def test_a_folder_without_its_images_still_makes_a_report(results, tmp_path):
    shutil.copytree(results.path, tmp_path / "sent", ignore=shutil.ignore_patterns("clean", "adversarial"))
    assert "The images are missing" in carom.write_report(tmp_path / "sent").read_text()


def test_a_table_and_a_curve_for_a_paper(results):
    counts = survivors(linear(), *examples(), [0, 2 / 255, 8 / 255])
    rates = [100 * count / 40 for count in counts]
    row = " & ".join(["Ours", *(f"{rate:.1f}" for rate in rates)])
    assert row in carom.to_latex(results, names={"<script>": "Ours"})
    assert list(carom.plot(results).axes[0].lines[0].get_ydata()) == pytest.approx(rates)
