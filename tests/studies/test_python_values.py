"""Studies from dicts, with parts and modules, and folders that an earlier rule of equal cost began."""

import json
import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import carom
import tiny
from carom.report.findings import read_findings
from carom.report.setup import facts
from runs.support import CNN, OTHER, THIRD, snapshot

EXAMPLE = Path(__file__).parents[2] / "examples/paper.py"


@pytest.fixture
def go(labelled, tmp_path):
    def start(out="out", **changes):
        grid = {"attacks": "MI", "surrogates": CNN, "victims": OTHER, "steps": 2} | changes
        return carom.study(grid, data=labelled, out=tmp_path / out, limit=4, accuracy_check=False)

    return start


def dimming(factor):
    @dataclass(frozen=True)
    class Dim(carom.View):
        def __call__(self, x, copies):
            return x * factor

    return Dim()


def test_parts_attacks_and_modules_are_their_names(go, labelled, tmp_path):
    attacks = [
        "DI-NI",
        {"label": "list", "attack": [carom.parts.DI(), "NI"]},
        {"label": "built", "name": carom.attack("DI-NI")},
        carom.attack("PGD", eps=4 / 255, steps=3),
        [dimming(0.5), carom.parts.MI()],
    ]
    surrogate = tiny.cnn().train()
    folder = go(
        attacks=attacks,
        eps="8/255",
        surrogates=[surrogate],
        models={"other": tiny.other_cnn()},
        victims=("other", "jpeg+other", OTHER, surrogate),
    )
    assert surrogate.training
    assert len({cell.folder for cell in folder.index().cells[:3]}) == 1
    frame = folder.to_frame().set_index(["attack", "victim"]).sort_index()
    assert frame.loc["PGD", ["eps", "steps"]].to_numpy().tolist() == [[4 / 255, 3]] * 4
    assert frame.loc[("built", "other"), "rms"] == go("named", attacks="DI-NI", eps="8/255").to_frame().rms[0]
    (white_box,) = frame.loc["Dim-MI"].query("white_box").index
    assert white_box == folder.index().surrogates[0].name
    alone = carom.run([dimming(0.5), "MI"], CNN, OTHER, data=labelled, out=tmp_path / "run", limit=4)
    assert alone.attack.recipe == folder.results()[-1][1].attack.recipe


def edited(model):
    model.register_forward_pre_hook(lambda _, inputs: 1 - inputs[0])
    return model


@pytest.mark.parametrize("edit", ["part", "surrogate", "victim"])
def test_an_edit_never_meets_the_old_results(go, edit):
    def start(edit=None, more=()):
        return go(
            attacks=[dimming(0.9 if edit == "part" else 0.5), *more],
            surrogates={"first": THIRD, "mine": edited(tiny.cnn()) if edit == "surrogate" else tiny.cnn()},
            victims={"theirs": edited(tiny.other_cnn()) if edit == "victim" else tiny.other_cnn()},
        )

    before = snapshot(start().path)
    with pytest.raises(carom.CaromError, match="left untouched"):
        start(edit, more=["NI"])
    assert snapshot(start().path) == before


def test_a_folder_of_format_1_goes_on_with_its_rule_of_equal_cost(go):
    def steps(folder):
        return [round(results.attack.alpha * 255, 3) for _, results in folder.results()]

    old = go(gradients=20, steps=None, keep_step=False)
    index = json.loads(old.index_file.read_text()) | {"format": 1}
    for table in (index, *index["cells"]):
        table.pop("keep_step")
        table.pop("gradients", None)
    old.index_file.write_text(json.dumps(index))

    for _ in range(2):
        extended = go(attacks=["MI", "NI"], gradients=20, steps=None)
        assert steps(extended) == [0.8, 0.8]
    assert "ε ÷ steps" in facts(read_findings(extended))["Equal cost"]
    fresh = go("fresh", gradients=20, steps=None)
    assert steps(fresh) == [1.6]
    assert "keeps its own step size" in facts(read_findings(fresh))["Equal cost"]


def test_the_example_ends_with_a_frame_a_figure_and_a_table(photos, tmp_path, monkeypatch):
    pytest.importorskip("torchattacks", reason="`make test` installs this peer")
    assert len(EXAMPLE.read_text().splitlines()) < 40
    out = tmp_path / "paper"
    monkeypatch.setattr("sys.argv", ["paper.py", str(photos), str(out), CNN, OTHER, THIRD])
    with torch.random.fork_rng(devices=[]):
        frame = runpy.run_path(str(EXAMPLE), run_name="__main__")["frame"]
    assert frame.groupby("attack").seed.nunique().tolist() == [3] * 4
    assert len(frame) == 24
    assert set(frame.gradients) == {20}
    assert (out / "figure.pdf").read_bytes().startswith(b"%PDF")
    assert all(name in (out / "table.tex").read_text(encoding="utf-8") for name in ("Tint (ours)", "torchattacks"))
