"""How a site holds its channels and positions, and moving weights on them as the views moved the image."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from carom.attacks.context import Context
from carom.errors import CaromError
from carom.sites.site import Site

_MOST_EXTRA_TOKENS = 8
_FAINTEST_GAIN = 1e-3


@dataclass(frozen=True)
class Layout:
    site: Site
    channel_axis: int
    """1 or −1."""
    grid: tuple[int, int] | None
    """The rows and columns of its positions, if they form one map of the image. Any class tokens come before them."""

    def moved(self, weights: Tensor, origins: Tensor) -> Tensor:
        """Give each position of a copy the weights of the place that it shows, or 0 where it shows none."""
        if self.grid is None:
            raise CaromError(
                f"The positions of the layer {self.site.name} form no map of the image, so its weights would not line "
                "up with a view that moves pixels. Choose a block's output, or leave the view out."
            )
        channels_first = weights.movedim(self.channel_axis, 1)
        positions = channels_first.flatten(2)
        extra = positions.shape[2] - math.prod(self.grid)
        maps = positions[:, :, extra:].unflatten(2, self.grid)
        at_centres = interpolate(origins, self.grid, mode="bilinear")
        gain = at_centres[:, 2:]
        shown = gain.abs() > _FAINTEST_GAIN
        sources = (at_centres[:, :2] / gain.where(shown, 1)).movedim(1, -1)
        maps = grid_sample(maps, sources, padding_mode="border", align_corners=False) * shown
        positions = torch.cat([positions[:, :, :extra], maps.flatten(2)], 2)
        return positions.view(channels_first.shape).movedim(1, self.channel_axis)


def split(joined: Tensor, sites: tuple[Site, ...]) -> dict[Site, Tensor]:
    """A reading's features or gradient at a layer, taken apart into those of an ensemble's members."""
    pieces = joined.flatten(1).split([math.prod(site.shape) for site in sites], 1)
    return {site: piece.unflatten(1, site.shape) for site, piece in zip(sites, pieces, strict=True)}


def measure_layouts(context: Context, *layers: str) -> dict[Site, Layout]:
    """Shapes cannot tell channels from positions. A flat image can: its features vary less between positions."""
    flat = torch.full_like(context.clean, 0.25)
    layouts = {}
    for layer, joined in context.features(flat, *layers).items():
        for site, features in split(joined, context.sites(layer)).items():
            channel_axis = 1 if _roughness(features[:1], 1) > _roughness(features[:1], -1) else -1
            layouts[site] = Layout(site, channel_axis, _grid(site, channel_axis, flat.shape[2] / flat.shape[3]))
    return layouts


def _roughness(features: Tensor, axis: int) -> float:
    return float(features.diff(dim=axis).abs().mean()) if features.shape[axis] > 1 else 0.0


def _grid(site: Site, channel_axis: int, aspect: float) -> tuple[int, int] | None:
    lengths = site.shape[1:] if channel_axis == 1 else site.shape[:-1]
    if site.groups > 1 or site.point == "attention" or len(lengths) not in (1, 2):
        return None
    if len(lengths) == 2:
        return lengths[0], lengths[1]
    # Patches have the image's proportions, unless the model resizes it to a square.
    for extra in range(min(_MOST_EXTRA_TOKENS + 1, lengths[0])):
        patches = lengths[0] - extra
        for ratio in (aspect, 1):
            rows = round(math.sqrt(patches * ratio))
            columns = round(math.sqrt(patches / ratio))
            if rows * columns == patches:
                return rows, columns
    return None
