"""Finding, loading and running the published networks. They are built empty, so none can run on random weights."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from carom.defences.base import Step, recomputed
from carom.draws import Draws
from carom.errors import CaromError
from carom.models.checkpoints import checked
from carom.models.weights import load_weights

M = TypeVar("M", bound=nn.Module)

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_PIXELS = 2**18


def find_weights(defence: str, weights: str | None, published: str, member: str = "") -> Path:
    """The file `weights`, or the file `member` in the folder `weights`."""
    if not weights:
        problem = f"{defence} needs its published weights"
    elif (path := Path(weights).expanduser() / member).is_file():
        return checked(path, f"{defence}'s weights")
    else:
        problem = f"{defence} cannot find the file {path}"
    raise CaromError(f"{problem}. Download {published}, and write {defence}(weights={'FOLDER' if member else 'FILE'}).")


def filled(build: Callable[[], M], state: Mapping[str, Tensor], file: Path, expected: str) -> M:
    """Build a network and give it `state`, which must hold all of its weights."""
    with torch.device("meta"):
        network = build()
    load_weights(network, state, file, advice=f"Give {expected}, as its authors publish it.")
    return network.float().eval().requires_grad_(False)


def run_purifier(purify: Step, images: Tensor, draws: Draws, network: nn.Module) -> Tensor:
    """Apply an RGB purifier a few images at a time, since these networks keep wide features at full resolution."""
    channels = images.shape[1]
    if channels not in (1, 3):
        raise CaromError(f"Learned defences need grayscale or RGB images, but these have {channels} channels.")
    colour = images.expand(-1, 3, -1, -1).to(next(network.parameters()).dtype)
    rows = max(1, _PIXELS // images[0, 0].numel())
    if len(images) <= rows:
        purified = purify(colour, draws)
    else:
        chunks = np.split(np.arange(len(images)), range(rows, len(images), rows))
        pieces = zip(colour.split(rows), map(draws.take, chunks), strict=True)
        purified = torch.cat([recomputed(purify, *piece) for piece in pieces])
    purified = purified.to(images.dtype)
    return purified.mean(1, keepdim=True) if channels == 1 else purified
