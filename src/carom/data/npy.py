"""Map NumPy's files into memory. `np.load` would read an .npz array whole, and nothing here unpickles."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Literal

import numpy as np
from numpy.lib import format as npy_format

from carom.data.spool import spool
from carom.errors import CaromError

_BLOCK = 2**22
_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the two fields between it and the member's bytes


@dataclass(frozen=True)
class StoredArray:
    """An array in a file, of which only the header has been read."""

    path: Path
    member: zipfile.ZipInfo | None  # None for an .npy file
    shape: tuple[int, ...]
    dtype: np.dtype
    order: Literal["C", "F"]
    start: int  # of its values, within the file or member

    @property
    def name(self) -> str:
        return self.member.filename.removesuffix(".npy") if self.member else self.path.stem

    def __str__(self) -> str:
        return f"The array {self.name} in {self.path}" if self.member else str(self.path)

    def load(self, rows: int | None = None) -> np.ndarray:
        """Its first `rows`, which stay on the disk until they are used."""
        if self.dtype.hasobject:
            raise CaromError(
                f"{self} holds pickled Python objects, which could run code and are never loaded. "
                "Save a plain array of numbers or text; images of several sizes need a folder."
            )
        with _reading(self.path):
            size = self.member.file_size if self.member else self.path.stat().st_size
            if size < self.start + math.prod(self.shape) * self.dtype.itemsize:
                raise EOFError("it ends before its array does")
            if self.member and self.member.compress_type != zipfile.ZIP_STORED:
                return self._inflate(self.member, rows)
            if self.member and (rows is None or rows >= self.shape[0]):
                _verify(self.path, self.member)
            offset = self.start + (_member_start(self.path, self.member) if self.member else 0)
            return np.memmap(self.path, self.dtype, "r", offset, self.shape, self.order)[:rows]

    def _inflate(self, member: zipfile.ZipInfo, rows: int | None) -> np.ndarray:
        count = self.shape[0]
        if rows and self.order == "C":  # in Fortran order, every row is spread over the whole file
            count = min(count, rows)
        shape = (count, *self.shape[1:])
        size = math.prod(shape) * self.dtype.itemsize
        with zipfile.ZipFile(self.path) as archive, archive.open(member) as stream:
            stream.read(self.start)
            values = spool(stream.read(min(_BLOCK, size - done)) for done in range(0, size, _BLOCK))
        return values.view(self.dtype).reshape(shape, order=self.order)[:rows]


def stored_arrays(path: Path) -> list[StoredArray]:
    """The array of an .npy file, or those of an .npz file, whichever its suffix says."""
    with _reading(path), path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        if not is_archive:
            return [_read_header(path, None, file)]
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            return [_read_header(path, member, archive.open(member)) for member in members]


def _read_header(path: Path, member: zipfile.ZipInfo | None, stream: IO[bytes]) -> StoredArray:
    version = npy_format.read_magic(stream)
    read = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
    shape, fortran_order, dtype = read(stream)
    return StoredArray(path, member, shape, dtype, "F" if fortran_order else "C", stream.tell())


def _verify(path: Path, member: zipfile.ZipInfo) -> None:
    """Reading a member to its end makes zipfile test its checksum."""
    with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        while stream.read(_BLOCK):
            pass


def _member_start(path: Path, member: zipfile.ZipInfo) -> int:
    with path.open("rb") as file:
        file.seek(member.header_offset)
        return member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except CaromError:
        raise
    except OSError as error:
        raise CaromError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise CaromError(f"{path} is cut short, damaged or not NumPy's ({error}). Copy or save it again.") from None
