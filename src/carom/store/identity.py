"""Telling models apart by what they do: comparing the fingerprints that a run folder stores.

Two questions are asked of the same outputs. Is this still the model that the folder was made with? Only the rounding of
another machine may differ. Is this the surrogate in another form? The rounding of another number format may differ too.
"""

import base64
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from carom.store.schema import Fingerprint, ModelInfo

Outputs = NDArray[np.float64]


class Tolerance(NamedTuple):
    of_variation: float  # a share of how much the outputs vary between probes
    of_size: float  # a share of their size, for outputs that barely vary


_SAME_MODEL = Tolerance(of_variation=1e-3, of_size=0.0)
_FULL_PRECISION_TWIN = Tolerance(of_variation=3e-3, of_size=0.0)
_LOW_PRECISION_TWIN = Tolerance(of_variation=5e-2, of_size=1e-2)
_FP32_ROUNDING = 2e-5  # of the logits' magnitude, between machines or formats
_NOISES = 5  # how many times its measured noise a model may be off

# However noisy it is, a twin is nearer than this share of the variation. Few classes leave more to chance.
_FURTHEST_TWIN = 0.45
_FURTHEST_TWIN_OF_FEW_CLASSES = 0.25
_FEW_CLASSES = 8

# Format 1 also stored a digest of each network's code here. An ensemble's weights came with format 2.
_IN_ONE_FORMAT = re.compile(r"; outputs=\S+ background=\S+ layers #\w+|ensemble=\(.*?\); ")


def pack(outputs: Outputs) -> str:
    return base64.b64encode(outputs.astype("<f4").tobytes()).decode()


def _unpack(fingerprint: Fingerprint) -> Outputs:
    numbers = np.frombuffer(base64.b64decode(fingerprint.outputs), dtype="<f4")
    return numbers.reshape(-1, fingerprint.columns).astype(np.float64)


def rms(values: Outputs) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _variation(outputs: Outputs) -> Outputs:
    """The part of the outputs that depends on the image."""
    return outputs - outputs.mean(axis=0)


def _agree(one: Fingerprint, other: Fingerprint, tolerance: Tolerance, noise: float) -> bool:
    first = _unpack(one)
    second = _unpack(other)
    if first.shape != second.shape:
        return False
    slack = _FP32_ROUNDING * one.magnitude + tolerance.of_size * rms(first) + _NOISES * noise
    # A large bias would hide a difference in how the two respond to images, so that is compared by itself too.
    whole_agrees = rms(first - second) <= tolerance.of_variation * rms(first) + slack
    variation_agrees = rms(_variation(first - second)) <= tolerance.of_variation * rms(_variation(first)) + slack
    return whole_agrees and variation_agrees


def same_outputs(one: Fingerprint, other: Fingerprint) -> bool:
    """Whether two fingerprints of the same weights show the same function."""
    repeats = one.machine is not None and one.machine == other.machine
    return _agree(one, other, _SAME_MODEL, 0.0 if repeats else max(one.noise, other.noise))


def are_twins(one: Fingerprint, other: Fingerprint) -> bool:
    """Whether two classifiers are one, perhaps in other precisions or file formats."""
    if one.saturated and other.saturated:
        return False  # Any two accurate models give the same hard labels.
    rounded = [each for each in (one, other) if each.low_precision]
    if not rounded:
        return _agree(one, other, _FULL_PRECISION_TWIN, 0.0)
    share = _FURTHEST_TWIN_OF_FEW_CLASSES if one.columns < _FEW_CLASSES else _FURTHEST_TWIN
    furthest = share * rms(_variation(_unpack(one)))
    noise = min(max(each.noise for each in rounded), furthest / _NOISES)
    return _agree(one, other, _LOW_PRECISION_TWIN, noise)


def preprocessing(behaviour: str) -> str:
    """A model's `behaviour`, less what only one of the formats stores."""
    return _IN_ONE_FORMAT.sub("", behaviour)


def difference(stored: ModelInfo, now: ModelInfo) -> str | None:
    """What tells `now` from a stored model, in the words of a refusal. None if nothing that is stored does."""
    if stored.digest != now.digest:
        return "weights"
    if not (stored.fingerprints and now.fingerprints):
        return None if preprocessing(stored.behaviour) == preprocessing(now.behaviour) else "preprocessing"
    if stored.behaviour != now.behaviour or len(stored.fingerprints) != len(now.fingerprints):
        return "preprocessing"
    if not all(map(same_outputs, stored.fingerprints, now.fingerprints)):
        return "preprocessing or code"
    return None


def is_conclusive(stored: ModelInfo) -> bool:
    """Whether `difference` would find an edit. Format 1 has no fingerprints, and saturated outputs show little."""
    return bool(stored.fingerprints) and not any(each.saturated for each in stored.fingerprints)
