"""Parts that change the surrogate's backward pass and leave its predictions alone."""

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
        if not wrapped(model) and not self.edit(model) and self.required:
            raise CaromError(f"{self.name} needs {self.needs}, which {name or type(model).__name__} is not.")


# The paper's γ for each kind of block.
_BLOCKS = {
    "timm.models.resnet.BasicBlock": 0.2,
    "timm.models.resnet.Bottleneck": 0.2,
    "torchvision.models.resnet.BasicBlock": 0.2,
    "torchvision.models.resnet.Bottleneck": 0.2,
    "timm.models.densenet.DenseLayer": 0.5,
    "torchvision.models.densenet._DenseLayer": 0.5,
}


@register
@dataclass(frozen=True)
class SGM(Backward):
    """Multiply the gradient of every residual branch or dense layer by γ, and leave the skips alone."""

    paper = "Wu et al. 2020, Skip Connections Matter"
    needs = "a ResNet or a DenseNet from timm or torchvision"
    gamma: float | None = argument(None, "γ; if none, 0.2 for ResNets and 0.5 for DenseNets", high=1)
    optional: bool = argument(False, "leave other architectures as they are, instead of refusing them")

    @property
    def required(self) -> bool:
        return not self.optional

    def edit(self, network: nn.Module) -> bool:
        kinds = {block: f"{type(block).__module__}.{type(block).__name__}" for block in network.modules()}
        blocks = {block: _BLOCKS[kind] for block, kind in kinds.items() if kind in _BLOCKS}
        for block, gamma in blocks.items():
            # Only the branch passes through conv1.
            scale = ScaleGradient(gamma if self.gamma is None else self.gamma)
            block.conv1 = nn.Sequential(scale, block.get_submodule("conv1"))
        return bool(blocks)


@dataclass(frozen=True)
class _WherePossible(Backward):
    @property
    def required(self) -> bool:
        return False


@register
@dataclass(frozen=True)
class Smooth(_WherePossible):
    """Give the later nn.ReLU layers the slope of a sigmoid. A model without any stays as it is."""

    width: float = argument(0.25, "width of the sigmoid, as a multiple of the input's root mean square", low=1e-6)
    share: float = argument(0.9, "share of those layers, counted from the last", high=1)

    def edit(self, network: nn.Module) -> bool:
        return self._replace_slopes(network, (nn.ReLU,), None)

    def _replace_slopes(self, network: nn.Module, kinds: tuple[type, ...], limit: float | None) -> bool:
        layers = network.named_modules(remove_duplicate=False)
        found = [(name, layer) for name, layer in layers if name and type(layer) in kinds]
        for name, layer in found[len(found) - round(self.share * len(found)) :]:
            if not has_hooks(layer):
                network.set_submodule(name, SigmoidSlope(layer, self.width, limit))
        return bool(found)


@register
@dataclass(frozen=True)
class Soften(Smooth):
    """Smooth for nn.ReLU, nn.SiLU and nn.Hardswish, with a narrower sigmoid in layers where few units are active."""

    limit: float = argument(4.0, "largest width, as a multiple of the positive part's root mean square", low=1e-6)

    def edit(self, network: nn.Module) -> bool:
        return self._replace_slopes(network, (nn.ReLU, nn.SiLU, nn.Hardswish), self.limit)


@register
@dataclass(frozen=True)
class Damp(_WherePossible):
    """Scale the gradient through each layer norm and attention map. A model without nn.LayerNorm stays as it is."""

    norm: float = argument(0.8, "factor at layer norms, which lead into a transformer's residual branches", 0.1, 1)
    attention: float = argument(0.3, "factor at attention maps", high=1)

    def edit(self, network: nn.Module) -> bool:
        if found := any(isinstance(layer, nn.LayerNorm) for layer in network.modules()):
            network.forward = partial(Damping(self.norm, self.attention).around, network.forward)
        return found
