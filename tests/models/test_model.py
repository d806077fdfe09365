import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.transforms import Normalize

import tiny
from carom import CaromError, Ensemble, Model, load_model
from carom.models.ensemble import as_model
from carom.models.inspect import class_names, evaluating, input_channels, input_size, weights_digest

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Then(nn.Module):
    def __init__(self, network, finish):
        super().__init__()
        self.network, self.finish = network, finish

    def forward(self, images):
        return self.finish(self.network(images))


@pytest.mark.parametrize("size", [(20, 24), (48, 40), (32, 32)])
def test_float64_resizes_and_normalises_without_rounding(size):
    network, images = tiny.cnn().double(), tiny.images().double()
    mean, std = (torch.tensor(each, dtype=torch.float64).view(3, 1, 1) for each in (MEAN, STD))
    expected = network((functional.interpolate(images, size, mode="bilinear", antialias=True) - mean) / std)
    torch.testing.assert_close(Model(network, MEAN, STD, size)(images), expected, rtol=0, atol=1e-12)


def test_survives_copying_autocast_channels_last_and_another_dtype():
    model, images = Model(tiny.cnn(), MEAN, STD, 24), tiny.images()
    expected = model(images)
    torch.testing.assert_close(copy.deepcopy(model)(images.to(memory_format=torch.channels_last)), expected)
    torch.testing.assert_close(copy.deepcopy(model).double()(images).float(), expected, atol=1e-4, rtol=0)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(images).float(), expected, atol=0.5, rtol=0.1)
    assert model(images[:0]).shape == (0, 10)
    assert not {"mean", "std"} & model.state_dict().keys()


def test_a_background_class_is_dropped_only_where_it_is_known():
    network, images, names = tiny.cnn(classes=1001), tiny.images(), [str(index) for index in range(1000)]
    assert torch.equal(Model(network)(images), network(images))
    assert torch.equal(Model(network, background=True)(images), network(images)[:, 1:])
    named = Model(network, class_names=["background", *names])
    assert torch.equal(named(images), network(images)[:, 1:])
    assert named.class_names == names


def test_colour_and_grayscale_are_converted():
    gray, colour, images = tiny.cnn(channels=1), tiny.cnn(), tiny.images()
    luma = torch.einsum("nchw,c->nhw", images, torch.tensor([0.299, 0.587, 0.114]))[:, None]
    torch.testing.assert_close(Model(gray, channels=1)(images), gray(luma))
    torch.testing.assert_close(Model(colour, channels=3)(luma), colour(luma.repeat(1, 3, 1, 1)))
    assert (input_channels(gray), input_channels(Ensemble([gray, colour]))) == (1, 3)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Model(tiny.cnn(), mean=[123.7, 116.3, 103.5], std=58), "Divide both by 255"),
        (lambda: Model(tiny.cnn(), std=0), "above 0"),
        (lambda: Model(tiny.cnn(), mean=[0.5] * 3, std=[0.5] * 2), "one per channel"),
        (lambda: Model(tiny.cnn(), size=(3, 32, 32)), "height,width"),
        (lambda: Model(tiny.cnn(), size=100_000), "4096"),
        (lambda: Model("resnet50"), "load_model"),
        (lambda: Model(tiny.cnn(), MEAN, STD)(tiny.images().permute(0, 2, 3, 1)), "channels second"),
        (lambda: Model(tiny.cnn())(tiny.images()[0]), "NCHW"),
        (lambda: Model(Then(tiny.cnn(), lambda logits: logits.argmax(1)))(tiny.images()), "Return the logits"),
        (lambda: Model(nn.Conv2d(3, 2, 1))(tiny.images()), "one row of logits"),
        (lambda: Ensemble([]), "at least one"),
        (lambda: Ensemble([tiny.cnn()], [1, 2]), "one per model"),
        (lambda: Ensemble([tiny.cnn(), tiny.cnn()], [1, -1]), "0 or more"),
        (lambda: Ensemble([tiny.cnn(), tiny.cnn(classes=3)])(tiny.images()), "10, 3 classes"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(CaromError, match=message):
        mistake()


def test_an_ensemble_is_the_weighted_mean_of_members_of_any_size():
    small, large = Model(tiny.cnn(), size=16), Model(tiny.other_cnn(), size=(40, 48), class_names="abcdefghij")
    plain, images = tiny.third_cnn(), tiny.images()
    ensemble = Ensemble([small, large, plain], [1, 2, 5])
    torch.testing.assert_close(ensemble(images), (small(images) + 2 * large(images) + 5 * plain(images)) / 8)
    torch.testing.assert_close(as_model([small, plain])(images), (small(images) + plain(images)) / 2)
    assert ensemble.size == input_size(ensemble) == (40, 48)
    assert class_names(ensemble) == list("abcdefghij")
    assert as_model([small]) is small


def test_the_digest_follows_the_weights_and_not_the_wrapping():
    network = tiny.cnn()
    digest = weights_digest(network)
    normalising = Then(network, torch.clone)
    normalising.register_buffer("mean", torch.tensor(MEAN))
    same = [Model(network, MEAN), normalising, copy.deepcopy(network).to(memory_format=torch.channels_last)]
    assert {weights_digest(each) for each in same} == {digest}
    assert weights_digest(Ensemble([network, tiny.other_cnn()])) != digest
    network[1].running_mean[0] += 1e-3
    assert weights_digest(network) != digest


def test_evaluating_restores_each_flag_after_an_error():
    network = tiny.cnn().train()
    network[1].eval()
    before = [module.training for module in network.modules()]
    with pytest.raises(KeyError), evaluating(Model(network)):
        assert not any(module.training for module in network.modules())
        raise KeyError
    assert [module.training for module in network.modules()] == before


class Before(Then):
    def forward(self, images):
        return self.network(self.finish(images))


@pytest.mark.parametrize(
    "start",
    [
        Normalize(MEAN, STD),
        lambda x: 2 * x - 1,
        lambda x: x.sub_(0.45).div_(0.25),
        lambda x: (functional.interpolate(x, 20) * 255 - 120) / 60,
        lambda x: functional.avg_pool2d((x - 0.5) / 0.2, 2),
    ],
)
def test_normalising_twice_is_refused(start):
    module, images = Before(tiny.cnn(), start), tiny.images()
    with pytest.raises(CaromError, match="already normalises"):
        Model(module, MEAN, STD)(images)
    assert torch.equal(Model(module)(images), module(images.clone()))
    assert torch.equal(images, tiny.images())


@pytest.mark.parametrize("start", [lambda x: x * 0.45 - 0.1, lambda x: x.flip(1), torch.tanh, nn.InstanceNorm2d(3)])
def test_other_work_on_the_input_is_no_normalisation(start):
    module, images = Before(tiny.cnn(), start), tiny.images()
    assert torch.equal(Model(module, 0.5, 0.25)(images), module((images - 0.5) / 0.25))


def test_bgr_takes_mean_and_std_in_the_modules_order():
    network, images = tiny.cnn(), tiny.images()
    red, green, blue = images.unbind(1)
    expected = network(torch.stack([255 * blue - 104, 255 * green - 117, 255 * red - 123], dim=1))
    model = load_model("tiny:cnn(bgr=true,mean=[104/255,117/255,123/255],std=1/255)")
    torch.testing.assert_close(model(images), expected, atol=1e-3, rtol=1e-4)
    with pytest.raises(CaromError, match="bgr is for 3"):
        Model(network, channels=1, bgr=True)


def test_batch_1_shows_the_module_each_image_alone():
    module, images = Before(tiny.cnn(), lambda x: x - x.mean()), tiny.images()
    assert torch.equal(Model(module, batch=1)(images), torch.cat([module(image[None]) for image in images]))
