"""`carom layers` and `carom.layers`."""

import copy

import pytest
import timm
import torch

import carom
import tiny


def test_the_command_shows_shapes_and_what_each_depth_stands_for(cli):
    outcome = cli("layers", f"{tiny.__file__}:cnn", "--size", "16x20")
    rows = [line.split() for line in outcome.out.splitlines()]
    assert ["0", "Conv2d", "8×16×20", "33%"] in rows
    assert ["2", "ReLU", "8×16×20", "33%", "0%", "to", "33%"] in rows
    assert ["5", "ReLU", "16×8×10", "67%", "34%", "to", "100%"] in rows
    assert ":input" not in outcome.out
    assert "9:input" in cli("layers", f"{tiny.__file__}:cnn", "--all", "--size", "8").out


def test_a_listed_name_is_the_layer_that_its_depth_gives_an_attack():
    model, images = tiny.cnn(), tiny.images(2)
    (name,) = [layer.name for layer in carom.layers(model, size=32) if 20 in layer.percents]
    by_name, by_depth = (carom.attack(f"FIA(layer={layer},n=1)", steps=1) for layer in (name, "20%"))
    assert torch.equal(by_name(model, images, [0, 1]), by_depth(model, images, [0, 1]))


def test_attention_is_listed_on_request_and_the_model_is_left_as_it_was():
    model = timm.create_model("test_vit", img_size=32).train()
    before = copy.deepcopy(model.state_dict())
    shapes = {layer.name: layer.shape for layer in carom.layers(model, size=32, everything=True)}
    assert shapes["blocks.0.attn:attention"] == (2, 5, 5)
    assert all(module.training for module in model.modules())
    assert all(weight.requires_grad for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_model_that_hides_its_layers_is_refused():
    with pytest.raises(carom.CaromError, match="no layers that carom can see"):
        carom.layers(torch.jit.script(tiny.cnn()), size=16)
