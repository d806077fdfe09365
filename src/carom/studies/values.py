"""Models that a study is given as Python values. Each gets a name, so that the rest of the study is as in a file."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

from torch import nn

from carom.defences.registry import defend
from carom.errors import CaromError
from carom.runs.sources import NamedModel, name_models
from carom.studies.schema import SurrogateEntry
from carom.syntax import split


class Modules:
    """The study's modules, by name."""

    def __init__(self) -> None:
        self._by_name: dict[str, nn.Module] = {}

    def model(self, spec: str) -> NamedModel:
        """What a study's spec stands for: one of the modules, perhaps behind defences, or else a model to load."""
        if spec in self._by_name:
            return NamedModel(spec, self._by_name[spec])
        *defences, last = split(spec, "+")
        if last in self._by_name:
            return NamedModel(spec, defend("+".join(defences), self._by_name[last]))
        return NamedModel(spec, spec)

    def name(self, model: Any) -> Any:
        """A module's name: by default its class and a digest of its weights. Anything else is left as it is."""
        if isinstance(model, PathLike):
            return fspath(model)
        if not isinstance(model, nn.Module):
            return model
        known = next((name for name, module in self._by_name.items() if module is model), None)
        return known or self._add(name_models(model)[0].name, model)

    def _add(self, name: str, module: nn.Module) -> str:
        if self._by_name.setdefault(name, module) is not module:
            raise CaromError(f"Two models would both be called {name}. Give them as a dict, from name to model.")
        return name

    def named_in(self, study: Mapping[str, Any]) -> dict[str, Any]:
        """The study with a name in place of each module. `surrogates` and `victims` may map names to models."""
        study = dict(study)
        if not isinstance(study.get("models", {}), Mapping):
            raise CaromError("A study's `models` is a dict, from name to model.")
        named = dict(study.get("models", {}))
        for key in ("surrogates", "victims"):
            if _maps_names(study.get(key)):
                for name, model in study[key].items():
                    if named.setdefault(name, model) != model:
                        raise CaromError(f"Two different models are both called {name}. Give one another name.")
                study[key] = list(study[key])

        study["models"] = {}
        for name, model in named.items():
            if isinstance(model, nn.Module):
                self._add(name, model)
            else:
                study["models"][name] = self._names_within(model)
        return study | {key: self._names_within(study[key]) for key in ("surrogates", "victims") if key in study}

    def _names_within(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._names_within(each) for each in value]
        if isinstance(value, Mapping):
            return {key: self._names_within(each) for key, each in value.items()}
        return self.name(value)


def _maps_names(value: Any) -> bool:
    """Whether it is a dict from name to model, rather than one ensemble's table."""
    return isinstance(value, Mapping) and not value.keys() & (SurrogateEntry.model_fields.keys() - {"name"})
