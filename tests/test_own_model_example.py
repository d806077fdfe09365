"""examples/own_model/run.sh, command by command."""

import json
import runpy
import shlex
import shutil
from pathlib import Path

import torch

EXAMPLE = Path(__file__).parents[1] / "examples/own_model"


def results(run):
    return json.loads(Path("runs", run, "results.json").read_text(encoding="utf-8"))


def test_from_training_to_results(tmp_path, monkeypatch, cli):
    for file in EXAMPLE.glob("*.py"):
        shutil.copy(file, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for line in (EXAMPLE / "run.sh").read_text(encoding="utf-8").replace("\\\n", " ").splitlines():
        match shlex.split(line, comments=True):
            case ["python", script]:
                with torch.random.fork_rng(devices=[]):
                    runpy.run_path(script, run_name="__main__")
            case ["carom", *arguments]:
                outcome = cli(*arguments)
                assert not outcome.failed, outcome.error

    (audited,) = results("audit")["models"].values()
    (noise,) = results("noise")["victims"].values()
    transfer, defended = results("transfer")["victims"].values()
    assert transfer["n"] == defended["n"] == 60
    assert audited["clean_correct"] == transfer["clean_correct"] >= 48
    assert audited["curve"][0]["robust"] > audited["curve"][-1]["robust"] + 20
    assert not transfer["white_box"]
    assert noise["fooled"] + 10 < transfer["fooled"] <= 60 - audited["robust"]
    assert defended["defences"].startswith("jpeg(quality=50")
