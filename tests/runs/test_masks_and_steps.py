"""A run with a mask, one that is scored along the way, and the protocol of TransferAttack."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import carom
from carom.store.folder import RunFolder
from runs.support import CNN, OTHER, THIRD, contents, pixels


def changed(path):
    """Where any image of a run differs from its clean one."""
    folder = RunFolder(path)
    pairs = [(folder.clean(record.id), folder.adversarial(record.id)) for record in folder.images()]
    return np.any([pixels(clean) != pixels(adversarial) for clean, adversarial in pairs], axis=(0, 3))


@pytest.mark.parametrize(("white", "budget"), [(255, []), (1, ["--norm", "l2", "--eps", "0.5"])])
def test_a_mask_file_confines_a_run_and_is_part_of_it(cli, photos, tmp_path, white, budget):
    mask = np.zeros((64, 64), np.uint8)
    mask[8:24, 16:48] = white
    Image.fromarray(mask).save(tmp_path / "mask.png")
    command = ["run", "--attack", "PGD", "--steps", 2, "--surrogate", CNN, "--data", photos, "--out", tmp_path / "run"]
    command += ["--mask", tmp_path / "mask.png", *budget]
    assert "12% of each image" in cli(*command).out
    assert np.array_equal(changed(tmp_path / "run"), mask[::2, ::2] > 0)

    Image.fromarray(mask.T).save(tmp_path / "mask.png")
    assert "different mask" in cli(*command).error
    (tmp_path / "mask.png").write_bytes((photos / "00.png").read_bytes())
    assert "grey" in cli(*command).error


def test_a_function_that_leaves_the_mask_is_over_budget(photos, tmp_path):
    def keeps(model, images, labels, eps, mask):
        return (images + eps * mask).clamp(0, 1)

    def ignores(model, images, labels, eps):
        return (images + eps).clamp(0, 1)

    grid = {"attacks": ["Noise", keeps, ignores], "surrogates": CNN, "victims": OTHER, "mask": np.eye(32)}
    folder = carom.study(grid, data=photos, out=tmp_path / "out", limit=2)
    assert [len(results.over_budget) for _, results in folder.results()] == [0, 0, 2]


def test_a_step_along_the_way_is_the_shorter_run(labelled, tmp_path):
    def run(out, steps, **options):
        attack = carom.attack("DI-MI", steps=steps, alpha=4 / 255)
        return carom.run(attack, CNN, OTHER, data=labelled, out=tmp_path / out, batch_size=4, **options)

    def interrupt(stage, done, total):
        if done > 40:
            raise KeyboardInterrupt

    (labelled / "05.png").write_bytes(b"broken")
    with pytest.raises(KeyboardInterrupt):
        run("resumed", 4, score_steps=[2, 1, 9], progress=interrupt)
    for out in ("long", "resumed"):
        run(out, 4, score_steps=[2, 1, 9])
    assert contents(tmp_path / "resumed") == contents(tmp_path / "long")

    run("short", 2)
    long, short = (carom.evaluate(tmp_path / out, THIRD) for out in ("long", "short"))
    frame = long.to_frame(per_step=True)
    assert frame.step.tolist() == frame.gradients.tolist() == [1, 1, 2, 2, 4, 4]
    columns = ["victim", "success", "images", "rms"]
    assert frame.query("step == 2")[columns].to_numpy().tolist() == short.to_frame()[columns].to_numpy().tolist()
    curve = carom.plot(long).axes[1].lines[0]
    assert curve.get_ydata() == pytest.approx(100 * frame.success[::2].to_numpy())
    with pytest.raises(carom.CaromError, match="score_steps"):
        short.to_frame(per_step=True)


def test_the_export_is_what_transferattack_would_read(cli, labelled, tmp_path):
    grid = {"protocol": "transferattack-targeted", "attacks": ["MI"], "steps": 2, "victims": "VGG-16", "size": 20}
    models = {"ResNet-50": CNN, "VGG-16": OTHER}
    folder = carom.study(grid, data=labelled, out=tmp_path / "study", limit=3, models=models, accuracy_check=False)
    assert not cli("export", folder.path, "--out", tmp_path / "export").failed
    (out,) = (tmp_path / "export").iterdir()
    listed = pd.read_csv(out / "labels.csv")
    assert listed.equals(pd.read_csv(labelled / "labels.csv")[:3])
    for name in listed.filename:
        clean = np.asarray(Image.open(labelled / name).resize((20, 20)).convert("RGB"))  # Pillow's default filter
        assert np.array_equal(pixels(out / "images" / name), clean)
        assert np.abs(pixels(out / "adversarial" / name) - clean).max() == 4
    assert "not empty" in cli("export", folder.path, "--out", tmp_path / "export").error
