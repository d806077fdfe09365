"""Each defence without weights against its published procedure, written out with Pillow and SciPy."""

import io
import math

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import fft, ndimage, stats
from torch import nn

import tiny
from carom.defences.geometric import ResizeAndPad
from carom.defences.registry import defend
from carom.draws import Draws
from carom.models.model import Model


class Recorder(nn.Module):
    """Keeps what it is shown, and answers with the next of the given logits."""

    def __init__(self, logits=((0.0, 2.0),)):
        super().__init__()
        self.logits, self.seen = torch.as_tensor(logits), []

    def forward(self, images):
        rows = torch.arange(len(images)) + len(self.seen)
        self.seen.extend(images)
        return self.logits[rows % len(self.logits)]


def shown(spec, images):
    recorder = Recorder()
    defend(spec, recorder)(images)
    return torch.stack(recorder.seen)


def pixels(image):
    return (image * 255).round().byte().permute(1, 2, 0).squeeze(2).numpy()


def pillow_jpeg(image, quality):
    file = io.BytesIO()
    Image.fromarray(pixels(image)).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file))


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_is_pillows(channels):
    images = tiny.images(2, 21, 30, channels)
    for image, result in zip(images, shown("jpeg(quality=40)", images), strict=True):
        assert np.array_equal(pixels(result), pillow_jpeg(image, 40))


def test_bit_reduction_has_four_levels():
    values = torch.tensor([0, 0.2, 0.25, 0.3, 0.45, 0.6, 0.8, 1]).view(1, 1, 1, -1)
    expected = torch.tensor([0, 0, 0.5, 1, 1, 2, 3, 3]) / 3
    torch.testing.assert_close(shown("bit-red", values).flatten(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("size", "padded", "share"), [((32, 40), (32, 40), 1), ((59, 43), (64, 48), 0.99)])
def test_feature_distillation(size, padded, share):
    images = tiny.images(1, *size)
    work = np.array(Image.fromarray(pixels(images[0])).resize(padded[::-1]), float)
    table = np.full((8, 8, 1), 30)
    table[:4, :4] = 25
    for y, x in np.ndindex(padded[0] // 8, padded[1] // 8):
        block = work[8 * y : 8 * y + 8, 8 * x : 8 * x + 8]
        spectrum = np.round(fft.dctn(block, axes=(0, 1), norm="ortho") / table + 1e-9) * table
        block[:] = fft.idctn(spectrum, axes=(0, 1), norm="ortho") + 1e-9
    expected = np.asarray(Image.fromarray(work.clip(0, 255).astype(np.uint8)).resize(size[::-1]))
    assert (pixels(shown("fd", images)[0]) == expected).mean() >= share


@pytest.mark.parametrize("spec", ["jpeg", "bit-red", "fd"])
def test_the_gradient_passes_straight_through(spec):
    images, weights = tiny.images().requires_grad_(), tiny.images(seed=1).flatten(1)
    result = defend(spec, nn.Flatten())(images)
    assert torch.equal(result, shown(spec, images.detach()).flatten(1))
    assert torch.equal(torch.autograd.grad(result, images, weights)[0].flatten(1), weights)


def test_rp_draws_the_published_canvases():
    image = 1 + torch.arange(299.0 * 299).view(1, 1, 299, 299)
    draws = Draws.of(image, 0).take(np.zeros(100, int)).each(np.arange(100))
    sides, mirrored, margins = set(), 0, []
    for canvas in ResizeAndPad().canvas(image.expand(100, -1, -1, -1), draws)[:, 0]:
        assert canvas.shape == (331, 331)
        inside = canvas != 0.5
        rows, columns = inside.any(1).nonzero()[:, 0], inside.any(0).nonzero()[:, 0]
        picture, source = canvas[rows][:, columns], torch.arange(len(rows)) * 299 // len(rows)
        flipped = bool(picture[0, 0] > 1)
        assert torch.equal(picture, (image.flip(3) if flipped else image)[0, 0][source][:, source])
        sides.add(len(rows))
        mirrored += flipped
        margins.append((int(rows[0]), int(columns[0]), 330 - int(rows[-1])))
    assert (min(sides), max(sides)) == (310, 330)
    assert 35 < mirrored < 65
    assert np.min(margins, 0).tolist() == [0, 0, 0]
    assert any(top != left for top, left, _ in margins)


def test_rp_averages_probabilities():
    logits = torch.tensor([[9.0, 0], [1, 2], [0, 2]])
    torch.testing.assert_close(defend("rp", Recorder(logits))(tiny.images(1))[0].exp(), logits.softmax(1).mean(0))


def test_nips_r3_weighs_the_published_views():
    images, recorder = tiny.images(1, 120, 120), Recorder(2 * torch.eye(4))
    logits = defend("nips-r3", recorder)(images)
    torch.testing.assert_close(logits[0] / 2, torch.tensor([0.7, 0.2, 0.2, 0.15]) / 1.25)
    assert np.array_equal(pixels(recorder.seen[2]), pillow_jpeg(images[0], 50))

    # A picture of its own coordinates shows where each pixel came from.
    ramps = torch.stack(torch.meshgrid(torch.arange(120.0), torch.arange(120.0), indexing="ij")) / 119
    warped, noisy, _, turned = shown("nips-r3", torch.cat([ramps, ramps[:1]])[None])[:, :2] * 119
    cos, sin = math.cos(math.pi / 128), math.sin(math.pi / 128)
    steps = [([[1, -sin], [0, cos]], 0), (np.eye(2), 2), (0.95 * np.eye(2), 0), ([[cos, sin], [-sin, cos]], 0)]
    for ramp, result in zip(ramps.numpy() * 119, warped, strict=True):
        for matrix, shift in steps:
            ramp = ndimage.affine_transform(ramp, matrix, 59.5 - np.dot(matrix, [59.5, 59.5]) + shift, order=0)
        assert np.abs(ramp - result.numpy())[50:70, 50:70].mean() < 0.7

    for view, low, high in [(noisy, 1.05, 1.1), (turned, 1.0, 1.07)]:
        down = view[:, 90:100, 20:100].mean((1, 2)) - view[:, 20:30, 20:100].mean((1, 2))
        assert low - 0.01 < 70 / down.norm() < high + 0.01
        assert 1.7 < math.degrees(abs(down[1] / down[0])) < 3.3


@pytest.mark.parametrize("counts", [(100, 0, 0), (67, 33, 0), (66, 34, 0), (20, 50, 30), (20, 60, 20), (50, 50, 0)])
def test_rs_abstains_by_the_binomial_test(counts):
    logits = defend("rs", Recorder(torch.eye(3).repeat_interleave(torch.tensor(counts), 0)))(tiny.images(1, 4, 4))
    _, second, first = sorted(counts)
    if stats.binomtest(first, first + second).pvalue > 0.001:
        assert logits.isneginf().all()
    else:
        assert logits.isfinite().all()
        assert logits.argmax() == np.argmax(counts)


def test_rs_adds_unclipped_noise_at_the_models_size():
    recorder = Recorder()
    defend("rs(sigma=0.5,votes=40)", Model(recorder, size=16))(torch.ones(1, 3, 64, 64))
    seen = torch.stack(recorder.seen[-40:])
    assert seen.mean() == pytest.approx(1, abs=0.01)
    assert seen.var(0).mean().sqrt() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("outer", ["rp(draws=2)", "nips-r3", "rs(votes=11)"])
def test_an_abstention_passes_through_outer_defences(outer):
    assert (
        defend(f"{outer}+rs(votes=12)", Recorder([[0.0, 1], [1, 0], [1, 0], [0, 1]]))(tiny.images(1)).isneginf().all()
    )


def test_rs_abstains_when_no_vote_was_cast():
    assert defend("rs", Recorder([[-math.inf, -math.inf]]))(tiny.images(1, 4, 4)).isneginf().all()


def test_a_broken_model_does_not_pass_for_a_vote():
    assert defend("rs", Recorder([[math.nan, 0.0]]))(tiny.images(1)).isnan().any()
