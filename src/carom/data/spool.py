"""Random access to what can only be read in order, without holding it in memory."""

import tempfile
from collections.abc import Iterable

import numpy as np

from carom.errors import CaromError


def spool(chunks: Iterable[bytes]) -> np.ndarray:
    """The bytes of all `chunks`, mapped from a nameless temporary file that goes when the array does."""
    with tempfile.TemporaryFile(buffering=2**20) as file:
        for chunk in chunks:
            try:
                file.write(chunk)
            except OSError as error:
                raise CaromError(
                    f"Cannot unpack the data into {tempfile.gettempdir()}: {error.strerror}. "
                    "Use --limit, or set TMPDIR to a larger disk."
                ) from None
        file.flush()
        return np.memmap(file, np.uint8, "r") if file.tell() else np.empty(0, np.uint8)
