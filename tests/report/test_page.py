import base64
import csv
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

import tiny
from carom.errors import CaromError
from carom.report.findings import read_findings
from carom.report.page import write_report
from carom.runs.run import evaluate_images, run
from carom.store.folder import RunFolder
from carom.studies.folder import StudyFolder
from carom.studies.schema import StudyFile
from carom.studies.study import study

CNN, OTHER, THIRD = (f"{tiny.__file__}:{name}" for name in ("cnn", "other_cnn", "third_cnn"))
SCRIPT, FORMULA, SPECIAL, MATHS = "<script>document.title=1</script>", "=SUM(1)", "%_&", "_$x$ $\\bad$"
FILE = "&lt;b&gt; =SUM(1) %_& $x$" if os.name == "nt" else "<script> =SUM(1) %_& $x$"


def write_photos(folder, count, side=24, name="photo"):
    folder.mkdir()
    for index, image in enumerate((tiny.images(count, side, side) * 255).byte()):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(folder / f"{name} {index:04}.png")
    return folder


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def read_page(folder):
    return Page((folder / "report.html").read_text(encoding="utf-8"))


def read_csv(folder, name, **wanted):
    with (folder / "exports" / f"{name}.csv").open(encoding="utf-8-sig", newline="") as file:
        return [line for line in csv.DictReader(file) if wanted.items() <= line.items()]


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """A study with seeds, a sweep, baselines, printed figures and a stand-in, in which every name is awkward."""
    root = tmp_path_factory.mktemp("report")
    (root / "names.txt").write_text("\n".join(f"{SCRIPT} {index}" for index in range(10)))
    surrogate = f"{CNN}(names={root / 'names.txt'})"
    file = StudyFile(
        title=SCRIPT,
        attacks=[
            {"name": "Noise", "label": FORMULA},
            {"name": "DI(p={p})-MI", "label": MATHS + " {p}", "baseline": FORMULA, "sweep": {"p": [0.5, 1]}},
        ],
        surrogates=[SPECIAL],
        victims=[SPECIAL, SCRIPT, "Famous"],
        models={SPECIAL: surrogate, SCRIPT: OTHER, "Famous": "unused"},
        paper={SPECIAL: {FORMULA: [99.0, 10.0, 30.0]}},
        seeds=[0, 1, 2],
        steps=2,
        eps="32/255",
    )
    folder = study(
        file, data=write_photos(root / "photos", 24, name=FILE), out=root / "out", models={"Famous": THIRD}
    ).path
    write_report(folder, grad_cam=[surrogate])
    return folder


@pytest.fixture
def small_run(tmp_path):
    run("FGSM", CNN, [OTHER], data=write_photos(tmp_path / "photos", 2), out=tmp_path / "out")
    return tmp_path / "out"


def fooled(folder, attack):
    """(seeds, victims, images) for the two black-box victims, straight from the records."""
    runs = [StudyFolder(folder).run(cell) for cell in StudyFolder(folder).index().cells if cell.attack == attack]
    return np.array([[[r.fooled for r in one.predictions(spec)] for spec in (OTHER, THIRD)] for one in runs], float)


def test_rates_are_those_of_the_records(reported):
    by_seed = fooled(reported, f"{MATHS} 1").mean(2)
    (one,) = read_csv(reported, "success", attack=f"{MATHS} 1", victim=SCRIPT)
    (mean,) = read_csv(reported, "success", attack=f"{MATHS} 1", victim="Transfer mean")
    assert (float(one["success"]), float(one["deviation"])) == pytest.approx(
        (by_seed[:, 0].mean(), stats.tstd(by_seed[:, 0]))
    )
    assert float(mean["success"]) == pytest.approx(by_seed.mean())
    assert (float(mean["gradients"]), float(mean["linf_of_255"])) == pytest.approx((2, 32))
    assert {line["victim"] for line in read_csv(reported, "success", white_box="True")} == {SPECIAL}


def test_differences_are_paired_over_images(reported):
    ours, baseline = (fooled(reported, name).mean((0, 1)) for name in (f"{MATHS} 1", FORMULA))
    (line,) = read_csv(reported, "differences", attack=f"{MATHS} 1", victim="Transfer mean")
    expected = (np.mean(ours - baseline), *stats.ttest_rel(ours, baseline).confidence_interval())
    assert [float(line[key]) for key in ("difference", "low", "high")] == pytest.approx(expected)
    assert line["p"] == ""  # three seeds are too few
    assert "p = " not in read_page(reported).text


def test_a_shrunk_study_keeps_nothing_of_what_was_removed(tmp_path):
    photos = write_photos(tmp_path / "photos", 2)
    swept = {"name": "MI(mu={mu})", "sweep": {"mu": [0.5, 1]}, "baseline": "FGSM"}
    large = StudyFile(attacks=["FGSM", swept], surrogates=CNN, victims=[OTHER, THIRD], steps=1)
    folder = study(large, data=photos, out=tmp_path / "out")
    write_report(folder)
    exports = folder.path / "exports"
    assert {"differences.csv", "sweep-1.pdf", "gradients.png"} <= {file.name for file in exports.iterdir()}
    (exports / "my-notes.md").write_text("mine")

    study(StudyFile(attacks="FGSM", surrogates=CNN, victims=OTHER, steps=1), data=photos, out=folder.path)
    write_report(folder)
    kept = {file.stem for file in exports.iterdir()}
    assert kept - {"success-of-correct", "tuning"} == {"table", "success", "attacks", "models", "heat-map", "my-notes"}
    for file in exports.iterdir():
        assert b"third_cnn" not in file.read_bytes()
        assert b"mu=0.5" not in file.read_bytes()


def test_printed_figures_stand_beside_ours_and_a_stand_in_keeps_its_name(reported):
    lines = {line["victim"]: line for line in read_csv(reported, "paper")}
    assert {name: float(line["paper_success"]) for name, line in lines.items()} == pytest.approx(
        {SPECIAL: 0.99, SCRIPT: 0.1, THIRD: 0.3, "Transfer mean": 0.2}
    )
    assert (lines[THIRD]["paper_victim"], lines[THIRD]["stand_in"]) == ("Famous", "True")
    text = read_page(reported).text
    assert text.count("Famous") == text.count("in place of Famous") == 1
    assert "does not reproduce" in text


def test_names_stay_text_and_the_page_needs_no_other_file(reported):
    page = read_page(reported)
    assert "script" not in page.tags
    assert all(name in page.text for name in (f"label: {SCRIPT}", FORMULA, SPECIAL, MATHS, FILE, "model-labelled"))
    assert all(source.startswith("data:image/") for source in page.sources)
    plots = [base64.b64decode(source.partition(",")[2]) for source in page.sources if "svg+xml" in source]
    assert len(plots) == 2
    for plot in plots:
        words = set(ElementTree.fromstring(plot).itertext())
        assert FORMULA in words
        assert not any("{p}" in word for word in words)
        assert words & {MATHS + " p", MATHS + " 1"}
    assert read_csv(reported, "success", attack="'" + FORMULA)


def test_only_a_surrogate_among_the_victims_points_to_the_audit(reported, small_run):
    write_report(small_run)
    assert "carom audit" in read_page(reported).text
    assert "carom audit" not in read_page(small_run).text


def test_exports(reported):
    tables = ["success", "success-of-correct", "differences", "paper", "attacks", "models"]
    expected = {f"{name}.{suffix}" for name in tables for suffix in ("csv", "md", "tex")}
    expected |= {f"{name}.{suffix}" for name in ("heat-map", "gradients", "sweep-1") for suffix in ("png", "pdf")}
    # What tuning does depends on the CPU.
    assert {file.name for file in (reported / "exports").iterdir() if file.stem != "tuning"} == expected | {"table.tex"}
    assert Image.open(reported / "exports/heat-map.png").width > 1000
    assert (reported / "exports/sweep-1.pdf").read_bytes().startswith(b"%PDF")


MEASURE = """<script>onload = () => document.body.dataset.seen = [
    document.documentElement.scrollWidth <= innerWidth,
    [...document.querySelectorAll(".scroll")].every(table => table.scrollWidth <= table.clientWidth),
    [...document.images].filter(image => image.naturalWidth).length, document.scripts.length]</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_chromium_shows_every_picture_within_a_laptop_screen(reported, tmp_path):
    # The page forbids scripts, so that is lifted in a copy: for the one that measures, and any that got in.
    text = (reported / "report.html").read_text(encoding="utf-8")
    assert "default-src 'none';" in text
    copy = tmp_path / "page.html"
    copy.write_text(text.replace("'none';", "'none'; script-src 'unsafe-inline';") + MEASURE, encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --window-size=1280,800 --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", copy.as_uri()]
    shown = subprocess.run(command, capture_output=True, check=True, timeout=120, encoding="utf-8").stdout
    pictures = 2 + 6 * 7 + 2 * 5  # plots, the gallery, Grad-CAM
    assert re.search(r'data-seen="(.*?)"', shown)[1] == f"true,true,{pictures},1"


def test_a_thousand_images_fit_in_an_email(tmp_path):
    run("Noise", CNN, [OTHER], data=write_photos(tmp_path / "photos", 1000, 6), out=tmp_path / "out", batch_size=500)
    assert write_report(tmp_path / "out").stat().st_size < 1e6
    page = read_page(tmp_path / "out")
    labels = {image.label for image in RunFolder(tmp_path / "out").images()}
    assert len(page.sources) == 6 * 3
    assert len(set(re.findall(r"label: class (\d)", page.text))) == min(6, len(labels))


def test_no_factory_runs_unless_the_user_names_it(tmp_path):
    factory, witness = tmp_path / "theirs.py", tmp_path / "ran"
    factory.write_text(f"import tiny\n\ndef build():\n    open({str(witness)!r}, 'w').close()\n    return tiny.cnn()\n")
    run("FGSM", spec := f"{factory}:build", [spec], data=write_photos(tmp_path / "photos", 2), out=tmp_path / "out")
    witness.unlink()
    write_report(tmp_path / "out")
    assert not witness.exists()
    assert "no Grad-CAM maps" in read_page(tmp_path / "out").text
    write_report(tmp_path / "out", grad_cam=[spec])
    assert witness.exists()
    assert "Masked" in read_page(tmp_path / "out").text


def test_grad_cam_refuses_weights_that_changed(tmp_path):
    torch.save(tiny.cnn().state_dict(), weights := tmp_path / "weights.pt")
    run(
        "FGSM", spec := f"{CNN}(weights={weights})", [], data=write_photos(tmp_path / "photos", 1), out=tmp_path / "out"
    )
    torch.save(tiny.other_cnn().state_dict(), weights)
    with pytest.raises(CaromError, match="not those that were scored"):
        write_report(tmp_path / "out", grad_cam=[spec])
    write_report(tmp_path / "out")
    assert "No victim has scored" in read_page(tmp_path / "out").text


def test_an_id_cannot_put_an_outside_picture_on_the_page(small_run):
    for file in small_run.rglob("*.jsonl"):
        file.write_text(file.read_text().replace("photo 0000", "../../photos/photo 0000"))
    with pytest.raises(CaromError, match="leads outside"):
        write_report(small_run)


def test_links_are_not_written_through(small_run, tmp_path):
    (mine := tmp_path / "mine.txt").write_text("mine")
    (small_run / "report.html").symlink_to(mine)
    (small_run / "exports").symlink_to(tmp_path / "photos")
    with pytest.raises(CaromError, match="leads outside"):
        write_report(small_run)
    (small_run / "exports").unlink()
    write_report(small_run)
    assert mine.read_text() == "mine"


def test_a_folder_sent_without_its_images_still_has_tables(small_run):
    shutil.rmtree(small_run / "adversarial")
    write_report(small_run)
    assert "images are missing" in read_page(small_run).text
    expected = json.loads((small_run / "results.json").read_text())["victims"][OTHER]
    (line,) = read_csv(small_run, "success", victim=OTHER)
    assert [float(line[key]) for key in ("low", "high")] == pytest.approx(expected["success_interval"])


def test_an_unfinished_study_says_so(reported, tmp_path):
    folder = StudyFolder(shutil.copytree(reported, tmp_path / "copy"))
    folder.run(folder.index().cells[-1]).results_file.unlink()
    findings = read_findings(folder.path)
    assert "unfinished: 8 of 9" in findings.notes[0]
    assert [len(row.runs) for row in findings.rows] == [3, 3, 2]


def test_another_folder_is_refused(tmp_path):
    with pytest.raises(CaromError, match=r"no run\.json or study\.json"):
        write_report(tmp_path)


def test_another_tools_targeted_images_have_no_cost(small_run, tmp_path):
    from_tool = {"clean": small_run / "clean", "out": tmp_path / "theirs", "eps": 16 / 255, "target": 9}
    evaluate_images(small_run / "adversarial", [OTHER], **from_tool)
    write_report(tmp_path / "theirs")
    (line,) = read_csv(tmp_path / "theirs", "success", victim=OTHER)
    assert (line["gradients"], line["targeted"]) == ("", "True")
    assert "target: class" in read_page(tmp_path / "theirs").text
