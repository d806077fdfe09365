import errno
import itertools
import multiprocessing
import random
import shutil
import signal

import pytest

import carom
import tiny
from carom import CaromError
from carom.runs.run import evaluate, run
from carom.store.files import Scratch, locked
from runs.support import CNN, OTHER, THIRD, contents, main_until, odd, snapshot, torchrun

ATTACK = ["--attack", "Admix-DI-MI", "--steps", "2", "--batch-size", "3", "--target", "random"]


def command(data, out, surrogate=CNN):
    models = ["--surrogate", surrogate, "--victim", OTHER, "--victim", f"rp+{THIRD}"]
    return ["run", *ATTACK, *models, "--data", str(data), "--out", str(out)]


@pytest.fixture
def unbroken(cli, photos, tmp_path, one_thread):
    (photos / "04.png").write_bytes(b"broken")
    assert not cli(*command(photos, tmp_path / "unbroken")).failed
    return contents(tmp_path / "unbroken")


def test_killed_at_twenty_random_moments(unbroken, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    context, chance, out, kills = multiprocessing.get_context("forkserver"), random.Random(0), tmp_path / "out", 0
    slow = ["skimage.metrics._structural_similarity", "torch.fx.experimental.symbolic_shapes", "pillow_heif"]
    context.set_forkserver_preload(["carom.runs.run", "carom.cli.commands", *slow])
    while kills < 20 or out.exists():
        moment = chance.randint(1, 130) if kills < 20 else None
        process = context.Process(target=main_until, args=(moment, out, command(photos, out)))
        process.start()
        process.join()
        if process.exitcode == -signal.SIGKILL:
            kills += 1
        else:
            assert process.exitcode == 0
            assert contents(out) == unbroken
            shutil.rmtree(out)


@pytest.mark.parametrize("accident", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("moment", [1, 12, 28, 31])
def test_a_full_disk_or_ctrl_c_in_the_middle_of_a_write(cli, unbroken, photos, tmp_path, monkeypatch, accident, moment):
    write, writes = Scratch.write, itertools.count()

    def cut_short(chunks):
        yield next(iter(chunks))[:5]
        raise accident

    with monkeypatch.context() as patch:
        patch.setattr(
            Scratch, "write", lambda s, path, c: write(s, path, cut_short(c) if next(writes) >= moment else c)
        )
        outcome = cli(*command(photos, tmp_path / "out"))
    assert outcome.failed
    assert "the command to continue" in outcome.error
    assert not cli(*command(photos, tmp_path / "out")).failed
    assert contents(tmp_path / "out") == unbroken


def test_two_workers_equal_one_though_a_worker_is_killed(cli, photos, tmp_path, monkeypatch, one_thread):
    monkeypatch.setenv("DEATH_MARKER", str(tmp_path / "died"))
    done = torchrun(*command(photos, tmp_path / "two", odd("dies_once")), "--batch-size", "2", restarts=1)
    assert (tmp_path / "died").exists()
    assert done.stdout.count("Transfer mean") == 1
    cli(*command(photos, tmp_path / "one", odd("dies_once")), "--batch-size", "2")
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


def test_finished_work_is_not_done_again_whatever_the_batch_size(photos, tmp_path):
    def interrupt(stage, done, total):
        if done > 5:
            raise KeyboardInterrupt

    totals = {}
    options = {"data": photos, "out": tmp_path / "out"}
    with pytest.raises(KeyboardInterrupt):
        run("FGSM", CNN, OTHER, **options, batch_size=5, progress=interrupt)
    with pytest.raises(CaromError, match="unfinished"):
        evaluate(tmp_path / "out", OTHER)
    run("FGSM", CNN, OTHER, **options, batch_size=2, progress=lambda stage, _, total: totals.update({stage: total}))
    assert totals == {"Crafting": 7, f"Scoring {OTHER}": 12}
    before = snapshot(tmp_path / "out")
    run("fgsm", CNN, OTHER, **options, progress=lambda *_: pytest.fail("nothing is left to do"))
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"attack": "DI-FGSM"}, "attack"),
        ({"attack": carom.attack("FGSM", eps=8 / 255)}, "eps"),
        ({"attack": carom.attack("FGSM", loss="logit")}, "attack"),
        ({"surrogates": OTHER}, "surrogate weights"),
        ({"surrogates": f"{CNN}(mean=0.5)"}, "preprocessing"),
        ({"seed": 1}, "seed"),
        ({"limit": 5}, "number of images"),
        ({"size": 16}, "size"),
        ({"targeted": True}, "target"),
        ({"precision": "bf16"}, "precision"),
        ({}, "data"),
    ],
)
def test_a_folder_made_differently_is_refused_untouched(photos, tmp_path, change, word):
    options = {"attack": "FGSM", "surrogates": CNN, "data": photos, "out": tmp_path / "out", "precision": "full"}
    run(**options)
    before = snapshot(tmp_path / "out")
    if not change:
        shutil.copy(photos / "00.png", photos / "01.png")
    with pytest.raises(CaromError, match=f"different {word}"):
        run(**options | change)
    assert snapshot(tmp_path / "out") == before


def test_a_foreign_folder_and_one_in_use_are_refused(photos, tmp_path):
    before = sorted(photos.iterdir())
    with pytest.raises(CaromError, match="other files"):
        run("FGSM", CNN, data=photos, out=photos)
    assert sorted(photos.iterdir()) == before
    (photos / "run.json").write_text('{"by": "another program"}')
    with pytest.raises(CaromError, match="another program"):
        run("FGSM", CNN, data=photos, out=photos)
    with locked(tmp_path / "out"), pytest.raises(CaromError, match="in use"):
        run("FGSM", CNN, data=photos, out=tmp_path / "out")
    assert snapshot(tmp_path / "out") == {}


def test_a_run_that_made_nothing_does_not_pin_its_folder(photos, tmp_path):
    with pytest.raises(CaromError):
        run("SGM", CNN, data=photos, out=tmp_path / "out")
    own_class = int(tiny.cnn()(tiny.images(12))[0].argmax())
    with pytest.raises(CaromError, match="already of the target class"):
        run("FGSM", CNN, data=photos, out=tmp_path / "out", limit=1, target=own_class)
    assert run("FGSM", CNN, data=photos, out=tmp_path / "out").n == 12
