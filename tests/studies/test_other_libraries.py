"""Another library's attack as a row: from a function, or from a folder of images."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

import carom
import tiny
from carom.report.findings import read_findings
from carom.studies.estimate import estimate
from carom.studies.study import Study
from runs.support import CNN, OTHER, pixels


@pytest.fixture
def go(labelled, tmp_path):
    def start(attacks, out="out", start=carom.study, **changes):
        grid = {"attacks": attacks, "surrogates": CNN, "victims": [CNN, OTHER], "precision": "full"} | changes
        return start(grid, data=labelled, out=tmp_path / out, limit=6, batch_size=3, accuracy_check=False)

    return start


def bim(model, images, labels, eps, steps=2, targets=None):
    x = images.clone().requires_grad_()
    for _ in range(steps):
        loss = cross_entropy(model(x), labels) if targets is None else -cross_entropy(model(x), targets)
        (gradient,) = torch.autograd.grad(loss, x)
        x.data = (x.data + eps / steps * gradient.sign()).clamp(0, 1)
    return x


def saved(folder, number):
    run = folder.run(folder.index().cells[number])
    return np.stack([pixels(run.adversarial(record.id)) for record in run.images()])


@pytest.mark.parametrize("targeted", [False, True])
def test_a_function_is_a_row_like_any_other(go, cli, targeted):
    folder = go(["I", {"function": f"{__file__}:bim", "label": "Theirs", "baseline": "I"}], steps=4, targeted=targeted)
    assert (saved(folder, 0) == saved(folder, 1)).mean() > 0.97
    theirs = folder.to_frame().query("attack == 'Theirs'")
    assert (theirs.gradients.tolist(), theirs.white_box.tolist()) == ([4, 4], [True, False])
    if not targeted:
        assert not cli("report", folder.path).failed
        assert "Theirs" in (folder.path / "exports/differences.csv").read_text(encoding="utf-8")


def test_gradients_are_counted_wherever_they_are_taken_or_left_blank(go):
    def at_layers(model, images, labels, eps):
        model = copy.deepcopy(model)
        features = []
        model.module[3].register_forward_hook(lambda _, __, output: features.append(output))
        x = images.requires_grad_()
        torch.autograd.grad(model(x).sum(), features[-1])
        model(x.repeat(2, 1, 1, 1))
        torch.autograd.grad(features[-1].sum(), x)
        model(x)
        return images

    def elsewhere(model, images, labels, eps):
        return bim(tiny.cnn(), images, labels, eps)

    attacks = [at_layers, elsewhere, {"function": bim, "sweep": {"steps": [5]}}]
    assert go(attacks, start=lambda *study, **options: estimate(Study(*study, **options))).gradients == 6 * (3 + 5)
    folder = go([*attacks[:2], {"function": bim, "options": {"steps": 5}}], gradients=4)
    assert folder.to_frame().gradients[::2].fillna(-1).tolist() == [3, -1, 5]
    assert any("bim" in note and "allows 4" in note for note in read_findings(folder).notes)


def test_draws_repeat_and_the_callers_state_is_safe(go):
    calls = []

    def careless(model, images, labels, eps):
        calls.append(len(images))
        model.train().double()(images)
        labels.zero_()
        noise = torch.rand_like(images) * np.random.rand() * random.random()
        return images.add_(eps * noise).clamp(0, 1)

    model = tiny.cnn()
    weights = copy.deepcopy(model.state_dict())
    generator = torch.get_rng_state()
    first = go(careless, surrogates=model, seeds=[0, 1])
    assert torch.equal(generator, torch.get_rng_state())
    assert not model.training
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert not np.array_equal(saved(first, 0), saved(first, 1))
    assert np.array_equal(saved(go(careless, "again", surrogates=model, seeds=1), 0), saved(first, 1))
    go(careless, surrogates=model, seeds=[0, 1])  # Its own list has grown, which is no edit.
    assert calls == [3] * 6


def test_a_model_that_cannot_be_copied_is_lent_and_restored(go):
    def tuning(model, images, labels, eps):
        cross_entropy(model.train()(images.requires_grad_()), labels).backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        return images

    model = tiny.cnn()
    model.lock = threading.Lock()
    ((_, results),) = go(tuning, surrogates=model).results()
    torch.testing.assert_close(model.state_dict(), tiny.cnn().state_dict(), rtol=0, atol=0)
    assert not any(layer.training for layer in model.modules())
    assert all(weight.grad is None for weight in model.parameters())
    assert results.gradients == 1
    assert "cannot be copied" in results.fallbacks[0]


def test_an_edited_function_is_refused_and_a_broken_one_can_be_mended(go, tmp_path):
    def start(body):
        (tmp_path / "theirs.py").write_text(f"def craft(model, images, labels, eps, **others):\n    return {body}\n")
        return go(["Noise", {"function": f"{tmp_path / 'theirs.py'}:craft"}])

    go("Noise")
    mistakes = {
        "1 / 0": "failed with ZeroDivisionError",
        "images, labels": "returned a tuple",
        "images * 0 - eps": "the perturbation",
        "images * 255": "Divide them by 255",
    }
    for body, message in mistakes.items():
        with pytest.raises(carom.CaromError, match=message):
            start(body)
    results = start("images + 2 * eps").results()[1][1]
    assert (len(results.over_budget), round(results.distortion.linf * 255)) == (6, 32)
    with pytest.raises(carom.CaromError, match="function or mask has changed"):
        start("images + eps")


def test_a_folder_of_images_is_a_row_with_its_own_clean_pixels(go, labelled, tmp_path):
    theirs = tmp_path / "theirs"
    theirs.mkdir()
    for path in labelled.glob("*.png"):
        resized = np.asarray(Image.open(path).resize((12, 12), Image.Resampling.NEAREST)).astype(int)
        shift = 40 if path.stem == "01" else 3
        Image.fromarray((resized + shift).clip(0, 255).astype(np.uint8)).save(theirs / path.name)
    attacks = ["Noise", {"label": "Published", "images": theirs, "baseline": "Noise"}]
    folder = go(attacks, size=12, seeds=[0, 1], steps=3)
    (_, noise), _, (cell, published) = folder.results()
    assert (published.over_budget, published.size, published.victims[CNN].white_box) == (["01"], noise.size, True)
    assert folder.to_frame().query("attack == 'Published'").gradients.isna().all()

    run = folder.run(cell)
    clean = np.stack([pixels(run.clean(record.id)) for record in run.images()])
    assert np.abs(saved(folder, 2) - clean)[2:].max() == 3
    predictions = tiny.other_cnn()(torch.tensor(clean).permute(0, 3, 1, 2) / 255).argmax(1)
    assert [record.clean for record in run.predictions(OTHER)] == predictions.tolist()
    assert "Published" in carom.to_latex(folder, "differences")

    Image.new("RGB", (12, 12)).save(theirs / "00.png")
    with pytest.raises(carom.CaromError, match="different data"):
        go(attacks, size=12, seeds=[0, 1], steps=3)
