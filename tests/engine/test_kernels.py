"""Each fast kernel against the torch function that it replaces."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from carom.engine.kernels import int8, winograd
from carom.engine.kernels.attention import BatchedAttention
from carom.engine.kernels.convolution import PackedConv
from engine.support import bf16_kernels, close, x86


@x86
@pytest.mark.parametrize("taps", [(3, 3), (5, 5), (1, 7), (7, 1), (1, 3), (3, 5)], ids=str)
@pytest.mark.parametrize(("size", "padding"), [((8, 8), (1, 1)), ((7, 13), (0, 3)), ((70, 59), (2, 0))], ids=str)
def test_winograd_is_a_convolution(taps, size, padding, monkeypatch):
    monkeypatch.setattr(winograd, "_CACHED_FLOATS", 1)  # The large images then go one by one.
    torch.manual_seed(0)
    x, weight, bias = torch.randn(3, 5, *size), torch.randn(7, 5, *taps), torch.randn(7)
    expected, tiled = F.conv2d(x, weight, bias, padding=padding), winograd.Winograd(weight, bias, padding)
    skip = torch.randn_like(expected)
    assert close(tiled(x), expected, 1e-5)
    assert close(tiled(x, skip, relu=True), (expected + skip).relu(), 1e-5)


@x86
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        {"in_channels": 96, "out_channels": 104, "kernel_size": 3, "padding": 1},
        {"in_channels": 128, "out_channels": 128, "kernel_size": 3},
        {"in_channels": 160, "out_channels": 192, "kernel_size": (7, 1), "padding": (3, 0)},
        {"in_channels": 4, "out_channels": 8, "kernel_size": 3, "groups": 4, "stride": (3, 2)},
        {"in_channels": 8, "out_channels": 6, "kernel_size": (1, 7), "padding": (0, 3)},
        {"in_channels": 8, "out_channels": 12, "kernel_size": 3, "padding": 1, "groups": 4},
        {"in_channels": 8, "out_channels": 8, "kernel_size": 5, "padding": 2, "groups": 8, "stride": 2},
        {"in_channels": 8, "out_channels": 6, "kernel_size": 1, "stride": 2, "bias": False},
        {"in_channels": 8, "out_channels": 6, "kernel_size": 3, "stride": (2, 1)},
        {"in_channels": 3, "out_channels": 6, "kernel_size": 7, "stride": 2, "padding": 3},
        {"in_channels": 3, "out_channels": 6, "kernel_size": 3, "stride": 2},
        {"in_channels": 1, "out_channels": 6, "kernel_size": 4, "stride": 4},
    ],
    ids=str,
)
def test_packed_convolution_and_its_gradients(shape, relu, dtype, tolerance):
    torch.manual_seed(0)
    conv = nn.Conv2d(**shape)
    x = torch.randn(3, conv.in_channels, 16, 19, requires_grad=True)
    skip = torch.randn_like(conv(x), requires_grad=True)
    slope, gain = torch.randn_like(skip), torch.randn(conv.in_channels)
    with bf16_kernels():
        actual, expected = PackedConv(conv, relu, dtype, gain)(x, skip), conv(x) + skip
        found = torch.autograd.grad(actual, (x, skip), slope)
    assert close(actual, expected.relu() if relu else expected, tolerance)
    passed = actual > 0 if relu else 1  # Rounding decides the ReLU for a value near zero.
    wanted = torch.autograd.grad(expected, (x, skip), slope * passed)
    assert close(found[0], wanted[0] * gain[:, None, None], tolerance)
    assert close(found[1], wanted[1], tolerance)


@x86
@pytest.mark.parametrize("biased", [False, True])
def test_int8_rounds_each_row_on_its_own_scale(biased):
    torch.manual_seed(0)
    weight, bias = torch.randn(70, 200), torch.randn(70) if biased else None
    x = (torch.randn(2, 5, 200) + 1) * torch.logspace(-4, 4, 5)[:, None]
    actual, expected = int8.Matrix(weight, bias)(x), F.linear(x, weight, bias)
    assert ((actual - expected).norm(dim=2) < 0.03 * expected.norm(dim=2)).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 0.7},
        {"attn_mask": torch.linspace(-9, 9, 90).view(3, 5, 6).sin()},
        {"attn_mask": torch.ones(5, 6, dtype=torch.bool).tril()},
        {"is_causal": True},
    ],
    ids=["plain", "scaled", "biased", "masked", "causal"],
)
def test_batched_attention_and_its_gradients(options):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 3, tokens, 8, requires_grad=True) for tokens in (5, 6, 6)]
    expected, slope = F.scaled_dot_product_attention(*inputs, **options), torch.randn(2, 3, 5, 8)
    with BatchedAttention():
        actual = F.scaled_dot_product_attention(*inputs, **options)
    assert close(actual, expected, 1e-5)
    for pair in zip(*(torch.autograd.grad(y, inputs, slope) for y in (actual, expected)), strict=True):
        assert close(*pair, 1e-5)
