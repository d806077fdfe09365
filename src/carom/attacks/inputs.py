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


def checked_mask(mask: Tensor, images: Tensor) -> Tensor:
    """True where a value may change, in the images' shape. It is given for all the images, or for each."""
    try:
        mask = torch.as_tensor(mask).detach().to(images.device)
    except (TypeError, ValueError, RuntimeError):
        raise CaromError(f"The mask must be a tensor, not {mask!r:.60}.") from None
    if not ((mask == 0) | (mask == 1)).all():
        raise CaromError(
            "The mask must be 1 where the images may change, and 0 elsewhere. Use mask > 0.5, or the like."
        )
    if not mask.any():
        raise CaromError("The mask is 0 everywhere, so nothing could change. Set it to 1 where the images may.")
    count, channels, height, width = images.shape
    given = tuple(mask.shape)
    if mask.dim() == 3 and len(mask) == count:
        if count == channels and (mask != mask[0]).any():
            raise CaromError(f"A mask of {given} may be by image or by channel. Give mask[:, None] or mask[None].")
        mask = mask[:, None]
    leading = zip(reversed(mask.shape[:-2]), (channels, count), strict=False)
    if given[-2:] != (height, width) or mask.dim() > 4 or any(size not in (1, full) for size, full in leading):
        raise CaromError(
            f"The mask is {given}. Give {(height, width)} for all the images, or {(count, 1, height, width)} for each."
        )
    return mask.bool().expand(images.shape)


def check_targets(labels: Tensor, targets: Tensor) -> None:
    same = (labels == targets).nonzero()[:, 0].tolist()
    if same:
        raise CaromError(
            f"The targets of images {same[:10]} are their own labels, so the attack would repair them. Leave those "
            "images out, or give no targets for an untargeted attack."
        )
