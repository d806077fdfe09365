"""A loss on features and a rule for ensembles, each inside NGI and MLFF: `python examples/inside_parts.py`."""

from dataclasses import dataclass

import torch

import carom


@dataclass(frozen=True)
class Estrange(carom.Loss):
    """Turn a layer's features away from those of the clean image."""

    needs_logits = False
    layer: str = "50%"

    def prepare(self, clean, context):
        return context.features(clean, self.layer)[self.layer].flatten(1)

    def objective(self, reading, clean_features):
        return -torch.cosine_similarity(reading.features[self.layer].flatten(1), clean_features)


@dataclass(frozen=True)
class Laggards(carom.Estimator):
    """Give the most weight to the members that are furthest from being fooled."""

    temperature: float = 1.0

    def estimate(self, x, state, context):
        members = [context.member(number) for number in range(len(context.members))]
        losses = torch.stack([member.read(x, wrt=None).value for member in members], dim=1)
        # A weight of zero would skip that member, and the cost would be less than stated.
        weights = (-losses / self.temperature).softmax(1).clamp_min(1e-6)
        return self.base.estimate(x, state, context.weighing(weights))


if __name__ == "__main__":
    surrogates = [carom.load_model(name) for name in ("resnet18.a1_in1k", "mobilenetv2_100.ra_in1k")]
    images = torch.rand(1, 3, 224, 224)
    labels = surrogates[0](images).argmax(1)
    for wrapper in (carom.parts.NGI(), carom.parts.MLFF(q=2)):
        # The clean image is where Estrange is flat, so that attack starts from a random point.
        for parts in ([Estrange(), "PGD"], [Laggards()]):
            attack = carom.attack([wrapper, *parts])
            fooled = surrogates[0](attack(surrogates, images, labels)).argmax(1) != labels
            print(f"{attack.name}: {attack.cost} gradients, fooled: {fooled.tolist()}")
