"""Parts that change the surrogate's backward pass and leave its predictions alone."""

import logging
import warnings
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import nn

from carom.attacks.part import Part, register
from carom.engine.layers import Damping, ScaleGradient, SigmoidSlope
from carom.engine.tracing import has_hooks
from carom.errors import CaromError
from carom.models.inspect import wrapped
from carom.syntax import argument

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backward(Part):
    """Edits the engine's private copy of the surrogate, before that copy is tuned."""

    needs: ClassVar[str] = ""

    @property
    def required(self) -> bool:
        """Whether to refuse a model that cannot be edited, rather than attack it as it is."""
        return True

    def edit(self, network: nn.Module) -> bool:
        """Change one network in place, and say whether it had the layers for that."""
        raise NotImplementedError

    def __call__(self, model: nn.Module, name: str = "") -> None:
        name = getattr(model, "name", name)
        for inner in wrapped(model):
            self(inner, name)
        if wrapped(model) or self.edit(model):
            return
        if self.required:
            raise CaromError(f"{self.name} needs {self.needs}, which {name or type(model).__name__} is not.")
        _log.info("%s finds nothing to change in %s.", self.name, name or type(model).__name__)


_RESIDUAL_BLOCKS = {
    f"{library}.models.resnet.{block}" for library in ("timm", "torchvision") for block in ("BasicBlock", "Bottleneck")
}
_DENSE_LAYERS = {"timm.models.densenet.DenseLayer", "torchvision.models.densenet._DenseLayer"}


def _is_one_of(layer: nn.Module, kinds: set[str]) -> bool:
    """By name, so that neither library has to be imported."""
    return any(f"{kind.__module__}.{kind.__name__}" in kinds for kind in type(layer).__mro__)


@register
@dataclass(frozen=True)
class SGM(Backward):
    """Multiply the gradient of each dense layer, and of each residual branch but a stage's first, by γ."""

    paper = "Wu et al. 2020, Skip Connections Matter"
    needs = "a ResNet or a DenseNet from timm or torchvision"
    gamma: float | None = argument(None, "γ; if none, 0.2 for ResNets and 0.5 for DenseNets", high=1)
    first: bool = argument(False, "also scale each stage's first block, which the authors do not")
    optional: bool = argument(False, "leave other architectures as they are, instead of refusing them")

    @property
    def required(self) -> bool:
        return not self.optional

    def edit(self, network: nn.Module) -> bool:
        gammas: dict[nn.Module, float] = {}
        for stage in network.modules():
            blocks = [layer for layer in stage.children() if _is_one_of(layer, _RESIDUAL_BLOCKS)]
            gammas |= dict.fromkeys(blocks if self.first else blocks[1:], 0.2)
            gammas |= dict.fromkeys((layer for layer in stage.children() if _is_one_of(layer, _DENSE_LAYERS)), 0.5)
        if self.required and not gammas and any(_is_one_of(layer, _RESIDUAL_BLOCKS) for layer in network.modules()):
            message = "SGM spares each stage's first block, and this ResNet has no other. Use SGM(first=true)."
            warnings.warn(message, stacklevel=2)
            return True
        for block, gamma in gammas.items():
            # Only the branch passes through conv1.
            scale = ScaleGradient(gamma if self.gamma is None else self.gamma)
            block.conv1 = nn.Sequential(scale, block.get_submodule("conv1"))
        return bool(gammas)


@dataclass(frozen=True)
class _WherePossible(Backward):
    @property
    def required(self) -> bool:
        return False


@register
@dataclass(frozen=True)
class Soften(_WherePossible):
    """Give the later nn.ReLU, nn.SiLU and nn.Hardswish layers, if there are any, the slope of a sigmoid."""

    width: float = argument(0.25, "width of the sigmoid, as a multiple of the input's root mean square", low=1e-6)
    share: float = argument(0.9, "share of those layers, counted from the last", high=1)
    limit: float | None = argument(4.0, "largest width, as a multiple of the positive part's root mean square", 1e-6)
    only_relu: bool = argument(False, "leave nn.SiLU and nn.Hardswish alone")

    def edit(self, network: nn.Module) -> bool:
        kinds = (nn.ReLU,) if self.only_relu else (nn.ReLU, nn.SiLU, nn.Hardswish)
        layers = network.named_modules(remove_duplicate=False)
        found = [(name, layer) for name, layer in layers if name and type(layer) in kinds]
        for name, layer in found[len(found) - round(self.share * len(found)) :]:
            if not has_hooks(layer):
                network.set_submodule(name, SigmoidSlope(layer, self.width, self.limit))
        return bool(found)


@register
@dataclass(frozen=True)
class Damp(_WherePossible):
    """Scale the gradient through each layer norm and attention map. A model without nn.LayerNorm stays as it is."""

    norm: float = argument(0.8, "factor at layer norms, which lead into a transformer's residual branches", 0.1, 1)
    attention: float = argument(0.3, "factor at attention maps", high=1)

    def edit(self, network: nn.Module) -> bool:
        found = any(isinstance(layer, nn.LayerNorm) for layer in network.modules())
        if found:
            network.forward = partial(Damping(self.norm, self.attention).around, network.forward)
        return found
