"""Recognise what kind of data was given, and open it."""

import glob
from dataclasses import dataclass, replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from carom.data import arrays, torchvision_sets
from carom.data.files import Listing, list_files
from carom.data.folders import FolderData, open_folder
from carom.data.images import SUFFIXES, BrokenImage
from carom.data.label_file import read_label_file
from carom.data.label_search import Findings, open_certain, search
from carom.data.listed import Finder, open_listed, rebased
from carom.data.samples import Data, File, Sample
from carom.data.torch_dataset import open_dataset
from carom.errors import CaromError

__all__ = ["Data", "Sample", "open_data"]

_KINDS = "a folder of images, a label file, .npz, .npy, Parquet, or a CIFAR or MNIST folder"
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
_OTHER_FORMATS = (".pt", ".pth", ".pkl", ".pickle", ".h5", ".hdf5", ".mat", ".arrow", ".tfrecord", ".mdb", ".bin")
_DEEP_IMAGES_TRIED = 64
_FOURTEEN_BITS = 2**14


@dataclass(frozen=True)
class _Request:
    limit: int | None
    label_base: int | None
    label_file: Path | None
    choice: str | None  # "folders" or "model"
    pixel_max: float | None

    @property
    def with_labels(self) -> bool:
        return self.choice != "model"


def open_data(
    source: str | PathLike[str] | Any,
    *,
    limit: int | None = None,
    label_base: int | None = None,
    labels: str | PathLike[str] | None = None,
    pixel_max: float | None = None,
) -> Data:
    """Open a folder, a label file, one image, arrays, Parquet, a torch Dataset or a DataLoader.

    `limit` keeps the first images, taking class folders in turn. `label_base` is the number of the first class, where
    the data does not settle that. `labels` is a label file that lies apart from the images, or "folders", or "model"
    for none. `pixel_max` is the value of white in images that are not 8-bit.
    """
    if limit is not None and limit < 1:
        raise CaromError(f"The limit is {limit}. Give 1 or more, or leave it out to use every image.")
    if label_base not in (None, 0, 1):
        raise CaromError(f"The label base is {label_base}. Labels start at 0 or at 1.")
    if pixel_max is not None and not 0 < pixel_max < float("inf"):
        raise CaromError(f"--pixel-max is {pixel_max}. Give the value of white, such as 4095 for 12 bits.")
    choice = str(labels) if labels in ("folders", "model") else None
    label_file = Path(labels).expanduser() if labels is not None and not choice else None
    if label_file and not label_file.is_file():
        raise CaromError(f"There is no label file {label_file}. Give --labels a file, or the word folders or model.")
    request = _Request(limit, label_base, label_file, choice, pixel_max)

    if isinstance(source, str | PathLike):
        data = _open_path(Path(source).expanduser(), request)
    else:
        data = _open_object(source, request)
    if choice == "folders" and not isinstance(data, FolderData):
        raise CaromError("--labels folders needs a folder of images as the data.")
    if choice == "model" and not isinstance(data, FolderData):
        data = data.relabelled(lambda _: None, f"{data.layout.partition(', labels')[0]}, no labels")
    if pixel_max is None:
        _refuse_unknown_depth(data)
    return replace(data, pixel_max=pixel_max)


def _open_object(source: Any, request: _Request) -> Data:
    _refuse_label_file(request, f"a {type(source).__name__}")
    return open_dataset(source, request.limit, request.label_base or 0, request.pixel_max, request.with_labels)


def _open_path(path: Path, request: _Request) -> Data:
    suffix = path.suffix.lower()
    if not path.exists():
        shards = sorted(map(Path, glob.glob(str(path)))) if suffix == ".parquet" else []  # noqa: PTH207
        if not shards:
            raise CaromError(f"There is no folder or file {path}. Give {_KINDS}.")
        return _open_parquet(shards, request)
    if path.is_dir():
        return _open_directory(path, request)
    if suffix in SUFFIXES:
        if request.label_file:
            raise CaromError("--labels FILE needs the images' folder as the data, not one image.")
        return Data([Sample(path.stem, None, None, File(path))], "one image, no label")
    if suffix in arrays.SUFFIXES:
        return _open_arrays(path, request)
    if torchvision_sets.is_member(path.name):
        return _open_torchvision(path, request)
    if suffix == ".parquet":
        from carom.data.parquet import holds_images

        if holds_images(path):
            return _open_parquet([path], request)
    if suffix in _ARCHIVES:
        raise CaromError(f"{path} is an archive. Unpack it, and give the folder.")
    if suffix in _OTHER_FORMATS:
        raise CaromError(f"carom does not read {suffix} files such as {path}. Give {_KINDS}, or a Dataset from Python.")
    _refuse_label_file(request, "a label file")
    labels = read_label_file(path, chosen=True)
    return open_listed(labels, Finder(list_files(path.parent)), request.limit, request.label_base)


def _open_directory(root: Path, request: _Request) -> Data:
    if (root / "run.json").is_file() and (root / "adversarial").is_dir():
        raise CaromError(f"{root} is a run folder. Give {root / 'clean'} or {root / 'adversarial'} as the data.")
    listing = list_files(root)
    if not listing.images:
        return _open_packed(listing, request)
    finder = Finder(listing)
    if request.label_file:
        labels = rebased(read_label_file(request.label_file, chosen=True), finder)
        return open_listed(labels, finder, request.limit, request.label_base)
    if request.choice:
        return open_folder(listing, Findings(), request.limit, request.label_base, request.choice)
    if listed := open_certain(listing, finder, request.limit, request.label_base):
        return listed
    return open_folder(listing, search(listing, finder, request.label_base), request.limit, request.label_base, None)


def _open_packed(listing: Listing, request: _Request) -> Data:
    """A folder with no image files may have its images packed into others."""
    files = [listing.root / path for path in listing.others]
    if members := [file for file in files if torchvision_sets.is_member(file.name)]:
        return _open_torchvision(torchvision_sets.test_split(members), request)
    if shards := [file for file in files if file.suffix.lower() == ".parquet"]:
        from carom.data.parquet import refuse_mixed_splits

        refuse_mixed_splits(shards)
        return _open_parquet(shards, request)
    if packed := [file for file in files if file.suffix.lower() in arrays.SUFFIXES]:
        return _open_arrays(arrays.only_images(packed), request)
    suffixes = sorted({file.suffix.lower() for file in files if file.suffix})
    found = f", only {', '.join(suffixes[:6])} files" if suffixes else ""
    raise CaromError(
        f"There are no images in {listing.root}{found}. "
        "carom reads PNG, JPEG, WebP, HEIC, AVIF, TIFF, BMP and GIF, and .npz, .npy and Parquet."
    )


def _open_arrays(path: Path, request: _Request) -> Data:
    return arrays.open_arrays(
        path, request.limit, request.label_base, request.label_file, request.pixel_max, request.with_labels
    )


def _open_parquet(shards: list[Path], request: _Request) -> Data:
    from carom.data.parquet import open_parquet  # pyarrow is slow to import

    _refuse_label_file(request, "Parquet")
    return open_parquet(shards, request.limit, request.label_base, request.with_labels)


def _open_torchvision(path: Path, request: _Request) -> Data:
    _refuse_label_file(request, "CIFAR or MNIST")
    return torchvision_sets.open_split(path, request.limit, request.label_base or 0)


def _refuse_label_file(request: _Request, kind: str) -> None:
    if request.label_file:
        raise CaromError(f"--labels FILE goes with a folder of images, .npy or .npz, but the data is {kind}.")


def _refuse_unknown_depth(data: Data) -> None:
    """16-bit images that all stay in the lowest quarter of their range may be dark, or have fewer bits."""
    peaks = filter(None, map(_peak, data.samples))
    highest = 0
    for peak in islice(peaks, _DEEP_IMAGES_TRIED):
        if peak >= _FOURTEEN_BITS:
            return
        highest = max(highest, peak)
    if highest:
        bits = next(bits for bits in (8, 10, 12, 14) if highest < 2**bits)
        raise CaromError(
            f"The images are stored with 16 bits, but their values reach only {highest}, so they would be nearly "
            f"black. Give the value of white that the model was trained with: --pixel-max {2**bits - 1} for "
            f"{bits}-bit images, or --pixel-max 65535 if they are that dark."
        )


def _peak(sample: Sample) -> int | None:
    try:
        return sample.source.peak()
    except BrokenImage:  # it is named when it is read
        return None
