"""Folders that released versions wrote still open. `stored/format-1` is a study made at commit 78520ed."""

import json
import shutil
from pathlib import Path

import pytest

from carom.studies.folder import StudyFolder


@pytest.fixture
def stored(tmp_path):
    return StudyFolder(shutil.copytree(Path(__file__).parent / "stored/format-1", tmp_path / "study"))


def test_every_field_is_read(stored):
    assert stored.index().model_dump(mode="json") == json.loads(stored.index_file.read_text())
    assert [cell.attack for cell, _ in stored.results()] == ["MI", "fast"]
    for cell, results in stored.results():
        assert results.model_dump(mode="json") == json.loads(stored.run(cell).results_file.read_text())


def test_a_study_gets_its_report(stored, cli):
    assert not cli("report", stored.path).failed
    assert "Format 1" in (stored.path / "report.html").read_text(encoding="utf-8")


def test_a_run_takes_another_victim(stored, cli):
    cell, before = stored.results()[1]
    assert not cli("evaluate", stored.run(cell).path, "--victim", "tiny:third_cnn").failed
    after = stored.run(cell).results()
    assert after.victims.pop("tiny:third_cnn").n == 2
    assert (after.attack, after.victims) == (before.attack, before.victims)
