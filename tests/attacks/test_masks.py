"""A mask confines the change, and the points along the way can be kept."""

import pytest
import torch

import carom
import tiny

MODEL = tiny.cnn()
IMAGES = 0.25 + tiny.images(4, 16, 16) / 2  # far from the ends of the range, so that nothing is clipped
LABELS = MODEL(IMAGES).argmax(1)
MASKS = torch.zeros(4, 1, 16, 16)
for row in range(4):
    MASKS[row, :, row : row + 6, 2 : 8 + row] = 1


def change(attack, mask=MASKS, **options):
    return attack(MODEL, IMAGES, LABELS, mask=mask, precision="full", **options) - IMAGES


@pytest.mark.parametrize("name", ["PGD", "Noise", "MLFF(q=2)-TI-NGI(k=1)", "APGD"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 8 / 255), ("l2", 0.3)])
def test_only_the_region_changes(name, norm, eps):
    moved = change(carom.attack(name, eps=eps, norm=norm, steps=3))
    assert not (moved * (1 - MASKS)).any()
    lengths = moved.flatten(1).norm(p=2 if norm == "l2" else torch.inf, dim=1)
    assert (lengths > eps / 4).all()
    assert (lengths <= eps * 1.0001).all()


def test_masked_mi_follows_its_equations():
    x = IMAGES
    momentum = 0
    for _ in range(3):
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(MODEL(x), LABELS), x)
        gradient = gradient * MASKS
        momentum = momentum + gradient / gradient.abs().mean((1, 2, 3), keepdim=True)
        x = x + 0.1 * momentum / momentum.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
    assert torch.allclose(change(carom.attack("MI", eps=0.3, norm="l2", steps=3)), x - IMAGES, atol=1e-4)


def test_noise_and_random_starts_keep_their_length_in_the_region():
    noise = change(carom.attack("Noise", eps=0.3, norm="l2"))
    assert noise.flatten(1).norm(dim=1).tolist() == pytest.approx([0.3] * 4, rel=1e-4)
    start = carom.attack("PGD", eps=0.3, norm="l2", steps=1, alpha=1e-7)
    assert torch.isclose(change(start).norm(), change(start, mask=None).norm(), rtol=1e-3)


def test_one_mask_serves_all_images():
    noise = carom.attack("Noise")
    expected = change(noise, mask=None) * MASKS[0]
    for mask in (MASKS[0, 0], MASKS[0].bool(), MASKS[0].expand(3, -1, -1), MASKS[0].expand(4, -1, -1).numpy()):
        assert torch.equal(change(noise, mask), expected)


@pytest.mark.parametrize(
    ("mask", "message"),
    [(MASKS / 2, "must be 1 where"), (MASKS * 0, "0 everywhere"), (MASKS[..., :8], "Give"), (MASKS[:2], "Give")],
)
def test_a_bad_mask_is_named(mask, message):
    with pytest.raises(carom.CaromError, match=message):
        change(carom.attack("MI"), mask)


def test_a_waypoint_is_the_shorter_attack_with_the_same_step():
    crafted = carom.attack("DI-MI", steps=4, alpha=0.01).craft(MODEL, IMAGES, LABELS, keep_steps=[2], precision="full")
    assert torch.equal(crafted.waypoints[2].images - IMAGES, change(carom.attack("DI-MI", steps=2, alpha=0.01), None))
    assert crafted.waypoints[2].spent.tolist() == [2] * 4
