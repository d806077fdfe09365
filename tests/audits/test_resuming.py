"""An audit continues where it stopped, repairs what it can, and never mixes two models or settings."""

import json

import pytest
import torch

import carom
from audits.support import Before, curve, examples, linear, only, save_examples, sibling, spec, survivors
from carom import CaromError
from carom.audits.folder import AuditFolder
from carom.store.files import locked
from runs.support import snapshot, torchrun

BUDGETS = [2 / 255, 0.02]


def audit(out, model=None, **options):
    defaults = {"data": examples(12), "eps": BUDGETS, "attack": "FGSM", "batch_size": 4}
    return carom.audit(model or {"mine": linear()}, out=out, **defaults | options)


def work_done(out, model=None, **options):
    """Images times budgets, for each model that had any left."""
    totals = {}
    audit(out, model, progress=lambda stage, _, total: totals.update({stage: total}), **options)
    return totals


def contents(folder):
    """Every file but the report, less the timings."""

    def untimed(text):
        return json.loads(text, object_hook=lambda fields: fields | {"seconds": None})

    files = {name: text for name, text in snapshot(folder).items() if not name.startswith(("exports", "report"))}
    for name, text in files.items():
        if name.endswith((".json", ".jsonl")):
            files[name] = [untimed(line) for line in (text.splitlines() if name.endswith("l") else [text])]
    return files


def interrupt(out, model=None, **options):
    def stop_in_the_second_unit(stage, done, total):
        if done > 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit(out, model, progress=stop_in_the_second_unit, **options)


def test_an_interrupted_audit_ends_as_an_unbroken_one(tmp_path):
    audit(tmp_path / "unbroken")
    out = tmp_path / "out"
    interrupt(out)
    with pytest.raises(CaromError, match="unfinished"):
        carom.write_report(out)
    assert work_done(out, batch_size=None) == {"Auditing mine": 16}
    assert contents(out) == contents(tmp_path / "unbroken")
    before = snapshot(out)
    assert work_done(out) == {}
    assert snapshot(out) == before


def test_a_model_can_be_added_or_left_out(tmp_path):
    first = only(audit(tmp_path))
    assert work_done(tmp_path, {"next": sibling()}) == {"Auditing next": 24}
    assert "1 more model" in AuditFolder(tmp_path).results().notes[-1]
    assert work_done(tmp_path, {"mine": linear(), "next": sibling()}) == {}
    assert AuditFolder(tmp_path).results().models["mine"] == first


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"eps": BUDGETS[1:]}, r"budgets \(2/255 0.02 there, 0.02 now"),
        ({"norm": "l2"}, "norm"),
        ({"attack": "audit"}, "attack"),
        ({"seed": 1}, "seed"),
        ({"resize": "nearest"}, "resizing"),
        ({"size": 4}, "size"),
        ({"data": examples(13)}, "data"),
        ({"data": (examples(12)[0] + 0.001, examples(12)[1])}, "data"),
        ({"data": (examples(12)[0], examples(12)[1].roll(1))}, "data"),
        ({"model": {"mine": Before(lambda images: images * 0.9)}}, "preprocessing or code"),
        ({"model": {"mine": sibling()}}, "weights"),
    ],
)
def test_other_settings_or_an_edited_model_are_refused(tmp_path, change, words):
    original = {"model": {"mine": Before(lambda images: images)}}
    interrupt(tmp_path, **original)
    before = snapshot(tmp_path)
    with pytest.raises(CaromError, match=f"{words}.* left untouched"):
        audit(tmp_path, **original | change)
    assert snapshot(tmp_path) == before


def test_an_edit_that_shows_only_off_the_grid_is_refused(tmp_path):
    def grey_unless_on_the_grid(images):
        is_off = ((images * 255) - (images * 255).round()).abs().amax((1, 2, 3), keepdim=True) > 0.01
        return torch.where(is_off, 0.5, images)

    audit(tmp_path, {"mine": Before(lambda images: images)}, eps=0.01)
    with pytest.raises(CaromError, match="other predictions"):
        audit(tmp_path, {"mine": Before(grey_unless_on_the_grid)}, eps=0.01)


@pytest.mark.parametrize(
    ("pattern", "work"),
    [("adversarial/*.npy", 8), ("clean/*.png", 8), ("images.jsonl", 24), ("probes.npy", 0), ("classes.json", 0)],
)
def test_a_damaged_file_is_made_again(tmp_path, pattern, work):
    audit(tmp_path)
    whole = contents(tmp_path)
    path = min(tmp_path.glob(f"models/*/{pattern}"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    (tmp_path / "results.json").write_text("{")
    assert sum(work_done(tmp_path).values()) == work
    assert contents(tmp_path) == whole


def test_folders_that_are_not_free_are_refused(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(CaromError, match="holds other files"):
        audit(tmp_path)
    with locked(tmp_path / "held"), pytest.raises(CaromError, match="in use"):
        audit(tmp_path / "held")
    audit(tmp_path / "out")
    next(tmp_path.glob("out/models/*/model.json")).unlink()
    with pytest.raises(CaromError, match=r"model\.json is missing"):
        audit(tmp_path / "out")


def test_a_broken_image_is_skipped_and_an_audit_inside_its_data_is_not_data(photos):
    (photos / "04.png").write_bytes(b"broken")
    options = {"data": photos, "size": 4, "eps": 1 / 255}
    results = audit(photos / "out", **options)
    carom.write_report(results)
    assert (only(results).n, list(only(results).skipped)) == (11, ["04"])
    assert work_done(photos / "out", **options) == {}


def test_two_workers_give_what_one_does(tmp_path, cli, one_thread):
    data = save_examples(tmp_path / "set.npz", 16)
    command = ["audit", "--model", spec("linear"), spec("sibling"), "--data", data, "--eps", "2/255", "0.02"]
    command += ["--attack", "PGD"]
    done = torchrun(*command, "--out", tmp_path / "two")
    assert done.stdout.count("upper bounds") == 1
    assert (tmp_path / "two/report.html").exists()
    cli(*command, "--out", tmp_path / "one", "--batch-size", "8")
    assert contents(tmp_path / "two") == contents(tmp_path / "one")
    result = AuditFolder(tmp_path / "two").results().models[spec("linear")]
    assert curve(result) == survivors(linear(), *examples(16), BUDGETS)
