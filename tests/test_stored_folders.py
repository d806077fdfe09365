"""Folders that released versions wrote still open. `stored/format-1` is a study made at commit 78520ed,
and `stored/format-2` a run.
"""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch import nn

import carom
import tiny
from carom.store.folder import RunFolder
from carom.studies.folder import StudyFolder
from carom.studies.schema import StudyFile
from runs.support import snapshot

STORED = Path(__file__).parent / "stored"


@pytest.fixture(autouse=True)
def stored_weights(monkeypatch):
    """`tiny.cnn` computes its statistics, so their last bits follow the CPU. These are the ones in the folders."""

    def cnn(seed=0):
        model = build(seed)
        if seed in (0, 1):
            model.load_state_dict(load_file(STORED / f"tiny-cnn-{seed}.safetensors"))
        return model

    build = tiny.cnn
    monkeypatch.setattr(tiny, "cnn", cnn)


@pytest.fixture
def stored(tmp_path):
    return StudyFolder(shutil.copytree(STORED / "format-1", tmp_path / "study"))


@pytest.fixture
def repeat(stored):
    """Repeat the command of a cell. Its clean images are the data."""

    def run(attack="MI", surrogate="tiny:cnn", victims=()):
        folder = stored.run(stored.index().cells[0])
        return carom.run(attack, surrogate, victims, data=data, out=folder.path)

    data = shutil.copytree(stored.run(stored.index().cells[0]).path / "clean", stored.path.parent / "photos")
    return run


def edited(network):
    """The same weights, behind a mistake."""
    network.register_forward_pre_hook(lambda module, inputs: 1 - inputs[0])
    return network


def test_every_field_is_read(stored):
    assert stored.index().model_dump(mode="json", exclude_unset=True) == json.loads(stored.index_file.read_text())
    assert [cell.attack for cell, _ in stored.results()] == ["MI", "fast"]
    for cell, results in stored.results():
        written = json.loads(stored.run(cell).results_file.read_text())
        assert results.model_dump(mode="json", exclude_unset=True) == written


def test_a_study_gets_its_report(stored, cli):
    assert not cli("report", stored.path).failed
    assert "Format 1" in (stored.path / "report.html").read_text(encoding="utf-8")


def test_a_run_takes_more_victims(stored):
    cell, before = stored.results()[1]
    wrapper = nn.Sequential(nn.Conv2d(3, 3, 1), tiny.cnn())
    new = {"stranger": "tiny:third_cnn", "itself": tiny.cnn(), "defended": "rp+tiny:cnn", "wrapped": wrapper}
    after = carom.evaluate(stored.run(cell).path, new)
    added = [after.victims.pop(name) for name in new]
    assert [(victim.n, victim.white_box, victim.grey_box) for victim in added] == [
        (2, False, False),
        (2, True, False),
        (2, False, True),
        (2, False, True),
    ]
    assert (after.attack, after.victims) == (before.attack, before.victims)
    assert after.transfer_mean == (before.transfer_mean + added[0].success) / 2


@pytest.mark.parametrize("finished", [True, False])
def test_repeating_its_command_brings_a_run_to_format_2(stored, repeat, finished):
    folder = stored.run(stored.index().cells[0])
    before = folder.results()
    if not finished:
        (folder.path / ".partial/images").mkdir(parents=True)
        folder.images_file.rename(folder.path / ".partial/images/0.jsonl")
        folder.results_file.unlink()
    untouched = snapshot(folder.path)
    with pytest.raises(carom.CaromError, match="first images come out differently"):
        repeat(surrogate=edited(tiny.cnn()))
    assert snapshot(folder.path) == untouched

    after = repeat(victims={"tiny:other_cnn": "tiny:other_cnn", "twin": tiny.cnn().half()})
    assert (folder.manifest().format, after.format) == (2, 2)
    assert after.victims["twin"].white_box
    assert (after.seconds, after.transfer_mean) == (before.seconds, before.transfer_mean)


def test_an_edited_victim_and_a_changed_method_are_refused(stored, repeat):
    with pytest.raises(carom.CaromError, match=r"the method has changed.*carom evaluate"):
        repeat("MI(mu=0.5)")
    with pytest.raises(carom.CaromError, match="tiny:other_cnn with other predictions"):
        repeat(victims={"tiny:other_cnn": edited(tiny.other_cnn())})


def test_a_study_is_extended(stored, repeat):
    grid = {"attacks": ["MI", "NI"], "surrogates": "tiny:cnn", "victims": ["tiny:other_cnn", "tiny:cnn"]}
    before = stored.results()[0][1]
    carom.study(StudyFile(**grid), data=stored.path.parent / "photos", out=stored.path)
    (_, old), (_, new) = stored.results()
    assert old.victims["tiny:other_cnn"] == before.victims["tiny:other_cnn"]
    assert old.victims["tiny:cnn"].white_box
    assert new.attack.name == "NI"


def test_format_2_opens_whole_and_still_knows_its_models(tmp_path):
    folder = RunFolder(shutil.copytree(STORED / "format-2", tmp_path / "run"))
    before = folder.results()
    assert before.model_dump(mode="json", exclude_unset=True) == json.loads(folder.results_file.read_text())
    assert carom.evaluate(folder.path, list(before.victims)) == before
    with pytest.raises(carom.CaromError, match="other preprocessing or code"):
        carom.evaluate(folder.path, {"tiny:other_cnn": edited(tiny.other_cnn())})
    assert carom.evaluate(folder.path, {"twin": tiny.cnn().half()}).victims["twin"].white_box
