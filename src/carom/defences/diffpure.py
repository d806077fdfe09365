"""DiffPure, with OpenAI's guided-diffusion checkpoint loaded into a stock diffusers U-Net."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from carom.defences.base import MAX_DRAWS, RandomDefence, Stage, fit, recomputed
from carom.defences.weights import filled, find_weights, run_purifier
from carom.draws import Draws
from carom.errors import CaromError
from carom.models.checkpoints import read_state_dict
from carom.models.model import resize
from carom.syntax import argument

_PUBLISHED = "openaipublic.blob.core.windows.net/diffusion/jul-2021/256x256_diffusion_uncond.pt"
_SIZE, _HEAD = 256, 64
_PLAIN_WIDTHS, _ATTENTION_WIDTHS = (256, 256, 512), (512, 1024, 1024)
_STEPS, _BETA_MIN, _BETA_MAX = 1000, 0.1, 20.0

_LAYERS = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
    "norm": "group_norm",
    "proj_out": "to_out.0",
    "qkv": "qkv",
}


@dataclass(frozen=True)
class DiffPure(RandomDefence):
    """DiffPure: add noise up to time `t`, then solve the reverse diffusion SDE (Nie et al., 2022). Needs weights.

    Each image costs 1000·t passes of a 553 M-parameter U-Net at 256 pixels. A surrogate differentiates through all.
    """

    name = "diffpure"

    samples: int = argument(1, "draws to average as a surrogate", 1, MAX_DRAWS)
    weights: str | None = None
    t: float = argument(0.15, "share of the diffusion to undo", 0.001, 0.999)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._file()
        if find_spec("diffusers") is None:
            raise CaromError("diffpure needs diffusers. Run: pip install 'carom[diffpure]'")

    def _file(self) -> Path:
        return find_weights(self.name, self.weights, _PUBLISHED)

    def network(self) -> nn.Module:
        # Imported before `filled` switches to empty tensors.
        from diffusers import UNet2DModel

        plain = len(_PLAIN_WIDTHS)
        attention = len(_ATTENTION_WIDTHS)
        build: Callable[[], Any] = partial(
            UNet2DModel,
            out_channels=6,
            block_out_channels=_PLAIN_WIDTHS + _ATTENTION_WIDTHS,
            down_block_types=("ResnetDownsampleBlock2D",) * plain + ("AttnDownBlock2D",) * attention,
            up_block_types=("AttnUpBlock2D",) * attention + ("ResnetUpsampleBlock2D",) * plain,
            attention_head_dim=_HEAD,
            attn_norm_num_groups=32,
            resnet_time_scale_shift="scale_shift",
            downsample_type="resnet",
            upsample_type="resnet",
        )
        return filled(build, _to_diffusers(read_state_dict(self._file())), self._file(), Path(_PUBLISHED).name)

    def purify(self, images: Tensor, draws: Draws, stage: Stage) -> Tensor:
        def predict_noise(noisy: Tensor, step: int) -> Tensor:
            return stage.network(noisy, step).sample[:, :3]  # the other three channels are variances

        sample = partial(diffuse_and_reverse, predict_noise, round(self.t * _STEPS))
        purified = run_purifier(sample, resize(images, (_SIZE, _SIZE)) * 2 - 1, draws, stage.network)
        return fit((purified + 1) / 2, stage, images)


def diffuse_and_reverse(predict_noise: Callable[[Tensor, int], Tensor], steps: int, x: Tensor, draws: Draws) -> Tensor:
    """Noise `x` for `steps` of the 1000, then undo it by Euler–Maruyama on dx = −β(x/2 + score)dt + √β dw."""

    def noise(step: int) -> Tensor:
        return draws.at(step).normal("noise", x.shape[1:]).to(x.dtype)

    kept = float(np.prod(1 - np.linspace(_BETA_MIN, _BETA_MAX, _STEPS)[:steps] / _STEPS))
    x = math.sqrt(kept) * x + math.sqrt(1 - kept) * noise(0)
    for step in range(steps, 0, -1):
        time = step / _STEPS
        beta_dt = (_BETA_MIN + time * (_BETA_MAX - _BETA_MIN)) / _STEPS
        deviation = math.sqrt(-math.expm1(-_BETA_MIN * time - (_BETA_MAX - _BETA_MIN) * time**2 / 2))
        score = recomputed(predict_noise, x, step).to(x.dtype) / -deviation
        x = x + beta_dt * (x / 2 + score) + math.sqrt(beta_dt) * noise(step)
    return x


def _block_names() -> dict[str, str]:
    """guided-diffusion numbers its blocks straight through; diffusers groups them by level."""
    names = {
        "time_embed.0": "time_embedding.linear_1",
        "time_embed.2": "time_embedding.linear_2",
        "input_blocks.0.0": "conv_in",
        "middle_block.0": "mid_block.resnets.0",
        "middle_block.1": "mid_block.attentions.0",
        "middle_block.2": "mid_block.resnets.1",
        "out.0": "conv_norm_out",
        "out.2": "conv_out",
    }
    for level in range(len(_PLAIN_WIDTHS + _ATTENTION_WIDTHS)):
        for layer in range(3):
            down = f"input_blocks.{3 * level + layer + 1}"
            up = f"output_blocks.{3 * level + layer}"
            names[f"{down}.0"] = f"down_blocks.{level}." + (f"resnets.{layer}" if layer < 2 else "downsamplers.0")
            names[f"{down}.1"] = f"down_blocks.{level}.attentions.{layer}"
            names[f"{up}.0"] = f"up_blocks.{level}.resnets.{layer}"
            names[f"{up}.1"] = f"up_blocks.{level}.attentions.{layer}"
        names[f"{up}.{2 if level < len(_ATTENTION_WIDTHS) else 1}"] = f"up_blocks.{level}.upsamplers.0"
    return names


def _to_diffusers(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors. Unknown keys stay as they are, for `filled` to report."""
    blocks = _block_names()
    renamed = {}
    pattern = re.compile(rf"({'|'.join(blocks)})(?:\.({'|'.join(_LAYERS)}))?\.(weight|bias)")
    for key, tensor in state.items():
        match = pattern.fullmatch(key)
        if not match:
            renamed[key] = tensor
            continue
        block = blocks[match[1]]
        layer = _LAYERS.get(match[2])
        kind = match[3]
        if tensor.ndim == 3:  # 1-D convolutions become linear layers
            tensor = tensor.squeeze(2)
        if layer == "qkv" and len(tensor) % (3 * _HEAD) == 0:
            # Rows run head by head, each with its q, k and v. Plain thirds would load, and attend wrongly.
            for letter, rows in zip("qkv", tensor.unflatten(0, (-1, 3, _HEAD)).unbind(1), strict=True):
                renamed[f"{block}.to_{letter}.{kind}"] = rows.flatten(0, 1)
        else:
            renamed[".".join(filter(None, (block, layer, kind)))] = tensor
    return renamed
