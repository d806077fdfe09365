"""Model names, odd models, and ways to compare and to kill runs."""

import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import carom
import tiny
from carom.cli import main

CNN, OTHER, THIRD = (f"{tiny.__file__}:{name}" for name in ("cnn", "other_cnn", "third_cnn"))


def odd(name):
    """The spec of a factory in this file."""
    return f"{__file__}:{name}"


def five_classes():
    return tiny.cnn(classes=5)


def not_a_number():
    model = tiny.cnn(seed=3)
    model[-1].bias.data[2] = torch.nan
    return model


def blind_in_the_dark():
    return torch.nn.Sequential(torch.nn.Threshold(0.01, 0), tiny.cnn())


def dies_once():
    """The usual model, but the second worker is killed in the middle of crafting, the first time it starts."""
    model, marker = tiny.cnn(), Path(os.environ["DEATH_MARKER"])

    def die(module, inputs):
        if os.environ.get("RANK") == "1" and not marker.exists() and any(marker.parent.glob("*/.partial/images/1.*")):
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    model.register_forward_pre_hook(die)
    return model


def pixels(path):
    return np.asarray(Image.open(path)).astype(int)


def snapshot(folder):
    """Every file's bytes, to show that a folder was left untouched."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def contents(folder):
    """Every file, less the timings, which are all that may differ between two equal runs."""

    def untimed(text):
        return json.loads(text) | {"seconds": None}

    files = snapshot(folder)
    for name, text in files.items():
        if name.endswith("results.json"):
            files[name] = untimed(text)
        elif name.endswith("images.jsonl"):
            files[name] = [untimed(line) for line in text.splitlines()]
    return files


def main_until(operations, folder, arguments):
    """Run the command, and kill -9 it just before its n-th operation on a file in `folder`."""
    counter = itertools.count(1)

    def watch(event, details):
        touches = event in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.link")
        if touches and str(details[0]).startswith(str(folder)) and next(counter) == operations:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    main(arguments)


def torchrun(*arguments, restarts=0):
    """Two workers that meet on loopback."""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--max-restarts={restarts}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, *loopback, "-m", "carom", *map(str, arguments)]
    imports = os.pathsep.join(str(Path(module.__file__).parents[up]) for module, up in ((tiny, 0), (carom, 1)))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": imports}
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert done.returncode == 0, done.stderr
    return done
