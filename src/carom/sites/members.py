"""The separate classifiers inside a model, and the defences around them."""

from torch import nn

from carom.models.ensemble import is_defended
from carom.models.inspect import wrapped
from carom.models.model import Model


def classifiers(model: nn.Module) -> list[nn.Module]:
    """The classifiers inside any ensembles and defences, each with its own preprocessing."""
    if isinstance(model, Model) or not wrapped(model):
        return [model]
    return [classifier for inner in wrapped(model) for classifier in classifiers(inner)]


def has_random_defence(model: nn.Module) -> bool:
    return any(module.random for module in model.modules() if is_defended(module))


def samples_per_call(model: nn.Module) -> int:
    """How many draws its random defences average in one call as a surrogate."""
    inside = max(map(samples_per_call, wrapped(model)), default=1)
    return inside * getattr(model, "samples", 1) if is_defended(model) else inside
