"""A folder of images with no label CSV. Which of its folders are classes, if any, depends on the model."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from statistics import fmean

from carom.data.classes import SYNSET, Classes, Match
from carom.data.files import Listing, identify
from carom.data.label_search import Findings
from carom.data.samples import Data, File, Sample
from carom.errors import CaromError

log = logging.getLogger(__name__)

UNLABELLED = "a plain folder, no labels"
OR_MODEL = "To let the surrogate label the images instead, use --labels model."

_SPLIT = re.compile(
    r"(.*[\W_])?(train(ing)?|test(ing)?|val(id|idation)?|dev|eval(uation)?|hold_?out)(set|data|images)?([\W_\d].*)?",
    re.IGNORECASE,
)
# Names by which people file pictures away: a year, a camera's folder, a part of a download, a usual album.
_FILING = re.compile(
    r"(.*\D)?(19|20)\d\d(\d{4})?(\D.*)?|\d{3}(canon|nikon|apple|media|msdcf|_.{4})|dcim"
    r"|(.*[\W_])?(images?|imgs?|photos?|pictures?|masks|thumb(nail)?s|part|batch|fold|shard|folder)[\W_]?\d*"
    r"|holidays?|vacations?|trips?|family|work|misc|downloads|screenshots",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Level:
    """The folders at one depth. In `val/cat/1.jpg`, `val` is at depth 0 and `cat` at depth 1."""

    depth: int
    names: list[str]
    parents: list[PurePosixPath]  # the folders that hold them
    repeated: bool  # two names or more occur under several parents, as classes do under splits
    loose: list[PurePosixPath]  # images that lie higher up, and so in none of these folders

    def __str__(self) -> str:
        return ", ".join(f"{name}/" for name in self.names[:4]) + (" and others" if len(self.names) > 4 else "")

    @property
    def splits(self) -> list[str]:
        """One such name alone may be a class: CIFAR-100 has trains, and ImageNet has a test tube."""
        splits = [name for name in self.names if _SPLIT.fullmatch(name)]
        return splits if len(splits) > 1 and 2 * len(splits) >= len(self.names) else []

    @property
    def filing(self) -> float:
        """The share of these names that tell where pictures were put, not what they show."""
        return 1.0 if self.splits else fmean(bool(_FILING.fullmatch(name)) for name in self.names)


@dataclass(frozen=True)
class Tree:
    """Every image under a folder."""

    root: Path
    paths: list[PurePosixPath]
    ids: list[str]
    limit: int | None

    def levels(self) -> list[Level]:
        levels = []
        for depth in range(max(len(path.parts) for path in self.paths) - 1):
            folders = {path.parts[: depth + 1] for path in self.paths if len(path.parts) > depth + 1}
            uses = Counter(folder[-1] for folder in folders)
            parents = sorted({PurePosixPath(*folder[:-1]) for folder in folders})
            repeated = sum(count > 1 for count in uses.values()) > 1
            loose = [path for path in self.paths if len(path.parts) <= depth + 1]
            levels.append(Level(depth, sorted(uses), parents, repeated, loose))
        return levels

    def plain(self) -> list[Sample]:
        named = zip(self.ids[: self.limit], self.paths, strict=False)
        return [Sample(image_id, None, None, File(self.root / path)) for image_id, path in named]

    def by_folder(self, level: Level) -> list[Sample]:
        """One image from each folder in turn, labelled with the folder's position in `level.names`."""
        positions = {name: position for position, name in enumerate(level.names)}
        labels = [positions[path.parts[level.depth]] for path in self.paths]
        taken: Counter[int] = Counter()
        turns = []
        for label in labels:
            turns.append(taken[label])
            taken[label] += 1
        order = sorted(range(len(labels)), key=turns.__getitem__)[: self.limit]
        return [Sample(self.ids[index], labels[index], None, File(self.root / self.paths[index])) for index in order]


@dataclass(frozen=True, kw_only=True)
class FolderData(Data):
    """Until `labels.align` has seen the model, the top folders stand in as the classes, if every image is in one."""

    tree: Tree
    levels: list[Level]
    findings: Findings
    choice: str | None  # the user's: "folders" or "model"


def open_folder(
    listing: Listing, findings: Findings, limit: int | None, label_base: int | None, choice: str | None
) -> Data:
    tree = Tree(listing.root, listing.images, identify(listing.images), limit)
    levels = tree.levels()
    top = levels[0] if levels and not levels[0].loose else None
    if top and len(top.names) == 1 and not SYNSET.fullmatch(top.names[0]):
        top = None  # a lone folder is more often `images` than a class
    if findings.listed and not top:
        return replace(findings.listed, samples=findings.listed.samples[:limit])
    return FolderData(
        tree.by_folder(top) if top else tree.plain(),
        "class folders" if top else UNLABELLED,
        label_names=top.names if top else None,
        label_base=label_base,
        tree=tree,
        levels=levels,
        findings=findings,
        choice=choice,
    )


@dataclass(frozen=True)
class _Fit:
    """Folders that could be the model's classes."""

    level: Level
    match: Match


def by_folders(data: FolderData, classes: Classes) -> Data | None:
    """The images labelled by the folders that are the model's classes. None if no folders are.

    Where the folders can be read in two ways, or seem to be classes and do not fit, this stops and says so.
    """
    levels = [level for level in data.levels if len(level.names) > 1]
    has_other_labels = bool(data.findings.listed or data.findings.unread)
    if levels and not data.findings.listed:
        _refuse_splits(data, levels[0])
    fit = _by_name(data, classes)
    if fit is None and levels and not data.findings.unread:
        fit = _by_shape(data, levels, classes)
    if fit is None:
        if levels and not has_other_labels:
            _refuse_misfit(data, levels[0], classes)
        return None
    level = fit.level
    if level.loose and has_other_labels:
        return None
    if level.loose:
        raise CaromError(
            f"The folders {level} seem to be the model's classes, but {data.tree.root / level.loose[0]} is in none of "
            f"them ({len(level.loose)} such in all). Move each into its class, or out of the data. {OR_MODEL}"
        )
    names = Data(data.tree.by_folder(level), "", label_base=data.label_base, pixel_max=data.pixel_max)
    labelled = names.relabelled(fit.match.classes.__getitem__, f"class folders, {fit.match.how}")
    return replace(labelled, class_names=dict(zip(fit.match.classes, level.names, strict=True)))


def _refuse_splits(data: FolderData, outer: Level) -> None:
    """Training and test images must not be measured as one set, and their folders are no classes."""
    if outer.splits and outer is not data.levels[-1] and data.choice != "folders":
        held_out = next((name for name in outer.splits if "train" not in name.lower()), outer.splits[0])
        raise CaromError(
            f"{data.tree.root} holds the splits {outer}, each with folders of its own. "
            f"Give one split as the data, such as {data.tree.root / outer.parents[0] / held_out}."
        )


def _by_name(data: FolderData, classes: Classes) -> _Fit | None:
    """The outermost folders that bear the names of classes. A lone folder counts only where nothing branches."""
    branching = [level for level in data.levels if len(level.names) > 1]
    for level in branching or [level for level in data.levels if not level.loose]:
        if match := classes.by_name(level.names):
            return _Fit(level, match)
    return None


def _by_shape(data: FolderData, levels: list[Level], classes: Classes) -> _Fit | None:
    """Folders that are numbered, or as many as the classes. That is weak evidence, so there must be no rival."""
    outer, *inner = levels
    candidates = [level for level in inner if level.repeated and level.filing < 1 and len(level.names) == classes.count]
    if _divides_the_data(outer, data.tree):
        candidates.insert(0, outer)
    fits = []
    for level in candidates:
        if match := classes.by_number(level.names, data.label_base) or classes.by_position(level.names):
            fits.append(_Fit(level, match))
    if data.choice == "folders":
        return next(iter(fits), None)
    likely = [fit for fit in fits if fit.level.filing < 1]
    if len(likely) > 1:
        raise CaromError(
            f"The classes in {data.tree.root} could be {likely[0].level} or, inside those, {likely[1].level}. "
            "Give one of the outer folders as the data, or use --labels folders if they are the classes."
        )
    if fits and not likely and not data.findings.listed:
        raise CaromError(
            f"{data.tree.root} has as many folders as the model has classes, but {outer} do not look like classes. "
            f"Give one of them as the data, or use --labels folders if they are classes. {OR_MODEL}"
        )
    return next(iter(likely), None)


def _divides_the_data(level: Level, tree: Tree) -> bool:
    """Whether its folders hold most of the images, and are not the months in `2023/01`."""
    dated = any(part.isdecimal() for part in level.parents[0].parts)
    return 2 * len(level.loose) < len(tree.paths) and not dated


def _refuse_misfit(data: FolderData, level: Level, classes: Classes) -> None:
    """Folders that fit no class are passed over only if they are clearly no labels for this model."""
    if data.choice != "folders":
        if not _divides_the_data(level, data.tree):
            return
        are_synsets = all(SYNSET.fullmatch(name) for name in level.names)
        related = are_synsets or 2 * sum(map(classes.mentions, level.names)) >= len(level.names)
        unrelated = not related and (level.filing >= 0.5 or classes.like_imagenet)
        if level.filing == 1 or unrelated:
            log.info("The folders %s are no classes of the model, so the images have no labels.", level)
            return
    raise classes.mismatch(level.names, f" {OR_MODEL}")
