"""What suits the machine: device, precision and chunk size."""

import ctypes
import logging
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import get_args

import torch

from carom.errors import CaromError, describe, suggest
from carom.syntax import Precision

_log = logging.getLogger(__name__)

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = get_args(Precision)

_IMAGENET_PIXELS = 224 * 224
_BYTES_PER_IMAGE = 160 * 2**20  # What ViT-B keeps for one backward pass at that size, in fp32.


@cache
def _fault(device: torch.device) -> str | None:
    """Why the device cannot compute. torch also counts a card whose driver is too old, or that it has no kernel for."""
    try:
        torch.ones(1, device=device).add(1).item()
    except Exception as error:
        return describe(error)
    return None


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or else CUDA, MPS or the CPU, whichever works first."""
    counts = {"cuda": torch.cuda.device_count, "mps": torch.mps.device_count, "cpu": lambda: 1}
    if name is None or name == "auto":
        for name in (kind for kind, count in counts.items() if count()):
            if _fault(torch.device(name)) is None:
                break
            _log.info("The %s device does not work, so it is left out. %s", name, _fault(torch.device(name)))
    try:
        device = torch.device(str(name).lower())
    except RuntimeError:
        raise CaromError(f"{name!r} is not a device. Use cpu, cuda, cuda:N or mps.") from None
    if device.type not in counts or (device.index or 0) >= counts[device.type]():
        raise CaromError(f"This machine has no device {device} that carom can use. Use cpu, or leave the device out.")
    if _fault(device):
        raise CaromError(f"The device {device} does not work. {_fault(device)} Use cpu, or leave the device out.")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def is_out_of_memory(error: BaseException) -> bool:
    """MPS and the CPU report it as a plain RuntimeError."""
    said = isinstance(error, RuntimeError) and any(words in str(error) for words in ("out of memory", "can't allocate"))
    return said or isinstance(error, torch.OutOfMemoryError)


def has_onednn(device: torch.device) -> bool:
    """Whether oneDNN's fused x86 kernels can run."""
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    return device.type == "cpu" and x86 and torch.backends.mkldnn.is_available()


def resolve_precision(precision: str, device: torch.device) -> str:
    """Turn "auto" into the fastest precision that the device computes natively."""
    if (precision := str(precision).lower()) not in PRECISIONS:
        known = ", ".join(PRECISIONS)
        raise CaromError(f"There is no precision {precision!r}.{suggest(precision, PRECISIONS)} Use one of {known}.")
    if precision == "int8" and not has_onednn(device):
        raise CaromError(f"int8 needs an x86 CPU, which {device} is not. Use the precision auto.")
    if precision != "auto":
        return precision
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "full"
    # oneDNN also accepts bf16 on plain AVX-512, where it emulates it slowly. It obeys ONEDNN_MAX_CPU_ISA.
    native = has_onednn(device) and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native and torch.ops.mkldnn._is_mkldnn_bf16_supported() else "full"


def chunk_size(device: torch.device, pixels: int) -> int:
    """How many copies go through the surrogate together. It never depends on a timing, so results repeat."""
    if device.type == "cuda":
        images = min(256, torch.cuda.get_device_properties(device).total_memory // (2 * _BYTES_PER_IMAGE))
    else:
        # A CPU is fastest while a layer's activations stay in its cache.
        images = 16 if device.type == "mps" else 8
    return max(1, min(round(images * _IMAGENET_PIXELS / pixels), 32 * images))


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Stop glibc from handing each chunk's activations back to the system, which costs a tenth in page faults."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt, trim_threshold, mmap_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -3, -4
    mallopt(mmap_max, 0)  # Else whatever exceeds the next limit is mapped afresh each time.
    mallopt(mmap_threshold, 32 << 20)
    mallopt(trim_threshold, 2**31 - 1)
    try:
        yield
    finally:
        # With the first setting, these are the limits that glibc grows to by itself in a program with large arrays.
        mallopt(trim_threshold, 64 << 20)
        mallopt(mmap_max, 65536)
