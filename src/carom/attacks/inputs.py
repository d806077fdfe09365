"""Checks on what callers pass to an attack."""

from collections.abc import Sequence

import torch
from torch import Tensor

from carom.errors import CaromError

Classes = Tensor | Sequence[int]


def checked_images(images: Tensor, role: str = "images") -> Tensor:
    """A detached copy that autograd can use, with harmless overshoot clamped away."""
    if not isinstance(images, Tensor):
        raise CaromError(f"The {role} must be a torch tensor, not {type(images).__name__}.")
    shape = tuple(images.shape)
    if images.dim() != 4 or 0 in shape[1:]:
        raise CaromError(f"The {role} must be (batch, channels, height, width), not {shape}. For one, use image[None].")
    if shape[1] > 4 and shape[3] in (1, 3, 4) and shape[2] > 4:
        raise CaromError(f"The {role} are {shape}, with channels last. Use images.permute(0, 3, 1, 2).")
    if not images.is_floating_point():
        raise CaromError(f"The {role} must be floats in [0,1], not {images.dtype}. Use images.float() / 255.")
    if len(images):
        low, high = (float(bound) for bound in images.detach().aminmax())
        overshoot = max(1e-4, torch.finfo(images.dtype).eps)
        if not (low >= -overshoot and high <= 1 + overshoot):
            if not images.isfinite().all():
                raise CaromError(f"The {role} hold NaN or infinite values.")
            fix = "They look normalised: undo that, and give the mean and std to carom.Model."
            fix = "Divide them by 255." if low >= 0 and high > 8 else "Clamp them." if -0.3 < low < high < 1.3 else fix
            raise CaromError(f"The {role} must lie in [0,1], but they span {low:.4g} to {high:.4g}. {fix}")
    return images.detach().clamp(0, 1)


def checked_classes(classes: Classes, count: int, role: str) -> Tensor:
    """One class index for each image, on the CPU. The engine checks the upper end when it has seen logits."""
    try:
        tensor = torch.as_tensor(classes).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise CaromError(f"The {role} must be class indices, one for each image, not {classes!r:.60}.") from None
    if tensor.shape != (count,):
        shape = tuple(tensor.shape)
        raise CaromError(f"The {role} must be {count} class indices, one for each image, not of shape {shape}.")
    if tensor.is_floating_point() and not (tensor.isfinite() & (tensor == tensor.round())).all():
        raise CaromError(f"The {role} must be whole class indices, not fractions or probabilities.")
    if count and tensor.long().min() < 0:
        raise CaromError(f"The {role} include {int(tensor.min())}, but classes are numbered from 0.")
    return tensor.long().clone()


def check_targets(labels: Tensor, targets: Tensor) -> None:
    same = (labels == targets).nonzero()[:, 0].tolist()
    if same:
        raise CaromError(
            f"The targets of images {same[:10]} are their own labels, so the attack would repair them. Leave those "
            "images out, or give no targets for an untargeted attack."
        )
