import json
import os
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import carom
import tiny
from carom import CaromError
from carom.runs.run import evaluate, evaluate_images, run
from carom.store.folder import RunFolder
from runs.support import CNN, OTHER, THIRD, contents, odd, pixels, snapshot

IDS = [f"{number:02}" for number in range(12)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def saved(out, kind):
    return torch.tensor(np.stack([pixels(out / kind / f"{name}.png") for name in IDS])).permute(0, 3, 1, 2)


def predicted(model, out, kind):
    return model(saved(out, kind) / 255).argmax(1)


def test_results_are_those_of_the_saved_pixels(labelled, out):
    results = run("MI", CNN, [CNN, OTHER, THIRD], data=labelled, out=out)
    assert (saved(out, "adversarial") - saved(out, "clean")).abs().max() == 16
    labels = predicted(tiny.cnn(), out, "clean")
    stored = json.loads((out / "results.json").read_text())
    assert stored["format"] == 2
    for name, model in [(CNN, tiny.cnn()), (OTHER, tiny.other_cnn()), (THIRD, tiny.third_cnn())]:
        before, after = predicted(model, out, "clean"), predicted(model, out, "adversarial")
        correct, fooled = before == labels, after != labels
        counts = [stored["victims"][name][key] for key in ("n", "fooled", "clean_correct", "fooled_of_correct")]
        assert counts == [12, fooled.sum(), correct.sum(), (fooled & correct).sum()]
        records = [(record.clean, record.adversarial) for record in RunFolder(out).predictions(name)]
        assert records == list(zip(before.tolist(), after.tolist(), strict=True))
    assert results.victims[CNN].fooled >= 10
    assert results.transfer_mean == pytest.approx((results.victims[OTHER].success + results.victims[THIRD].success) / 2)
    assert (results.gradients, results.data.labels) == (10, "data")
    assert not (out / ".partial").exists()


def test_a_run_saves_what_the_attack_returns(photos, out):
    attack, model, images = carom.attack("DI-MI", steps=3), tiny.cnn(), tiny.images(12)
    results = run(attack, model, data=photos, out=out, seed=5, batch_size=12, precision="full")
    expected = attack(model, images, model(images).argmax(1), seed=5, precision="full")
    assert torch.equal(saved(out, "adversarial"), (expected * 255).round().long())
    assert "model-labelled" in results.notes[0]


@pytest.mark.parametrize(("eps", "norm"), [(0, "linf"), (0.031, "linf"), (0.4, "l2")])
def test_files_keep_the_budget(photos, out, eps, norm):
    results = run(carom.attack("MI", eps=eps, norm=norm, steps=3), CNN, data=photos, out=out)
    change = (saved(out, "adversarial") - saved(out, "clean")).flatten(1).double()
    largest = change.norm(2 if norm == "l2" else torch.inf, dim=1).max() / 255
    assert 0.8 * eps <= largest <= eps + 1e-9
    assert getattr(results.distortion, norm) == pytest.approx(largest)
    assert not results.over_budget


def test_an_ensembles_weights_reach_the_attack(photos, out):
    run("FGSM", [CNN, OTHER], data=photos, out=out, weights=[3, 1])
    run("FGSM", [CNN, OTHER], data=photos, out=out.with_name("equal"))
    assert not torch.equal(saved(out, "adversarial"), saved(out.with_name("equal"), "adversarial"))


@pytest.mark.parametrize("target", [None, "random", "least-likely", 4])
def test_targeted_success_means_hitting_the_target(labelled, out, target):
    results = run(carom.attack("I-FGSM", eps=0.2), CNN, CNN, data=labelled, out=out, targeted=True, target=target)
    images, records = list(RunFolder(out).images()), RunFolder(out).predictions(CNN)
    assert all(image.target != image.label for image in images)
    if target is None:
        assert all(image.target == (image.label + 3) % 10 for image in images)
    if target == "least-likely":
        assert [image.target for image in images] == tiny.cnn()(tiny.images(12)).argmin(1).tolist()
    if target == 4:
        assert len(results.skipped) == (tiny.cnn()(tiny.images(12)).argmax(1) == 4).sum()
    hits = sum(record.adversarial == image.target for image, record in zip(images, records, strict=True))
    assert results.victims[CNN].fooled == hits > len(images) / 2


def test_broken_images_are_named_and_sizes_may_differ(photos, out):
    (photos / "05.png").write_bytes(b"<html>")
    Image.new("RGB", (40, 24), "teal").save(photos / "wide.jpg")
    results = run("Admix-FGSM", CNN, OTHER, data=photos, out=out)
    assert (list(results.skipped), results.n, results.victims[OTHER].n) == (["05"], 12, 12)
    assert any("05.png" in note for note in results.notes)
    assert pixels(out / "adversarial/wide.png").shape == (24, 40, 3)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse file names that are not Unicode")
def test_names_in_any_script_or_encoding_and_a_run_inside_its_data(photos):
    (photos / "00.png").rename(photos / "猫 =SUM(1).png")
    (photos / "01.png").rename(photos / os.fsdecode(b"caf\xe9.png"))
    (photos / os.fsdecode(b"\xff.png")).write_bytes(b"")
    Image.new("RGB", (5000, 8)).save(photos / "panorama.png")
    for victim in (OTHER, THIRD):
        results = run("FGSM", CNN, victim, data=photos, out=photos / "run", target="random")
    assert (results.n, len(results.skipped), len(results.victims)) == (12, 2, 2)
    assert "--size" in results.skipped["panorama"]
    assert (photos / "run/adversarial/猫 =SUM(1).png").exists()


def test_small_images_go_in_large_batches(out):
    assert run("Noise", CNN, data=list(tiny.images(160, 8, 8)), out=out).unit == 20


def test_class_folders_name_the_classes(photos, out):
    for number, path in enumerate(sorted(photos.iterdir())):
        (folder := photos / ("cat", "dog")[number % 2]).mkdir(exist_ok=True)
        path.rename(folder / path.name)
    run("FGSM", tiny.cnn(classes=2), data=photos, out=out, accuracy_check=False)
    assert RunFolder(out).class_names() == ["cat", "dog"]
    assert (out / "adversarial/dog/01.png").exists()


def test_images_without_a_gradient_are_flagged(photos, out):
    Image.new("RGB", (32, 32)).save(photos / "black.png")
    results = run("MI", odd("blind_in_the_dark"), data=photos, out=out)
    assert results.flagged == ["black"]
    assert any("says nothing about robustness" in note for note in results.notes)


@pytest.mark.parametrize(("victim", "message"), [("five_classes", "10 classes"), ("not_a_number", "NaN")])
def test_a_victim_that_cannot_be_scored_is_an_error_that_loses_nothing(photos, out, victim, message):
    with pytest.raises(CaromError, match=message):
        run("FGSM", CNN, [OTHER, odd(victim)], data=photos, out=out)
    run("FGSM", CNN, data=photos, out=out)
    with pytest.raises(CaromError, match=message):
        evaluate(out, [OTHER, odd(victim)])
    assert list(evaluate(out, THIRD).victims) == [OTHER, THIRD]


@pytest.mark.parametrize(
    ("names", "refused"),
    [
        (["Tabby-Cat", "Dogs", "creme brulee"], False),
        (["LABEL_0", "LABEL_1", "LABEL_2"], False),
        (["Dogs", "Tabby-Cat", "creme brulee"], True),
        (["cat", "Creme Brulee", "hound"], True),
    ],
)
def test_a_victim_with_reordered_classes_is_refused_before_crafting(photos, out, names, refused):
    surrogate = carom.Model(tiny.cnn(classes=3), class_names=["tabby, tabby cat", "dog", "crème_brûlée"])
    victim = carom.Model(tiny.cnn(1, classes=3), class_names=names)
    with pytest.raises(CaromError, match="another order") if refused else nullcontext():
        run("FGSM", surrogate, victim, data=photos, out=out)
    assert out.exists() != refused


def test_a_background_class_is_named(photos, out):
    with pytest.raises(CaromError, match=r"background class, give it as .*carom\.Model"):
        run("FGSM", tiny.cnn(classes=1000), tiny.cnn(classes=1001), data=photos, out=out)


class Coin(nn.Module):
    """Each call says class 0 or class 1 for all its images."""

    def forward(self, images):
        return torch.eye(2)[torch.randint(2, ())].expand(len(images), 2) + images.mean((1, 2, 3))[:, None]


def test_a_random_victim_gets_fresh_and_repeatable_draws(out):
    def draws(name, **options):
        data = [(tiny.images(1, 8, 8)[0], 0)] * 100
        options |= {"data": data, "out": out / name, "accuracy_check": False}
        results = run("Noise", tiny.cnn(classes=2), {"coin": Coin()}, **options)
        assert results.victims["coin"].random
        assert any("coin is random" in note for note in results.notes)
        return [record.clean for record in RunFolder(out / name).predictions("coin")]

    first = draws("first")
    assert 35 < sum(first) < 65
    assert draws("again", batch_size=50) == first != draws("other", seed=1)


class Watcher(nn.Module):
    """Abstains on everything, calls .view(), and notes how it was run."""

    seen = set()  # noqa: RUF012  (an attribute of the instance would be put back after each call)

    def forward(self, images):
        fast = torch.is_autocast_enabled("cpu"), torch.backends.mkldnn.conv.fp32_precision
        self.seen.add((images.dtype, self.training, *fast))
        return images.view(len(images), -1)[:, :10] - torch.inf


def test_victims_run_in_full_precision_and_are_not_changed(photos, out, request):
    watcher, kernel = Watcher(), torch.backends.mkldnn.conv
    request.addfinalizer(partial(setattr, kernel, "fp32_precision", kernel.fp32_precision))
    kernel.fp32_precision = "bf16"
    with torch.autocast("cpu"):
        victim = run("FGSM", CNN, {"watcher": watcher}, data=photos, out=out).victims["watcher"]
    assert watcher.seen == {(torch.float32, False, False, "ieee")}
    assert watcher.training
    assert kernel.fp32_precision == "bf16"
    assert (victim.abstained, victim.clean_correct, victim.success_of_correct) == (12, 0, None)


def test_wrong_labels_stop_the_run_before_it_writes(out):
    images = tiny.images(24)
    data = TensorDataset(images, (tiny.cnn()(images).argmax(1) + 5) % 10)
    with pytest.raises(CaromError, match="no-accuracy-check"):
        run("FGSM", CNN, data=data, out=out)
    assert not out.exists()
    results = run("FGSM", CNN, CNN, data=data, out=out, accuracy_check=False)
    assert (results.n, results.victims[CNN].clean_correct) == (24, 0)
    assert any("may be chance" in note for note in results.notes)


def test_admix_partners_do_not_depend_on_the_batch(photos, tmp_path):
    for batch_size in (1, 12):
        options = {"data": photos, "out": tmp_path / str(batch_size), "batch_size": batch_size, "precision": "full"}
        run(carom.attack("Admix-MI", steps=2), tiny.cnn().double(), **options)
    assert torch.equal(saved(tmp_path / "1", "adversarial"), saved(tmp_path / "12", "adversarial"))


def test_evaluate_equals_naming_the_victim_at_first(photos, out):
    run("FGSM", CNN, [OTHER, THIRD], data=photos, out=out.with_name("at once"))
    run("FGSM", CNN, OTHER, data=photos, out=out)
    evaluate(out, [OTHER, THIRD])
    assert contents(out) == contents(out.with_name("at once"))


def test_evaluate_refuses_changed_images_and_changed_weights(photos, out):
    run("FGSM", CNN, {"mine": OTHER}, data=photos, out=out)
    before = snapshot(out)
    with pytest.raises(CaromError, match="other weights"):
        evaluate(out, {"mine": THIRD})
    assert snapshot(out) == before
    (out / "adversarial/03.png").write_bytes(before["clean/03.png"])
    with pytest.raises(CaromError, match=r"03\.png is missing, or was changed"):
        evaluate(out, THIRD)


def test_another_tools_images_are_scored_and_breaches_named(labelled, out, tmp_path):
    ours = run(carom.attack("MI", eps=8 / 255), CNN, [CNN, OTHER], data=labelled, out=out)
    theirs, options = out / "adversarial", {"clean": labelled, "eps": 8 / 255, "surrogates": CNN}
    assert evaluate_images(theirs, [CNN, OTHER], out=tmp_path / "same", **options).victims == ours.victims

    breach = pixels(labelled / "07.png")
    breach[0, 0, 0] += 9 if breach[0, 0, 0] < 128 else -9
    Image.fromarray(breach.astype(np.uint8)).save(theirs / "07.png")
    (theirs / "02.png").unlink()
    results = evaluate_images(theirs, OTHER, out=tmp_path / "edited", **options)
    assert (results.over_budget, list(results.skipped), results.n) == (["07"], ["02"], 11)

    (theirs / "01.png").rename(theirs / "stray.png")
    with pytest.raises(CaromError, match="stray"):
        evaluate_images(theirs, OTHER, out=tmp_path / "stray", **options)


def test_results_name_the_precision_that_was_used(photos, out):
    overflows = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 10))
    nn.init.constant_(overflows[1].bias, 1e6)
    assert run("FGSM", overflows, data=photos, out=out, precision="fp16").precision == "full"
    assert run("FGSM", overflows, data=photos, out=out, precision="fp16").n == 12
