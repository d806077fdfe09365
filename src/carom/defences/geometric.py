"""Defences that move pixels at random. Their lengths are published for 299 pixels and scale with the image."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from carom.defences.base import MAX_DRAWS, RandomDefence, Stage, fit
from carom.defences.compression import jpeg
from carom.draws import Draws
from carom.syntax import argument
from carom.tensors import axis, sample

_GREY = 0.5


@dataclass(frozen=True)
class ResizeAndPad(RandomDefence):
    """Random resizing and padding (Xie et al., 2018); approximate, as it has no auxiliary head.

    Each draw mirrors half the time, enlarges 299 to 310..330 (nearest) and pads to 331 with grey. The canvas is then
    resized to the classifier's input, which the published defence does not do. Probabilities are averaged over `draws`.
    """

    name = "rp"

    draws: int = argument(30, "draws to average as a victim", 1, MAX_DRAWS)

    def logits(self, images: Tensor, draws: Draws, stage: Stage) -> Tensor:
        return self.mean_softmax(images, draws, stage, self.samples if images.requires_grad else self.draws)

    def purify(self, images: Tensor, draws: Draws, stage: Stage) -> Tensor:
        return fit(self.canvas(images, draws), stage, images)

    def canvas(self, images: Tensor, draws: Draws) -> Tensor:
        """One draw, at its padded size."""
        images = torch.where(draws.coin("mirror", 0.5, (1, 1, 1)), images.flip(3), images)
        for dim in (2, 3):
            length = images.shape[dim]
            shortest = round(length * 310 / 299)
            padded = max(length + 1, round(length * 331 / 299))
            # Both axes read the same stream, so they grow together.
            side = shortest + draws.integers("side", padded - shortest, (1,))
            offset = draws.integers(f"offset{dim}", padded - side + 1, (1,))
            place = torch.arange(padded, device=images.device) - offset
            place, side = (tensor[:, None, :, None].transpose(2, dim) for tensor in (place, side))
            picked = images.take_along_dim((place * length // side).clamp(0, length - 1), dim)
            images = picked.where((place >= 0) & (place < side), _GREY)
        return images


@dataclass(frozen=True)
class NipsR3(RandomDefence):
    """The NIPS 2017 rank-3 defence (Thomas and Elibol); approximate, as one model stands in for its four.

    A weighted mean of logits over the published views: small warps (0.7), noise with a turn and a zoom (0.2),
    JPEG at quality 50 (0.2), and that JPEG turned and zoomed (0.15). There are no auxiliary heads.
    """

    name = "nips-r3"

    def once(self, images: Tensor, draws: Draws, stage: Stage) -> Tensor:
        compressed = jpeg(images, 50)
        noisy = (images + draws.normal("noise", images.shape[1:], 2 / 255).to(images.dtype)).clamp(0, 1)
        # The published code zooms by 0.75..0.8 and then crops 224 pixels of what was 299.
        crop = 299 / 224
        views = (
            (0.7, _small_warps(images, draws)),
            (0.2, _turn_and_zoom(noisy, draws.at("noisy"), 1.05, 1.1, _GREY)),
            (0.2, compressed),
            (0.15, _turn_and_zoom(compressed, draws.at("compressed"), 0.75 * crop, 0.8 * crop, 0.0)),
        )
        logits = [weight * stage.classify(view, draws.at(index)) for index, (weight, view) in enumerate(views)]
        return torch.stack(logits).sum(0) / sum(weight for weight, _ in views)


def _small_warps(images: Tensor, draws: Draws) -> Tensor:
    """Shear, shift, zoom and rotate, each to the nearest pixel and by 95..105% of a fixed amount."""
    shares = (95 + draws.integers("jitter", 11, (6, 1, 1))) / 100
    shear, turn, down, across, tall, wide = shares.unbind(1)
    shear = shear * math.pi / 128
    turn = turn * -math.pi / 128
    height, width = images.shape[2:]
    y, x = _coordinates(images)
    for source in (
        (y - shear.sin() * x, shear.cos() * x),
        (y + (0.02 * height * down).floor(), x + (0.02 * width * across).floor()),
        (0.95 * tall * y, 0.95 * wide * x),
        _rotate(y, x, turn),
    ):
        images = _sample(images, *source, "nearest", _GREY)
    return images


def _turn_and_zoom(images: Tensor, draws: Draws, low: float, high: float, fill: float) -> Tensor:
    """Rotate by 2 or 3 degrees either way, then enlarge each axis by a factor from `low` to `high`."""
    degrees = (2 + draws.integers("angle", 2, (1, 1))) * (2 * draws.integers("side", 2, (1, 1)) - 1)
    tall, wide = draws.uniform("zoom", (2, 1, 1), low, high).unbind(1)
    y, x = _coordinates(images)
    return _sample(images, *_rotate(y / tall, x / wide, degrees.deg2rad()), "bilinear", fill)


def _coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each pixel's distance below and to the right of the centre."""
    like = images.new_empty(0, dtype=torch.float32)
    return axis(images.shape[2], like)[:, None], axis(images.shape[3], like)


def _rotate(y: Tensor, x: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    return angle.cos() * y - angle.sin() * x, angle.sin() * y + angle.cos() * x


def _sample(images: Tensor, y: Tensor, x: Tensor, mode: str, fill: float) -> Tensor:
    """Read each output pixel from (y, x), with `fill` around the image."""
    return sample(images - fill, x, y, mode) + fill
