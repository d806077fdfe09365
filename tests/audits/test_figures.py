"""An audit's figures are those of the closed form, and its verdicts those of the user's module."""

import math
from collections import Counter
from statistics import NormalDist

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torch import nn

import carom
from audits.support import SHAPE, Before, curve, examples, linear, only, radii, rounded, sibling, survivors
from carom import CaromError
from carom.audits.folder import AuditFolder
from carom.data.images import read_image
from carom.report.audit_summary import summarise

BUDGETS = [2 / 255, 4 / 255, 8 / 255]


def records(results):
    return list(AuditFolder(results.path).model(only(results).name).images())


@pytest.mark.parametrize(
    ("classes", "norm", "budgets", "eight_bit"),
    [
        (3, "linf", BUDGETS, [True] * 3),
        (2, "linf", [0.9 / 255, 2 / 255, 0.0195], [False, True, False]),
        (3, "l2", [0.02, 0.1, 0.2], [False] * 3),
    ],
)
def test_a_linear_model_gets_its_closed_form(tmp_path, classes, norm, budgets, eight_bit):
    model = linear(classes=classes)
    images, labels = examples(100, classes)
    results = carom.audit(model, data=(images, labels), out=tmp_path, eps=budgets[::-1], norm=norm)
    result = only(results)
    expected = survivors(model, images, labels, budgets, norm)
    assert 90 > expected[0] > expected[1] > expected[2] > 0
    assert curve(result) == expected
    assert (result.clean_accuracy, results.robust_accuracy) == (0.9, expected[2] / 100)
    assert result.robust_interval == pytest.approx(stats.binomtest(expected[2], 100).proportion_ci(method="wilson"))
    assert [point.attacked for point in result.curve] == [90, *expected[:2]]
    assert [point.as_floats == 0 for point in result.curve] == eight_bit
    assert any("as floats" in note for note in results.notes) != all(eight_bit)
    assert result.stages == {"margin": 90 - expected[2]}
    assert not result.masking.found

    # The saved files alone give the figure, and keep the budget.
    folder = AuditFolder(tmp_path).model(result.name)
    pushes = Counter()
    for record, image, radius in zip(folder.images(), images, radii(model, images, labels, norm), strict=True):
        path = folder.files(record)[1]
        worst = read_image(path) / 255 if path.suffix == ".png" else torch.from_numpy(np.load(path))
        prediction = int(model(worst[None]).argmax())
        assert (prediction == record.label) == (radius > budgets[2])
        needed = next((eps for eps in [0, *budgets] if eps > radius), budgets[2])
        assert (worst - image).flatten().norm(math.inf if norm == "linf" else 2) <= needed + 1e-6
        if 0 < radius < budgets[2]:
            pushes[record.label, prediction] += 1
    assert {(push.label, push.prediction): push.images for push in result.pushes} == pushes
    for each in result.by_class:
        members = labels == each.label
        assert (each.n, each.robust) == (
            members.sum(),
            survivors(model, images[members], labels[members], budgets, norm),
        )


@pytest.mark.parametrize("form", ["tensors", "npz", "16-bit files"])
def test_data_between_grey_levels_is_not_rounded(tmp_path, form):
    """Every image is 0.3 of a level from the boundary. Rounded, it would be on the wrong side."""
    layer = nn.Linear(48, 2)
    layer.weight.data = torch.stack([torch.ones(48), -torch.ones(48)])
    layer.bias.data = torch.tensor([-48, 48]) * 100.1 / 255
    images = torch.full((4, *SHAPE), 100.4 / 255)
    data = (images, torch.zeros(4, dtype=torch.long))
    if form == "npz":
        data = tmp_path / "set.npz"
        np.savez(data, images=images.numpy(), labels=[0] * 4)
    if form == "16-bit files":
        data = tmp_path / "data"
        (data / "0").mkdir(parents=True)
        for number in range(4):
            Image.fromarray(np.full((4, 4), round(100.4 * 257), np.uint16)).save(data / f"0/{number}.png")
    model = nn.Sequential(nn.Flatten(), layer)
    options = {"data": data, "eps": ["0.2/255", 1 / 255], "attack": "FGSM", "accuracy_check": False}
    results = carom.audit(model, out=tmp_path / "out", **options)
    assert (only(results).clean_correct, curve(only(results))) == (4, [4, 0])
    assert any("without rounding" in note for note in results.notes)

    if form == "tensors":
        resized = carom.audit(carom.Model(model, size=4), out=tmp_path / "resized", size=8, **options)
        assert (only(resized).clean_correct, only(resized).rounded) == (0, 4)
        assert "were rounded to 8" in resized.notes[0]


def test_masking_is_named_and_does_not_raise_the_figure(tmp_path):
    images, labels = examples(12)
    options = {"data": (images, labels), "eps": 4 / 255}
    results = carom.audit(rounded(), out=tmp_path / "audit", **options)
    result = only(results)
    assert curve(result) == survivors(linear(), images, labels, [4 / 255])
    assert result.masking.found
    assert result.masking.signs["zero gradient"] == result.clean_correct
    assert "showed masked gradients (zero gradient" in summarise(results).trust

    weak = carom.audit(rounded(), out=tmp_path / "fgsm", attack="FGSM", **options)
    assert only(weak).robust == len(only(weak).flagged) == result.clean_correct
    assert "may be far too high" in summarise(weak).trust


def test_autoattack_reports_its_own_stages(tmp_path):
    images, labels = examples(12, classes=4)
    attack = carom.attack("AutoAttack(queries=5)", eps=8 / 255, steps=5)
    result = only(carom.audit(linear(classes=4), data=(images, labels), out=tmp_path, attack=attack))
    assert curve(result) == survivors(linear(classes=4), images, labels, [8 / 255])
    assert "APGD-CE" in result.stages
    assert result.masking.tested == 0


def test_a_verdict_does_not_depend_on_the_batch(tmp_path):
    class Tipped(nn.Module):
        """Ties on dark images, and rounds in favour of class 1 in a batch."""

        def forward(self, images):
            brightness = images.mean((1, 2, 3))
            lead = (brightness - 0.25).relu() + (1e-7 if len(images) == 1 else -1e-7)
            return torch.stack([lead, 0 * lead], dim=1)

    images = torch.tensor([200, 150, 0, 1]).view(4, 1, 1, 1).expand(4, *SHAPE) / 255
    results = carom.audit(Tipped(), data=(images, [0] * 4), out=tmp_path, eps=0, accuracy_check=False)
    assert only(results).clean_correct == only(results).robust == 4


def test_a_random_model_is_judged_by_most_of_fresh_draws(tmp_path):
    sigma = 0.03
    model = Before(lambda images: images + sigma * torch.randn_like(images))
    images, labels = examples(30)
    results = carom.audit(model, data=(images, labels), out=tmp_path, eps=0.1, norm="l2", attack="EOT(n=2)-FGSM")
    result = only(results)
    # Gaussian noise moves an image across a boundary at distance d with probability Φ(−d/σ).
    distances = radii(model.network, images, labels, "l2")
    clean = [NormalDist().cdf(distance / sigma) for distance in distances]
    assert result.clean_single_try_accuracy == pytest.approx(np.mean(clean), abs=0.05)
    for record, distance in zip(records(results), distances, strict=True):
        if abs(distance - 0.1) > 1.5 * sigma:
            assert record.verdict(0.1).correct == (distance > 0.1)
    assert any(0 < record.verdict(0.1).right < 1 for record in records(results))
    assert f"most of {result.draws} fresh draws" in results.notes[0]


def test_a_random_defence_gets_fresh_draws_whatever_the_batch(tmp_path):
    model = carom.defend("rs(sigma=0.1,votes=1,alpha=1,samples=1)", linear())
    options = {"data": examples(10), "eps": 1 / 255, "attack": "Noise", "accuracy_check": False}
    together = records(carom.audit(model, out=tmp_path / "together", **options))
    in_threes = records(carom.audit(model, out=tmp_path / "threes", batch_size=3, **options))
    shares = [(record.clean.right, record.verdict(1).right) for record in together]
    assert shares == [(record.clean.right, record.verdict(1).right) for record in in_threes]
    assert any(0 < clean < 1 for clean, _ in shares)


def test_unlabelled_images_are_model_labelled(tmp_path):
    images, _ = examples()
    results = carom.audit({"a": linear(), "b": sibling()}, data=images, out=tmp_path, eps=4 / 255, attack="FGSM")
    for result, model in zip(results.models.values(), (linear(), sibling()), strict=True):
        assert result.clean_accuracy == 1
        assert curve(result) == survivors(model, images, model(images).argmax(1), [4 / 255])
    assert "model-labelled" in results.notes[0]
    assert "Clean accuracy is not known" in summarise(results).clean


def test_models_are_compared_image_by_image(tmp_path):
    images, labels = examples()
    results = carom.audit(
        {"a": linear(), "b": sibling()}, data=(images, labels), out=tmp_path, eps=BUDGETS[:2], attack="FGSM"
    )
    assert [(each.model, each.baseline, each.eps) for each in results.comparisons] == [
        ("b", "a", eps) for eps in (0, *BUDGETS[:2])
    ]
    for comparison in results.comparisons:
        a, b = ((radii(model, images, labels) > comparison.eps).double() for model in (linear(), sibling()))
        assert comparison.difference == pytest.approx(float((b - a).mean()))
        assert comparison.interval == pytest.approx(stats.ttest_rel(b, a).confidence_interval())

    frame = results.to_frame()
    expected = [
        count / 40 for model in (linear(), sibling()) for count in survivors(model, images, labels, BUDGETS[:2])
    ]
    assert list(frame.robust_accuracy) == expected
    assert results.robust_accuracy == min(expected)
    per_image = AuditFolder(tmp_path).to_frame(per_image=True)
    assert list(per_image.groupby(["model", "eps"]).robust.mean()) == expected


def test_tiny_images_go_in_large_batches(tmp_path):
    sizes = []
    model = linear()
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    result = only(carom.audit(model, data=examples(200), out=tmp_path, attack="FGSM", device="cpu"))
    assert result.unit == 200
    assert sizes.count(180) > 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"eps": [2 / 255, 8]}, "Did you mean 8/255"),
        ({"eps": [-0.1]}, "not negative"),
        ({"eps": [math.nan]}, "not negative"),
        ({"eps": []}, "at least one budget"),
        ({"norm": "l2"}, "needs its own eps"),
        ({"require": 60}, r"Did you mean 0\.6"),
        ({"attack": carom.attack("PGD"), "norm": "l2"}, "norm only once"),
        (
            {"model": {"a": linear(classes=3), "b": linear()}, "data": examples(classes=3), "accuracy_check": False},
            "2 classes",
        ),
        ({"model": {"a": linear(), "b": linear(seed=5)}}, "b: The model gets"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, options, words):
    with pytest.raises(CaromError, match=words):
        carom.audit(**{"model": linear(), "data": examples(), "out": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()
