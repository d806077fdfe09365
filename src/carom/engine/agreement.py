"""How far one form of a model is from another."""

import torch
from torch import Tensor


def logit_error(found: Tensor, expected: Tensor) -> float:
    """The relative distance between centred logits, so that an offset shared by all classes hides nothing."""
    if found.shape != expected.shape:
        return torch.inf
    finite = expected.isfinite().cpu()
    if not torch.equal(found.isfinite().cpu(), finite):
        return torch.inf
    found, expected = (logits.detach().cpu().double().where(finite, 0) for logits in (found, expected))
    return _relative(found - found.mean(1, keepdim=True), expected - expected.mean(1, keepdim=True))


def gradient_error(found: Tensor, expected: Tensor) -> float:
    """The distance between the gradients' directions, for the median image. A rare one lies on a kink of the model."""
    return float((_directions(found) - _directions(expected)).norm(dim=1).quantile(0.5))


def _directions(gradient: Tensor) -> Tensor:
    rows = gradient.detach().cpu().double().flatten(1).nan_to_num(0, 0, 0)
    return torch.nn.functional.normalize(rows, dim=1, eps=1e-300)


def _relative(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp_min(1e-300))
