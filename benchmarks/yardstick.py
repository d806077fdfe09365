"""The yardstick for the presets: craft with torchattack's own BSR (3×3 blocks, 200 gradients), and score it."""

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
import torchattack

import carom
from carom.cli.output import print_run
from carom.data.dataset import open_data
from carom.data.images import encode_png
from carom.studies.file import read_study

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("study", help="the study whose first surrogate and victims to use")
parser.add_argument("--data", required=True)
parser.add_argument("--limit", type=int)
parser.add_argument("--out", type=Path, required=True)
options = parser.parse_args()

study, data, cpu = read_study(options.study), open_data(options.data, limit=options.limit), torch.device("cpu")
name = study.surrogates[0].members[0]
model = carom.load_model(name)
attack = torchattack.BSR(model.requires_grad_(False), device=cpu, eps=16 / 255)
random.seed(0), np.random.seed(0), torch.manual_seed(0)
with tempfile.TemporaryDirectory() as folder:
    for index, sample in enumerate(data.samples):
        adversarial = attack(data.read(index, model.size)[None] / 255, torch.tensor([sample.label]))[0].detach()
        Path(folder, f"{sample.id}.png").write_bytes(encode_png((adversarial * 255).round().byte()))
    results = carom.evaluate_images(
        folder, study.victims, clean=options.data, limit=options.limit, surrogates=name, out=options.out
    )
print_run(results, options.out)
