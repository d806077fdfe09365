"""The neural representation purifier. Attribute names are the checkpoint's."""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from carom.defences.base import RandomDefence, Stage, as_identity, recomputed, to_levels
from carom.defences.weights import filled, find_weights, run_purifier
from carom.draws import Draws
from carom.models.checkpoints import read_state_dict

_PUBLISHED = "NRP.pth from drive.google.com/file/d/1qWqUS9MKGLC5GxQiqqZsw7z72XCSB8Oc (github.com/Muzammal-Naseer/NRP)"
_WIDTH, _GROWTH, _BLOCKS = 64, 32, 23


@dataclass(frozen=True)
class Nrp(RandomDefence):
    """Neural representation purifier (Naseer et al., 2020). Needs weights.

    `dynamic` first adds Gaussian noise (σ = 0.05) limited to ±16/255.
    """

    name = "nrp"

    weights: str | None = None
    dynamic: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._file()

    def _file(self) -> Path:
        return find_weights(self.name, self.weights, _PUBLISHED)

    def network(self) -> nn.Module:
        return filled(_purifier, read_state_dict(self._file()), self._file(), "NRP.pth")

    def logits(self, images: Tensor, draws: Draws, stage: Stage) -> Tensor:
        return super().logits(images, draws, stage) if self.dynamic else self.once(images, draws, stage)

    def purify(self, images: Tensor, draws: Draws, stage: Stage) -> Tensor:
        if self.dynamic:
            noise = draws.normal("noise", images.shape[1:], 0.05).clamp(-16 / 255, 16 / 255)
            images = (images + noise.to(images.dtype)).clamp(0, 1)
        purified = run_purifier(lambda images, _: stage.network(images), images, draws, stage.network)
        return as_identity(purified, lambda images: to_levels(images) / 255)


class _DenseBlock(nn.ModuleDict):
    def __init__(self) -> None:
        outputs = enumerate([_GROWTH] * 4 + [_WIDTH])
        super().__init__({f"conv{i + 1}": nn.Conv2d(_WIDTH + i * _GROWTH, out, 3, padding=1) for i, out in outputs})

    def forward(self, inputs: Tensor) -> Tensor:
        *growing, last = self.values()
        features = inputs
        for conv in growing:
            features = torch.cat([features, nn.functional.leaky_relu(conv(features), 0.2)], dim=1)
        return inputs + 0.2 * last(features)


class _TrunkBlock(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(OrderedDict((f"RDB{i}", _DenseBlock()) for i in (1, 2, 3)))

    def forward(self, inputs: Tensor) -> Tensor:
        # Keeping every block's activations would take about 20 GB for one 299-pixel image.
        return inputs + 0.2 * recomputed(super().forward, inputs)


def _purifier() -> nn.Sequential:
    return nn.Sequential(
        OrderedDict(
            conv_first=nn.Conv2d(3, _WIDTH, 3, padding=1),
            RRDB_trunk=nn.Sequential(*(_TrunkBlock() for _ in range(_BLOCKS))),
            trunk_conv=nn.Conv2d(_WIDTH, 3, 3, padding=1),
        )
    )
