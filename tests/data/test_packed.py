"""Images that are packed into arrays, Parquet, and the files of CIFAR and MNIST."""

import hashlib
import json
import pickle
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torchvision.datasets import CIFAR10, CIFAR100, MNIST

from carom import CaromError
from carom.data.dataset import open_data
from carom.data.images import BrokenImage
from carom.data.labels import align
from data.support import encoded, labels

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 6, 8, 3), np.uint8)
LABELS = [2, 0, 1, 1, 2]


def pixels(data, channels=3):
    return np.stack([data.read(index, channels=channels).permute(1, 2, 0) for index in range(len(data))])


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "images",
    [
        PIXELS,
        PIXELS.transpose(0, 3, 1, 2),
        np.asfortranarray(PIXELS),
        PIXELS.transpose(0, 3, 1, 2) / 255,
        (PIXELS / 255).astype(np.float16),
        PIXELS.astype(np.float32),
        PIXELS.astype(np.int64),
        (PIXELS.astype(np.uint16) * 257).astype(">u2"),
    ],
    ids=range(8),
)
def test_npz_in_any_order_and_type(tmp_path, save, images):
    save(tmp_path / "set.npz", images=images, labels=LABELS)
    for limit in (None, 2):
        data = open_data(tmp_path / "set.npz", limit=limit)
        assert np.array_equal(pixels(data), PIXELS[:limit])
        assert labels(data) == LABELS[:limit]


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": PIXELS[::-1], "y_train": LABELS[::-1], "x_test": PIXELS, "y_test": LABELS},
        {"arr_0": PIXELS, "arr_1": np.eye(3)[LABELS]},
        {"data": PIXELS, "targets": np.array(LABELS, float)[:, None]},
        {"images": PIXELS, "labels": np.array(["a", "b", "c"])[LABELS], "notes": np.array([Trap()])},
        {"images": PIXELS, "labels": np.array(LABELS) + 1},
    ],
    ids=range(5),
)
def test_npz_with_other_names_and_labels(tmp_path, arrays):
    np.savez(tmp_path / "set.npz", **arrays)
    data = align(open_data(tmp_path), None, None, 3)
    assert np.array_equal(pixels(data), PIXELS)
    assert labels(data) == LABELS


def test_npy_finds_its_labels_or_is_given_them(tmp_path):
    np.save(tmp_path / "x_test.npy", PIXELS[..., 0])
    assert np.array_equal(pixels(open_data(tmp_path / "x_test.npy"), channels=1), PIXELS[..., :1])
    assert not open_data(tmp_path / "x_test.npy").labelled
    np.save(tmp_path / "noisy_labels.npy", LABELS[::-1])
    with pytest.raises(CaromError, match=r"noisy_labels\.npy.*--labels"):
        open_data(tmp_path / "x_test.npy")
    assert labels(open_data(tmp_path, labels=tmp_path / "noisy_labels.npy")) == LABELS[::-1]
    np.save(tmp_path / "y_test.npy", LABELS)
    assert labels(open_data(tmp_path / "x_test.npy")) == LABELS
    np.savetxt(tmp_path / "mine.txt", LABELS[::-1], header="label", comments="")
    assert labels(open_data(tmp_path, labels=tmp_path / "mine.txt")) == LABELS[::-1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.array([Trap()])}, "pickled"),
        ({"images": PIXELS, "labels": np.array([Trap()] * 5)}, "pickled"),
        ({"images": PIXELS, "labels": LABELS[:4]}, "4 labels, but there are 5"),
        ({"images": PIXELS, "labels": [0, 1, -1, 0, 0]}, "image 2 the label -1"),
        ({"images": PIXELS, "labels": np.ones((5, 3))}, "not one-hot"),
        ({"images": PIXELS, "dx": LABELS}, "array dx"),
        ({"images": PIXELS / 127.5 - 1}, "no Normalize"),
        ({"images": PIXELS * np.nan}, "not finite"),
        ({"images": PIXELS.astype(np.uint16) * 16}, "--pixel-max 4095"),
        ({"images": PIXELS.reshape(5, -1)}, r"shape \(5, 144\)"),
        ({"images": PIXELS[:, :3]}, "where its channels are"),
        ({"a": PIXELS, "b": PIXELS}, "images and labels"),
    ],
    ids=range(12),
)
def test_arrays_that_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(CaromError, match=message):
        open_data(tmp_path / "set.npz")


def save_parquet(path, rows=slice(None), names=("cat", "dog", "fox"), image="image", **columns):
    cells = [{"bytes": encoded(array), "path": None} for array in PIXELS[rows]]
    columns = columns or {"label": LABELS[rows]}
    features = {image: {"_type": "Image"}} | {key: {"_type": "ClassLabel", "names": names} for key in columns}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({image: cells, **columns}, metadata=metadata), path, row_group_size=2)
    return path


@pytest.mark.parametrize("damage", [lambda file: file[:-200], lambda file: b"", lambda file: b"version https://git"])
@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npy", lambda path: np.save(path, PIXELS)),
        ("a.npz", lambda path: np.savez_compressed(path, images=PIXELS)),
        ("a.parquet", save_parquet),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, save, damage):
    save(tmp_path / name)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(CaromError, match=f"{name} is cut short"):
        open_data(tmp_path / name)


def test_a_changed_byte_in_an_npz_is_noticed(tmp_path):
    file = tmp_path / "a.npz"
    np.savez(file, images=PIXELS.repeat(40, 0))
    content = bytearray(file.read_bytes())
    content[20_000] ^= 1
    file.write_bytes(content)
    with pytest.raises(CaromError, match="damaged"):
        open_data(file)


def test_parquet_shards_are_one_table(tmp_path):
    save_parquet(tmp_path / "data/test-00000-of-00002.parquet", slice(3))
    with pytest.raises(CaromError, match="1 of 2 shards"):
        open_data(tmp_path)
    save_parquet(tmp_path / "data/test-00001-of-00002.parquet", slice(3, 5))
    assert np.array_equal(pixels(open_data(tmp_path)), PIXELS)
    save_parquet(tmp_path / "data/train-00000-of-00001.parquet")
    with pytest.raises(CaromError, match=r"several splits.*test\*\.parquet"):
        open_data(tmp_path)
    data = open_data(tmp_path / "data/test*.parquet", limit=4)
    assert np.array_equal(pixels(data), PIXELS[:4])
    assert labels(data) == LABELS[:4]


def test_parquets_class_names_find_the_models_classes(tmp_path):
    data = open_data(save_parquet(tmp_path / "a.parquet", image="img", coarse_label=[0] * 5, fine_label=LABELS))
    assert labels(align(data, ["hen", "fox", "dog", "cat"], None, 4)) == [1, 3, 2, 2, 1]
    assert labels(align(data, None, None, 3)) == labels(align(data, ["cat", "hound", "vixen"], None, 3)) == LABELS
    assert align(data, None, None, 3).class_names == {0: "cat", 1: "dog", 2: "fox"}
    with pytest.raises(CaromError, match="'fox' is not one"):
        align(data, ["dog", "cat", "vixen"], None, 3)
    assert not open_data(save_parquet(tmp_path / "b.parquet", label=[-1] * 5)).labelled


def test_parquet_rows_that_cannot_be_used(tmp_path):
    file = tmp_path / "a.parquet"
    pq.write_table(pa.table({"png": [encoded(PIXELS[0]), b"junk"], "dx": [0, 1]}), file)
    with pytest.raises(CaromError, match="labels in dx"):
        open_data(file)
    data = open_data(file, labels="model")
    assert np.array_equal(data.read(0).permute(1, 2, 0), PIXELS[0])
    with pytest.raises(BrokenImage, match="row 1"):
        data.read(1)
    pq.write_table(pa.table({"image": [{"bytes": None, "path": "a.png"}]}), file)
    with pytest.raises(CaromError, match="only the path"):
        open_data(file)


@pytest.mark.parametrize(("kind", "key"), [(CIFAR10, "labels"), (CIFAR100, "fine_labels")])
def test_cifar(tmp_path, monkeypatch, kind, key):
    images = np.random.default_rng(0).integers(0, 256, (5, 3, 32, 32), np.uint8)
    (tmp_path / kind.base_folder).mkdir()

    def publish(name, content):
        (tmp_path / kind.base_folder / name).write_bytes(pickle.dumps(content))
        return [name, hashlib.md5(pickle.dumps(content)).hexdigest()]

    test = publish(kind.test_list[0][0], {"data": images.reshape(5, -1), key: LABELS})
    train = publish(kind.train_list[0][0], {"data": images.reshape(5, -1), key: LABELS[::-1]})
    _, checksum = publish(kind.meta["filename"], {kind.meta["key"]: ["cat", "dog", "fox"]})
    monkeypatch.setattr(kind, "test_list", [test])
    monkeypatch.setattr(kind, "train_list", [train])
    monkeypatch.setitem(kind.meta, "md5", checksum)
    for source in (tmp_path, tmp_path / kind.base_folder, kind(tmp_path, train=False)):
        data = align(open_data(source), ["fox", "dog", "cat"], None, 3)
        assert np.array_equal(pixels(data), images.transpose(0, 2, 3, 1))
        assert labels(data) == [0, 2, 1, 1, 0]
    assert labels(open_data(tmp_path / kind.base_folder / train[0])) == LABELS[::-1]
    publish(test[0], Trap())
    with pytest.raises(CaromError, match="only the published files"):
        open_data(tmp_path)


def test_mnist(tmp_path):
    raw = tmp_path / "MNIST/raw"
    raw.mkdir(parents=True)
    for split, digits in (("t10k", LABELS), ("train", LABELS[::-1])):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 5, 6, 8) + PIXELS[..., 0].tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 5) + bytes(digits))
    for source in (tmp_path, raw, MNIST(tmp_path, train=False)):
        data = align(open_data(source), list("0123456789"), None, 10)
        assert np.array_equal(pixels(data, channels=1), PIXELS[..., :1])
        assert labels(data) == LABELS
    assert labels(open_data(raw / "train-images-idx3-ubyte")) == LABELS[::-1]
    raw = raw.rename(tmp_path / "digits")
    assert labels(open_data(raw)) == LABELS
    (raw / "t10k-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 5, 6, 8) + b"short")
    with pytest.raises(CaromError, match="cut short"):
        open_data(tmp_path)
