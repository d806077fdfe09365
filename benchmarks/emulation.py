"""Run a carom command as a CPU with bf16 would, on one without: `python benchmarks/emulation.py study ...`.

Such a CPU multiplies bf16 operands exactly, adds in fp32 and rounds the result once, and so does this. It shows what
bf16 does to an attack's strength, and nothing about its speed.
"""

import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any_only, tree_map_only

from carom.cli import main

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward}


def is_bf16(tensor):
    return tensor.dtype == torch.bfloat16


class EmulatedBf16(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        product = operator.namespace == "mkldnn" or operator.overloadpacket in PRODUCTS
        if not (product and tree_any_only(torch.Tensor, is_bf16, arguments)):
            return operator(*arguments, **(options or {}))
        widened = tree_map_only(torch.Tensor, lambda tensor: tensor.float() if is_bf16(tensor) else tensor, arguments)
        result = operator(*widened, **(options or {}))
        # Packed weights stay wide; their values were rounded before packing.
        return tree_map_only(torch.Tensor, lambda tensor: tensor if tensor.is_mkldnn else tensor.bfloat16(), result)


if __name__ == "__main__":
    with EmulatedBf16():
        main(sys.argv[1:])
