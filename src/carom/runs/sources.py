"""Naming the models of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from carom.defences.defended import Defended
from carom.defences.registry import parse_defences
from carom.errors import CaromError
from carom.loading import check_model, load_model
from carom.models import papers
from carom.models.ensemble import Ensemble, as_model
from carom.models.from_factory import FACTORY
from carom.models.inspect import weights_digest
from carom.models.model import Model
from carom.models.sources import split_options
from carom.store.schema import Results
from carom.syntax import spell_value

# A name that `load_model` reads, a module, a list of those, or a mapping from the names to show to those.
Models = str | nn.Module | Sequence[str | nn.Module] | Mapping[str, str | nn.Module]


@dataclass(frozen=True)
class NamedModel:
    """A model under the name that results give it. One that is named by a spec is not loaded yet."""

    name: str
    model: str | nn.Module

    @property
    def spec(self) -> str | None:
        return self.model if isinstance(self.model, str) else None

    @property
    def is_own(self) -> bool:
        """Whether the user supplies its code or weights."""
        return self.spec is None or is_own(self.spec)

    def check(self) -> None:
        if isinstance(self.model, str):
            check_model(self.model)

    def load(self) -> nn.Module:
        return load_model(self.model) if isinstance(self.model, str) else as_model(self.model)


def name_models(models: Models) -> list[NamedModel]:
    if isinstance(models, Mapping):
        return [NamedModel(name, model) for name, model in models.items()]
    named: list[NamedModel] = []
    for model in dict.fromkeys([models] if isinstance(models, str | nn.Module) else models):
        name = model if isinstance(model, str) else _module_name(as_model(model))
        if any(other.name == name for other in named):
            raise CaromError(f"Two models would both be called {name}. Give them as a dict, from name to model.")
        named.append(NamedModel(name, model))
    return named


def _module_name(model: nn.Module) -> str:
    inner = next((part.name for part in model.modules() if isinstance(part, Model)), type(model).__name__)
    return "+".join(filter(None, [defences_of(model), f"{inner}#{weights_digest(model)[:6]}"]))


def normalised(groups: Sequence[Sequence[str]], **statistics: tuple[float, ...] | None) -> list[dict[str, str]]:
    """Write `mean` and `std` into the specs of the user's own models. Published models keep what they were trained on.

    Each group comes back as a mapping from the spec as typed to the spec to load.
    """
    given = {key: spell_value(values) for key, values in statistics.items() if values}
    specs = {spec: _with_options(spec, given) for group in groups for spec in group}
    if given and all(spec == changed for spec, changed in specs.items()):
        raise CaromError(
            "--mean and --std are for your own models, and every model here brings its own. "
            "To replace those, write MODEL(mean=0.5,std=0.5)."
        )
    return [{spec: specs[spec] for spec in group} for group in groups]


def normalised_like(models: Sequence[NamedModel], run: Results) -> list[NamedModel]:
    """Give the user's own models the --mean and --std that a run's got, where they state none themselves."""
    # The command stores a model under its spec as typed, and adds those options to the spec that it loads.
    typed_and_loaded = [
        (_options(info.name), _options(info.spec))
        for info in [*run.surrogates, *run.victims.values()]
        if info.spec and is_own(info.spec) and info.name.partition("(")[0] == info.spec.partition("(")[0]
    ]
    given: dict[str, str] = {}
    for key in ("mean", "std"):
        first = next((loaded for typed, loaded in typed_and_loaded if key not in typed), {})
        if key in first:
            given[key] = first[key]
    return [each if each.spec is None else NamedModel(each.name, _with_options(each.spec, given)) for each in models]


def _options(spec: str) -> dict[str, str]:
    return split_options(parse_defences(spec)[1].strip())[1]


def is_own(spec: str) -> bool:
    """Whether the user supplies the model's code or weights."""
    name, options = split_options(parse_defences(spec)[1].strip())
    factory = FACTORY.fullmatch(name) and not name.lower().startswith("torchvision:")
    own = factory or Path(name).expanduser().exists() or "weights" in options
    return bool(name and not papers.find(name) and own)


def _with_options(spec: str, given: Mapping[str, str]) -> str:
    model = parse_defences(spec)[1].strip()
    name, options = split_options(model)
    added = {key: value for key, value in given.items() if key not in options}
    if not (added and is_own(spec)):
        return spec
    spelled = ",".join(f"{key}={value}" for key, value in (options | added).items())
    return f"{spec.strip().removesuffix(model)}{name}({spelled})"


def defences_of(model: nn.Module) -> str | None:
    return "+".join(part.settings() for part in model.modules() if isinstance(part, Defended)) or None


def behaviour(model: nn.Module) -> str:
    """The preprocessing and defences that carom puts round a model's networks, in words."""
    facts = []
    for part in model.modules():
        if isinstance(part, Defended):
            has_weights = bool(part.networks.state_dict())
            facts.append(part.settings() + (f" #{weights_digest(part.networks)}" if has_weights else ""))
        elif isinstance(part, Ensemble):
            facts.append(f"ensemble={part.weights}")
        elif isinstance(part, Model):
            facts.append("size={} mean={} std={}".format(part.size, *part.normalisation))
    return "; ".join(facts)
