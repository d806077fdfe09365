"""CIFAR and MNIST in the folders that torchvision downloads, read by torchvision."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from carom.data.samples import Data
from carom.data.torch_dataset import open_dataset
from carom.errors import CaromError

_MNIST_TEST = "t10k-images-idx3-ubyte"
_MNIST_TRAIN = "train-images-idx3-ubyte"
_CIFAR10_TRAIN = tuple(f"data_batch_{number}" for number in range(1, 6))
_TEST_FILES = (_MNIST_TEST, "test_batch", "test")
_TRAIN_FILES = (_MNIST_TRAIN, *_CIFAR10_TRAIN, "train")


def is_member(name: str) -> bool:
    """Whether a file of this name holds images of one of these sets."""
    return name in _TEST_FILES + _TRAIN_FILES


def test_split(members: list[Path]) -> Path:
    """Of a folder's files, the test split's: robustness is measured on images that the model has not seen."""
    tests = [member for member in members if member.name in _TEST_FILES]
    if len(tests) > 1:
        raise CaromError(f"{tests[0].parent} and {tests[1].parent} are two data sets. Give one of them as the data.")
    if not tests:
        raise CaromError(f"{members[0].parent} has no test split. For the training split, give {members[0]}.")
    return tests[0]


def open_split(member: Path, limit: int | None, label_base: int) -> Data:
    """The images of one file."""
    is_mnist = member.name in (_MNIST_TEST, _MNIST_TRAIN)
    dataset = _mnist(member) if is_mnist else _cifar(member)
    data = open_dataset(dataset, limit, label_base)
    return replace(data, layout=f"{type(dataset).__name__}, {member.name}")


def _cifar(member: Path) -> Any:
    """The files are pickles, so only those with the published checksums are opened. torchvision sees to that."""
    from torchvision.datasets import CIFAR10, CIFAR100

    published = CIFAR100 if member.name in ("train", "test") else CIFAR10
    listed = [entry for entry in published.train_list + published.test_list if entry[0] == member.name]
    place = {"base_folder": member.parent.name, "train_list": [], "test_list": listed}
    try:
        return type(published.__name__, (published,), place)(member.parent.parent, train=False)
    except RuntimeError:
        raise CaromError(
            f"{member} or the {published.meta['filename']} beside it is missing, damaged or not "
            f"{published.__name__}'s. They are pickles, which could run code, so only the published files are loaded. "
            "Download them again, or save your own images as .npz."
        ) from None


def _mnist(member: Path) -> Any:
    """Fashion-MNIST and KMNIST have the same file names, in folders that are called after them."""
    from torchvision import datasets

    folder = member.absolute().parent
    family = (datasets.FashionMNIST, datasets.KMNIST)
    published = next((kind for kind in family if kind.__name__ == folder.parent.name), datasets.MNIST)
    label_file = member.with_name(member.name.replace("images-idx3", "labels-idx1"))
    if not label_file.is_file():
        raise CaromError(f"{member} has its labels in {label_file.name}, which is missing. Download it again.")
    place = {"raw_folder": str(folder), "resources": []}
    try:
        dataset = type(published.__name__, (published,), place)(folder, train=member.name == _MNIST_TRAIN)
    except (AssertionError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise CaromError(f"{member} or {label_file.name} is cut short or damaged. Download them again.") from error
    if len(dataset.data) != len(dataset.targets):
        raise CaromError(f"{member} has {len(dataset.data)} images, but {label_file} {len(dataset.targets)} labels.")
    if published.__name__ != folder.parent.name:  # nothing says which of the family it is
        dataset.classes = []
    return dataset
