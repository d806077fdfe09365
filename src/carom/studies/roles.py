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

    def _spec(self, name: str, replace: bool, seen: frozenset[str] = frozenset()) -> str | None:
        """What to load for a role, a spec, or defences before either. None where there is no stand-in.

        A role's spec may name another role. `seen` are those on the way here, which stand for themselves from now on.
        """
        is_role = name in self.study.models or (replace and name in self.replacements)
        if is_role and name not in seen:
            spec = self._meaning(name, replace)
            return self._spec(spec, replace, seen | {name}) if spec else None
        *defences, last = split(name, "+")
        if not defences:
            return name
        model = self._spec(last, replace, seen)
        if model is None:
            return None
        return name if model == last else "+".join([*defences, model])

    def _meaning(self, role: str, replace: bool) -> str | None:
        entry = self.study.models.get(role, ModelEntry())
        if replace and role in self.replacements:
            return self.replacements[role]
        if replace and self.stand_ins:
            return entry.stand_in
        return entry.spec or role

    def model(self, role: str) -> StudyModel | None:
        spec = self._spec(role, replace=True)
        if not spec:
            return None
        replaced = spec != self._spec(role, replace=False)
        return StudyModel(name=spec if replaced else role, role=role, specs=[spec], stand_in=replaced)

    def surrogate(self, entry: SurrogateEntry) -> StudyModel | None:
        """None if any member is left out."""
        members = list(filter(None, map(self.model, entry.members)))
        if len(members) < len(entry.members):
            return None
        role = surrogate_role(entry)
        stand_in = any(member.stand_in for member in members)
        name = _joined([member.name for member in members], entry.weights) if stand_in else role
        return StudyModel(name=name, role=role, specs=[member.specs[0] for member in members], stand_in=stand_in)


def _joined(names: list[str], weights: list[float] | None) -> str:
    return " + ".join(names) + (f" ({':'.join(f'{weight:g}' for weight in weights)})" if weights else "")


def surrogate_role(entry: SurrogateEntry) -> str:
    return entry.name or _joined(entry.members, entry.weights)
