"""Which model plays each role that a study file names."""

from collections.abc import Mapping
from dataclasses import dataclass

from carom.errors import CaromError, suggest
from carom.studies.schema import ModelEntry, StudyFile, StudyModel, SurrogateEntry
from carom.syntax import split


@dataclass(frozen=True)
class Roles:
    study: StudyFile
    stand_ins: bool
    replacements: Mapping[str, str]

    def __post_init__(self) -> None:
        members = [member for entry in self.study.surrogates for member in entry.members]
        named = [*members, *self.study.victims]
        roles = {*self.study.models, *named, *(split(name, "+")[-1] for name in named)}
        for role in self.replacements.keys() - roles:
            raise CaromError(f"The study has no model called {role!r}.{suggest(role, roles)}")

    def _spec(self, name: str, replace: bool, within: frozenset[str] = frozenset()) -> str | None:
        """What to load for a role, a spec, or defences before either. None where there is no stand-in."""
        if name not in within and (name in self.study.models or (replace and name in self.replacements)):
            entry = self.study.models.get(name, ModelEntry())
            spec: str | None = entry.spec or name
            if replace and (name in self.replacements or self.stand_ins):
                spec = self.replacements.get(name, entry.stand_in)
            return spec and self._spec(spec, replace, within | {name})
        *defences, last = split(name, "+")
        model = self._spec(last, replace, within) if defences else last
        return name if model == last else model and "+".join([*defences, model])

    def model(self, role: str) -> StudyModel | None:
        if not (spec := self._spec(role, replace=True)):
            return None
        replaced = spec != self._spec(role, replace=False)
        return StudyModel(name=spec if replaced else role, role=role, specs=[spec], stand_in=replaced)

    def surrogate(self, entry: SurrogateEntry) -> StudyModel | None:
        members = [model for member in entry.members if (model := self.model(member))]
        if len(members) < len(entry.members):
            return None
        stand_in = any(member.stand_in for member in members)
        name = _joined([member.name for member in members], entry.weights) if stand_in else surrogate_role(entry)
        specs = [member.specs[0] for member in members]
        return StudyModel(name=name, role=surrogate_role(entry), specs=specs, stand_in=stand_in)


def _joined(names: list[str], weights: list[float] | None) -> str:
    return " + ".join(names) + (f" ({':'.join(f'{weight:g}' for weight in weights)})" if weights else "")


def surrogate_role(entry: SurrogateEntry) -> str:
    return entry.name or _joined(entry.members, entry.weights)
