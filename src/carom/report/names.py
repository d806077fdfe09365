"""Short names for models, where a column or a panel is narrow."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from carom.errors import CaromError, suggest
from carom.store.schema import ABSTAINED
from carom.studies.schema import StudyModel

_SHORT_ENOUGH = 10

_ARGUMENTS = re.compile(r"\(([^()]*)\)")
_FOLDERS = re.compile(r"[^+=,()\s]*(?<!\d)[/\\]|[^+=,()\s]*[/\\](?!\d)")  # but not a fraction such as 8/255
_GEOMETRY = re.compile(r"[-_](patch\d+|window\d+|224|256|384)")
_FAMILIES = {
    r"resnet-?(?=\d)": "RN",
    r"densenet(?=\d)": "DN",
    r"vgg(?=\d)": "VGG",
    r"inception_resnet_v": "IncResV",
    r"inception_v": "IncV",
    r"mobilenet_?v(\d)(_100)?": r"MNv\1",
    r"efficientnet_b": "EN-B",
    r"vit[-_]": "ViT-",
    r"deit[-_]": "DeiT-",
    r"swin[-_]": "Swin-",
    r"convnext[-_]": "ConvNeXt-",
}
_SIZES = re.compile(r"(?<=-)(tiny|small|base|large)\b")


class ClassNames:
    """What to call each class. ImageNet's names are lists of synonyms: the first will do, unless two share it."""

    def __init__(self, names: Sequence[str] | None) -> None:
        firsts = [name.partition(", ")[0] for name in names or []]
        uses = Counter(firsts)
        self._names = [first if uses[first] == 1 else name for first, name in zip(firsts, names or [], strict=True)]

    def __getitem__(self, index: int) -> str:
        if index == ABSTAINED:
            return "(abstained)"
        return self._names[index] if 0 <= index < len(self._names) else f"class {index}"


def plain_model(name: str, specs: list[str]) -> StudyModel:
    """A model that has no role in a study."""
    return StudyModel(name=name, role=name, specs=specs, stand_in=False)


def short_names(models: Sequence[StudyModel]) -> dict[str, str]:
    """For each model's name, its shortest form that no other model has.

    `resnet50.tv_in1k` becomes `RN50` or, beside `resnet50.a1_in1k`, `RN50 tv`.
    """
    # A stand-in must not come to bear the name of the model that it stands in for.
    taken = {_letters(model.role) for model in models if model.stand_in}
    forms = {model.name: _forms(model.name) for model in models}
    for model in models:
        if model.stand_in:
            forms[model.name] = [form for form in forms[model.name] if _letters(form) not in taken] or [model.name]

    while True:
        uses = Counter(left[0] for left in forms.values())
        clashing = [left for left in forms.values() if uses[left[0]] > 1 and len(left) > 1]
        if not clashing:
            return {name: left[0] for name, left in forms.items()}
        for left in clashing:
            del left[0]


def rename(short: dict[str, str], own: Mapping[str, str]) -> None:
    """Replace some of the `short` names with the user's `own`."""
    for name in own:
        if name not in short:
            raise CaromError(f"These results have no model called {name!r}.{suggest(name, short)}")
    short.update(own)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _forms(name: str) -> list[str]:
    """Ways to write a name, from the shortest to the name itself."""
    if len(name) <= _SHORT_ENOUGH and not name.islower():
        return [name]
    local = _FOLDERS.sub("", name)
    bare = _ARGUMENTS.sub("", local)
    with_values = _ARGUMENTS.sub(lambda match: f" {_values(match[1])}", local)
    forms = [_abbreviate(text, tag) for tag in (False, True) for text in (bare, with_values)]
    return [*filter(str.strip, forms), local, name]


def _values(arguments: str) -> str:
    """`weights=best.pth,size=32` as `best,32`."""
    without_keys = re.sub(r"\w+\s*=\s*", "", arguments)
    return re.sub(r"\.[a-z]+\b", "", without_keys)


def _abbreviate(name: str, tag: bool) -> str:
    """`tag` keeps what tells two models of one architecture apart: a factory's file, or the start of timm's tag."""
    name = re.sub(r"([\w-]+)\.py:", r"\1:" if tag else "", name)
    name = re.sub(r"(?<=\w)\.([a-z][a-z0-9]*)_\w+", r" \1" if tag else "", name)
    name = _GEOMETRY.sub("", name.replace("torchvision:", "tv:" if tag else ""))
    for family, short in _FAMILIES.items():
        name = re.sub(rf"\b{family}", short, name)
    return _SIZES.sub(lambda size: size[0][0].upper(), name)
