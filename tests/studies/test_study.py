from collections import Counter

import pytest

from carom import CaromError
from carom.runs import classifiers, sources
from carom.runs.run import evaluate, run
from carom.store.files import locked
from carom.studies.estimate import estimate
from carom.studies.schema import StudyFile
from carom.studies.study import Study, study
from runs.support import CNN, OTHER, THIRD, contents, snapshot, torchrun

GRID = {"attacks": ["MI", "mi-fgsm", "Noise"], "surrogates": [CNN, [CNN, OTHER]], "victims": [OTHER, THIRD], "steps": 2}


@pytest.fixture
def go(labelled, tmp_path):
    def start(out="out", limit=None, **changes):
        return study(StudyFile(**GRID | changes), data=labelled, out=tmp_path / out, limit=limit, accuracy_check=False)

    return start


@pytest.fixture
def work(monkeypatch):
    """Counts how often each model is loaded, and how many images each victim classifies."""
    counts, load, predict = Counter(), sources.load_model, classifiers.Classifier.predict

    def loading(spec):
        counts["load", spec] += 1
        return load(spec)

    def predicting(self, images, *arguments):
        counts["predict", self.name] += len(images)
        return predict(self, images, *arguments)

    monkeypatch.setattr(sources, "load_model", loading)
    monkeypatch.setattr(classifiers.Classifier, "predict", predicting)
    return counts


def test_a_cell_is_an_ordinary_run(go, labelled, tmp_path):
    folder = go(attacks=["Noise", "DI-MI"], steps=10, seeds=[0, 7])
    cell = next(cell for cell in folder.index().cells if (cell.attack, cell.seed) == ("DI-MI", 7))
    run("DI-MI", CNN, [OTHER, THIRD], data=labelled, out=tmp_path / "run", seed=7)
    assert contents(folder.run(cell).path) == contents(tmp_path / "run")
    assert evaluate(folder.run(cell).path, CNN).victims[CNN].white_box
    with locked(folder.path), pytest.raises(CaromError, match="in use"):
        evaluate(folder.run(cell).path, CNN)


def test_nothing_is_done_twice(go, work):
    folder = go(seeds=[0, 1])
    runs = list((folder.path / "cells").iterdir())
    assert (len(folder.results()), len(runs)) == (12, 8)
    assert (work["load", THIRD], work["predict", THIRD]) == (2, 1 + 12 * (8 + 1))  # one image is tried before crafting
    assert len({(path / "clean/00.png").stat().st_ino for path in runs}) == 1


def test_a_study_grows_into_what_it_would_have_been(go, work):
    first = go()
    before = {name: text for name, text in snapshot(first.path).items() if name.endswith("l")}
    work.clear()
    more = {"attacks": [*GRID["attacks"], "NI"], "seeds": [0, 1], "victims": [OTHER, THIRD, CNN]}
    grown = go(**more)
    assert work["predict", THIRD] == 1 + 12 * (12 - 4)
    assert before.items() <= snapshot(grown.path).items()
    assert contents(grown.path) == contents(go("at once", **more).path)


def test_a_shrunk_study_forgets_what_was_dropped(go):
    go()
    folder = go(attacks=["MI"], surrogates=[CNN], victims=[THIRD])
    ((cell, results),) = folder.results()
    assert (cell.attack, list(results.victims)) == ("MI", [THIRD])
    assert results.transfer_mean == results.victims[THIRD].success
    assert not any(OTHER in note for note in results.notes)


@pytest.mark.parametrize("change", [{"eps": "8/255"}, {"limit": 6}, {"attacks": ["PGD"]}])
def test_another_study_is_refused_untouched(go, change):
    path = go().path
    before = snapshot(path)
    with pytest.raises(CaromError, match="left untouched"):
        go(**change)
    assert snapshot(path) == before


def test_a_wrong_name_stops_it_before_any_work(go, tmp_path):
    with pytest.raises(CaromError, match="Did you mean"):
        go(victims=[OTHER, f"{CNN}n"])
    assert not (tmp_path / "out").exists()


def test_a_dry_run_counts_what_is_left_and_writes_nothing(go, labelled, tmp_path):
    def dry():
        return estimate(Study(StudyFile(**GRID), data=labelled, out=tmp_path / "out", accuracy_check=False))

    expected = dry()
    assert not (tmp_path / "out").exists()
    assert (expected.cells, expected.runs, expected.gradients) == (6, 4, 12 * 2 * (1 + 2))
    files = {path.stat().st_ino: path.stat().st_size for path in go().path.rglob("*.*") if path.is_file()}
    assert expected.disk == pytest.approx(sum(files.values()), rel=0.3)
    assert (dry().gradients, dry().seconds, dry().disk) == (0, 0, 0)


def test_two_workers_continue_what_one_began(cli, photos, tmp_path, one_thread):
    (tmp_path / "grid.toml").write_text(
        f"attacks = ['DI-MI', 'Noise']\nsurrogates = ['{CNN}', '{OTHER}']\nvictims = ['{THIRD}']\nsteps = 2"
    )

    def interrupt(stage, done, total):
        if done > 12:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        study(tmp_path / "grid.toml", data=photos, out=tmp_path / "two", batch_size=3, progress=interrupt)
    command = ["study", tmp_path / "grid.toml", "--data", photos, "--batch-size", 3, "--out"]
    torchrun(*command, tmp_path / "two")
    assert "Transfer" in cli(*command, tmp_path / "one").out
    assert contents(tmp_path / "two") == contents(tmp_path / "one")
