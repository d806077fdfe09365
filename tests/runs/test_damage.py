"""A damaged folder is repaired, or refused by the name of the file."""

import errno
import fcntl
import re
import shutil

import pytest

import carom
from carom import CaromError
from carom.store import files
from carom.store.folder import RunFolder
from runs.support import CNN, OTHER, THIRD, contents


@pytest.fixture
def run(photos, tmp_path):
    return lambda out="out", **options: carom.run(
        "FGSM", CNN, OTHER, data=photos, out=tmp_path / out, batch_size=3, **options
    )


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


def drop_a_line(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(True)[:-1]))


def test_a_finished_run_is_repaired_or_refused(run, tmp_path):
    run("whole")
    whole, out = contents(tmp_path / "whole"), tmp_path / "out"
    victim = RunFolder(out).victim_file(OTHER).relative_to(out)
    repaired = [(victim, drop_a_line), (victim, type(out).unlink), ("classes.json", cut), ("probes.npy", cut)]
    refused = [("images.jsonl", drop_a_line), ("images.jsonl", cut), ("results.json", cut), ("clean/03.png", cut)]
    refused += [("adversarial/11.png", type(out).unlink)]
    for name, damage in repaired + refused:
        shutil.rmtree(out, ignore_errors=True)
        damage(shutil.copytree(tmp_path / "whole", out) / name)
        with pytest.raises(CaromError, match=re.escape(str(out / name))):
            list(RunFolder(out).predictions(OTHER)) if name == victim else carom.evaluate(out, THIRD)
        if (name, damage) in repaired:
            run()
            assert contents(out) == whole
        else:
            with pytest.raises(CaromError, match=re.escape(str(out / name))):
                run()


def test_damaged_units_of_an_unfinished_run_are_made_again(run, tmp_path):
    def interrupt(stage, done, total):
        if done == total:
            raise KeyboardInterrupt

    run("whole")
    with pytest.raises(KeyboardInterrupt):
        run(progress=interrupt)
    (tmp_path / "out/.partial/images/0.jsonl").write_bytes(b"")
    cut(tmp_path / "out/adversarial/04.png")
    run()
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_later_format_is_named(run, tmp_path):
    run()
    path = tmp_path / "out/results.json"
    path.write_text(path.read_text().replace('"format": 2', '"format": 3'))
    with pytest.raises(CaromError, match="format 3, which a later carom wrote"):
        carom.evaluate(tmp_path / "out", THIRD)


@pytest.mark.parametrize("reason", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_dead_jobs_hold_lapses_and_a_live_ones_does_not(tmp_path, monkeypatch, reason):
    def no_flock(*arguments):
        raise OSError(reason, "no locks here")

    monkeypatch.setattr(fcntl, "flock", no_flock)
    monkeypatch.setattr(files, "_LEASE_SECONDS", 0.6)
    with files.locked(tmp_path):
        left_behind = (tmp_path / ".lease").read_bytes()
        with pytest.raises(CaromError, match="in use"), files.locked(tmp_path):
            pass
    (tmp_path / ".lease").write_bytes(left_behind)
    with files.locked(tmp_path):
        assert (tmp_path / ".lease").read_bytes() != left_behind
