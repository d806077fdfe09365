"""From a new idea to a paper's table: python examples/paper.py DATA OUT SURROGATE VICTIM..."""

import sys
from dataclasses import dataclass

import torchattacks

import carom


@dataclass(frozen=True)
class Tint(carom.View):
    """The new idea: take each gradient on a copy whose colour channels are scaled at random."""

    def __call__(self, x, copies):
        return x * copies.draws.uniform("gain", (x.shape[1], 1, 1), 0.6, 1.4)


def theirs(model, images, labels, eps, gradients):
    return torchattacks.DIFGSM(model, eps=eps, alpha=eps / 10, steps=gradients, decay=1.0)(images, labels)


data, out, surrogate, *victims = sys.argv[1:]
attacks = [
    "MI",
    {"name": "NGI-MI", "baseline": "MI"},
    {"label": "DI-FGSM (torchattacks)", "function": theirs, "baseline": "MI"},
    {"label": "Tint (ours)", "attack": [Tint(), "MI"], "baseline": "MI"},
]
study = {"attacks": attacks, "surrogates": [surrogate], "victims": victims, "gradients": 20, "seeds": [0, 1, 2]}
folder = carom.study(study, data=data, out=out)

frame = folder.to_frame()
print(frame.pivot_table(values="success", index="attack", columns="victim"))
carom.plot(folder).savefig(folder.path / "figure.pdf")
(folder.path / "table.tex").write_text(carom.to_latex(folder), encoding="utf-8")
