"""Find an architecture's weights among the tensors of a checkpoint."""

import logging
import re
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from carom.errors import CaromError

State = Mapping[str, Tensor]

NORMALISER = re.compile(r"(?<![a-z])(?<!running_)(mean|std|mu|sigma)$")
# What training leaves among a network's weights: losses, auxiliary heads, counters and a profiler's totals.
_UNUSED = re.compile(r"^(criterion|loss|aux)|(num_batches_tracked|n_averaged|total_ops|total_params)$", re.IGNORECASE)
_RESPELLINGS = (
    (r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.", ""),  # torch's wrappers
    (r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2."),  # torchvision's published DenseNets
    (r"\bmlp\.linear_1\.", "mlp.0."),  # and its vision transformers
    (r"\bmlp\.linear_2\.", "mlp.3."),
)
_ADVICE = "Name the architecture that it was saved from, with the same classes and channels."


def load_weights(
    module: nn.Module, state: State, source: object, *, key: str | None = None, advice: str = _ADVICE
) -> dict[str, Tensor]:
    """Fill every weight of `module` from `state`, or refuse: none may be left random. Returns the tensors left over.

    The weights may be under any prefix. `key` is the start of it, where the file holds more than one network.
    """
    own = module.state_dict(keep_vars=True)
    names = _plain_names(own)
    wanted = {plain: own[name] for plain, name in names.items()}
    state = {plain: state[name] for plain, name in _plain_names(state).items()}
    prefixes = _prefixes(state, wanted)
    if key is not None:
        (start,) = _plain_names([f"{key}.".lstrip(".")])  # key=. is the top level
        prefixes = [start] if start in prefixes else [prefix for prefix in prefixes if prefix.startswith(start)]
        if not prefixes:
            raise CaromError(f"{source} has no weights of {type(module).__name__} under {key}. Leave out key=.")
    computed = _plain_names(dict(module.named_buffers())).keys()  # older versions saved tables that are now made anew
    problems = {prefix: _problems(under(prefix, state), wanted, computed) for prefix in prefixes or [""]}
    fitting = [prefix for prefix in problems if not problems[prefix]]
    if not fitting:
        closest = next(iter(problems.values()))
        raise CaromError(f"{source} does not fit {type(module).__name__}: it {', and '.join(closest)}. {advice}")

    copies = {prefix: {name: state[prefix + name] for name in wanted if prefix + name in state} for prefix in fitting}
    used = {prefix + name for prefix, copy in copies.items() for name in copy}
    left = {name: tensor for name, tensor in state.items() if name not in used}
    _refuse_two_readings(copies, wanted, left if key is None else {}, source)
    if fitting[0] or left:
        logging.getLogger(__name__).info("%s: read %s*, and left %d other tensors", source, fitting[0], len(left))
    weights = OrderedDict((names[name], tensor) for name, tensor in copies[fitting[0]].items())
    weights._metadata = getattr(own, "_metadata", None)  # type: ignore[attr-defined]  # the layers' versions
    module.load_state_dict(weights, strict=False, assign=any(tensor.is_meta for tensor in wanted.values()))
    return left


def under(prefix: str, state: State) -> dict[str, Tensor]:
    """The tensors whose keys begin with `prefix`, without it."""
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}


def _plain_names(keys: Iterable[str]) -> dict[str, str]:
    """Each key under a spelling that does not depend on wrappers or a library's version."""
    names = {key: key for key in keys}
    for key in list(names):
        plain = key
        for pattern, replacement in _RESPELLINGS:
            plain = re.sub(pattern, replacement, plain)
        if plain not in names:
            names[plain] = names.pop(key)
    return names


def _prefixes(state: State, wanted: State) -> list[str]:
    """What stands before wanted names in the file, the most common first."""
    counts: Counter[str] = Counter()
    for key in state:
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            if key[start:] in wanted:
                counts[key[:start]] += 1
    return [prefix for prefix, _ in counts.most_common()]


def _problems(found: State, wanted: State, computed: Iterable[str]) -> list[str]:
    filled = {id(wanted[key]) for key in found if key in wanted}  # layers that share a weight may save it once
    missing = [key for key in wanted if id(wanted[key]) not in filled and not key.endswith("num_batches_tracked")]
    unknown = sorted(found.keys() - wanted.keys() - set(computed))
    extra = [key for key in unknown if not _UNUSED.search(key) and not NORMALISER.search(key)]
    misshapen = [key for key in wanted if key in found and found[key].shape != wanted[key].shape]
    problems = []
    if missing:
        problems.append(f"lacks {len(missing)} weights, such as {missing[0]}")
    if extra:
        problems.append(f"has an extra {len(extra)} weights, such as {extra[0]}")
    for key in sorted(misshapen, key=lambda key: -wanted[key].ndim)[:1]:
        problems.append(f"has {key} of shape {tuple(found[key].shape)}, not {tuple(wanted[key].shape)}")
    return problems


def _refuse_two_readings(copies: Mapping[str, State], wanted: State, left: State, source: object) -> None:
    """The file may hold a second set of weights, such as an average, or a head that was trained on top of them."""
    first, *others = copies.values()
    options = " or ".join(f"key={prefix.removesuffix('.') or '.'}" for prefix in copies)
    if not all(torch.equal(first[name], other[name]) for other in others for name in first.keys() & other.keys()):
        raise CaromError(f"{source} holds several sets of weights, such as an EMA copy. Choose one: add {options}.")
    widths = {side for tensor in wanted.values() if tensor.ndim == 2 for side in tensor.shape}
    for name, tensor in left.items():
        if name.endswith(".weight") and tensor.ndim == 2 and tensor.shape[1] in widths and "aux" not in name.lower():
            raise CaromError(
                f"{source} also holds the layer {name}, which may belong to the classifier. "
                f"Give the whole model as file.py:factory, or add {options} to leave that layer out."
            )
