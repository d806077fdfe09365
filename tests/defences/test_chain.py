"""Names, and what holds for every defence that needs no weights."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import carom
import tiny
from carom.defences.registry import DEFENCES, defend, parse_defences

RANDOM = ["rp(draws=5,samples=3)", "nips-r3(samples=2)", "rs(votes=20,samples=3,alpha=1)"]
EVERY = ["jpeg", "bit-red", "fd", *RANDOM, "jpeg+rp(draws=2,samples=2)+rs(votes=9,samples=2,alpha=1)+fd"]


@pytest.fixture(scope="module")
def cnn():
    return tiny.cnn()


def gradient(model, images, labels):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(nn.functional.cross_entropy(model(images), labels, reduction="sum"), images)[0]


def test_names_follow_the_papers_and_settings_read_back(cnn):
    defences, rest = parse_defences("JPEG(quality=75) + Bit_Red+R&P(seed=2)+NIPS-r3+resnet18(weights=a+b.pt)")
    assert rest == "resnet18(weights=a+b.pt)"
    settings = defend(defences, cnn).settings()
    assert settings.startswith("jpeg(quality=75)+bit-red(levels=4,sharpness=200)+rp(seed=2,samples=8,draws=30)+")
    assert parse_defences(settings) == (defences, "")


def test_a_plus_sign_in_a_file_name_is_no_defence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old+new.py").touch()
    assert parse_defences("fd+old+new.py:make")[1] == "old+new.py:make"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("jpg+resnet18", "Did you mean jpeg"),
        ("resnet18+jpeg", "Write defence.model"),
        ("jpeg(quality=0)", "between 1 and 100"),
        ("jpeg(qualty=5)", "Did you mean quality"),
        ("rs(votes=1e9)", "between 1 and 100000"),
        ("rs(votes=10)", "at least 11 votes"),
        ("jpeg+fd", "needs a model after it"),
        ("hgd", "lfz/Guided-Denoise"),
        ("nrp", "Muzammal-Naseer/NRP"),
        ("comdefend(weights=nowhere)", "cannot find .*enc20.*jiaxiaojunQAQ"),
        ("diffpure(weights=nowhere.pt)", "openaipublic"),
        ("rs(weights=nowhere.tar)", "locuslab/smoothing"),
    ],
)
def test_mistakes_are_named(spec, message):
    with pytest.raises(carom.CaromError, match=message):
        defend(spec)


def test_a_failed_download_is_named_before_anything_loads(tmp_path):
    (tmp_path / "NRP.pth").write_text("<!DOCTYPE html><p>Quota exceeded")
    with pytest.raises(carom.CaromError, match="is a web page"):
        parse_defences(f"nrp(weights={tmp_path / 'NRP.pth'})+resnet18")


def test_all_ten_are_listed_without_heavy_imports():
    assert " ".join(DEFENCES) == "jpeg bit-red fd rp nips-r3 rs hgd comdefend nrp diffpure"
    heavy = "{'timm', 'diffusers', 'scipy', 'torchvision'}"
    code = f"import sys, carom.defences.registry; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_defences_act_from_left_to_right(cnn):
    images = tiny.images()
    compressed = defend("jpeg(quality=20)", nn.Flatten())(images).view_as(images)
    assert torch.equal(defend("jpeg(quality=20)+bit-red", cnn)(images), defend("bit-red", cnn)(compressed))


@pytest.mark.parametrize("spec", EVERY)
@pytest.mark.parametrize("channels", [1, 3])
def test_an_image_gets_the_same_answer_and_gradient_in_any_batch(spec, channels):
    # Convolutions round differently in another batch. A ReLU whose input is that close to 0 would switch on or off.
    smooth = nn.Sequential(*(nn.SiLU() if type(layer) is nn.ReLU else layer for layer in tiny.cnn(channels=channels)))
    model = defend(spec, smooth)
    images, labels = tiny.images(5, 19, 26, channels), torch.arange(5)
    before, state = images.clone(), torch.get_rng_state()
    torch.testing.assert_close(model(images[[3]]), model(images)[[3]], atol=1e-4, rtol=1e-4)
    alone, together = gradient(model, images[[3]], labels[[3]]), gradient(model, images, labels)
    torch.testing.assert_close(alone, together[[3]], atol=1e-5, rtol=1e-4)
    assert torch.equal(images, before)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("spec", RANDOM)
def test_the_seed_changes_the_draws(spec, cnn):
    images = tiny.images(8)
    assert not torch.equal(defend(spec, cnn)(images), defend(spec.replace("(", "(seed=1,"), cnn)(images))


@pytest.mark.parametrize("spec", EVERY)
def test_a_tuned_surrogate_takes_images_outside_the_range(spec, cnn):
    model = copy.deepcopy(defend(spec, cnn)).requires_grad_(False)
    images, labels = tiny.images() * 1.2 - 0.1, torch.arange(4)
    exact = gradient(model, images, labels)
    with torch.autocast("cpu", torch.bfloat16):
        tuned = gradient(model.to(memory_format=torch.channels_last), images, labels)
    assert nn.functional.cosine_similarity(exact.flatten(1), tuned.flatten(1)).min() > 0.9


@pytest.mark.parametrize("spec", EVERY)
def test_float64_empty_and_minute_batches(spec):
    model = defend(spec, tiny.cnn().double())
    assert model(tiny.images(2, 3, 5).double()).dtype == torch.float64
    assert model(torch.zeros(0, 3, 8, 8, dtype=torch.float64)).shape == (0, 10)


@pytest.mark.parametrize("spec", ["jpeg(quality=30)", "bit-red", "fd", "rp", "nips-r3", "rs(sigma=0.1)"])
def test_an_attack_that_knows_the_defence_beats_it(spec, cnn):
    model, images = defend(spec, cnn), tiny.images(8, 24, 24)
    labels = model(images).argmax(1)
    adversarial = carom.attack("I-FGSM", eps=24 / 255, steps=4)(model, images, labels)
    logits = model(adversarial)
    assert ((logits.argmax(1) != labels) & logits.isfinite().all(1)).sum() >= 7


def test_memory_does_not_grow_with_the_draws():
    cnn, rows, saved = tiny.cnn(), [], []
    cnn.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    model, images = defend("rs(votes=1000,samples=20)", cnn), tiny.images(2, 8, 8)
    model(images)
    assert sum(rows) == 2000
    assert max(rows) <= 16
    assert not defend("rp", cnn)(images).requires_grad

    images.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x):
        model(images)
    assert {tensor.data_ptr() for tensor in saved if tensor.ndim == 4} <= {images.data_ptr()}
