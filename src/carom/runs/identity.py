"""A model is what it does: its weights, and its outputs on the probe images. This measures both."""

import math
import platform
import re
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from carom.defences.defended import Defended
from carom.models.ensemble import Ensemble
from carom.models.inspect import networks, origins, tensor_hash, weights_digest
from carom.runs.classifiers import Classifier
from carom.runs.probes import Probes
from carom.runs.sources import NamedModel, behaviour
from carom.store.identity import Outputs, are_twins, pack, preprocessing, rms, same_outputs
from carom.store.schema import Fingerprint, ModelInfo, SurrogateInfo

# How much of a victim the attack had: all of it, only weights, or nothing.
Access = Literal["white", "grey", "black"]

_COLUMNS = 16
_LOWEST_LOGIT = -100.0  # stands for the logarithm of a probability that underflowed
_DIMMING = 0.006  # about a grey level, which changes how an 8-bit input is rounded
_HASH_BYTES = 4
_ROW = 1024  # values that are read to judge a tensor
_DRAW_SETTINGS = re.compile(r"\b(seed|samples)=-?\d+")


def identify(named: NamedModel, classifier: Classifier, probes: Probes) -> ModelInfo:
    """Measure the loaded model of `named`."""
    model = classifier.model
    fingerprints = []
    for defences, inner in _classifiers_in(model):
        measured = classifier if inner is model else Classifier(named.name, inner, classifier.worker)
        fingerprints.append(_fingerprint(measured, probes.images, "+".join(defences) or None))
    return ModelInfo(
        name=named.name,
        spec=named.spec,
        origins=origins(model),
        digest=weights_digest(model),
        behaviour=behaviour(model),
        probes=probes.digest,
        fingerprints=fingerprints,
    )


def _classifiers_in(model: nn.Module, defences: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], nn.Module]]:
    """Each classifier inside carom's own ensembles and defences, with the defences in front of it.

    Their settings say all that those do, and a defence can cost a thousand passes for each image.
    """
    if isinstance(model, Ensemble):
        for member in model.members:
            yield from _classifiers_in(member, defences)
    elif isinstance(model, Defended) and all(type(each).__module__.startswith("carom.") for each in model.defences):
        yield from _classifiers_in(model.model, (*defences, model.settings()))
    else:
        yield defences, model


def _fingerprint(classifier: Classifier, probes: Tensor, defences: str | None) -> Fingerprint:
    logits = _logits(classifier, probes, seed=0)
    outputs = _summarised(logits)
    weights = _weights(classifier.model)
    low_precision = _is_low_precision(weights)
    machine: str | None = _machine(classifier.worker.device)
    if classifier.varies and not np.array_equal(logits, _logits(classifier, probes, seed=0)):
        machine = None
    noise = _noise(classifier, probes, outputs) if low_precision or classifier.varies else 0.0
    return Fingerprint(
        defences=defences,
        tensors=sorted({tensor_hash(weight)[:_HASH_BYTES].hex() for weight in weights}),
        outputs=pack(outputs),
        columns=outputs.shape[1],
        magnitude=rms(logits),
        noise=noise,
        low_precision=low_precision,
        saturated=_is_saturated(logits),
        machine=machine,
    )


def _noise(classifier: Classifier, probes: Tensor, outputs: Outputs) -> float:
    """How far two calls differ by rounding and by draws.

    Dimming the probes in two slight steps moves an exact model's outputs along a straight line. The second difference
    cancels that line, and leaves the noise of three calls, with six times the variance of one.
    """
    dim = _summarised(_logits(classifier, probes * (1 - _DIMMING), seed=1))
    dimmer = _summarised(_logits(classifier, probes * (1 - 2 * _DIMMING), seed=2))
    return rms(outputs - 2 * dim + dimmer) / math.sqrt(3)


def _logits(classifier: Classifier, probes: Tensor, seed: int) -> Outputs:
    # One at a time, so that a fingerprint does not depend on the batch size.
    rows = [classifier.logits(probe[None], seed * len(probes) + number) for number, probe in enumerate(probes)]
    logits = torch.cat(rows).double().numpy()
    return np.nan_to_num(logits, nan=0.0, posinf=-_LOWEST_LOGIT, neginf=_LOWEST_LOGIT)


def _summarised(logits: Outputs) -> Outputs:
    """Centred logits. Many classes are projected on a few fixed directions, which keeps distances about the same."""
    centred = logits - logits.mean(axis=1, keepdims=True)
    classes = centred.shape[1]
    if classes <= _COLUMNS:
        return centred
    return centred @ np.random.RandomState(0).normal(0, classes**-0.5, (classes, _COLUMNS))


def _is_saturated(logits: Outputs) -> bool:
    """Whether most probes get the same scores but for their order, as from a model that gives only its label."""
    return 2 * len(np.unique(np.sort(logits, axis=1), axis=0)) <= len(logits)


def _machine(device: torch.device) -> str:
    """What decides a model's rounding and its draws."""
    kernels = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    return f"{device.type} {platform.machine()} {kernels} torch {torch.__version__}"


def _weights(model: nn.Module) -> list[Tensor]:
    """The tensors that were learnt. Counters, constants and a normalisation's few numbers are left out."""
    weights = []
    for network in networks(model):
        for entry in network.state_dict().values():
            values = entry if isinstance(entry, tuple) else [entry]  # A quantised layer packs its weight and bias.
            weights += [value.detach() for value in values if isinstance(value, Tensor) and _is_learnt(value)]
    return weights


def _is_learnt(value: Tensor) -> bool:
    if value.numel() <= 3 or value.dtype in (torch.int64, torch.bool):
        return False
    if value.is_quantized or value.layout != torch.strided:
        return True
    flat = value.flatten()
    return bool((flat != flat[0]).any())


def _is_low_precision(weights: Sequence[Tensor]) -> bool:
    """Whether any weights have fewer than 32 bits or were rounded to fewer. Those of a graph cannot be seen, so may."""
    matrices = [weight for weight in weights if weight.ndim > 1 and weight.layout == torch.strided]
    if not matrices or any(not weight.is_floating_point() for weight in matrices):
        return True
    largest = max(matrices, key=Tensor.numel)
    row = largest[0].flatten()[:_ROW].cpu().double()
    if any(torch.equal(row, row.to(dtype).double()) for dtype in (torch.float16, torch.bfloat16)):
        return True
    # Weights that were quantised and turned back into floats lie a whole number of steps apart.
    gaps = row.unique().diff()
    steps = gaps / gaps.min() if len(gaps) else gaps
    return bool(((steps - steps.round()).abs() < 0.01).all())


def access(victim: ModelInfo, model: nn.Module, surrogates: Sequence[SurrogateInfo]) -> Access:
    """How much of the victim, which is loaded as `model`, an attack on these surrogates had."""
    attacked = [surrogate for surrogate in surrogates if surrogate.weight > 0]
    if not all(surrogate.fingerprints for surrogate in attacked):
        return _access_by_digest(victim, model, attacked)
    members: list[Access] = []
    for inner in victim.fingerprints:
        found = [
            _access_to(inner, seen, victim.digest == surrogate.digest)
            for surrogate in attacked
            for seen in surrogate.fingerprints
        ]
        members.append("white" if "white" in found else "grey" if "grey" in found else "black")
    return members[0] if len(set(members)) == 1 else "grey"


def _access_to(victim: Fingerprint, surrogate: Fingerprint, same_digest: bool) -> Access:
    own = set(victim.tensors)
    seen = set(surrogate.tensors)
    is_same = (same_digest or (bool(own) and own == seen)) and same_outputs(surrogate, victim)
    is_member = bool(own) and own < seen  # The surrogate is the user's own ensemble.
    if is_same or is_member or are_twins(surrogate, victim):
        return "white" if _saw_defences(victim.defences, surrogate.defences) else "grey"
    return "grey" if seen and seen <= own else "black"


def _saw_defences(victim: str | None, surrogate: str | None) -> bool:
    """An attack that averages over a random defence's draws has seen it, whatever the seed."""
    return victim is None or _DRAW_SETTINGS.sub("", victim) == _DRAW_SETTINGS.sub("", surrogate or "")


def _access_by_digest(victim: ModelInfo, model: nn.Module, surrogates: Sequence[SurrogateInfo]) -> Access:
    """For format 1, which knows a surrogate only by its weights and by carom's preprocessing."""
    for surrogate in surrogates:
        saw_everything = preprocessing(surrogate.behaviour).endswith(preprocessing(victim.behaviour))
        if surrogate.digest == victim.digest and saw_everything:
            return "white"
    digests = {surrogate.digest for surrogate in surrogates}
    parts = (part for part in model.modules() if next(part.children(), None) is not None)
    return "grey" if victim.digest in digests or any(weights_digest(part) in digests for part in parts) else "black"
