"""The verdicts that an audit counts: the user's module, called plainly, on draws that no attack has seen."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from carom.audits.schema import Verdict
from carom.draws import Draws, lending
from carom.engine.judge import DRAWS
from carom.runs.classifiers import Classifier
from carom.runs.probes import Probes
from carom.sites.members import has_random_defence
from carom.store.schema import ABSTAINED

_CLOSE_CALL = 0.02  # Of the logits' size. Another batch rounds differently by less, even in half precision.


class Verdicts:
    """Judges float images of one shape. An image's verdict does not depend on the others that come with it."""

    def __init__(self, classifier: Classifier, probes: Probes, seed: int) -> None:
        self._classifier = classifier
        self._seed = seed
        self.reference = classifier.measure(probes.images)
        is_random = self.reference.random or has_random_defence(classifier.model)
        self.draws = DRAWS if is_random else 1

    def labels(self, images: Tensor) -> list[int]:
        """The model's own most frequent answer for each image."""
        answers = _answers(self._logits(images, "labels"))
        return [_most_frequent(each) for each in answers.tolist()]

    def __call__(self, images: Tensor, labels: Sequence[int], eps: float) -> list[Verdict]:
        """Each budget gets draws of its own, also where the attack left an image as it was."""
        logits = self._logits(images, repr(eps))
        return [_verdict(draws, label) for draws, label in zip(logits, labels, strict=True)]

    def _logits(self, images: Tensor, purpose: str) -> Tensor:
        """Of shape (images, draws, classes)."""
        streams = Draws.of(images, self._seed).at("audit's verdict", purpose)
        return torch.stack([self._one_draw(images, streams.at(number)) for number in range(self.draws)], dim=1)

    def _one_draw(self, images: Tensor, streams: Draws) -> Tensor:
        def ask(rows: Tensor) -> Tensor:
            own = streams.take(rows.numpy().astype(np.int64))
            with lending(own):
                return self.reference.logits(images[rows], int(own.keys[0])).double()

        size = self._classifier.batch_size(images[0])
        logits = torch.cat([ask(rows) for rows in torch.arange(len(images)).split(size)])
        if size > 1:
            # Kernels round differently for each batch size, and an attack's best point can lie on the boundary.
            for row in _close_calls(logits).nonzero():
                logits[row] = ask(row)
        return logits


def _close_calls(logits: Tensor) -> Tensor:
    first, second = logits.topk(2).values.T
    size = logits.nan_to_num(0, 0, 0).abs().amax(1).clamp(min=1)
    return first - second < _CLOSE_CALL * size


def _answers(logits: Tensor) -> Tensor:
    """The predicted classes. Logits that are all −inf abstain, and so do any with a NaN."""
    best, chosen = logits.max(dim=-1)
    return chosen.where(best > -torch.inf, ABSTAINED)


def _most_frequent(answers: Sequence[int]) -> int:
    return Counter(answers).most_common(1)[0][0]


def _verdict(logits: Tensor, label: int) -> Verdict:
    """`logits` has a row for each draw."""
    wrong = [answer for answer in _answers(logits).tolist() if answer != label]
    rivals = logits.index_fill(1, torch.tensor(label), -torch.inf).amax(1)
    margin = float((logits[:, label] - rivals).mean())
    verdict = Verdict(
        prediction=label,
        right=(len(logits) - len(wrong)) / len(logits),
        margin=margin if math.isfinite(margin) else None,
    )
    if not verdict.correct:
        verdict.prediction = _most_frequent(wrong)
    return verdict
