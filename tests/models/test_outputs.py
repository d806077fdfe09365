"""A `Model` gives the class that its module gives, whatever that returns, or it asks."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import tiny
from carom import CaromError, Model

PRIOR = torch.linspace(0.01, 3, 10)


class Then(nn.Module):
    def __init__(self, network, finish):
        super().__init__()
        self.network, self.finish = network, finish

    def forward(self, images):
        return self.finish(self.network(images))


def gradient(model, images):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(model(images)[:, 0].sum(), images)[0]


@pytest.mark.parametrize(
    "finish",
    [
        lambda logits: (logits, None),
        lambda logits: (logits, logits.softmax(1), logits.argmax(1)),
        lambda logits: (logits.amax(1), logits, logits.mean()),
        lambda logits: SimpleNamespace(logits=logits),
        lambda logits: {"features": -logits, "logits": logits},
        lambda logits: {"out": logits},
        lambda logits: logits[:, :, None, None],
        torch.squeeze,
        nn.Softmax(dim=1),
        lambda logits: logits.softmax(1).double().float(),
    ],
)
@pytest.mark.parametrize("count", [1, 3])
def test_every_form_of_output_gives_the_logits(finish, count):
    network, images = tiny.cnn(), tiny.images(count)
    assert torch.equal(Model(Then(network, finish))(images), network(images))


def test_a_saturated_softmax_keeps_its_gradient():
    confident, images = Then(tiny.cnn(), lambda logits: 1e4 * logits), tiny.images()
    squashed = Then(confident, nn.Softmax(dim=1))
    assert not gradient(squashed, images).any()
    assert torch.equal(gradient(Model(squashed), images), gradient(confident, images))


def test_probabilities_made_by_hand_are_recognised():
    network, images = tiny.cnn(), tiny.images()
    model = Model(Then(network, lambda logits: logits.log_softmax(1).exp()))
    torch.testing.assert_close(model(images), network(images).log_softmax(1))
    with pytest.raises(CaromError, match="multi-label"):
        Model(Then(network, lambda logits: 1 / (1 + (-logits).exp())))(images)


@pytest.mark.parametrize(
    ("finish", "outputs"),
    [
        (lambda logit: logit, "auto"),
        (lambda logit: logit.sigmoid().squeeze(1), "auto"),
        (lambda logit: logit.sigmoid().double().float(), "auto"),
        (lambda logit: logit.sigmoid_(), "auto"),
        (lambda logit: logit.sigmoid().clamp(1e-7, 1 - 1e-7), "auto"),
        (lambda logit: nn.functional.logsigmoid(logit).exp(), "auto"),
        (lambda logit: logit + 0, "auto"),
        (lambda logit: 1 / (1 + (-logit).exp()), "probabilities"),
    ],
)
def test_one_logit_is_two_classes(finish, outputs):
    network, images = tiny.cnn(classes=1), tiny.images()
    with torch.inference_mode():
        logits = Model(Then(network, finish), outputs=outputs)(images)
    torch.testing.assert_close(logits.softmax(1)[:, 1:], network(images).sigmoid())


@pytest.mark.parametrize("outputs", ["auto", "logits"])
@pytest.mark.parametrize("order", [1, -1])
def test_finds_the_logits_beside_the_features(order, outputs):
    network, images = tiny.cnn(), tiny.images()
    both = Then(network[:-1], lambda features: (features, network[-1](features))[::order])
    torch.testing.assert_close(Model(both, outputs=outputs)(images), network(images))


@pytest.mark.parametrize(
    "finish",
    [
        lambda z: z.softmax(1).mul_(PRIOR),
        lambda z: (p := z.softmax(1).mul_(PRIOR)).div_(p.sum(1, keepdim=True)),
        lambda z: z.softmax(1).index_fill_(1, z.argmax(1)[:1], 0),
        lambda z: z.softmax(1).flip(1),
        lambda z: z.softmax(1).neg_(),
        lambda z: z.softmax(0),
        lambda z: (z.softmax(1), z.neg_())[:1],
        lambda z: (z.softmax(1) + (z * PRIOR).softmax(1)) / 2,
        lambda z: z * z.sigmoid(),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_class_is_the_modules_own_on_every_call(finish, mode):
    module, images = Then(tiny.cnn(), finish), tiny.images(16)
    model = Model(module)
    with mode():
        first, expected = model(images), module(images)
        assert torch.equal(first.argmax(1), (expected[0] if isinstance(expected, tuple) else expected).argmax(1))
        assert torch.equal(model(images), first)
        assert torch.equal(copy.deepcopy(model)(images), first)


@pytest.mark.parametrize(
    ("finish", "head"),
    [
        (lambda z: [z, -z], 0),
        (lambda z: (z.flip(1), z), 1),
        (lambda z: {"aux": -z, "main": z}, "main"),
        (lambda z: (-z, {"kind": [z]}), "1.kind.0"),
    ],
)
def test_several_heads_need_a_choice(finish, head):
    network, images = tiny.cnn(), tiny.images()
    with pytest.raises(CaromError, match=r"several outputs.*head="):
        Model(Then(network, finish))(images)
    assert torch.equal(Model(Then(network, finish), head=head)(images), network(images))
    with pytest.raises(CaromError, match="has no output 7"):
        Model(Then(network, finish), head=7)(images)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("form", [nn.Sequential, torch.jit.script, partial(torch.compile, backend="eager")])
def test_independent_sigmoids_are_not_taken_for_one_label(form):
    module, images = form(nn.Sequential(tiny.cnn(), nn.Sigmoid())), tiny.images()
    colours = form(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    assert torch.equal(Model(colours)(images), colours(images))
    with pytest.raises(CaromError, match="multi-label"):
        Model(module)(images)
    assert torch.equal(Model(module, outputs="probabilities")(images).argmax(1), module(images).argmax(1))


@pytest.mark.parametrize(
    "finish",
    [
        lambda z: 1 / (1 + (-z[:, :1]).exp()),
        lambda z: z.softmax(1)[:, 1],
        lambda z: 100 * z[:, 0].sigmoid(),
        lambda z: nn.functional.hardsigmoid(z[:, 0]),
    ],
)
def test_one_number_that_may_be_a_probability_is_asked_about(finish):
    with pytest.raises(CaromError, match="outputs=probabilities"):
        Model(Then(tiny.cnn(), finish))(tiny.images())


def test_plain_logits_are_watched_on_the_first_call_only():
    watched = []
    model = Model(Then(tiny.cnn(), lambda z: watched.append(torch.overrides.has_torch_function((z,))) or z), 0.5, 0.5)
    for _ in range(3):
        model(tiny.images())
    assert watched == [True, False, False]
