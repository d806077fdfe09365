"""carom against torchattacks and torchattack, in ms per gradient, interleaved in one run.

The peers get frozen weights and their best batch size, and the faster of the two counts. Weights are random, which
does not change the work. On a machine with a GPU this measures the GPU.
"""

import argparse
import math
import statistics
import time
from functools import partial

import timm
import torch
import torchattack
import torchattacks

import carom
from carom.engine.hardware import pick_device, resolve_precision

MODELS = ["resnet50", "inception_v3", "vit_base_patch16_224"]

# carom's name, the copies that the peers stack into one batch, and the peers' constructors. Copies are fewer than the
# defaults, on both sides, to keep a run short.
ATTACKS = {
    "MI": (1, [torchattacks.MIFGSM, torchattack.MIFGSM]),
    "VMI(n=3)": (1, [partial(torchattacks.VMIFGSM, N=3), partial(torchattack.VMIFGSM, n=3)]),
    "SI(m=3)-NI": (1, [partial(torchattacks.SINIFGSM, m=3), partial(torchattack.SINIFGSM, m=3)]),
    "DI-TI-MI": (1, [partial(torchattacks.TIFGSM, decay=1.0, len_kernel=7), partial(torchattack.TIFGSM, kern_len=7)]),
    "Admix(n=1)": (5, [partial(torchattack.Admix, size=1)]),
    "SSA(n=3)": (1, [partial(torchattack.SSA, num_spectrum=3)]),
    "BSR(n=4,blocks=3)": (4, [partial(torchattack.BSR, num_scale=4)]),
}


class Bench:
    def __init__(self, name, device, gradients):
        self.model = timm.create_model(name).eval().requires_grad_(False).to(device)
        self.device, self.gradients, self.side = device, gradients, self.model.pretrained_cfg["input_size"][-1]
        # Fresh batch norms would let activations vanish into slow subnormal numbers.
        with torch.no_grad():
            for norm in (layer for layer in self.model.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
                norm.train().weight.fill_(0.5)
                norm.momentum = None
            self.model(self.inputs(4)[0])
        self.model.eval()

    def inputs(self, count):
        return torch.rand(count, 3, self.side, self.side).to(self.device), torch.arange(count).to(self.device)

    def time(self, call, gradients):
        start = time.perf_counter()
        call().sum().item()
        return 1000 * (time.perf_counter() - start) / gradients

    def steps(self, per_step):
        return math.ceil(self.gradients / per_step)

    def peer(self, make, name, batch):
        per_step = batch * per_image(name)
        steps = self.steps(per_step)
        attack = make(self.model, steps=steps)
        attack.device = self.device
        return self.time(partial(attack, *self.inputs(batch)), steps * per_step)

    def ours(self, name, batch, precision):
        attack = carom.attack(name, steps=max(self.steps(batch * per_image(name)), 1 + name.startswith("VMI")))
        return self.time(partial(attack, self.model, *self.inputs(batch), precision=precision), batch * attack.cost)


def per_image(name):
    """The gradients in one step that is not the last."""
    return carom.attack(name, steps=2).cost - carom.attack(name, steps=1).cost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="timm architectures")
    parser.add_argument("--attacks", nargs="+", default=list(ATTACKS), choices=ATTACKS)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=3, help="the fastest round counts, on both sides")
    parser.add_argument("--gradients", type=int, help="at least this many in each timing")
    options = parser.parse_args()
    device = pick_device(options.device)
    on_cpu = device.type == "cpu"
    batches, our_batch = ((2, 4, 8, 16), 8) if on_cpu else ((32, 64, 128, 256), 256)
    print(f"{device}, {torch.get_num_threads()} threads, precision {resolve_precision(options.precision, device)}")
    print("| Model | Attack | Peer | carom | Ratio |\n|---|---|---|---|---|")
    ratios = []
    for model in options.models:
        bench = Bench(model, device, options.gradients or (16 if on_cpu else 5120))
        bench.ours("MI", our_batch, options.precision)
        best = min(batches, key=partial(bench.peer, torchattacks.MIFGSM, "MI"))
        for name in options.attacks:
            if name.startswith("SSA") and bench.side != 224:  # The only peer that has SSA takes no other size.
                continue
            stacked, peers = ATTACKS[name]
            theirs, ours = [], []
            for _ in range(options.rounds):
                theirs += [bench.peer(make, name, max(1, round(best / stacked))) for make in peers]
                ours += [bench.ours(name, our_batch, options.precision)]
            ratios.append(min(theirs) / min(ours))
            print(f"| {model} | {name} | {min(theirs):.3g} | {min(ours):.3g} | {ratios[-1]:.2f} |", flush=True)
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    main()
