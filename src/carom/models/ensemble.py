"""Several classifiers as one."""

import math
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from carom.errors import CaromError
from carom.models.model import Model, Size


class Ensemble(nn.Module):
    """The weighted mean of its members' logits. Each member resizes and normalises for itself."""

    def __init__(self, members: Iterable[nn.Module], weights: Sequence[float] | None = None) -> None:
        super().__init__()
        self.members = nn.ModuleList(map(as_model, members))
        if not self.members:
            raise CaromError("An ensemble needs at least one model.")
        orders = {tuple(names) for member in self.members if (names := getattr(member, "class_names", None))}
        if len(orders) > len({frozenset(order) for order in orders}):
            raise CaromError("The ensemble's models have the same classes in different orders. Reorder their logits.")
        self.weights = checked_weights(weights, len(self.members))
        self.training = any(member.training for member in self.members)

    @property
    def size(self) -> Size | None:
        """The largest of the members' input sizes."""
        return max(
            filter(None, (getattr(member, "size", None) for member in self.members)), key=math.prod, default=None
        )

    def forward(self, images: Tensor) -> Tensor:
        logits = [member(images) for member in self.members]
        if len({each.shape[1] for each in logits}) > 1:
            counts = ", ".join(str(each.shape[1]) for each in logits)
            hint = " The option background=true drops the first of 1001." if "1001" in counts else ""
            raise CaromError(f"The ensemble's models have {counts} classes. Use models with the same classes.{hint}")
        if images.requires_grad and len({each.requires_grad for each in logits}) > 1:
            number = [each.requires_grad for each in logits].index(False) + 1
            raise CaromError(f"The ensemble's model {number} is not differentiable. Remove it, or use it as a victim.")
        first, *others = (weight * each for weight, each in zip(self.weights, logits, strict=True) if weight)
        return sum(others, first)


def checked_weights(weights: Sequence[float] | None, count: int) -> tuple[float, ...]:
    """The share of each of `count` members. The shares sum to 1, and are equal unless `weights` are given."""
    shares = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(shares) != count:
        raise CaromError(f"There are {len(shares)} weights for {count} models. Give one per model.")
    if min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise CaromError(f"The ensemble's weights are {shares}. They must be 0 or more, and not all 0.")
    return tuple(share / sum(shares) for share in shares)


def is_defended(model: nn.Module) -> bool:
    """Recognise `Defended`, which is in a layer above this one, by its mark."""
    return getattr(type(model), "is_behind_carom_defences", False)


def as_model(model: nn.Module | Sequence[nn.Module]) -> nn.Module:
    """A module that returns a tensor of logits: a list becomes an `Ensemble`, and a plain module a `Model`."""
    if isinstance(model, list | tuple | nn.ModuleList):
        return as_model(model[0]) if len(model) == 1 else Ensemble(model)
    if isinstance(model, nn.Module) and (isinstance(model, Model | Ensemble) or is_defended(model)):
        return model
    return Model(model, background=False)  # type: ignore[arg-type]
