"""Ordinary moves that must not end in a wrong figure."""

import json
import shutil

import pytest
import torch

import carom
import tiny
from carom.data.dataset import open_data
from carom.runs.sources import normalised
from carom.studies.file import read_study

CNN, OTHER = f"{tiny.__file__}:cnn", f"{tiny.__file__}:other_cnn"


def test_mean_and_std_leave_torchvision_models_alone():
    (specs,) = normalised([["torchvision:resnet50", CNN]], mean=(0.5,))
    assert list(specs.values()) == ["torchvision:resnet50", f"{CNN}(mean=[0.5])"]


@pytest.mark.parametrize(("eps", "message"), [(4 / 255, "different eps"), (16 / 255, "images are gone")])
def test_a_run_without_its_images_is_not_taken_for_a_new_one(photos, tmp_path, eps, message):
    carom.run("FGSM", CNN, data=photos, out=tmp_path / "run")
    for name in ("clean", "adversarial"):
        shutil.rmtree(tmp_path / "run" / name)
    with pytest.raises(carom.CaromError, match=message):
        carom.run(carom.attack("FGSM", eps=eps), CNN, data=photos, out=tmp_path / "run")


def test_class_names_must_fit(photos, tmp_path):
    with pytest.raises(carom.CaromError, match="10 classes, but 2 class names"):
        carom.run("FGSM", f"{CNN}(names=[cat,dog])", data=photos, out=tmp_path / "run")
    members = [carom.Model(tiny.cnn(classes=2), class_names=names) for names in (["cat", "dog"], ["dog", "cat"])]
    with pytest.raises(carom.CaromError, match="different orders"):
        carom.Ensemble(members)


def test_a_study_inside_its_data_is_not_data(photos):
    (photos / "out/cells").mkdir(parents=True)
    (photos / "out/study.json").touch()
    shutil.copy(photos / "00.png", photos / "out/heat-map.png")
    assert len(open_data(photos)) == 12


def test_an_l2_budget_has_no_default(cli, photos, tmp_path):
    assert "own eps" in cli("run", "--norm", "l2", "--surrogate", CNN, "--data", photos, "--out", tmp_path / "r").error


def test_an_own_victim_that_does_not_fit_stops_the_run_before_crafting(cli, photos, tmp_path):
    torch.save(tiny.cnn(classes=5).state_dict(), tmp_path / "five.pth")
    victim = f"{OTHER}(weights={tmp_path / 'five.pth'})"
    outcome = cli("run", "--surrogate", CNN, "--victim", victim, "--data", photos, "--out", tmp_path / "run")
    assert "does not fit" in outcome.error
    assert not (tmp_path / "run").exists()


def test_a_limit_pairs_equal_names_in_class_folders(photos, tmp_path):
    for number in range(6):
        (folder := tmp_path / "data" / str(number // 3)).mkdir(parents=True, exist_ok=True)
        shutil.copy(photos / f"0{number}.png", folder / f"{number % 3}.png")
    data = tmp_path / "data"
    results = carom.evaluate_images(data, CNN, clean=data, limit=3, out=tmp_path / "run", accuracy_check=False)
    assert (results.n, results.distortion.linf) == (3, 0)


def test_a_run_resumes_in_its_own_precision(photos, tmp_path):
    carom.run("FGSM", CNN, data=photos, out=tmp_path / "run", precision="fp16")
    carom.run("FGSM", CNN, data=photos, out=tmp_path / "run")
    assert json.loads((tmp_path / "run/results.json").read_bytes())["precision"] == "fp16"


def test_other_csvs_are_told_apart(photos):
    (photos / "classes.csv").write_text("id,label\n100,cat\n101,dog\n")
    assert not open_data(photos).labelled
    (photos / "train.csv").write_text("image_name,target\n00,1\n01,0\n")
    assert [(sample.label, sample.target) for sample in open_data(photos).samples] == [(1, None), (0, None)]


def test_a_study_file_from_powershell_with_an_oblong_size(tmp_path):
    text = 'attacks = "MI"\r\nsurrogates = "a"\r\nvictims = "b"\r\nsize = "24x32"\r\n'
    (tmp_path / "study.toml").write_bytes(text.encode("utf-16"))
    assert read_study(tmp_path / "study.toml").size == (24, 32)
