import copy
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import tiny
from carom import CaromError, load_model
from carom.models.inspect import weights_digest


class Awkward(nn.Module):
    """Constants, sizes, lists of tensors, several outputs and a final softmax."""

    def __init__(self):
        super().__init__()
        # Smooth, since the rounding of another batch or layout could switch a ReLU, and so change the gradient.
        self.network = tiny.cnn()
        self.network[2] = self.network[5] = nn.SiLU()
        self.scale = torch.linspace(1, 2, 10)

    def forward(self, images):
        logits = self.network(images) * self.scale + torch.zeros(1)
        left, right = logits.view(images.shape[0] * 2, -1).clamp(max=float("inf")).split([2, 3], dim=1)
        logits = torch.cat([left, right], dim=1).to(torch.float32).reshape(images.shape[0], -1)
        return logits.softmax(1), logits.max(1)[0]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, example = tmp_path_factory.mktemp("exported"), (tiny.images(3, 16, 24),)
    free = ({0: torch.export.Dim("batch", max=64)},)
    torch.export.save(torch.export.export(Awkward().eval(), example), folder / "fixed.pt2")
    torch.export.save(torch.export.export(Awkward().eval(), example, dynamic_shapes=free), folder / "free.pt2")
    return folder


def edited(source, target, change):
    with zipfile.ZipFile(source) as original, zipfile.ZipFile(target, "w") as archive:
        for name in original.namelist():
            archive.writestr(name, change(name, original.read(name)))
    return target


@pytest.mark.parametrize("name", ["fixed.pt2", "free.pt2"])
@pytest.mark.parametrize("count", [1, 3, 7])
def test_an_export_gives_the_logits_and_gradients_of_its_model(exported, name, count):
    model, original = copy.deepcopy(load_model(exported / name)), Awkward()
    images = tiny.images(count, 16, 24).to(memory_format=torch.channels_last).requires_grad_()
    logits, expected = model(images), original.network(images) * original.scale
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each[:, 0].sum(), images) for each in (logits, expected)))
    assert (model.size, model.channels) == ((16, 24), 3)
    assert weights_digest(model) == weights_digest(original)


def test_the_pickle_in_an_export_is_never_opened(exported, tmp_path):
    makes_a_folder = f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode()
    path = edited(exported / "free.pt2", tmp_path / "a.pt2", lambda n, c: makes_a_folder if n.endswith(".pt") else c)
    assert load_model(path)(tiny.images()).shape == (4, 10)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"torch.ops.aten.silu.default", b"torch.os.system", "only ATen"),
        (b"aten.silu.default", b"aten.from_file.default", "only ATen"),
        (b"aten.silu.default", b"aten.silu.__class__", "only ATen"),
        (b'"use_pickle": false', b'"use_pickle": true', "could run code"),
        (b'"training", "arg": {"as_bool": false}', b'"training", "arg": {"as_bool": true}', "training mode"),
        (b'"major": 8', b'"major": 7', "since torch 2.9"),
    ],
)
def test_exports_that_are_refused(exported, tmp_path, old, new, message):
    with pytest.raises(CaromError, match=message):
        load_model(edited(exported / "free.pt2", tmp_path / "a.pt2", lambda _, content: content.replace(old, new)))


def save_onnx(path, shape, classes=5, last="Identity"):
    onnx = pytest.importorskip("onnx")
    helper, real = onnx.helper, onnx.TensorProto.FLOAT
    weights = np.random.default_rng(classes).normal(size=(np.prod(shape[1:]), classes)).astype(np.float32) / 10
    nodes = [("Flatten", ["x"], ["flat"]), ("MatMul", ["flat", "w"], ["z"]), (last, ["z"], ["y"])]
    graph = helper.make_graph(
        [helper.make_node(*node) for node in nodes],
        "linear",
        [helper.make_tensor_value_info("x", real, shape)],
        [helper.make_tensor_value_info("y", real, [shape[0], classes])],
        [onnx.numpy_helper.from_array(weights, "w")],
    )
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path)
    return torch.from_numpy(weights)


@pytest.mark.parametrize("shape", [("n", 3, 8, 6), (1, 3, 8, 6), (3, 8, 6, 3)])
def test_onnx_is_a_victim_in_either_layout_and_at_any_batch_size(tmp_path, shape):
    weights, images = save_onnx(tmp_path / "a.onnx", shape, last="Softmax"), tiny.images(4, 8, 6)
    model = copy.deepcopy(load_model(f"{tmp_path}/a.onnx(mean=0.5,std=0.5)"))
    inputs = (images.permute(0, 2, 3, 1) if shape[3] == 3 else images) * 2 - 1
    torch.testing.assert_close(model(images), (inputs.flatten(1) @ weights).log_softmax(1))
    assert model.size == (8, 6)
    with pytest.raises(CaromError, match="only be a victim"):
        model(images.requires_grad_())


def test_a_single_onnx_output_is_not_guessed_at(tmp_path):
    weights, images = save_onnx(tmp_path / "a.onnx", ("n", 3, 8, 6), classes=1, last="Sigmoid"), tiny.images(4, 8, 6)
    with pytest.raises(CaromError, match="outputs=probabilities"):
        load_model(tmp_path / "a.onnx")
    model = load_model(f"{tmp_path}/a.onnx(outputs=probabilities)")
    torch.testing.assert_close(model(images).softmax(1)[:, 1:], (images.flatten(1) @ weights).sigmoid())
    save_onnx(tmp_path / "b.onnx", ("n", 3, 8, 6))
    assert weights_digest(model) != weights_digest(load_model(tmp_path / "b.onnx"))
