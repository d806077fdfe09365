"""Parquet as Hugging Face's `datasets` saves it: each row has an image file's bytes and a label."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from torch import Tensor

from carom.data.colour import is_benchmark
from carom.data.folders import OR_MODEL
from carom.data.images import Decoding, decode, deep_shades, highest_value, read_header
from carom.data.label_file import LABEL_HEADINGS, NOT_LABELS, plain_heading
from carom.data.listed import label_in_order
from carom.data.samples import Data, Sample, id_of_row
from carom.data.spool import spool
from carom.errors import CaromError

_ROWS_AT_A_TIME = 64
_BUFFER = 2**20
_SHARD_NUMBER = re.compile(r"[-_.]?\d+(-of-(?P<total>\d+).*)?$")
_HIDDEN_LABEL = -1  # in a test split whose labels are not published


@dataclass(frozen=True, eq=False)
class PackedImage:
    """An image file that is a row of a table."""

    content: np.ndarray  # its bytes
    name: str
    benchmark: bool

    def read(self, decoding: Decoding) -> Tensor:
        if self.benchmark:
            decoding = replace(decoding, to_srgb=False)
        return decode(self.content.tobytes(), self.name, decoding)

    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(self.content.tobytes())

    def peak(self) -> int | None:
        file = self.content.tobytes()
        return highest_value(file, self.name) if read_header(file).sixteen_bit else None

    def shades(self, pixel_max: float | None) -> np.ndarray | None:
        return deep_shades(self.content.tobytes(), self.name, pixel_max)


@dataclass(frozen=True)
class _Columns:
    image: str
    label: str | None
    class_names: list[str] | None


@dataclass(frozen=True)
class _Row:
    place: str
    file_name: str
    size: int


def open_parquet(shards: list[Path], limit: int | None, label_base: int | None, with_labels: bool) -> Data:
    """Read the shards as one table, in order. Only the images within `limit` are read."""
    columns = _columns(shards[0], with_labels)
    for shard in shards[1:]:
        if _columns(shard, with_labels) != columns:
            raise CaromError(f"{shard} has other columns or classes than {shards[0]}. Give the shards of one data set.")
    images = _read_images(shards, columns.image, limit)
    if not images:
        raise CaromError(f"{shards[0]} has no rows.")
    layout = shards[0].name if len(shards) == 1 else f"{len(shards)} Parquet shards"
    samples = [Sample(id_of_row(row), None, None, image) for row, image in enumerate(images)]

    labels = [label for shard in shards for label in _values(shard, columns.label)] if columns.label else []
    if all(label in (None, _HIDDEN_LABEL) for label in labels):
        return Data(samples, f"{layout}, no labels")
    source = f"The column {columns.label} of {shards[0]}"
    data = label_in_order(Data(samples, layout), source, labels, label_base)
    if not columns.class_names or label_base or data.label_names:
        return data
    if max(labels) >= len(columns.class_names):
        raise CaromError(f"{source} has the label {max(labels)}, but names only {len(columns.class_names)} classes.")
    return replace(data, layout=layout, label_names=columns.class_names, own_numbers=True, highest_label=None)


def holds_images(path: Path) -> bool:
    """Whether it has images in it. Otherwise it may list image files and their labels."""
    with _opened(path) as file:
        return any(_is_image(field.type) for field in file.schema_arrow)


def read_records(path: Path) -> list[dict[str, Any]]:
    """The rows of a table that lists image files."""
    with _opened(path) as file:
        plain = [field.name for field in file.schema_arrow if not (_is_image(field.type) or field.type.num_fields)]
        return file.read(plain).to_pylist()


def refuse_mixed_splits(shards: list[Path]) -> None:
    """A folder's shards must be the whole of one split, named as `test-0-of-2.parquet` or `test/0000.parquet`."""
    splits: dict[Path, list[Path]] = {}
    for shard in shards:
        splits.setdefault(shard.parent / f"{_SHARD_NUMBER.sub('', shard.stem)}*.parquet", []).append(shard)
    if len(splits) > 1:
        patterns = " or ".join(f"'{pattern}'" for pattern in list(splits)[:4])
        raise CaromError(f"The folder has several splits. Give one as the data, in quotes: {patterns}.")
    number = _SHARD_NUMBER.search(shards[0].stem)
    if number and number["total"] and int(number["total"]) != len(shards):
        raise CaromError(
            f"{shards[0].parent} has {len(shards)} of {int(number['total'])} shards. "
            f"Download the rest, or give '{next(iter(splits))}' to use just these."
        )


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=_BUFFER, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise CaromError(f"{path} is cut short, damaged or not Parquet ({error}). Download or save it again.") from None


def _is_image(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _columns(path: Path, with_labels: bool) -> _Columns:
    with _opened(path) as file:
        schema = file.schema_arrow
    images = [field.name for field in schema if _is_image(field.type)]
    images = [name for name in images if name.lower() in ("image", "img")] or images
    if len(images) != 1:
        raise CaromError(
            f"{path} needs one column of image files' bytes, called image. It has {', '.join(schema.names)}."
        )
    class_names = _class_names(path, schema)
    label = _label_column(path, schema, class_names) if with_labels else None
    return _Columns(images[0], label, class_names.get(label or ""))


def _class_names(path: Path, schema: pa.Schema) -> dict[str, list[str]]:
    """The names of each column's classes, for the columns that `datasets` declared as a `ClassLabel`."""
    try:
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        declared = {column: kind for column, kind in features.items() if isinstance(kind, dict) and "names" in kind}
        return {column: list(map(str, kind["names"])) for column, kind in declared.items() if column in schema.names}
    except (ValueError, AttributeError, TypeError) as error:
        raise CaromError(f"{path} has damaged Hugging Face metadata ({error}). Download or save it again.") from None


def _label_column(path: Path, schema: pa.Schema, class_names: dict[str, list[str]]) -> str | None:
    by_heading = {plain_heading(name): name for name in schema.names}
    if known := [by_heading[heading] for heading in LABEL_HEADINGS if heading in by_heading]:
        return known[0]
    if len(class_names) == 1:
        return next(iter(class_names))
    scalars = [field.name for field in schema if not (_is_image(field.type) or field.name.startswith("__"))]
    if others := [name for name in scalars if plain_heading(name) not in NOT_LABELS]:
        raise CaromError(f"{path} may have labels in {' or '.join(others)}. Call their column label. {OR_MODEL}")
    return None


def _values(path: Path, column: str) -> Iterator[Any]:
    with _opened(path) as file:
        for batch in file.iter_batches(_ROWS_AT_A_TIME, columns=[column], use_threads=False):
            yield from batch.column(0).to_pylist()


def _read_images(shards: list[Path], column: str, limit: int | None) -> list[PackedImage]:
    """A row can only be reached through its whole row group, so the files are copied out once, still encoded."""
    rows: list[_Row] = []

    def contents(shard: Path) -> Iterator[bytes]:
        for number, cell in enumerate(_values(shard, column)):
            content = cell["bytes"] if isinstance(cell, dict) else cell
            file_name = str(cell.get("path") or "") if isinstance(cell, dict) else ""
            if content is None and file_name:
                raise CaromError(
                    f"{shard}, row {number} has only the path of its image, {file_name}. "
                    "Save the data set with its images embedded, or give their folder."
                )
            rows.append(_Row(f"{shard}, row {number}", file_name.rpartition("/")[2], len(content or b"")))
            yield content or b""

    packed = np.asarray(spool(islice(chain.from_iterable(map(contents, shards)), limit)))
    ends = accumulate(row.size for row in rows)
    return [
        PackedImage(packed[end - row.size : end], row.place, is_benchmark(row.file_name))
        for row, end in zip(rows, ends, strict=True)
    ]
