"""ONNX files as victims."""

from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from carom.errors import CaromError
from carom.models.checkpoints import reading
from carom.models.options import Builder, ModelOptions
from carom.models.outputs import one_unknown_number

_DTYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16, "tensor(double)": torch.float64}


class Onnx(nn.Module):
    """Runs a graph with one NCHW or NHWC input on the CPU, and returns its float outputs by name."""

    def __init__(self, path: Path, session: Any) -> None:
        super().__init__()
        self.path = path
        self.session = session
        inputs = session.get_inputs()
        outputs = [output.name for output in session.get_outputs() if output.type in _DTYPES]
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _DTYPES or not outputs:
            raise CaromError(f"{path} must take one input, a float batch of images, and return float scores.")
        self.input = inputs[0].name
        self.input_dtype = _DTYPES[inputs[0].type]
        self.results = outputs
        shape = [side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape]
        self.channels_last = shape[1] not in (1, 3) and shape[3] in (1, 3)
        self.shape = [shape[axis] for axis in (0, 3, 1, 2)] if self.channels_last else shape
        # The weights stay inside the runtime, so a hash of the graph and its data file stands in for them.
        self.has_sigmoid = b"Sigmoid" in path.read_bytes()
        digest = xxhash.xxh3_128()
        for file in filter(Path.is_file, (path, Path(f"{path}.data"), Path(f"{path}_data"))):
            digest.update(file.read_bytes())
        self.register_buffer("digest", torch.tensor(list(digest.digest()), dtype=torch.uint8))

    def __deepcopy__(self, memo: Any) -> "Onnx":
        return Onnx(self.path, self.session)  # a session cannot be copied, and never changes

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        if images.requires_grad and torch.is_grad_enabled():
            raise CaromError(f"{self.path} has no gradients, so it can only be a victim. Craft on a PyTorch model.")
        inputs = images.detach().to("cpu", self.input_dtype)
        array = (inputs.permute(0, 2, 3, 1) if self.channels_last else inputs).contiguous().numpy()
        try:
            results = self.session.run(self.results, {self.input: array})
        except Exception as error:  # onnxruntime's errors share no base class
            raise CaromError(f"{self.path} failed on an input of shape {array.shape}: {error}") from error
        return {name: torch.from_numpy(result).to(images) for name, result in zip(self.results, results, strict=True)}


def locate(path: Path, options: ModelOptions) -> Builder:
    """The input's size and channels come from the file, where the graph fixes them."""
    try:
        import onnxruntime
    except ImportError:
        raise CaromError("ONNX models need onnxruntime: pip install 'carom[onnx]'.") from None
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.log_severity_level = 4  # fatal errors only
    with reading(path, "an ONNX model") as file:
        network = Onnx(file, onnxruntime.InferenceSession(file, settings, providers=["CPUExecutionProvider"]))
    model = options.wrap_graph(network, str(path), network.shape)
    if model.outputs == "auto" and all(each.shape[1:] in ([], [1]) for each in network.session.get_outputs()):
        raise one_unknown_number(str(path))
    return lambda: model
