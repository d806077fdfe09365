import csv
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SubsetRandomSampler, TensorDataset
from torchvision.datasets import ImageFolder

import tiny
from carom import CaromError
from carom.data.accuracy import check_accuracy
from carom.data.dataset import open_data
from carom.data.images import BrokenImage
from carom.data.labels import align
from data.support import folder, labels, rows

NIPS = Path(__file__).parents[3] / "shared/data/nips2017-200"
CLEAN = "filename,label\nb.png,3\ncafé.png,0\n"


@pytest.mark.parametrize(
    ("name", "text", "targets"),
    [
        ("images", 'ImageId,URL,TrueLabel,TargetClass,Author\nb,u,4,8,"A, B"\na,u,2,1,C\n', (7, 0)),
        ("dev_dataset", "ImageId,TrueLabel,TargetClass,,,\nb,4,8,,,\na,2,1,,,\n", (7, 0)),
        ("val_rs", "filename,label\nb.JPEG,4\na.JPEG,2\n", (None, None)),
        ("labels", "filename,label,targeted_label\nb.JPEG,3,7\na.JPEG,1,0\n", (7, 0)),
    ],
)
def test_the_four_published_layouts(tmp_path, name, text, targets):
    root = folder(tmp_path, "images/a.JPEG", "images/b.JPEG", **{name: text}, categories="CategoryId,CategoryName\n")
    data = align(open_data(root), None, None, 10)
    assert rows(data) == [("b", 3, targets[0]), ("a", 1, targets[1])]
    assert data.read(0, (2, 3)).tolist() == [[[1] * 3] * 2] * 3
    assert rows(open_data(root / f"{name}.csv", limit=1)) == rows(data)[:1]


@pytest.mark.skipif(not NIPS.is_dir(), reason="the NIPS 2017 images are not in ../shared")
def test_the_real_nips_file():
    with (NIPS / "images.csv").open(encoding="utf-8") as file:
        expected = [(r["ImageId"], int(r["TrueLabel"]) - 1, int(r["TargetClass"]) - 1) for r in csv.DictReader(file)]
    assert rows(open_data(NIPS, limit=50)) == expected[:50]


@pytest.mark.parametrize(
    "text",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(CLEAN.replace(",", separator) for separator in (";", "\t", " , ")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n,\n\n", ",,\n")),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.upper(),
        "sep=;\nMy labels, 2024\n\n" + CLEAN.replace(",", ";") + "Exported by me\n",
        ',Label,File Name\n0,3.0,".\\b.png"\n1,0.0,café\n',
        CLEAN + CLEAN,
        "filename,label\nb.png,3.00E+00\ncafé.png,0.00E+00\nTotal,3\n",
    ],
    ids=repr,
)
def test_csvs_as_people_save_them(tmp_path, text):
    root = folder(tmp_path, "b.png", "café.png", labels=text)
    assert rows(open_data(root)) == [("b", 3, None), ("café", 0, None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,1,2\n", "no header"),
        ("filename,label\n", "No image"),
        ("filename,label\na.png,\n", "line 2.*empty label"),
        ("filename,label\na.png,-1\n", "whole number"),
        ("filename,label\na.png,1.5\n", "whole number"),
        ("filename,label\na.png,1.000\n", "whole number"),
        ("filename,label\na.png,1\nb.png,l\n", "line 3"),
        ("filename,label\na.png,1,2\n", "more cells"),
        ("filename,label,label\na.png,1,2\n", "two columns"),
        ("filename,label\na.png,1\na.png,2\n", "differently from line 2"),
        ('filename,label\n"a.png,1\nb.png,2\n', "unclosed quote"),
        ("filename,label\nb,1\n", r"could be b\.jpg or b\.png"),
        ("filename,label\n../outside.png,1\n", "points outside"),
        ("filename,label\nx\\..\\..\\outside.png,1\n", "points outside"),
        ("filename,label\n{}/outside.png,1\n", "points outside"),
        ("filename,label\n{}/data/../outside.png,1\n", "points outside"),
        ("filename,label\nC:outside.png,1\n", "points outside"),
    ],
)
def test_csvs_that_are_refused(tmp_path, text, message):
    folder(tmp_path, "outside.png")
    with pytest.raises(CaromError, match=message):
        open_data(folder(tmp_path / "data", "a.png", "b.png", "b.jpg", labels=text.format(tmp_path)))


def test_a_listed_image_that_is_missing_costs_only_itself(tmp_path):
    data = open_data(folder(tmp_path, "a.png", labels=f"filename,label\ngone.png,1\n{tmp_path}/a.png,0\n"))
    assert rows(data) == [("gone", 1, None), ("a", 0, None)]
    with pytest.raises(BrokenImage, match=r"gone\.png"):
        data.read(0)


def test_the_label_base_comes_from_the_whole_file_or_the_user(tmp_path):
    root = folder(tmp_path, "a.png", "b.png", labels="filename,label\na.png,1\nb.png,3\n")
    assert labels(align(open_data(root, limit=1), None, None, 3)) == [0]
    assert labels(align(open_data(root, limit=1), None, None, 4)) == [1]
    assert labels(align(open_data(root, label_base=1), None, None, 4)) == [0, 2]
    with pytest.raises(CaromError, match="b has the label 3"):
        align(open_data(root, label_base=0), None, None, 3)


def test_a_plain_folder_as_operating_systems_leave_it(tmp_path):
    kept = ["a.jpg", "A.png", "a.jpg.png", "b.v2.PNG", "trip/صورة.jpeg"]
    junk = ["._a.jpg", ".thumbnails/a.png", "__MACOSX/a.png", "Thumbs.db", "run/clean/a.png", "run/adversarial/a.png"]
    root = folder(tmp_path, *kept, *junk)
    (root / "trip/loop").symlink_to(root)
    data = open_data(root)
    assert [sample.id for sample in data.samples] == ["A.png", "a.jpg", "a.jpg.png", "b.v2", "trip/صورة"]
    assert not data.labelled
    assert open_data(root, limit=1).samples[0].id == "A.png"


def test_the_digest_follows_pixels_and_labels_but_not_the_place(tmp_path):
    def digest(place, *names, label=1):
        return open_data(folder(tmp_path / place, *names, labels=f"filename,label\na.png,{label}")).digest()

    assert digest("one", "a.png") == digest("two", "a.png")
    assert len({digest("one", "a.png"), digest("two", "a.png", label=2), digest("three", "b.png", "a.png")}) == 3


def test_a_limit_takes_class_folders_in_turn(tmp_path):
    root = folder(tmp_path, *(f"{name}/{index}.png" for name in ("cat", "dog") for index in range(3)))
    assert rows(open_data(root, limit=3)) == [("cat/0", 0, None), ("dog/0", 1, None), ("cat/1", 0, None)]


@pytest.mark.parametrize(
    ("folders", "names", "classes", "expected"),
    [
        (["cat", "dog"], None, 2, [0, 1]),
        (["Sea_Lion", "cat"], ["dog", "cat, moggy", "sea lion"], 3, [2, 1]),
        (["n01443537", "n15075141"], None, 1000, [1, 999]),
        (["goldfish", "great_white_shark"], None, 1000, [1, 2]),
        (["10", "2"], None, 1000, [10, 2]),
        (["1", "2"], None, 2, [0, 1]),
        (["2023", "2024"], None, 1000, [None, None]),
    ],
)
def test_class_folders_become_the_models_classes(tmp_path, folders, names, classes, expected):
    data = open_data(folder(tmp_path, *(f"{name}/a.png" for name in folders)))
    assert labels(align(data, names, None, classes)) == expected


@pytest.mark.parametrize(
    ("folders", "names", "classes", "message"),
    [
        (["cats", "dogs"], ["dog", "cat"], 2, "Did you mean cat"),
        (["cat", "dgo"], ["dog", "cat", "fox"], 3, "Did you mean dog"),
        (["crane", "goldfish"], None, 1000, "134, 517"),
        (["n01443537", "n00000001"], None, 1000, "n00000001"),
    ],
)
def test_class_folders_that_do_not_fit(tmp_path, folders, names, classes, message):
    with pytest.raises(CaromError, match=message):
        align(open_data(folder(tmp_path, *(f"{name}/a.png" for name in folders))), names, None, classes)


def test_a_csv_may_name_its_classes(tmp_path):
    data = open_data(folder(tmp_path, "a.png", "b.png", labels="image,class,target\na,dog,cat\nb,cat,fox\n"))
    assert rows(align(data, ["fox", "dog", "cat"], None, 3)) == [("a", 1, 2), ("b", 2, 0)]


def test_torch_datasets():
    images = tiny.images(3, 8, 6)
    pixels = (images * 255).round().byte()
    arrays = pixels.permute(0, 2, 3, 1).numpy()
    for dataset in (
        TensorDataset(images, torch.tensor([4, 0, 1])),
        list(zip(arrays, np.array([4, 0, 1]), strict=True)),
        [{"image": Image.fromarray(array), "label": label} for array, label in zip(arrays, [4, 0, 1], strict=True)],
    ):
        data = open_data(dataset, limit=2)
        assert labels(data) == [4, 0]
        assert torch.equal(data.read(1), pixels[1])
    assert not open_data(TensorDataset(images)).labelled
    with pytest.raises(CaromError, match="no Normalize"):
        open_data(TensorDataset(images * 2 - 1))
    data = open_data(TensorDataset(images))
    images[0] = images[0].flip(-1)
    with pytest.raises(CaromError, match="random transforms"):
        data.read(0)


SPREAD = list(range(10, 970, 40))


@pytest.mark.parametrize(
    ("predictions", "truth", "classes", "message"),
    [
        (SPREAD, SPREAD, 1000, None),
        (SPREAD[:6] + [0] * 18, SPREAD, 1000, None),
        ([5, 6], [300, 700], 1000, None),
        ([0, 1] * 10 + [1, 0] * 2, [0, 1] * 12, 2, None),
        ([label - 1 for label in SPREAD], SPREAD, 1000, "--label-base 1"),
        ([9], [10], 1000, "--label-base 1"),
        ([label + 1 for label in SPREAD], SPREAD, 1000, r"moved by \+1"),
        ([7] * 24, SPREAD, 1000, "likely its normalisation"),
        ([label + 5 for label in SPREAD], SPREAD, 1000, "likely the labels"),
        ([1, 0] * 12, [0, 1] * 12, 2, "another order"),
        ([0, 3, 2, 1] * 6, [0, 1, 2, 3] * 6, 4, "another order"),
    ],
)
def test_clean_accuracy_names_the_likely_cause(predictions, truth, classes, message):
    data = open_data(TensorDataset(tiny.images(1), torch.tensor([0])))
    if message is None:
        assert check_accuracy(data, predictions, truth, classes) is None
    else:
        with pytest.raises(CaromError, match=message):
            check_accuracy(data, predictions, truth, classes)


def test_a_background_class_keeps_imagenets_labels_in_place(tmp_path):
    nips = open_data(folder(tmp_path / "nips", "a.png", images="ImageId,TrueLabel,TargetClass\na,2,1000\n"))
    assert rows(align(nips, None, None, 1000)) == [("a", 1, 999)]
    assert rows(align(nips, None, None, 1001)) == [("a", 2, 1000)]
    synsets = open_data(folder(tmp_path / "synsets", "n01443537/a.png", "n15075141/a.png"))
    assert labels(align(synsets, None, None, 1001)) == [2, 1000]
    with pytest.raises(CaromError, match="background"):
        check_accuracy(align(synsets, None, None, 1001), [label + 1 for label in SPREAD], SPREAD, 1001)


def test_digests_that_stored_folders_hold(tmp_path):
    """The expected values are those of the first release."""
    for number, name in enumerate(["cat/a", "cat/b", "dog/a"]):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / f"{name}.pgm").write_bytes(b"P5 1 1 255 " + bytes([number]))
    found = [open_data(place).digest()[:8] for place in (tmp_path, tmp_path / "data")]
    (tmp_path / "labels.csv").write_text("filename,label\ndog/a,2\nb,1")
    found.append(open_data(tmp_path).digest()[:8])
    found.append(open_data([(torch.full((3, 2, 2), 0.2), 1)]).digest()[:8])
    assert found == ["3bb1df39", "46b9bf02", "163da2b9", "855b27d9"]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def test_a_loader_gives_its_images_in_a_fixed_order():
    images = tiny.images(5, 8, 6)
    pixels = (images * 255).round().byte()
    dataset = TensorDataset(images, torch.tensor([4, 0, 1, 3, 2]))
    for source in (
        DataLoader(dataset, batch_size=2, shuffle=True, drop_last=True),
        DataLoader(dataset, batch_size=None),
        DataLoader(dataset, batch_size=2, collate_fn=list),
        DataLoader(Stream(dataset), batch_size=2),
        DataLoader(Stream([{"image": image, "target": label} for image, label in dataset]), batch_size=2),
        dataset.tensors,
    ):
        assert labels(open_data(source)) == [4, 0, 1, 3, 2]
        assert torch.equal(open_data(source).read(3), pixels[3])
    part = open_data(DataLoader(dataset, sampler=SubsetRandomSampler([3, 1])))
    assert rows(part) == [("000001", 0, None), ("000003", 3, None)]

    def invert(batch):
        return torch.stack([1 - image for image, _ in batch]), [label for _, label in batch]

    assert torch.equal(open_data(DataLoader(dataset, collate_fn=invert)).read(3), 255 - pixels[3])
    with pytest.raises(CaromError, match="other images each time"):
        open_data(DataLoader(dataset, sampler=RandomSampler(dataset, replacement=True)))


def test_a_datasets_labels_are_used_or_named(tmp_path):
    subset = ImageFolder(folder(tmp_path, "n01443537/a.png", "n15075141/a.png"))
    assert labels(align(open_data(subset), None, None, 1000)) == [1, 999]
    assert labels(align(open_data(subset), None, None, 5)) == [0, 1]
    items = [{"image": tiny.images(1)[0], "malignant": 1}]
    with pytest.raises(CaromError, match="'malignant'"):
        open_data(items)
    assert not open_data(items, labels="model").labelled
