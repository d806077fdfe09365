"""Small folders of flat images, and a model that tells dark ones from light ones."""

import io
import struct

import torch
from PIL import Image, ImageCms
from torch import nn


class DarkOrLight(nn.Module):
    def forward(self, images):
        light = 20 * (images.mean((1, 2, 3)) - 0.5)
        return torch.stack([-light, light], 1)


def folder(root, *names, **tables):
    """Image number i is flat grey level i."""
    for level, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (level,) * 3).save(root / name, "PNG")
    for name, text in tables.items():
        (root / f"{name}.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def rows(data):
    return [(sample.id, sample.label, sample.target) for sample in data.samples]


def labels(data):
    return [sample.label for sample in data.samples]


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def swapped_profile():
    """sRGB with the red and green primaries exchanged, so the right conversion is known exactly."""
    profile = srgb_profile()
    table_end = 132 + 12 * struct.unpack(">I", profile[128:132])[0]
    table = profile[:table_end].replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")
    return table + profile[table_end:]


def encoded(array, kind="PNG", **options):
    stream = io.BytesIO()
    Image.fromarray(array).save(stream, kind, **options)
    return stream.getvalue()
