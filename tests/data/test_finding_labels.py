"""Labels that are present are used, or the run stops and names them."""

import json
import re
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from carom import CaromError
from carom.data.dataset import open_data
from carom.data.labels import align
from data.support import folder, labels

IMAGES = ("images/a.png", "images/my b.png", "images/c.png")
ROWS = [("a", 1), ("my b", 0), ("c", 1)]


def lines(pattern, header=""):
    return header + "".join(pattern.format(name=name, label=label, other=1 - label) + "\n" for name, label in ROWS)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def aligned(root, names=None, classes=2, **options):
    return align(open_data(root, **options), names, None, classes)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("val.txt", lines("{name}.png {label}")),
        ("meta/val.txt", lines("/home/them/data/images/{name}.png {label}")),
        ("val_annotations.txt", lines("{name}.png\tn0000000{label}\t0\t0\t9\t9")),
        ("headless.csv", lines("{name}.png,{label}")),
        ("_classes.csv", lines("{name}.png, {other}, {label}", "filename, light, dark\n")),
        ("LOC_val_solution.csv", lines("{name},{label} 0 0 9 9", "ImageId,PredictionString\n")),
        ("train.csv", lines("{name},{label}", "id_code,diagnosis\n")),
        ("labels.csv", lines("{name},{label}", "image_id,dx\n")),
        ("annotations/all.csv", lines("../images/{name}.png,{label}", "path,label\n")),
        ("images/metadata.jsonl", lines('{{"file_name": "{name}.png", "label": {label}}}')),
        ("truth.json", json.dumps({f"{name}.png": label for name, label in ROWS})),
    ],
    ids=lambda value: value[:20],
)
def test_other_forms_of_label_file_are_read(tmp_path, file, text):
    write(folder(tmp_path, *IMAGES) / file, text)
    data = aligned(tmp_path)
    assert labels(data) == [1, 0, 1]
    assert [int(data.read(index).max()) for index in range(3)] == [0, 1, 2]


def test_a_parquet_table_may_list_files(tmp_path):
    table = pa.table({"file_name": ["c.png", "a.png"], "label": [1, 0]})
    pq.write_table(table, folder(tmp_path, *IMAGES) / "metadata.parquet")
    assert labels(aligned(tmp_path)) == [1, 0]


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": lines("{name},{label}", "image_id,dx\n")},
        {"info.csv": lines("{name}.png,{label},40", "picture,kind,age\n")},
        {"_classes.csv": lines("{name}.png,1,{label}", "filename,cat,dog\n")},
        {"list.txt": lines("{label} {name}.png")},
        {"gap.csv": "a.png,\nmy b.png,0\nc.png,1"},
        {"broken.json": '{"a.png": 1, "my b.png": 0, "c.png": 1,}'},
        {"ground_truth.txt": lines("{label}")},
        {"coco.json": json.dumps({"images": [{"file_name": f"{name}.png", "id": 7} for name, _ in ROWS]})},
        {"imagelabels.mat": ""},
        {"train.txt": "a.png 1\nc.png 1", "val.txt": "my b.png 0"},
        {"boxes/a.xml": "", "boxes/c.xml": ""},
        {"../data.csv": lines("{name}.png,{label}", "filename,label\n")},
    ],
    ids=lambda files: next(iter(files)),
)
def test_labels_that_cannot_be_read_are_named(tmp_path, files):
    root = folder(tmp_path / "data", *IMAGES)
    plain = open_data(root).digest()
    paths = [write(root / file, text) for file, text in files.items()]
    with pytest.raises(CaromError, match=re.escape(paths[0].name) + ".*--labels model"):
        aligned(root)
    assert not aligned(root, labels="model").labelled
    assert open_data(root, labels="model").digest() == plain


def test_a_spreadsheet_of_labels_is_named(tmp_path):
    with zipfile.ZipFile(folder(tmp_path, *IMAGES) / "Book1.xlsx", "w") as book:
        book.writestr("xl/sharedStrings.xml", lines("<si><t>{name}.png</t></si>"))
    with pytest.raises(CaromError, match=r"Book1\.xlsx.*CSV"):
        aligned(tmp_path)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("README.txt", "This is a set of pictures, from a to c.\nSee c for more."),
        ("files.txt", lines("images/{name}.png")),
        ("credits.csv", lines("{name}.png,Ann,CC BY", "filename,author,license\n")),
        ("checksums.txt", lines("0" * 31 + "{label}  {name}.png")),
        ("split.csv", lines("{name}.png,{label}")),
        ("classes.txt", "cat\ndog\n"),
        ("config.json", '{"a": 1, "size": 224, "crop": 0.9, "mean": 0.5}'),
    ],
    ids=lambda value: value[:12],
)
def test_other_files_are_no_labels(tmp_path, file, text):
    write(folder(tmp_path, *IMAGES) / file, text)
    assert not aligned(tmp_path).labelled


@pytest.mark.parametrize(
    "text",
    [
        lines("{name},{label}", "image_id,dx\n"),
        lines(r"C:\Users\me\pictures\{name}.png;{label}", "file;class\n"),
        lines("../train/{name}.png,{other}") + lines("../images/{name}.png,{label}"),
    ],
    ids=range(3),
)
def test_a_label_file_apart_from_its_images(tmp_path, text):
    root = folder(tmp_path / "data", *IMAGES) / "images"
    data = aligned(root, labels=write(tmp_path / "elsewhere/mine.csv", text))
    assert [(sample.id, sample.label) for sample in data.samples] == ROWS


def test_a_list_of_classes_does_not_label_numbered_images(tmp_path):
    root = folder(tmp_path, "0.png", "1.png", "2.png", classes="id,label\n0,cat\n1,dog\n")
    write(root / "id2label.json", '{"0": "cat", "1": "dog"}')
    assert labels(aligned(root)) == [None] * 3


def test_a_missing_image_is_not_taken_for_its_namesake(tmp_path):
    root = folder(tmp_path / "data", "cat/5.png", "dog/6.png")
    data = aligned(root, labels=write(tmp_path / "mine.txt", "/x/dog/5.png 1\n/x/dog/6.png 1"))
    assert [sample.source.exists for sample in data.samples] == [False, True]


def test_a_label_file_given_without_its_images(tmp_path):
    with pytest.raises(CaromError, match="--labels"):
        open_data(write(tmp_path / "mine.csv", lines("{name}.png,{label}")))


def test_class_folders_and_a_label_file_must_agree(tmp_path):
    root = folder(tmp_path, "cat/a.png", "dog/b.png")
    write(root / "val.txt", "cat/a.png 0\ndog/b.png 1")
    assert aligned(root).layout.startswith("class folders")
    file = write(root / "val.txt", "cat/a.png 1\ndog/b.png 0")
    with pytest.raises(CaromError, match=r"val\.txt.*--labels folders"):
        aligned(root)
    assert labels(aligned(root, labels="folders")) == [0, 1]
    assert labels(aligned(root, labels=file)) == labels(aligned(root, classes=5)) == [1, 0]


def tree(root, *folders):
    return folder(root, *(f"{name}/{number}.png" for name in folders for number in range(2)))


@pytest.mark.parametrize(
    ("folders", "names", "classes", "expected"),
    [
        (["val/cat", "val/dog"], None, 2, [0, 1]),
        (["set/images/3", "set/images/7"], None, 10, [3, 7]),
        (["photo/cat", "photo/dog", "sketch/cat"], ["dog", "cat"], 2, [1, 0]),
        (["1/n01443537", "1/n15075141", "2/n01443537"], None, 1000, [1, 999]),
        (["cat/train", "cat/test", "dog/train", "dog/test"], None, 2, [0, 1]),
        (["car", "train"], None, 2, [0, 1]),
        (["goldfish"], None, 1000, [1, 1]),
        (["2023/01", "2023/02"], None, 10, [None, None]),
        (["2023", "holiday"], None, 10, [None, None]),
        (["rome", "paris"], None, 1000, [None, None]),
        (["train", "test"], None, 1000, [None, None]),
    ],
)
def test_class_folders_at_any_depth(tmp_path, folders, names, classes, expected):
    assert labels(aligned(tree(tmp_path, *folders), names, classes, limit=2)) == expected


@pytest.mark.parametrize(
    ("folders", "classes", "message"),
    [
        (["train/cat", "train/dog", "test/cat", "test/dog"], 2, r"splits test/, train/.*such as .*test\."),
        (["x/Training/1", "x/Training/2", "x/valid_set/1", "x/seg_test/1"], 3, "splits Training/"),
        (["train/n01443537", "val/n01443537"], 1000, "splits"),
        (["train", "val"], 2, "train/, val/ do not look like classes"),
        (["images", "masks"], 2, "do not look like classes"),
        (["a/cat", "a/dog", "b/cat", "b/dog"], 2, "could be a/, b/ or, inside those, cat/, dog/"),
        (["benign", "malignant"], 3, "'benign' is not one"),
        (["BACKGROUND", "cat", "dog"], 2, "'BACKGROUND' is not one"),
        (["cats", "dogs"], 1000, "'cats' is not one"),
        (["cat", "dog", "."], 2, r"0\.png is in none"),
    ],
)
def test_folders_with_no_one_reading_are_named(tmp_path, folders, classes, message):
    with pytest.raises(CaromError, match=message):
        aligned(tree(tmp_path, *folders), classes=classes)
    assert not aligned(tmp_path, classes=classes, labels="model").labelled
