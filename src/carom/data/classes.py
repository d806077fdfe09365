"""A model's classes, and the ways in which a data set's class names can stand for them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from carom.data.files import fold
from carom.errors import CaromError, suggest

SYNSET = re.compile(r"n\d{8}")

_IMAGENET = 1000


@dataclass(frozen=True)
class Match:
    """The model's class for each of the data's class names."""

    classes: list[int]
    how: str


@dataclass(frozen=True)
class Classes:
    """A model with 1000 unnamed classes is taken to be ImageNet's, and one with 1001 to have the background first."""

    names: Sequence[str] | None
    synsets: Sequence[str] | None
    count: int

    @property
    def like_imagenet(self) -> bool:
        return self.count in (_IMAGENET, _IMAGENET + 1)

    def called(self, name: str) -> set[int]:
        """The classes that `name` could mean."""
        return self._lookup.get(_plain(name), set())

    def mentions(self, name: str) -> bool:
        """Whether `name` is a class or a kind of class, as `dogs` is of `Eskimo dog`."""
        return bool(self.called(name)) or not self._last_words.isdisjoint(
            {_plain(name), _plain(name).removesuffix("s")}
        )

    def by_name(self, names: Sequence[str]) -> Match | None:
        if not self.names and all(name.isdecimal() for name in names):
            return None
        candidates = [self.called(name) for name in names]
        if any(len(classes) != 1 for classes in candidates):
            return None
        return Match([min(classes) for classes in candidates], "matched to the model's classes by name")

    def by_number(self, names: Sequence[str], label_base: int | None) -> Match | None:
        if not all(name.isdecimal() for name in names):
            return None
        numbers = [int(name) for name in names]
        base = label_base
        if base is None:
            base = 1 if sorted(numbers) == list(range(1, self.count + 1)) else 0
        if min(numbers) < base or max(numbers) >= self.count + base:
            return None
        return Match([number - base for number in numbers], f"numbered from {base}")

    def by_position(self, names: Sequence[str]) -> Match | None:
        """As torchvision's `ImageFolder` numbers them, which is all that a model without names can have learnt."""
        if self.names or len(names) != self.count:
            return None
        return Match(list(range(self.count)), "in sorted order" if list(names) == sorted(names) else "in their order")

    def mismatch(self, names: Sequence[str], otherwise: str = "") -> CaromError:
        """Why `names` are not these classes."""
        name = next((name for name in names if len(self.called(name)) != 1), names[0])
        if candidates := self.called(name):
            return CaromError(
                f"{name!r} names the model's classes {sorted(candidates)}. Use synset ids or class numbers."
            )
        return CaromError(
            f"{name!r} is not one of the model's {self.count} classes.{suggest(name, self.names or [])} Rename it, "
            "number the classes in a labels.csv, or give the model's classes in order: "
            f"MODEL(names=[cat,dog]).{otherwise}"
        )

    @cached_property
    def _lookup(self) -> dict[str, set[int]]:
        """ImageNet's names are lists of synonyms. A first synonym wins over the rest."""
        names = self.names or []
        synsets = self.synsets or []
        if self.like_imagenet and not synsets:
            from carom.models.from_timm import imagenet_classes

            imagenet = imagenet_classes()
            background = ["background"] * (self.count - _IMAGENET)
            names = names or background + imagenet["class_names"]
            synsets = background + imagenet["synsets"]
        whole = {_plain(name): {index} for index, name in enumerate(names)}
        synonyms = _index((index, word) for index, name in enumerate(names) for word in name.split(","))
        first_synonyms = _index((index, name.split(",")[0]) for index, name in enumerate(names))
        return whole | synonyms | first_synonyms | _index(enumerate(synsets))

    @cached_property
    def _last_words(self) -> set[str]:
        return {name.rpartition(" ")[2] for name in self._lookup}


def _index(spellings: Iterable[tuple[int, str]]) -> dict[str, set[int]]:
    classes = defaultdict(set)
    for index, word in spellings:
        classes[_plain(word)].add(index)
    return classes


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", fold(name)).strip()
