import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from PIL import Image

import tiny
from carom import CaromError
from carom.data.dataset import open_data
from carom.data.images import BrokenImage, encode_png, read_header, read_image
from data.support import encoded, srgb_profile, swapped_profile

COLOUR = (200, 100, 50)


def pixel(path, **arguments):
    return read_image(path, **arguments)[:, 0, 0].tolist()


@pytest.mark.parametrize("suffix", ["png", "JPG", "webp", "bmp", "gif", "TIFF", "ppm", "avif", "jp2", "tga", "HIF"])
def test_formats(tmp_path, suffix):
    pillow_heif.register_heif_opener()
    Image.new("RGB", (24, 16), COLOUR).save(tmp_path / f"写真.{suffix}")
    assert read_image(tmp_path / f"写真.{suffix}").shape == (3, 16, 24)
    assert pixel(tmp_path / f"写真.{suffix}") == pytest.approx(COLOUR, abs=4)


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "expected"),
    [
        ("1", 1, "png", [255] * 3),
        ("L", 90, "png", [90] * 3),
        ("I;16", 90 * 257, "png", [90] * 3),
        ("I;16B", 90 * 257, "tiff", [90] * 3),
        ("I", 90 * 257, "pgm", [90] * 3),
        ("F", 0.2, "tiff", [51] * 3),
        ("P", COLOUR, "png", COLOUR),
        ("CMYK", (55, 155, 205, 0), "jpg", COLOUR),
        ("LAB", (255, 128, 128), "tiff", [255] * 3),
        ("RGBA", (*COLOUR, 255), "png", COLOUR),
        ("RGBA", (0, 0, 0, 0), "png", [255] * 3),
        ("LA", (0, 128), "png", [127] * 3),
    ],
)
def test_modes_and_depths(tmp_path, mode, value, suffix, expected):
    Image.new(mode, (8, 8), value).save(tmp_path / f"a.{suffix}")
    assert pixel(tmp_path / f"a.{suffix}") == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tiff", "webp", "heic"])
def test_a_photo_taken_sideways_is_upright(tmp_path, suffix):
    pillow_heif.register_heif_opener()
    stored, exif = np.zeros((32, 64, 3), np.uint8), Image.Exif()
    stored[:, :32], exif[0x0112] = 255, 6
    Image.fromarray(stored).save(tmp_path / f"a.{suffix}", exif=exif.tobytes())
    image = read_image(tmp_path / f"a.{suffix}")
    assert image.shape == (3, 64, 32)
    assert image[:, :24].min() > 240 and image[:, 40:].max() < 15


@pytest.mark.parametrize("channels", [1, 3])
def test_png_is_lossless_and_resizing_is_antialiased(tmp_path, channels):
    image = (tiny.images(1, 40, 64, channels)[0] * 255).round().byte()
    (tmp_path / "a.png").write_bytes(encode_png(image))
    assert torch.equal(read_image(tmp_path / "a.png", channels=channels), image)
    expected = torch.nn.functional.interpolate(image[None].float(), (10, 20), mode="bilinear", antialias=True)[0]
    assert (read_image(tmp_path / "a.png", (10, 20), channels) - expected).abs().max() <= 1


def claiming(side):
    """A PNG whose header claims a size that it does not have."""
    content = encode_png(torch.zeros(3, 4, 4, dtype=torch.uint8))
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def half_a_jpeg():
    stream = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(stream, "JPEG")
    return stream.getvalue()[:1000]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not an image"),
        (half_a_jpeg(), "truncated"),
        (claiming(11_000), "120 megapixels"),
        (claiming(100_000), "120 megapixels"),
    ],
    ids=range(5),
)
def test_a_broken_image_is_named(tmp_path, content, message):
    (tmp_path / "bad.png").write_bytes(content)
    with pytest.raises(BrokenImage, match=rf"bad\.png.*{message}"):
        read_image(tmp_path / "bad.png")


def chunk(name, content, checksum=None):
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", checksum or zlib.crc32(name + content))


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("before_pixels", [True, False])
@pytest.mark.parametrize(
    "damage",
    [
        chunk(b"eXIf", b"not exif at all"),
        chunk(b"eXIf", b"II*\0"),
        chunk(b"eXIf", b"II*\0\x08\0\0\0\0\0", checksum=1),
        chunk(b"tEXt", b"Raw profile type exif\0\nexif\n4\nzz"),
        chunk(b"iCCP", b"p\0\0" + zlib.compress(b"no profile")),
    ],
    ids=range(5),
)
def test_damaged_metadata_does_not_cost_the_pixels(tmp_path, damage, before_pixels):
    png = encoded(np.full((4, 4, 3), COLOUR, np.uint8))
    place = 33 if before_pixels else len(png) - 12
    (tmp_path / "a.png").write_bytes(png[:place] + damage + png[place:])
    assert pixel(tmp_path / "a.png") == list(COLOUR)


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "jpg"), ("RGBA", "png"), ("P", "png"), ("RGB", "heic")])
def test_a_colour_profile_is_converted_to_srgb(tmp_path, mode, suffix):
    pillow_heif.register_heif_opener()
    Image.new(mode, (16, 16), COLOUR).save(tmp_path / f"a.{suffix}", icc_profile=swapped_profile())
    assert pixel(tmp_path / f"a.{suffix}") == pytest.approx([100, 200, 50], abs=3)


def test_an_srgb_profile_changes_nothing(tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    (tmp_path / "a.png").write_bytes(encoded(values, icc_profile=srgb_profile()))
    assert np.array_equal(read_image(tmp_path / "a.png").permute(1, 2, 0), values)
    assert not read_header(tmp_path / "a.png").profiled


@pytest.mark.parametrize("name", ["0c7ac4a8c9dfa802.png", "ILSVRC2012_val_00000001.JPEG", "n01440764_18.JPEG"])
def test_benchmark_images_keep_their_published_values(tmp_path, name):
    Image.new("RGB", (4, 4), COLOUR).save(tmp_path / name, "PNG", icc_profile=swapped_profile())
    benchmark = open_data(tmp_path).samples[0].source.digest()
    assert open_data(tmp_path).read(0)[:, 0, 0].tolist() == list(COLOUR)
    (tmp_path / name).rename(tmp_path / "mine.png")
    assert open_data(tmp_path).samples[0].source.digest() != benchmark


def colour_png(path, values):
    """Pillow cannot write 16-bit colour."""
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in values)
    chunks = [chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(lines)), chunk(b"IEND", b"")]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


@pytest.mark.parametrize("white", [255, 1023, 4095])
@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.png", lambda path, values: Image.fromarray(values[..., 0]).save(path)),
        ("a.png", colour_png),
        ("a.tif", tifffile.imwrite),
        ("a.tif", lambda path, values: tifffile.imwrite(path, values, compression="zlib")),
    ],
)
def test_fewer_bits_than_the_file_has_are_asked_about(tmp_path, name, save, white):
    ramp = np.arange(256).reshape(16, 16)
    save(tmp_path / name, (ramp * white / 255).round().astype(np.uint16)[..., None].repeat(3, 2))
    with pytest.raises(CaromError, match=f"16 bits.*--pixel-max {white} "):
        open_data(tmp_path)
    assert np.array_equal(open_data(tmp_path, pixel_max=white).read(0)[1], ramp)
    assert open_data(tmp_path, pixel_max=white).digest() != open_data(tmp_path, pixel_max=65535).digest()


def test_one_bright_image_shows_that_the_others_are_dark(tmp_path):
    for name, value in (("a", 4 * 257), ("b", 200 * 257)):
        Image.new("I;16", (4, 4), value).save(tmp_path / f"{name}.png")
    assert [int(open_data(tmp_path).read(index).max()) for index in (0, 1)] == [4, 200]


def test_floats_beyond_one_need_their_white(tmp_path):
    Image.new("F", (4, 4), 90.0).save(tmp_path / "a.tif")
    with pytest.raises(BrokenImage, match="--pixel-max"):
        open_data(tmp_path).read(0)
    assert open_data(tmp_path, pixel_max=255).read(0).max() == 90
