"""ComDefend: a learned code of 12 bits a pixel."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from carom.defences.base import RandomDefence, Stage, as_identity
from carom.defences.weights import filled, find_weights, run_purifier
from carom.draws import Draws
from carom.errors import CaromError
from carom.models.checkpoints import read_numpy_pickle
from carom.syntax import argument

_PUBLISHED = "enc20_0.0001.npy and dec20_0.0001.npy from checkpoints/ at github.com/jiaxiaojunQAQ/Comdefend"
_WIDTHS = {
    "enc20_0.0001.npy": (3, 16, 32, 64, 128, 256, 128, 64, 32, 12),
    "dec20_0.0001.npy": (12, 32, 64, 128, 256, 128, 64, 32, 16, 3),
}


@dataclass(frozen=True)
class ComDefend(RandomDefence):
    """ComDefend: compression to a noisy binary code and back (Jia et al., 2019). Needs weights.

    Like the authors' script, it works on separate squares of `tile` pixels (0 for the whole image), in BGR order.
    """

    name = "comdefend"

    weights: str | None = None
    tile: int = argument(32, "side of the tiles; 0 for none", 0, 512)
    bgr: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._files()

    def _files(self) -> list[Path]:
        return [find_weights(self.name, self.weights, _PUBLISHED, member) for member in _WIDTHS]

    def network(self) -> nn.Module:
        encoder, decoder = map(_load, self._files())
        return nn.ModuleDict({"encoder": encoder, "decoder": decoder})

    def purify(self, images: Tensor, draws: Draws, stage: Stage) -> Tensor:
        rebuild = partial(self._rebuild, stage.network)
        return as_identity(images, lambda images: run_purifier(rebuild, images, draws, stage.network))

    def _rebuild(self, network: nn.Module, images: Tensor, draws: Draws) -> Tensor:
        count, _, height, width = images.shape
        tall = min(self.tile or height, height)
        wide = min(self.tile or width, width)
        order = [2, 1, 0] if self.bgr else [0, 1, 2]
        padded = nn.functional.pad(images[:, order].clamp(0, 1), (0, -width % wide, 0, -height % tall), "replicate")
        grid = padded.unfold(2, tall, tall).unfold(3, wide, wide).permute(0, 2, 3, 1, 4, 5)

        code = network.get_submodule("encoder")(grid.flatten(0, 2) - 0.5)
        noise = draws.normal("code", (code.numel() // count,)).view(code.shape)
        tiles = network.get_submodule("decoder")((code > noise).to(images.dtype)).to(images.dtype).sigmoid()

        rebuilt = tiles.reshape(grid.shape).permute(0, 3, 1, 4, 2, 5).reshape(padded.shape)
        return (rebuilt[:, order, :height, :width] * 255).floor() / 255


def _convolutions(widths: tuple[int, ...]) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Conv2d(*pair, 3, padding=1), nn.ELU(inplace=True))]
    return nn.Sequential(*layers[:-1])


def _load(file: Path) -> nn.Sequential:
    """The file lists each layer's TensorFlow kernel (height, width, in, out) and then its bias, with no names."""
    contents = read_numpy_pickle(file)
    if not isinstance(contents, dict) or "w" not in contents:
        raise CaromError(f"{file} does not hold ComDefend's weights. Download {_PUBLISHED}.")
    state = {}
    for index, array in enumerate(contents["w"]):
        tensor = torch.tensor(np.asarray(array))
        if tensor.ndim == 4:
            state[f"{index}.weight"] = tensor.permute(3, 2, 0, 1).contiguous()
        else:
            state[f"{index - 1}.bias"] = tensor
    return filled(partial(_convolutions, _WIDTHS[file.name]), state, file, "ComDefend's network")
