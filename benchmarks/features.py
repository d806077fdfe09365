"""What everything around the model costs: parts, wrappers, memory, small inputs, the command, defences, the report."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

import carom
from carom.attacks.names import PARTS
from carom.data.images import encode_png
from carom.store.folder import RunFolder

RESNET = "resnet50.tv_in1k"


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def pictures(count, side=224):
    coarse = nn.functional.interpolate(torch.rand(count, 3, 16, 16), side, mode="bilinear")
    return (coarse + 0.02 * torch.randn_like(coarse)).clamp(0, 1), torch.arange(count) % 10


def crafting(name, model, count, side=224, **settings):
    """Seconds for one call after the model is tuned, and the gradients that it took."""
    images, labels = pictures(count, side)
    carom.attack("FGSM")(model, images, labels)
    attack = carom.attack(name, **settings)
    return seconds(partial(attack, model, images, labels)), count * attack.cost


def command(*arguments):
    call = [sys.executable, "-m", "carom", *map(str, arguments)]
    return seconds(partial(subprocess.run, call, check=True, capture_output=True))


def parts():
    """Each part on a model that costs almost nothing, as a share of a gradient on ResNet-50."""
    spent, gradients = crafting("MI", carom.load_model(RESNET), 8, steps=3)
    inside = 1000 * spent / gradients
    free = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 10))
    on_the_input = [
        part for part in PARTS.values() if part.__module__.split(".")[2] in ("estimators", "rules", "views")
    ]
    names = {part.name for part in on_the_input} - {"Noise", "OPS"}
    shares = {}
    for name in (*names, "OPS(n=3,m=5)"):
        spent, gradients = crafting(name, free, 8, steps=2)
        shares[name] = 1000 * spent / gradients
    print(f"A gradient takes {inside:.0f} ms. Outside the model, in ms:")
    for name, outside in sorted(shares.items(), key=lambda item: -item[1]):
        print(f"  {name} {outside:.1f} ({outside / (inside + outside):.0%})")


def wrappers():
    model = carom.load_model("resnet18.a1_in1k")
    base, ngi, mlff = (crafting(name, model, 8, steps=4)[0] for name in ("MI", "NGI", "MLFF"))
    print(f"NGI takes {ngi / base:.2f}× its base, and MLFF(q=5) {mlff / base:.2f}×")


def memory():
    script = (
        f"import carom, torch; model = carom.load_model('{RESNET}');"
        "carom.attack('NGI-SSA-SI-TI-DIM', steps=1)(model, torch.rand(1, 3, 224, 224), [0])"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    print(f"NGI-SSA-SI-TI-DIM peaks at {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6:.2f} GB")


def small():
    import torchattacks
    from torchvision.models import resnet18

    cifar = resnet18(num_classes=10)
    cifar.conv1, cifar.maxpool = nn.Conv2d(3, 64, 3, padding=1), nn.Identity()
    cases = [("One image on ResNet-50", carom.load_model(RESNET), 1, 224, 10), ("32 at 32 px", cifar, 32, 32, 3)]
    for title, model, count, side, steps in cases:
        inputs, attack = pictures(count, side), carom.attack("MI", steps=steps)
        peer = torchattacks.MIFGSM(model.eval().requires_grad_(False), steps=steps)
        theirs = min(seconds(partial(peer, *inputs)) for _ in range(2))
        first, later = (seconds(partial(attack, model, *inputs)) for _ in range(2))
        print(f"{title}: first call {first:.2f} s, later calls {later:.2f} s, torchattacks {theirs:.2f} s")


def commands():
    print(f"carom --help {command('--help'):.2f} s, carom list {command('list'):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data")
        data.mkdir()
        for number, image in enumerate(pictures(32, 299)[0]):
            (data / f"{number}.png").write_bytes(encode_png((image * 255).round().byte()))
        run = partial(command, "run", "--attack", "MI", "--surrogate", RESNET, "--victim", RESNET, "--data", data)
        few, many = Path(folder, "few"), Path(folder, "many")
        short, long = run("--out", few, "--limit", 8), run("--out", many)
        model, images = carom.load_model(RESNET), pictures(8)[0].contiguous(memory_format=torch.channels_last)
        with torch.no_grad():
            inference = min(seconds(partial(model, images)) for _ in range(2)) / 8
        # Each image is classified three times: for its label, then clean and adversarial as a victim.
        library = crafting("MI", model, 8)[0] / 8 + 3 * inference
        each = (long - short) / 24
        print(f"carom run: {each:.2f} s an image against {library:.2f} s in Python, after {short - 8 * each:.0f} s")
        print(f"Scoring: {1000 * inference:.0f} ms an image on ResNet-50")
        print(f"carom report: {command('report', many):.0f} s for {RunFolder(many).results().n} images")


def defences():
    images = pictures(8)[0].contiguous(memory_format=torch.channels_last)  # As victims get them.
    free = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 10))
    for name in ("jpeg", "bit-red", "fd", "rp", "nips-r3", "rs", *options.defences):
        defended = carom.defend(name, None if name.startswith("hgd") else free)
        batch = images[:1] if name in options.defences else images  # A learned one can take minutes.
        with torch.no_grad():
            spent = min(seconds(partial(defended, batch)) for _ in range(2))
        print(f"{name}: {1000 * spent / len(batch):.1f} ms an image, beside the classifier")


SECTIONS = {section.__name__: section for section in (memory, parts, wrappers, small, defences, commands)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--defences", nargs="+", default=[], help="more to time, such as 'nrp(weights=NRP.pth)'")
    options = parser.parse_args()
    for section in options.only:
        SECTIONS[section]()
