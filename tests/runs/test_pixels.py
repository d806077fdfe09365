import numpy as np
import pytest
import torch
from skimage import metrics

import tiny
from carom import CaromError
from carom.attacks.rounding import quantise
from carom.runs import pixels

CLEAN = (tiny.images(3) * 255).round().byte()
NOISE = torch.randn(CLEAN.shape, generator=torch.Generator().manual_seed(0))


def change(adversarial):
    return adversarial.long() - CLEAN.long()


@pytest.mark.parametrize(("eps", "levels"), [(0, 0), (0.031, 7), (4.5 / 255, 4), (0.0627, 15), (1, 255)])
def test_a_budget_between_levels_rounds_down(eps, levels):
    saved = quantise(CLEAN, (CLEAN / 255 + eps * NOISE.sign()).clamp(0, 1), eps, "linf")
    assert change(saved).abs().max() == levels


def test_every_whole_budget_is_kept_in_full_even_from_float32():
    for levels in range(1, 65):
        for eps in (levels / 255, float(np.float32(levels / 255)), float(np.nextafter(levels / 255, 0))):
            saved = quantise(CLEAN, (CLEAN / 255 + eps * NOISE.sign()).clamp(0, 1), eps, "linf")
            assert change(saved).abs().max() == levels


@pytest.mark.parametrize("eps", [0.02, 0.1, 0.5, 3.0])
def test_l2_rounding_neither_breaks_the_budget_nor_erases_the_attack(eps):
    wanted = (CLEAN / 255 + eps * NOISE / NOISE.flatten(1).norm(dim=1).view(-1, 1, 1, 1)).clamp(0, 1) * 255 - CLEAN
    saved = change(quantise(CLEAN, (CLEAN + wanted) / 255, eps, "l2"))
    squared = saved.square().flatten(1).sum(1)
    assert (squared <= (eps * 255) ** 2 + 1e-3).all()
    assert (squared >= 0.95 * wanted.square().flatten(1).sum(1)).all()
    assert (saved - wanted).abs().max() < 1


def test_l2_rounding_leaves_whole_levels_alone():
    adversarial = (CLEAN + (3 * NOISE).round()).clamp(0, 255)
    assert torch.equal(quantise(CLEAN, adversarial / 255, 100, "l2"), adversarial.byte())


def test_a_budget_under_one_level_is_refused():
    with pytest.raises(CaromError, match="grey level"):
        pixels.check_budget(0.9 / 255)
    pixels.check_budget(0)
    pixels.check_budget(1 / 255)


def test_distortion_agrees_with_scikit_image():
    adversarial = (CLEAN + 8 * NOISE).clamp(0, 255).byte()
    before, after = CLEAN[0].numpy() / 255, adversarial[0].numpy() / 255
    measured = pixels.measure(CLEAN[0], adversarial[0])
    assert measured.linf == pytest.approx(np.abs(after - before).max())
    assert measured.l2 == pytest.approx(np.linalg.norm(after - before))
    assert measured.rms == pytest.approx(metrics.mean_squared_error(before, after) ** 0.5)
    assert measured.psnr == pytest.approx(metrics.peak_signal_noise_ratio(before, after))
    ssim = metrics.structural_similarity(before, after, data_range=1, channel_axis=0)
    assert measured.ssim == pytest.approx(ssim, abs=1e-4)
    unchanged = pixels.measure(CLEAN[0, :, :4], CLEAN[0, :, :4])
    assert (unchanged.rms, unchanged.psnr, unchanged.ssim) == (0, None, None)
