"""Grad-CAM (Selvaraju et al., 2017) for CNNs and transformers."""

import math
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from carom.errors import CaromError
from carom.models.ensemble import as_model
from carom.models.inspect import input_size
from carom.sites import taps
from carom.sites.site import Site
from carom.sites.survey import survey


def _as_map(site: Site, values: Tensor, aspect: float) -> Tensor:
    """A site's values as (images, channels, height, width)."""
    if not issubclass(site.kind, nn.LayerNorm):
        return values
    if values.dim() == 4:
        return values.permute(0, 3, 1, 2)
    rows = max(math.isqrt(int(values.shape[1] * aspect)), 1)
    columns = values.shape[1] // rows
    # Class and register tokens come before the patches.
    return values[:, -rows * columns :].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)


def _has_places(model: nn.Module, site: Site) -> bool:
    """Whether it is the output of a convolutional block, or of a layer norm over the channels of tokens."""
    layer = model.get_submodule(site.path)
    if site.point != "output" or "#" in site.name or site.groups > 1:
        return False
    if isinstance(layer, nn.LayerNorm):
        return len(site.shape) > 1 and layer.normalized_shape == site.shape[-1:]
    return len(site.shape) == 3 and any(isinstance(part, nn.Conv2d) for part in layer.modules())


def _read(model: nn.Module, images: Tensor, site: Site) -> tuple[Tensor, Tensor, Tensor]:
    """The site's features, the gradient of each image's largest logit there, and the logits."""
    kept = []

    def keep(values: Tensor) -> Tensor:
        # Starting the graph here spares the backward pass through all that comes before.
        kept.append(values.detach().requires_grad_())
        return kept[0].clone()

    taps.install(model, [(site.path, site.point)])
    with taps.visiting(taps.Visit({site: keep})):
        logits = model(images)
    gradient = torch.zeros_like(kept[0])
    if logits.requires_grad:
        (gradient,) = torch.autograd.grad(logits.amax(1).sum(), kept, materialize_grads=True)
    return kept[0].detach(), gradient, logits


@torch.inference_mode(False)
@torch.enable_grad()
def grad_cam(model: nn.Module, images: Tensor) -> tuple[NDArray[np.float32], list[int], Site]:
    """For each image a map in 0..1 of the evidence for the predicted class, that class, and the site that was read.

    That is the last one whose places affect the answer. In a ViT it is the norm before the last attention, since only
    the class token matters afterwards. It freezes and taps the model, so give it a model of its own.
    """
    model = as_model(model).requires_grad_(False)
    height, width = input_size(model) or images.shape[-2:]
    for site in reversed(survey(model, images).sites):
        if not _has_places(model, site):
            continue
        as_map = partial(_as_map, site, aspect=height / width)
        if min(as_map(torch.empty(0, *site.shape)).shape[2:]) == 1:
            continue
        features, gradient, logits = _read(model, images, site)
        if as_map(gradient).any():
            evidence = (as_map(gradient).mean((2, 3), keepdim=True) * as_map(features)).sum(1, keepdim=True).relu()
            evidence = nn.functional.interpolate(evidence, images.shape[2:], mode="bilinear")[:, 0]
            evidence -= evidence.amin((1, 2), keepdim=True)
            evidence /= evidence.amax((1, 2), keepdim=True).clamp_min(1e-30)
            return evidence.float().numpy(), logits.argmax(1).tolist(), site
    raise CaromError("it has no convolution or layer norm whose output is a differentiable map of the image")
