import argparse
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

import tiny
from carom import CaromError, load_model
from carom.models.checkpoints import read_numpy_pickle, read_state_dict
from carom.models.weights import load_weights


class AttributeDict(dict):
    pass


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        save_file,
        lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
        lambda state, path: torch.save({"model": state, "args": argparse.Namespace(), "best": np.float32(1)}, path),
        lambda state, path: torch.save({"state_dict": {f"model.module.{k}": v for k, v in state.items()}}, path),
        lambda state, path: torch.save({"state_dict": state, "settings": AttributeDict(root=Path("data"))}, path),
        lambda state, path: torch.save({"best": state, "metrics": np.array(["a", None]), "step": torch.ones(1)}, path),
        lambda state, path: torch.save(under("model.", state) | {"criterion.weight": torch.ones(10)}, path),
        lambda state, path: torch.save(
            state | {"criterion.weight": torch.ones(10), "0.total_ops": torch.ones(1)}, path
        ),
        lambda state, path: torch.save(under("model.", state) | under("attacker.model.", state), path),
        lambda state, path: torch.save({key.replace("3.", "3.module."): state[key] for key in state}, path),
        lambda state, path: torch.save(under("module._orig_mod.", state) | {"n_averaged": torch.tensor(3)}, path),
    ],
)
def test_checkpoints_as_training_scripts_save_them(tmp_path, save):
    trained, fresh = tiny.cnn(), tiny.other_cnn()
    save(trained.state_dict(), tmp_path / "weights.pth")
    load_weights(fresh, read_state_dict(tmp_path / "weights.pth"), "weights.pth")
    assert torch.equal(fresh(tiny.images()), trained(tiny.images()))


def test_pickled_code_is_refused_and_never_runs(tmp_path):
    content = {"w": MakesAFolder(tmp_path / "ran")}
    torch.save(content, tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", content)
    np.savez(tmp_path / "a.npz", w=content)
    for read, name in ((read_state_dict, "a.pt"), (read_numpy_pickle, "a.npy"), (read_numpy_pickle, "a.npz")):
        with pytest.raises(CaromError, match="could run code"):
            read(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("read", [read_state_dict, read_numpy_pickle])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n<!DOCTYPE html><title>Virus scan warning</title>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"", "fetch it again"),
        (b"PK\x03\x04 cut short", "fetch it again"),
        (None, "Cannot open"),
    ],
)
def test_failed_downloads_are_named(tmp_path, read, content, message):
    if content is not None:
        (tmp_path / "weights").write_bytes(content)
    with pytest.raises(CaromError, match=message):
        read(tmp_path / "weights")


def test_numpy_files_of_either_generation(tmp_path):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    boxed = np.array({"layer": {"weights": array}})
    with (tmp_path / "old.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(boxed))
        file.write(pickle.dumps(boxed, protocol=2).replace(b"numpy._core", b"numpy.core"))
    np.savez(tmp_path / "new.npz", plain=array, boxed=boxed)
    new = read_numpy_pickle(tmp_path / "new.npz")
    old = read_numpy_pickle(tmp_path / "old.npy")
    for found in (new["plain"], new["boxed"]["layer"]["weights"], old["layer"]["weights"]):
        np.testing.assert_array_equal(found, array)


def test_no_weight_is_left_random():
    state = tiny.cnn().state_dict()
    with pytest.raises(CaromError, match=r"shape \(10, 64\), not \(3, 64\)"):
        load_weights(tiny.cnn(classes=3), state, "file")
    with pytest.raises(CaromError, match=r"lacks 1 weights, such as 9\.bias"):
        load_weights(tiny.cnn(), {key: value for key, value in state.items() if key != "9.bias"}, "file")
    with pytest.raises(CaromError, match=r"extra 1 weights, such as 10\.weight"):
        load_weights(tiny.cnn(), state | {"10.weight": torch.ones(3)}, "file")


def test_code_beside_the_weights_is_skipped(tmp_path):
    class Evaluates:
        def __reduce__(self):
            return eval, (f"open({str(tmp_path / 'ran')!r}, 'w')",)

    torch.save({"w": torch.ones(2), "settings": Evaluates()}, tmp_path / "a.pt")
    assert list(read_state_dict(tmp_path / "a.pt")) == ["w"]
    assert not (tmp_path / "ran").exists()
    torch.save(tiny.cnn(), tmp_path / "whole.pt")
    with pytest.raises(CaromError, match="Save only the weights"):
        read_state_dict(tmp_path / "whole.pt")


def test_a_weight_that_two_layers_share_is_saved_once():
    layer = torch.nn.Linear(2, 2, bias=False)
    load_weights(torch.nn.Sequential(layer, layer), {"1.weight": torch.eye(2)}, "file")
    assert torch.equal(layer.weight, torch.eye(2))


def test_two_sets_of_weights_need_a_choice_unless_timm_has_made_it(tmp_path):
    path, images = tmp_path / "a.pt", tiny.images()
    torch.save({"model": tiny.other_cnn().state_dict(), "ema": under("module.", tiny.third_cnn().state_dict())}, path)
    with pytest.raises(CaromError, match="key=model or key=ema"):
        load_model(f"tiny:cnn(weights={path})")
    assert torch.equal(load_model(f"tiny:cnn(weights={path},key=ema)")(images), tiny.third_cnn()(images))

    raw, averaged = (timm.create_model("test_resnet", num_classes=5).eval() for _ in range(2))
    torch.save({"state_dict": raw.state_dict(), "state_dict_ema": averaged.state_dict()}, path)
    theirs = timm.create_model("test_resnet", num_classes=5, checkpoint_path=path).eval()
    assert torch.equal(load_model(f"test_resnet(weights={path})").module(images), theirs(images))
    assert torch.equal(load_model(f"test_resnet(weights={path},key=state_dict)").module(images), raw(images))


@pytest.mark.parametrize(
    ("beside", "message", "option"),
    [
        ({"head.weight": torch.ones(2, 10)}, r"head\.weight", "key=net"),
        ({"norm.mean": torch.full((3, 1, 1), 0.4), "norm.std": torch.ones(3) / 4}, r"norm\.mean = .0\.4,", "std=1"),
    ],
)
def test_what_may_change_the_logits_is_not_passed_over(tmp_path, beside, message, option):
    path, images = tmp_path / "a.pt", tiny.images()
    torch.save(under("net.", tiny.other_cnn().state_dict()) | beside, path)
    with pytest.raises(CaromError, match=message):
        load_model(f"tiny:cnn(weights={path})")
    assert torch.equal(load_model(f"tiny:cnn(weights={path},{option})")(images), tiny.other_cnn()(images))


def test_torchvisions_older_key_names():
    block = torchvision.models.vision_transformer.EncoderBlock(1, 4, 4, 0, 0)
    dense = torchvision.models.DenseNet(2, (1,), 2, num_classes=2)
    renamed = {"mlp.0": "mlp.linear_1", "mlp.3": "mlp.linear_2", "1.norm1": "1.norm.1", "1.conv2": "1.conv.2"}
    for network in (block, dense):
        state = {key: value + 1 for key, value in network.state_dict().items()}
        older = state
        for new, old in renamed.items():
            older = {key.replace(new, old): value for key, value in older.items()}
        assert older.keys() != state.keys()
        load_weights(network, older, "file")
        torch.testing.assert_close(dict(network.state_dict()), state)


def test_torchvision_architectures_with_settings_outside_their_weights(tmp_path):
    path, images = tmp_path / "a.safetensors", tiny.images(1)
    network = torchvision.models.mnasnet0_5(num_classes=3).eval()
    save_file(network.state_dict(), path)
    assert torch.equal(load_model(f"torchvision:mnasnet0_5(weights={path})").module(images), network(images))

    network = torchvision.models.googlenet(num_classes=3, init_weights=False).eval()
    save_file(network.state_dict(), path)
    with pytest.raises(CaromError, match="transform_input=true"):
        load_model(f"torchvision:googlenet(weights={path})")
    for network.transform_input in (False, True):
        model = load_model(f"torchvision:googlenet(weights={path},transform_input={network.transform_input})")
        assert model.module.transform_input == network.transform_input
        assert torch.equal(model.module(images), network(images))
