"""Data on its way through `run` and `evaluate_images`."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import interpolate
from torchvision.transforms import CenterCrop, Resize

import carom
import tiny
from carom.store.folder import RunFolder
from data.support import DarkOrLight, swapped_profile


def records(folder):
    return [(record.id, record.label, record.target) for record in RunFolder(folder).images()]


def test_a_runs_own_images_keep_its_labels_and_targets(labelled, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    ours = carom.run("FGSM", tiny.cnn(), {"other": tiny.other_cnn()}, data=labelled, out=first, targeted=True, limit=4)
    options = {"clean": first / "clean", "out": second, "targeted": True, "accuracy_check": False}
    again = carom.evaluate_images(first / "adversarial", {"other": tiny.other_cnn()}, **options)
    assert records(second) == records(first)
    assert again.data.labels == "data"
    assert again.victims["other"].clean_correct == ours.victims["other"].clean_correct < 4


def test_a_runs_own_images_stay_model_labelled(photos, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    carom.run("FGSM", {"labeller": tiny.cnn()}, data=photos, out=first, limit=4)
    again = carom.evaluate_images(first / "adversarial", tiny.other_cnn(), clean=first / "clean", out=second)
    assert records(second) == records(first)
    assert (again.data.labels, again.labeller) == ("model", "labeller")
    with pytest.raises(carom.CaromError, match="is a run folder"):
        carom.run("FGSM", DarkOrLight(), data=first, out=tmp_path / "third")


def with_torch(image):
    resized = interpolate(torch.tensor(np.array(image)).permute(2, 0, 1)[None].float(), (28, 28), mode="bilinear")
    return resized[0].permute(1, 2, 0).byte().numpy()


def evaluate_peer(root, prepare, **saving):
    """A peer moves every pixel of what `prepare` gives by 8 levels, and those of its last image by 12."""
    for name in ("clean", "theirs"):
        (root / name).mkdir()
    for number in range(3):
        image = Image.fromarray(np.random.default_rng(number).integers(40, 215, (40, 50, 3), np.uint8))
        image.save(root / f"clean/{number}.png", **saving)
        Image.fromarray(np.array(prepare(image)) + (12 if number == 2 else 8)).save(root / f"theirs/{number}.png")
    return carom.evaluate_images(root / "theirs", DarkOrLight(), clean=root / "clean", out=root / "out", eps=8 / 255)


@pytest.mark.parametrize(
    ("prepare", "saving", "named"),
    [
        (lambda image: image.resize((28, 28)), {}, "Pillow's bicubic"),
        (lambda image: CenterCrop(28)(Resize(32)(image)), {}, "centre crop of 0.875"),
        (with_torch, {}, "torch's bilinear"),
        (lambda image: image.resize((28, 28)), {"icc_profile": swapped_profile()}, "Pillow's bicubic"),
        (lambda image: image, {"icc_profile": swapped_profile()}, ""),
    ],
    ids=range(5),
)
def test_a_peers_preprocessing_is_no_breach_of_the_budget(tmp_path, prepare, saving, named):
    results = evaluate_peer(tmp_path, prepare, **saving)
    assert results.over_budget == ["2"]
    assert [round(record.distortion.linf * 255) for record in RunFolder(tmp_path / "out").images()] == [8, 8, 12]
    assert named in results.data.layout


def test_a_resizing_that_is_not_known_is_named(tmp_path):
    with pytest.raises(carom.CaromError, match=r"40×50.*28×28, and no usual resizing"):
        evaluate_peer(tmp_path, lambda image: image.crop((0, 0, 28, 28)))
    assert not (tmp_path / "out").exists()


def test_least_likely_targets(tmp_path):
    images = tiny.images(6)
    ranking = tiny.cnn()(images).argsort(1)
    labels = torch.cat([ranking[:5, -1], ranking[5:, 0]])  # the last one's label is its least likely class
    options = {"out": tmp_path, "target": "least-likely", "accuracy_check": False, "batch_size": 4}
    carom.run("FGSM", tiny.cnn(), data=(images, labels), **options)
    assert [target for *_, target in records(tmp_path)] == [*ranking[:5, 0].tolist(), int(ranking[5, 1])]


def test_arrays_with_labels_apart_and_twelve_bits(cli, tmp_path):
    np.save(tmp_path / "scans.npy", np.array([800, 4095], np.uint16).repeat(64).reshape(2, 8, 8))
    (tmp_path / "mine.txt").write_text("7\n0\n")
    command = ["run", "--attack", "FGSM", "--surrogate", f"{tiny.__file__}:cnn", "--no-accuracy-check"]
    command += ["--data", tmp_path / "scans.npy", "--labels", tmp_path / "mine.txt", "--out", tmp_path / "out"]
    assert "--pixel-max 4095" in cli(*command).error
    assert not cli(*command, "--pixel-max", 4095).failed
    assert records(tmp_path / "out") == [("000000", 7, None), ("000001", 0, None)]
    assert Image.open(tmp_path / "out/clean/000000.png").getpixel((0, 0)) == (50, 50, 50)


def test_a_folders_class_names_reach_the_run(tmp_path):
    for name, grey in (("dark", 40), ("light", 215)):
        (tmp_path / "data/val" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8), (grey,) * 3).save(tmp_path / "data/val" / name / "a.png")
    carom.run("FGSM", DarkOrLight(), data=tmp_path / "data", out=tmp_path / "out")
    assert records(tmp_path / "out") == [("val/dark/a", 0, None), ("val/light/a", 1, None)]
    assert RunFolder(tmp_path / "out").class_names() == ["dark", "light"]
