"""carom against torchattacks and torchattack, interleaved in one run.

The peers get frozen weights and their best batch size, and the faster of the two counts. Where the device has a fast
half precision they run a second time as a careful user would run them: under autocast, with channels last. Weights are
random, which does not change the work. On a machine with a GPU this measures the GPU.

Times are in ms per gradient. With --families they are in ms per image for a whole attack, set-up included, for the
attacks that reach inside the network.
"""

import argparse
import copy
import math
import statistics
import sys
import time
from contextlib import nullcontext
from functools import partial
from unittest import mock

import timm
import torch
import torchattack
import torchattacks
import torchvision

import carom
from carom.engine.hardware import HALF, pick_device, resolve_precision

MODELS = ["resnet50", "inception_v3", "vit_base_patch16_224"]
VIT = "vit_base_patch16_224"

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


def at_layer(peer, **settings):
    return partial(peer, feature_layer_cfg="layer2", **settings)


def on_attention(peer):
    """torchattack edits attention through a layer that fused attention never calls."""

    def make(model, steps):
        for block in model.blocks:
            block.attn.fused_attn = False
        return peer(model, hook_cfg=VIT, steps=steps)

    return make


def thawing(weight, peer):
    """Some of torchattack's attacks fail on a model that is wholly frozen. One small weight costs them least."""

    def make(model, steps):
        model.get_parameter(weight).requires_grad_()
        return peer(model, steps=steps)

    return make


def ssp(model, steps):
    """torchattack's SSP downloads a VGG of its own. Here it gets the layers that carom's gets."""
    with mock.patch.object(torchvision.models, "vgg16"):
        attack = torchattack.SSP(model, steps=steps)
    layers = dict(model.named_children())
    attack.perceptual_criteria.perceptual_model = torch.nn.Sequential(
        *list(layers.values())[: list(layers).index("layer2") + 1]
    )
    return attack


# By model: carom's name, and torchattack's constructor with the same settings. It has no CFM, SVRE or CWA.
L2T = "L2T(n=1)"
FAMILIES = {
    "resnet50": {
        "FIA(layer=layer2,n=4)": at_layer(torchattack.FIA, num_ens=4),
        "BFA(layer=layer2,n=4)": thawing("bn1.bias", at_layer(torchattack.BFA, num_ens=4)),
        "NAA(layer=layer2,n=4)": thawing("bn1.bias", at_layer(torchattack.NAA, num_ens=4)),
        "DANAA(layer=layer2,n=4)": at_layer(torchattack.DANAA, num_ens=4),
        "ILPD(layer=layer2)-MI": at_layer(torchattack.ILPD),
        "DR(layer=layer2)": at_layer(torchattack.DR),
        "SSP(layer=layer2)": ssp,
        "FDA": torchattack.FDA,
        "BPA": partial(torchattack.BPA, hook_cfg="resnet50"),
        "GRA(n=3)": partial(torchattack.GRA, num_neighbors=3),
    },
    # torchattack's L2T holds up to 225 copies of each image at once, which needs a small model.
    "resnet18": {L2T: partial(torchattack.L2T, num_scale=1)},
    VIT: {
        "PNA-PatchOut": on_attention(torchattack.PNAPatchOut),
        "TGR": on_attention(torchattack.TGR),
        "VDC": on_attention(torchattack.VDC),
        "ATT": thawing("cls_token", on_attention(torchattack.ATT)),
    },
}


class Bench:
    def __init__(self, name, device, options):
        self.model = timm.create_model(name).eval().requires_grad_(False).to(device)
        self.device = device
        self.options = options
        self.side = self.model.pretrained_cfg["input_size"][-1]
        # Fresh batch norms would let activations vanish into slow subnormal numbers.
        with torch.no_grad():
            for norm in (layer for layer in self.model.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
                norm.train().weight.fill_(0.5)
                norm.momentum = None
            self.model(self.inputs(4)[0])
        self.model.eval()
        self.best = {half: self.best_batch(half) for half in options.halves}

    def inputs(self, count):
        return torch.rand(count, 3, self.side, self.side).to(self.device), torch.arange(count).to(self.device)

    def best_batch(self, half):
        return min(self.options.batches, key=lambda batch: self.peer_gradient(torchattacks.MIFGSM, "MI", batch, half))

    def steps(self, per_step):
        return math.ceil(self.options.gradients / per_step)

    def peer(self, make, steps, batch, half):
        """The ms of one call, and the rows that it showed the model. A peer gets a copy, since some alter the model."""
        model = copy.deepcopy(self.model)
        if half:
            model.to(memory_format=torch.channels_last)
        attack = make(model, steps=steps)
        attack.device = self.device
        rows = []
        model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
        precision = torch.autocast(self.device.type, half) if half else nullcontext()
        # torchattack's L2T calls .cuda(), whatever the device.
        with precision, mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor.to(self.device)):
            try:
                return timed(partial(attack, *self.inputs(batch))), sum(rows)
            except RuntimeError as error:
                if not half:
                    raise
                print(f"{type(attack).__name__} fails in {half} with channels last: {error}", file=sys.stderr)
                return math.inf, 1

    def peer_gradient(self, make, name, batch, half):
        per_step = batch * per_image(name)
        steps = self.steps(per_step)
        return self.peer(make, steps, batch, half)[0] / (steps * per_step)

    def peer_image(self, make, attack, half):
        if attack.name == L2T:  # Its cost is random, so its time is scaled to as many gradients as carom's takes.
            elapsed, rows = self.peer(make, attack.steps, 1, half)
            return elapsed / rows * attack.cost
        return self.peer(make, attack.steps, self.best[half], half)[0] / self.best[half]

    def our_image(self, attack):
        images, labels = self.inputs(self.options.our_batch)
        return timed(partial(attack, self.model, images, labels, precision=self.options.precision)) / len(images)

    def per_gradient(self, name):
        """One round: the time of each baseline, then carom's."""
        stacked, peers = ATTACKS[name]
        theirs = [
            min(self.peer_gradient(make, name, max(1, round(batch / stacked)), half) for make in peers)
            for half, batch in self.best.items()
        ]
        steps = self.steps(self.options.our_batch * per_image(name))
        attack = carom.attack(name, steps=max(steps, 1 + name.startswith("VMI")))
        return *theirs, self.our_image(attack) / attack.cost

    def per_attack(self, name, make):
        """The same for a whole attack."""
        attack = carom.attack(name, steps=self.options.steps)
        return *(self.peer_image(make, attack, half) for half in self.best), self.our_image(attack)

    def fastest(self, name, one_round):
        """Each contender's best round. carom first tunes the model, outside the timing."""
        self.our_image(carom.attack(name, steps=1))
        rounds = [one_round() for _ in range(self.options.rounds)]
        return [min(times) for times in zip(*rounds, strict=True)]


def timed(call):
    start = time.perf_counter()
    call().sum().item()
    return 1000 * (time.perf_counter() - start)


def per_image(name):
    """The gradients in one step that is not the last."""
    return carom.attack(name, steps=2).cost - carom.attack(name, steps=1).cost


def measure_gradients(options, device):
    for model in options.models or MODELS:
        bench = Bench(model, device, options)
        for name in options.attacks or ATTACKS:
            if not name.startswith("SSA") or bench.side == 224:  # The only peer that has SSA takes no other size.
                yield model, name, bench.fastest(name, partial(bench.per_gradient, name))


def measure_families(options, device):
    for model in options.models or FAMILIES:
        peers = {name: make for name, make in FAMILIES[model].items() if name in (options.attacks or [name])}
        if peers:
            bench = Bench(model, device, options)
            for name, make in ({"MI": torchattack.MIFGSM} | peers).items():
                yield model, name, bench.fastest(name, partial(bench.per_attack, name, make))


def print_table(rows, options):
    header = ["Model", "Attack", "carom", "Peer", "Ratio"]
    header += ["Peer in half precision", "Ratio"] * (len(options.halves) - 1) + ["Ratio ÷ MI's"] * options.families
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    ratios = [[] for _ in options.halves]
    for model, name, (*theirs, ours) in rows:
        cells = [model, name, f"{ours:.4g}"]
        for peer, found in zip(theirs, ratios, strict=True):
            if math.isfinite(peer):
                found.append(peer / ours)
            cells += [f"{peer:.4g}", f"{peer / ours:.2f}"] if math.isfinite(peer) else ["fails", ""]
        if name == "MI":
            mi_ratio = theirs[0] / ours
        if options.families:
            cells.append(f"{theirs[0] / ours / mi_ratio:.2f}")
        print(f"| {' | '.join(cells)} |", flush=True)
    for half, found in zip(options.halves, ratios, strict=True):
        if found:
            mean = statistics.geometric_mean(found)
            print(f"Against the peer in {half or torch.float32}: geometric mean {mean:.2f}, worst {min(found):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", action="store_true", help="time the attacks that reach inside the network")
    parser.add_argument("--models", nargs="+", help="timm architectures")
    parser.add_argument("--attacks", nargs="+")
    parser.add_argument("--precision", default="auto", help="carom's")
    parser.add_argument("--peer-precision", default="auto", choices=["auto", "full", *HALF], help="the second baseline")
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=3, help="the fastest round counts, on both sides")
    parser.add_argument("--gradients", type=int, help="at least this many in each timing of gradients")
    parser.add_argument("--steps", type=int, default=10, help="of each attack, with --families")
    parser.add_argument("--batch", type=int, help="for both sides, in place of the best one")
    options = parser.parse_args()
    known = [name for peers in FAMILIES.values() for name in peers] if options.families else list(ATTACKS)
    if set(options.attacks or ()) - set(known):
        parser.error(f"--attacks takes {', '.join(known)}")
    if options.families and set(options.models or ()) - set(FAMILIES):
        parser.error(f"with --families, --models takes {', '.join(FAMILIES)}")
    device = pick_device(options.device)
    on_cpu = device.type == "cpu"
    options.batches = [options.batch] if options.batch else [2, 4, 8, 16] if on_cpu else [32, 64, 128, 256]
    options.our_batch = options.batch or (8 if on_cpu else 256)
    options.gradients = options.gradients or (16 if on_cpu else 5120)
    half = HALF.get(resolve_precision(options.peer_precision, device))
    options.halves = [None, half] if half else [None]
    print(f"{device}, {torch.get_num_threads()} threads, precision {resolve_precision(options.precision, device)}")
    print_table((measure_families if options.families else measure_gradients)(options, device), options)


if __name__ == "__main__":
    main()
