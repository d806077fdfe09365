"""Notice from a model's clean predictions that the labels do not fit it."""

from collections.abc import Sequence

import numpy as np

from carom.data.samples import Data
from carom.errors import CaromError

_UNLIKELY = 0.01


def check_accuracy(data: Data, predictions: Sequence[int], labels: Sequence[int], classes: int) -> None:
    """Stop if a model's predictions on clean images show that the labels, or its preprocessing, are wrong."""
    predicted = np.asarray(predictions)
    expected = np.asarray(labels)
    count = len(expected)
    right = int((predicted == expected).sum())
    if not data.labelled or right == count:
        return
    found = f"The model gets {right} of {count} clean images right"

    def beats_chance(hits: int) -> bool:
        return 1 - _at_most(hits - 1, count, 1 / classes) < _UNLIKELY

    reordered = _best_order(predicted, expected)
    for offset in (-1, 1):
        hits = int((predicted == expected + offset).sum())
        if hits > right and hits >= reordered and 3 * hits >= count and beats_chance(hits):
            raise CaromError(f"{found}, but {hits} with the labels moved by {offset:+d}. {_fix(data, offset, classes)}")
    if reordered >= 0.75 * count and reordered - right >= max(0.25 * count, 4):
        raise CaromError(
            f"{found}, but {reordered} with the classes in another order. "
            "Give the order that it was trained with, as in MODEL(names=[dog,cat]), or correct the labels."
        )
    # Both tests are needed: on very few images, a working model cannot be told from chance either.
    if not beats_chance(right) and _at_most(right, count, (1 + 1 / classes) / 2) < _UNLIKELY:
        causes = [
            "its normalisation or input size is wrong (set MODEL(mean=...,std=...,size=...))",
            "the labels are in another class order, or from other classes than the model's",
        ]
        if len(np.unique(predicted)) > max(1, len(np.unique(expected)) // 2):  # bad input gives few distinct answers
            causes.reverse()
        raise CaromError(f"{found}, which is near chance. Most likely {causes[0]}. Otherwise {causes[1]}.")


def _fix(data: Data, offset: int, classes: int) -> str:
    """What to do about labels that fit once `offset` is added."""
    base = None if data.label_base is None else data.label_base - offset
    if base in (0, 1):
        return f"They seem to start at {base}: use --label-base {base}."
    if offset < 0:
        return "Correct the labels."
    drop = "Write MODEL(background=true)" if classes == 1001 else "Drop that output"
    return f"The model's class 0 may be a background class that the labels do not count. {drop}, or correct the labels."


def _at_most(hits: int, count: int, chance: float) -> float:
    from scipy.special import bdtr

    return float(bdtr(hits, count, chance)) if hits >= 0 else 0.0


def _best_order(predicted: np.ndarray, expected: np.ndarray) -> int:
    """How many are right under the best reordering of the labels. 0 with too few per class to tell."""
    from scipy.optimize import linear_sum_assignment

    present = np.unique(expected)
    if len(expected) < 2.5 * len(present):
        return 0
    known = np.isin(predicted, present)
    confusion = np.zeros((len(present), len(present)), dtype=int)
    np.add.at(confusion, (present.searchsorted(expected[known]), present.searchsorted(predicted[known])), 1)
    return int(confusion[linear_sum_assignment(confusion, maximize=True)].sum())
