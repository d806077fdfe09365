"""Scoring victims on a run's saved images, against the module called eagerly: time, and verdicts that differ."""

import argparse
import time
from pathlib import Path

import torch

import carom
from carom.data.images import read_image
from carom.distributed import Worker
from carom.runs.classifiers import Classifier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="adversarial PNGs of one size are looked for below it")
parser.add_argument("--victims", nargs="+", default=["resnet50.tv_in1k", "densenet121.tv_in1k", "resnet18.a1_in1k"])
parser.add_argument("--limit", type=int, default=200)
options = parser.parse_args()

files = sorted(options.folder.rglob("adversarial/*.png"))[: options.limit]
images = {str(file): read_image(file) for file in files}
print("| Victim | Images | Eager, ms | carom, ms | Ratio | Verdicts that differ |\n|---|---|---|---|---|---|")
for name in options.victims:
    model = carom.load_model(name)
    start = time.process_time()
    with torch.no_grad():
        logits = torch.cat([model(batch / 255) for batch in torch.stack(list(images.values())).split(6)])
    eager = (time.process_time() - start) / len(images)

    start = time.process_time()
    classifier = Classifier(name, model, Worker("cpu"))
    classifier.expected = len(images)
    predictions = classifier.predict(images, logits.shape[1])
    ours = (time.process_time() - start) / len(images)  # Checking and tuning included.
    differ = int((torch.tensor(list(predictions.values())) != logits.argmax(1)).sum())
    print(
        f"| {name} | {len(images)} | {1000 * eager:.1f} | {1000 * ours:.1f} | {eager / ours:.2f} | {differ} |",
        flush=True,
    )
