"""A few images of a run or study: what was changed, what each victim then saw, and where models looked."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from carom.data.images import read_image
from carom.draws import Draws
from carom.errors import CaromError
from carom.loading import load_model
from carom.models.inspect import weights_digest
from carom.report.attention import grad_cam, may_load
from carom.report.exports import Entry
from carom.report.findings import Findings, Row, within
from carom.runs.sources import behaviour
from carom.store.schema import ABSTAINED, ImageRecord, SurrogateInfo, VictimInfo

T = TypeVar("T")

KEEP = 0.9  # NGI's default share of pixels that the mask keeps
_IMAGES, _ATTACKS, _SIDE = 6, 3, 224
_EXPLAINED_IMAGES, _EXPLAINED_MODELS = 2, 4


@dataclass
class Example:
    record: ImageRecord
    clean: Tensor
    adversarial: list[Tensor]  # one for each attack shown
    answers: list[list[Entry]] = field(default_factory=list)  # a victim's name, then its answer on each picture

    @property
    def pictures(self) -> list[tuple[str, str]]:
        """Each attack's perturbation, with its largest change stretched to the full range, and its result."""
        changes = [image.float() - self.clean for image in self.adversarial]
        stretched = [(127.5 + 127.5 * change / change.abs().max().clamp(min=1)).byte() for change in changes]
        # Averaging neighbours would fade a perturbation, which is mostly fine detail.
        shown = [thumbnail(change, Image.Resampling.NEAREST) for change in stretched]
        return list(zip(shown, map(thumbnail, self.adversarial), strict=True))


def data_uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def thumbnail(image: Tensor, resample: Image.Resampling = Image.Resampling.BICUBIC) -> str:
    """An 8-bit RGB image, for the page."""
    picture, file = Image.fromarray(image.permute(1, 2, 0).numpy()), io.BytesIO()
    scale = _SIDE / max(picture.size)
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    picture.resize(size, Image.Resampling.NEAREST if scale > 1 else resample).save(
        file, "JPEG", quality=80, subsampling=0
    )
    return data_uri("jpeg", file.getvalue())


def _spread(items: Sequence[T], count: int) -> list[T]:
    """Up to `count` items, evenly spaced from the first to the last."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def _shortened(names: list[str]) -> list[str]:
    """ImageNet's names are lists of synonyms. The first is enough, unless two classes share it."""
    firsts = [name.partition(", ")[0] for name in names]
    uses = Counter(firsts)
    return [first if uses[first] == 1 else name for first, name in zip(firsts, names, strict=True)]


class Gallery:
    """Evenly spaced images, so none is chosen for its outcome, under a few of the first surrogate's attacks."""

    def __init__(self, findings: Findings) -> None:
        self.findings, self.rows = findings, self._choose(findings)
        self._names = _shortened(self.rows[0].folder.class_names() or [])
        common = set.intersection(*({record.id for record in row.folder.images()} for row in self.rows))
        chosen = _spread([record for record in self.rows[0].folder.images() if record.id in common], _IMAGES)
        self.examples = [example for record in chosen if (example := self._read(record))]
        for victim in findings.victims:
            self._add_answers(victim.name, victim.specs[0])

    @staticmethod
    def _choose(findings: Findings) -> list[Row]:
        """The attack that transfers best, its baseline and the first others that have the same clean images."""
        rows = findings.groups()[0][1]
        best = max(rows, key=lambda row: row.results.transfer_mean or 0)
        rows = [
            row for row in rows if (row.results.size, row.results.target) == (best.results.size, best.results.target)
        ]
        others = sorted(rows, key=lambda row: not row.gradients)  # the noise control comes last
        chosen = [row for row in dict.fromkeys([best, findings.baseline(best), *others]) if row in rows][:_ATTACKS]
        return [row for row in rows if row in chosen]

    def _read(self, record: ImageRecord) -> Example | None:
        """None where the images are gone: a folder is often sent without them."""
        paths = [self.rows[0].folder.clean(record.id), *(row.folder.adversarial(record.id) for row in self.rows)]
        if not all(within(self.findings.path, path).is_file() for path in paths):
            return None
        clean, *adversarial = map(read_image, paths)
        return Example(record, clean, adversarial) if all(one.shape == clean.shape for one in adversarial) else None

    def _add_answers(self, name: str, spec: str) -> None:
        wanted = {example.record.id for example in self.examples}
        records = [{one.id: one for one in row.folder.predictions(spec) if one.id in wanted} for row in self.rows]
        mark = "*" * self.rows[0].results.victims[spec].white_box
        for example in self.examples:
            seen = [by_id[example.record.id] for by_id in records]
            clean = Entry(self.class_name(seen[0].clean), style="" if seen[0].clean_correct else "wrong")
            attacked = [Entry(self.class_name(one.adversarial), style="fooled" if one.fooled else "") for one in seen]
            example.answers.append([Entry(name + mark), clean, *attacked])

    def class_name(self, index: int) -> str:
        if index == ABSTAINED:
            return "(abstained)"
        return self._names[index] if 0 <= index < len(self._names) else f"class {index}"

    def attention(
        self, named: Sequence[str]
    ) -> tuple[list[tuple[Example, dict[str, list[tuple[str, str]]]]], list[str]]:
        """For some examples, each model's (map, predicted class) on every picture; and notes on models left out.

        `named` are models that the user asks for. Without any, those of the folder that are safe to load are used.
        """
        results = self.rows[0].results
        infos: list[SurrogateInfo | VictimInfo] = [*results.surrogates, *results.victims.values()]
        scored = {name: info for info in infos for name in (info.name, info.spec) if name}
        published = [
            spec for spec in dict.fromkeys(info.spec for info in infos) if spec and not named and may_load(spec)
        ]
        examples = [(example, dict[str, list[tuple[str, str]]]()) for example in self.examples[:_EXPLAINED_IMAGES]]
        if not examples:
            return [], []
        specs = named or _spread(published, _EXPLAINED_MODELS)
        notes = []
        for spec in specs:
            try:
                model = load_model(spec)
                if (info := scored.get(spec)) and (weights_digest(model), behaviour(model)) != (
                    info.digest,
                    info.behaviour,
                ):
                    raise CaromError(f"its weights or preprocessing are not those that were scored as {info.spec}")
                for example, maps in examples:
                    maps[spec] = self._explain(model, example, results.channels, results.classes)
            except CaromError as error:
                notes.append(f"No Grad-CAM for {spec}: {str(error).rstrip('.')}.")
                if named:
                    raise CaromError(notes[-1]) from None
        return [(example, maps) for example, maps in examples if maps], notes

    def _explain(self, model: torch.nn.Module, example: Example, channels: int, classes: int) -> list[tuple[str, str]]:
        clean = example.clean[None] / 255
        masked = clean * Draws.of(clean, 0).coin("mask", KEEP, (1, *clean.shape[2:]))
        images = torch.cat([clean, masked, torch.stack(example.adversarial) / 255])
        with torch.no_grad():
            if (found := model(images[:1, :channels]).shape[1]) != classes:
                raise CaromError(f"it has {found} classes, and these results have {classes}")
        maps, predictions = grad_cam(model, images[:, :channels])
        colours = torch.from_numpy(colormaps["turbo"](maps)[..., :3]).permute(0, 3, 1, 2)
        overlays = ((images + colours) * 127.5).byte()
        return list(zip(map(thumbnail, overlays), map(self.class_name, predictions), strict=True))
