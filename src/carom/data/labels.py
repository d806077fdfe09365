"""Fit the data's labels to a model's classes."""

from collections.abc import Sequence
from dataclasses import replace

from carom.data.classes import Classes, Match
from carom.data.folders import OR_MODEL, UNLABELLED, FolderData, by_folders
from carom.data.samples import Data
from carom.errors import CaromError

_WITH_BACKGROUND = 1001


def align(data: Data, names: Sequence[str] | None, synsets: Sequence[str] | None, classes: int) -> Data:
    """Return the data with labels that index a model's `classes`, given its class names and synsets if it has them.

    Labels that are present are used, or this stops and names them.
    """
    model = Classes(names, synsets, classes)
    return _align_folder(data, model) if isinstance(data, FolderData) else _align_labels(data, model)


def _align_folder(data: FolderData, model: Classes) -> Data:
    """Choose between a folder's class folders, a label file found in it, and no labels."""
    unlabelled = data.relabelled(lambda _: None, UNLABELLED)
    if data.choice == "model":
        return unlabelled
    from_folders = by_folders(data, model)
    if data.findings.listed:
        from_file = _align_labels(replace(data.findings.listed, pixel_max=data.pixel_max), model)
        if from_folders is None:
            return replace(from_file, samples=from_file.samples[: data.tree.limit])
        _refuse_disagreement(from_folders, from_file)
    if from_folders:
        return from_folders
    if data.findings.unread:
        or_folders = " If the folders are the classes, use --labels folders." if data.levels else ""
        raise CaromError(
            f"{data.tree.root} seems to have labels that carom cannot use as they are. "
            f"{' '.join(data.findings.unread[:4])} Give the label file with --labels FILE.{or_folders} {OR_MODEL}"
        )
    if data.choice == "folders":
        raise CaromError(f"The images in {data.tree.root} are not in class folders. Leave out --labels folders.")
    return unlabelled


def _refuse_disagreement(from_folders: Data, from_file: Data) -> None:
    listed = {sample.source: sample.label for sample in from_file.samples}
    for sample in from_folders.samples:
        if listed.get(sample.source, sample.label) != sample.label:
            raise CaromError(
                f"{sample.id} is of class {sample.label} by its folder, and {listed[sample.source]} by the label file "
                f"({from_file.layout}). Choose with --labels folders or --labels FILE."
            )


def _align_labels(data: Data, model: Classes) -> Data:
    if data.label_names is not None:
        match = _match(data, data.label_names, model)
        aligned = data.relabelled(match.classes.__getitem__, f"{data.layout}, {match.how}")
        data = replace(aligned, class_names=dict(zip(match.classes, data.label_names, strict=True)))
    elif data.highest_label == model.count:  # no 0, and one too many for labels that start at 0
        data = replace(data.relabelled(lambda label: label - 1, data.layout.replace("from 0", "from 1")), label_base=1)
    elif data.counts_background and model.count == _WITH_BACKGROUND:
        layout = f"{data.layout}, after the model's background class"
        data = replace(data.relabelled(lambda label: label + 1, layout), label_base=0)
    _refuse_unknown_classes(data, model.count)
    return data


def _match(data: Data, names: list[str], model: Classes) -> Match:
    match = model.by_name(names)
    if match is None and data.own_numbers:
        match = _by_own_numbers(names, model)
    if match is None:
        match = model.by_number(names, data.label_base) or model.by_position(names)
    if match is None:
        raise model.mismatch(names, f" {OR_MODEL}")
    return match


def _by_own_numbers(names: list[str], model: Classes) -> Match | None:
    """The data's numbers serve where the names are only spelt differently, and none of them says otherwise."""
    if len(names) != model.count and (model.names or all(name.isdecimal() for name in names)):
        return None
    for number, name in enumerate(names if model.names else []):
        if model.called(name) and number not in model.called(name):
            return None
    return Match(list(range(len(names))), "by its own class numbers")


def _refuse_unknown_classes(data: Data, classes: int) -> None:
    base = data.label_base or 0
    for sample in data.samples:
        for kind, value in (("label", sample.label), ("target", sample.target)):
            if value is not None and value >= classes:
                raise CaromError(
                    f"{sample.id} has the {kind} {value + base} ({data.layout}), but the model's {classes} classes run "
                    f"from {base} to {classes - 1 + base}. Use a model trained on these classes, or --label-base 1 if "
                    "the labels start at 1 or keep 0 for a background class."
                )
