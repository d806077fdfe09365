"""Loaders for the defences with weights, on generated files with the published key names and shapes.

Each reference follows the authors' model code. It names every tensor it uses, which is how the file is generated.
"""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import carom
import tiny
from carom.defences import diffpure, hgd, nrp, weights
from carom.defences.registry import defend
from carom.draws import Draws

SHARED = Path(__file__).resolve().parents[3] / "shared"
IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
POOL = torch.randn(2**18, generator=torch.Generator().manual_seed(0))


class Checkpoint(dict):
    """Layers that make up their tensors on first use. All are views of small pools, so files stay small."""

    def __init__(self):
        self.pools = {}

    def tensor(self, key, *shape, scale=0.1, mean=0.0):
        if key not in self:
            if (scale, mean) not in self.pools:
                self.pools[scale, mean] = POOL * scale + mean
            strides = (*(53, 11, 3)[: len(shape) - 1], 1)
            self[key] = self.pools[scale, mean].as_strided(shape, strides, len(self) * 17)
        return self[key]

    def weight(self, name, x, out, *kernel):
        # Twice the variance before a plain ReLU keeps the input visible at the far end of a deep network.
        gain = 2 if name.endswith(".conv") else 1
        scale = 2 ** (round(math.log2(gain / x.shape[1] / math.prod(kernel))) / 2)
        return self.tensor(f"{name}.weight", out, x.shape[1], *kernel, scale=scale).to(x.device)

    def vector(self, key, x, length=None, mean=0.0):
        return self.tensor(key, length or x.shape[1], mean=mean).to(x.device)

    def conv(self, name, x, out, kernel=3, stride=1, bias=True, same=True, groups=1):
        kernel = (kernel, kernel) if isinstance(kernel, int) else kernel
        weight = self.weight(name, x[:, ::groups], out, *kernel)
        bias = self.vector(f"{name}.bias", x, out) if bias else None
        return F.conv2d(x, weight, bias, stride, [side // 2 * same for side in kernel], groups=groups)

    def linear(self, name, x, out):
        return F.linear(x, self.weight(name, x, out), self.vector(f"{name}.bias", x, out))

    def pointwise(self, name, x, out):
        return F.conv1d(x, self.weight(name, x, out, 1), self.vector(f"{name}.bias", x, out))

    def batch_norm(self, name, x, eps=1e-5):
        means = {"running_mean": 0, "running_var": 1, "weight": 1, "bias": 0}
        return F.batch_norm(x, *(self.vector(f"{name}.{key}", x, mean=mean) for key, mean in means.items()), eps=eps)

    def group_norm(self, name, x):
        return F.group_norm(x, 32, self.vector(f"{name}.weight", x, mean=1), self.vector(f"{name}.bias", x))

    def unit(self, name, x, out, kernel=3, stride=1, same=True, eps=1e-5):
        return self.batch_norm(f"{name}.bn", self.conv(f"{name}.conv", x, out, kernel, stride, False, same), eps).relu()

    def save(self, path, prefix="", nested=False):
        state = {prefix + key: self[key] for key in sorted(self)}
        torch.save({"epoch": 1, "state_dict": state} if nested else state, path)
        return path


def purified(spec, images):
    return defend(spec, nn.Flatten())(images).view_as(images)


def assert_works_as_surrogate_and_in_any_batch(spec, channels):
    model = defend(spec, tiny.cnn(channels=channels))
    images = tiny.images(3, 9, 12, channels)
    together = model(images)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "_PIXELS", 1)
        torch.testing.assert_close(model(images.flip(0)).flip(0), together, atol=0.05, rtol=0)
        surrogate = copy.deepcopy(model).to(memory_format=torch.channels_last)
        with torch.autocast("cpu", torch.bfloat16):
            logits = surrogate(images.requires_grad_())
        gradient = torch.autograd.grad(logits[:, 0].sum(), images)[0]
    assert gradient.isfinite().all()
    assert gradient.flatten(1).any(1).all()


# NRP


def nrp_reference(file, x, blocks, width=64, growth=32):
    x = file.conv("conv_first", x, width)
    for block in range(blocks):
        start = x
        for dense in (1, 2, 3):
            name, seen = f"RRDB_trunk.{block}.RDB{dense}", [x]
            for layer in (1, 2, 3, 4):
                seen.append(F.leaky_relu(file.conv(f"{name}.conv{layer}", torch.cat(seen, 1), growth), 0.2))
            x = file.conv(f"{name}.conv5", torch.cat(seen, 1), width) * 0.2 + x
        x = x * 0.2 + start
    return file.conv("trunk_conv", x, 3)


def test_nrp_loads_the_published_layout(tmp_path):
    file, images = Checkpoint(), tiny.images(2, 5, 6)
    file.tensor("trunk_conv.weight", 3, 64, 3, 3, scale=1e-4)
    file.tensor("trunk_conv.bias", 3, mean=0.5)
    expected = nrp_reference(file, images, 23)
    assert sum(map(torch.numel, file.values())) == pytest.approx(16.55e6, rel=1e-3)
    assert 0.02 < expected.std() < 0.3
    result = purified(f"nrp(weights={file.save(tmp_path / 'NRP.pth')},dynamic=false)", images)
    torch.testing.assert_close(result, expected.clamp(0, 1), atol=0.51 / 255, rtol=0)


def test_nrp_noise_gradient_and_wrong_file(tmp_path, monkeypatch):
    # Without its kink, so that the gradient does not hang on the rounding of an input near 0.
    monkeypatch.setattr(F, "leaky_relu", lambda x, slope: slope * x + (1 - slope) * F.silu(x))
    file, images = Checkpoint(), tiny.images(1, 32, 32).requires_grad_()
    expected = torch.autograd.grad(nrp_reference(file, images, 1).sum(), images)[0]
    spec = f"nrp(weights={file.save(tmp_path / 'NRP.pth')}"
    with pytest.raises(carom.CaromError, match=r"lacks .* RRDB_trunk.1.RDB1.* Give NRP.pth"):
        defend(f"{spec})", tiny.cnn())

    monkeypatch.setattr(nrp, "_BLOCKS", 1)
    torch.testing.assert_close(torch.autograd.grad(purified(f"{spec},dynamic=no)", images).sum(), images)[0], expected)
    assert_works_as_surrogate_and_in_any_batch(f"{spec},samples=2)", channels=1)

    model, seen = defend(f"{spec})", tiny.cnn()), []
    model.networks[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0] - 0.5))
    model(torch.full((1, 3, 32, 32), 0.5))
    assert seen[0].abs().max() == pytest.approx(16 / 255)
    assert seen[0].abs().median() == pytest.approx(0.6745 * 0.05, rel=0.06)


# ComDefend


def comdefend_reference(file, name, x, widths):
    for index, width in enumerate(widths):
        x = file.conv(f"{name}{index}", F.elu(x) if index else x, width)
    return x


def test_comdefend_loads_the_published_layout(tmp_path):
    encoder, decoder, images = Checkpoint(), Checkpoint(), tiny.images(1, 8, 12)
    # Large last weights make the code independent of the noise.
    encoder.tensor("enc8.weight", 12, 32, 3, 3, scale=1e7)
    expected = torch.empty_like(images)
    for y, x in np.ndindex(2, 3):
        tile = np.s_[:, :, 4 * y : 4 * y + 4, 4 * x : 4 * x + 4]
        code = comdefend_reference(encoder, "enc", images[tile].flip(1) - 0.5, (16, 32, 64, 128, 256, 128, 64, 32, 12))
        output = comdefend_reference(decoder, "dec", (code > 0).float(), (32, 64, 128, 256, 128, 64, 32, 16, 3))
        expected[tile] = output.sigmoid().flip(1)
    for name, file in [("enc", encoder), ("dec", decoder)]:
        arrays = np.empty(18, object)
        arrays[0::2] = [file[f"{name}{index}.weight"].permute(2, 3, 1, 0).numpy() for index in range(9)]
        arrays[1::2] = [file[f"{name}{index}.bias"].numpy() for index in range(9)]
        with (tmp_path / f"{name}20_0.0001.npy").open("wb") as stream:
            np.savez(stream, w=arrays)
    spec = f"comdefend(weights={tmp_path},tile=4,samples=2)"
    torch.testing.assert_close(purified(spec, images), expected - 0.5 / 255, atol=0.51 / 255, rtol=0)
    assert_works_as_surrogate_and_in_any_batch(spec, channels=3)


@pytest.mark.skipif(not (SHARED / "weights/comdefend").is_dir(), reason="needs ComDefend's weights in ../shared")
def test_comdefend_rebuilds_a_photograph_with_the_published_weights():
    from carom.data.images import read_image

    images = read_image(min((SHARED / "data/nips2017-200").rglob("*.png")))[None, :, 100:160, 100:150] / 255
    error = F.mse_loss(purified(f"comdefend(weights={SHARED / 'weights/comdefend'})", images), images)
    assert 25 < -10 * error.log10() < 40


# Smoothing's classifier, and HGD


def resnet_reference(file, x, depths, names, groups=1):
    """`names` maps torchvision's layer names to the file's."""

    def layer(conv, norm, x, out, kernel, stride=1, groups=1):
        return file.batch_norm(names(norm), file.conv(names(conv), x, out, kernel, stride, False, groups=groups))

    x = F.max_pool2d(layer("conv1", "bn1", x, 64, 7, 2).relu(), 3, 2, 1)
    for level, depth in enumerate(depths):
        out = 256 << level
        inner = out if groups > 1 else out // 4
        for block in range(depth):
            at, stride = f"layer{level + 1}.{block}", 2 if level and not block else 1
            y = layer(f"{at}.conv1", f"{at}.bn1", x, inner, 1).relu()
            y = layer(f"{at}.conv2", f"{at}.bn2", y, inner, 3, stride, groups).relu()
            y = layer(f"{at}.conv3", f"{at}.bn3", y, out, 1)
            x = (y + (x if block else layer(f"{at}.downsample.0", f"{at}.downsample.1", x, out, 1, stride))).relu()
    return file.linear("fc", x.mean((2, 3)), 1000)


def resnext_name(name):
    if not name.startswith("layer"):
        return {"conv1": "features.0", "bn1": "features.1"}[name]
    level, block, layer = name.split(".", 2)
    places = {"conv1": "0.0.0", "bn1": "0.0.1", "conv2": "0.0.3", "bn2": "0.0.4", "conv3": "0.1", "bn3": "0.2"}
    return f"features.{int(level[-1]) + 3}.{block}.0.{places.get(layer, '1.' + layer[-1])}"


def inception_reference(file, x):
    def unit(name, x, out, kernel=1, stride=1, same=True):
        return file.unit(name, x, out, kernel, stride, same and stride == 1, eps=1e-3)

    def chain(name, x, *layers):
        for index, layer in enumerate(layers):
            x = unit(f"{name}.{index}", x, *layer)
        return x

    def block(name, x, *branches, pool=None):
        outputs = [chain(f"{name}.branch{index}", x, *layers) for index, layers in enumerate(branches)]
        return torch.cat([*outputs, pooled(name, x, pool) if pool else F.max_pool2d(x, 3, 2)], 1)

    def pooled(name, x, out):
        return unit(f"{name}.branch3.1", F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), out)

    x = unit("conv2d_2b", unit("conv2d_2a", unit("conv2d_1a", x, 32, 3, 2), 32, 3, same=False), 64, 3)
    x = F.max_pool2d(unit("conv2d_4a", unit("conv2d_3b", F.max_pool2d(x, 3, 2), 80), 192, 3, same=False), 3, 2)
    for name, pool in [("5b", 32), ("5c", 64), ("5d", 64)]:
        x = block(f"Mixed_{name}", x, [(64,)], [(48,), (64, 5)], [(64,), (96, 3), (96, 3)], pool=pool)
    x = block("Mixed_6a", x, [(384, 3, 2)], [(64,), (96, 3), (96, 3, 2)])
    wide, tall = (1, 7), (7, 1)
    for name, c in [("6b", 128), ("6c", 160), ("6d", 160), ("6e", 192)]:
        double = [(c,), (c, tall), (c, wide), (c, tall), (192, wide)]
        x = block(f"Mixed_{name}", x, [(192,)], [(c,), (c, wide), (192, tall)], double, pool=192)
    x = block("Mixed_7a", x, [(192,), (320, 3, 2)], [(192,), (192, wide), (192, tall), (192, 3, 2)])
    for name in ("Mixed_7b", "Mixed_7c"):
        one = unit(f"{name}.branch1_0", x, 384)
        two = unit(f"{name}.branch2_1", unit(f"{name}.branch2_0", x, 448), 384, 3)
        forks = [("1_1", one, (1, 3)), ("1_2", one, (3, 1)), ("2_2", two, (1, 3)), ("2_3", two, (3, 1))]
        forked = [unit(f"{name}.branch{fork}", source, 384, kernel) for fork, source, kernel in forks]
        x = torch.cat([unit(f"{name}.branch0.0", x, 320), *forked, pooled(name, x, 192)], 1)
    return file.linear("classif", x.mean((2, 3)), 1001)[:, 1:]


def inception_resnet_reference(file, x):
    """The authors' names are timm's, as both come from one conversion."""
    import timm

    with torch.device("meta"):
        network = timm.create_model("inception_resnet_v2", num_classes=1001).eval()
    state = {}
    for key, tensor in network.state_dict().items():
        if tensor.ndim > 1:
            state[key] = file.weight(
                key.removesuffix(".weight"), POOL[:1].expand(tensor.shape), len(tensor), *tensor.shape[2:]
            )
        elif tensor.ndim:
            state[key] = file.vector(key, x, len(tensor), mean=float(key.endswith(("weight", "var"))))
    return torch.func.functional_call(network, state, x)[:, 1:]


def denoiser_reference(file, name, images, widths):
    x, skips = images, []
    for i, (width, count) in enumerate(zip(widths, (2, 3, 3, 3, 3), strict=True)):
        for j in range(count):
            x = file.unit(f"{name}.fwd.{i}.{j}", x, width, stride=2 if i and not j else 1)
        skips.append(x)
    for i, count in [(3, 3), (2, 3), (1, 3), (0, 2)]:
        x = torch.cat([F.interpolate(x, skips[i].shape[2:], mode="bilinear", align_corners=True), skips[i]], 1)
        for j in range(count):
            x = file.unit(f"{name}.back.{i}.{j}", x, widths[i])
    return file.conv(f"{name}.final", x, 3, 1, bias=False) + images


def test_rs_loads_the_published_classifier(tmp_path):
    file, images = Checkpoint(), tiny.images(1, 224, 224)
    expected = resnet_reference(file, (images - IMAGENET[0]) / IMAGENET[1], (3, 4, 6, 3), str)
    spec = f"rs(weights={file.save(tmp_path / 'checkpoint.pth.tar', '1.module.', nested=True)})"
    model = defend(spec)
    assert model.size == (224, 224)
    torch.testing.assert_close(model.model(images), expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(carom.CaromError, match="brings its own classifier"):
        defend(spec, tiny.cnn())


def test_hgd_loads_the_four_published_layouts(tmp_path, monkeypatch):
    monkeypatch.setattr(hgd, "_SIZE", 107)
    images, expected = tiny.images(1, 107, 107), []
    imagenet, centred = (images - IMAGENET[0]) / IMAGENET[1], images * 2 - 1
    pairs = [
        ("res_015", "denoise.0", imagenet, lambda file, x: resnet_reference(file, x, (3, 8, 36, 3), str)),
        ("inres_014", "denoise.0", centred, inception_resnet_reference),
        ("incepv3_012", "denoise", centred, inception_reference),
        ("rex_001", "denoise", imagenet, lambda file, x: resnet_reference(file, x, (3, 4, 23, 3), resnext_name, 64)),
    ]
    for index, (name, prefix, inputs, classifier) in enumerate(pairs):
        file = Checkpoint()
        expected.append(classifier(file, denoiser_reference(file, prefix, inputs, (64, 128, 256, 256, 256))))
        file.save(tmp_path / f"denoise_{name}.ckpt", "net.", nested=index % 2)
    for member, logits in zip(defend(f"hgd(weights={tmp_path})").model.members, expected, strict=True):
        torch.testing.assert_close(member(images), logits, atol=1e-4 * float(logits.std()), rtol=1e-3)


# DiffPure


def guided_diffusion_reference(file, x, step, widths, first_attention):
    def residual(name, x, out, resample=lambda x: x):
        h = file.conv(f"{name}.in_layers.2", resample(F.silu(file.group_norm(f"{name}.in_layers.0", x))), out)
        scale, shift = file.linear(f"{name}.emb_layers.1", F.silu(time), 2 * out)[..., None, None].chunk(2, 1)
        h = F.silu(file.group_norm(f"{name}.out_layers.0", h) * (1 + scale) + shift)
        skip = resample(x) if out == x.shape[1] else file.conv(f"{name}.skip_connection", x, out, 1)
        return skip + file.conv(f"{name}.out_layers.3", h, out)

    def legacy_attention(name, x):
        qkv = file.pointwise(f"{name}.qkv", file.group_norm(f"{name}.norm", x.flatten(2)), 3 * x.shape[1])
        heads = []
        for head in qkv.split(3 * 64, 1):
            q, k, v = head.split(64, 1)
            heads.append(v @ (q.mT @ k / 8).softmax(2).mT)
        return x + file.pointwise(f"{name}.proj_out", torch.cat(heads, 1), x.shape[1]).view_as(x)

    half = widths[0] // 2
    angles = step * 10000 ** -(torch.arange(half, device=x.device)[None] / half)
    time = file.linear("time_embed.0", torch.cat([angles.cos(), angles.sin()], 1), 4 * widths[0])
    time = file.linear("time_embed.2", F.silu(time), 4 * widths[0])
    skips = [file.conv("input_blocks.0.0", x, widths[0])]
    for level, width in enumerate(widths):
        for _ in range(2):
            x = residual(f"input_blocks.{len(skips)}.0", skips[-1], width)
            skips.append(legacy_attention(f"input_blocks.{len(skips)}.1", x) if level >= first_attention else x)
        if level < len(widths) - 1:
            skips.append(residual(f"input_blocks.{len(skips)}.0", skips[-1], width, nn.AvgPool2d(2)))
    x = legacy_attention("middle_block.1", residual("middle_block.0", skips[-1], widths[-1]))
    x = residual("middle_block.2", x, widths[-1])
    for index in range(len(skips)):
        level, name = len(widths) - 1 - index // 3, f"output_blocks.{index}"
        x = residual(f"{name}.0", torch.cat([x, skips.pop()], 1), widths[level])
        if level >= first_attention:
            x = legacy_attention(f"{name}.1", x)
        if level and index % 3 == 2:
            x = residual(f"{name}.{1 + (level >= first_attention)}", x, widths[level], nn.Upsample(scale_factor=2))
    return file.conv("out.2", F.silu(file.group_norm("out.0", x)), 6)


def test_diffpure_loads_the_published_shapes(tmp_path):
    pytest.importorskip("diffusers")
    file = Checkpoint()
    guided_diffusion_reference(file, torch.empty(1, 3, 32, 32, device="meta"), 1, (256, 256, 512, 512, 1024, 1024), 3)
    model = defend(f"diffpure(weights={file.save(tmp_path / 'uncond.pt')})", tiny.cnn())
    assert sum(map(torch.numel, model.networks.parameters())) == sum(map(torch.numel, file.values())) == 552_814_086


def test_diffpure_computes_what_guided_diffusion_does(tmp_path, monkeypatch):
    pytest.importorskip("diffusers")
    for name, value in [("_SIZE", 8), ("_PLAIN_WIDTHS", (32, 64)), ("_ATTENTION_WIDTHS", (128, 128))]:
        monkeypatch.setattr(diffpure, name, value)
    file, images = Checkpoint(), tiny.images(2, 16, 16) * 2 - 1
    expected = guided_diffusion_reference(file, images, 37, (32, 64, 128, 128), 2)
    spec = f"diffpure(weights={file.save(tmp_path / 'uncond.pt')},t=0.002)"
    torch.testing.assert_close(defend(spec, tiny.cnn()).networks[0](images, 37).sample, expected, atol=1e-4, rtol=0)
    assert 0.005 < (purified(spec, tiny.images(2, 8, 8)) - tiny.images(2, 8, 8)).std() < 0.03
    assert_works_as_surrogate_and_in_any_batch(spec, channels=1)


def test_the_sampler_draws_from_the_posterior_of_gaussian_data():
    mean, variance, start = 0.3, 0.25, torch.full((1, 3, 80, 80), -0.8, requires_grad=True)
    kept = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))

    def exact_noise(x, step):
        a = kept[step - 1]
        return math.sqrt(1 - a) * (x - math.sqrt(a) * mean) / (a * variance + 1 - a)

    result = diffpure.diffuse_and_reverse(exact_noise, 150, start, Draws.of(start, 0))
    a = kept[149]
    gain = a * variance / (a * variance + 1 - a)
    assert result.mean().item() == pytest.approx(mean + gain * (-0.8 - mean), abs=0.012)
    assert result.var().item() == pytest.approx(variance * (1 - gain**2), rel=0.04)
    assert torch.autograd.grad(result.sum(), start)[0].mean() == pytest.approx(gain, rel=0.02)
