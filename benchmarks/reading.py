"""Processor time to open, hash and read each kind of data, at three sizes.

python benchmarks/reading.py [COUNT ...]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader, TensorDataset

from carom.data.dataset import open_data
from carom.data.images import encode_png
from carom.data.labels import align

CLASSES = 10


def make_sources(root, count):
    """The same 32×32 images in every form, as arguments of `open_data`."""
    images = np.random.default_rng(0).integers(0, 256, (count, 3, 32, 32), np.uint8)
    labels = np.arange(count) % CLASSES
    files = [encode_png(torch.from_numpy(image)) for image in images]
    names = [f"{label}/{index}.png" for index, label in enumerate(labels)]
    for name, file in zip(names, files, strict=True):
        (root / "set/val" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "set/val" / name).write_bytes(file)
    (root / "apart.txt").write_text("".join(f"/elsewhere/val/{name} {name[0]}\n" for name in names))
    (root / "apart.json").write_text(json.dumps({name: int(name[0]) for name in names}))
    np.savez(root / "plain.npz", images=images, labels=labels)
    np.savez_compressed(root / "compressed.npz", images=images, labels=labels)
    np.save(root / "x.npy", (images / 255).astype(np.float32))
    np.save(root / "y.npy", labels)
    pq.write_table(pa.table({"image": [{"bytes": file} for file in files], "label": labels}), root / "set.parquet")
    (root / "mnist").mkdir()
    header = np.array([2051, count, 32, 32], ">i4").tobytes()
    (root / "mnist/t10k-images-idx3-ubyte").write_bytes(header + images[:, 0].tobytes())
    header = np.array([2049, count], ">i4").tobytes()
    (root / "mnist/t10k-labels-idx1-ubyte").write_bytes(header + labels.astype(np.uint8).tobytes())
    dataset = TensorDataset(torch.from_numpy(images), torch.from_numpy(labels))
    return {
        "class folders below a split": {"source": root / "set"},
        "label file apart, text": {"source": root / "set/val", "labels": root / "apart.txt"},
        "label file apart, JSON": {"source": root / "set/val", "labels": root / "apart.json"},
        ".npz": {"source": root / "plain.npz"},
        ".npz, compressed": {"source": root / "compressed.npz"},
        ".npy, float": {"source": root / "x.npy"},
        "Parquet": {"source": root / "set.parquet"},
        "MNIST folder": {"source": root / "mnist"},
        "DataLoader": {"source": DataLoader(dataset, batch_size=32, shuffle=True)},
    }


def seconds(arguments):
    start = time.process_time()
    data = open_data(**arguments)
    data.digest()
    data = align(data, None, None, CLASSES)
    for index in reversed(range(len(data))):  # the worst order for a stream
        data.read(index)
    return time.process_time() - start


def main(counts):
    times = {}
    for count in [CLASSES, *counts]:  # the first round only pays for imports
        with tempfile.TemporaryDirectory() as folder:
            for name, arguments in make_sources(Path(folder), count).items():
                times.setdefault(name, []).append(seconds(arguments))
    print(f"{'images':30}" + "".join(f"{count:>10}" for count in counts))
    for name, (_, *row) in times.items():
        print(f"{name:30}" + "".join(f"{value:9.3f}s" for value in row))


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [100, 1000, 10_000])
