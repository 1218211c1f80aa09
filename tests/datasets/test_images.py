import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from sbg.core.errors import UserError
from sbg.datasets import check_images, read_image
from sbg.datasets.images import read_upright_image
from tests.datasets.writers import (
    HEIGHT,
    WIDTH,
    all_scenes,
    load,
    some_graphs,
    write_gqa200,
    write_images,
    write_vrd,
)


@pytest.fixture
def scene(tmp_path):
    write_gqa200(tmp_path, some_graphs())
    write_images(tmp_path / "images", some_graphs())
    return load(tmp_path).splits["test"][0]


def save_turned(image, path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(path, format="PNG", exif=exif)


def claim_size(path, width, height):
    """A PNG of one pixel whose header says otherwise."""
    Image.new("L", (1, 1)).save(path, format="PNG")
    contents = bytearray(path.read_bytes())
    contents[16:24] = struct.pack(">II", width, height)
    contents[29:33] = struct.pack(">I", zlib.crc32(contents[12:29]))
    path.write_bytes(contents)


def test_annotated_images_are_read_in_raw_pixel_order(scene):
    pixels = np.random.default_rng(0).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
    save_turned(Image.fromarray(pixels), scene.image_path)
    check_images([scene])
    assert np.array_equal(read_image(scene), pixels)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "the file of image '100' is missing"),
        (lambda path: path.write_text("<html>"), "not an image"),
        (lambda path: Image.new("RGB", (8, 9)).save(path), "8×9, but image '100' is annotated as 1024×64"),
        (lambda path: save_turned(Image.new("RGB", (HEIGHT, WIDTH)), path), "save it upright"),
        (lambda path: claim_size(path, 16_000, 16_000), "over the limit"),
        (lambda path: claim_size(path, 90_000, 90_000), "over the limit"),
    ],
)
def test_a_wrong_image_is_named(scene, spoil, message):
    spoil(scene.image_path)
    with pytest.raises(UserError, match=rf"100\.jpg: .*{message}"):
        check_images([scene])


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photograph_is_within_the_limit(scene):
    claim_size(scene.image_path, 16_320, 12_240)
    assert check_images([replace(scene, width=16_320, height=12_240)]) is None
    assert Image.MAX_IMAGE_PIXELS == 1024**3 // 12  # Pillow's own, for the rest of the process.


def test_a_cut_image_is_named_when_it_is_read(scene):
    scene.image_path.write_bytes(scene.image_path.read_bytes()[:-300])
    with pytest.raises(UserError, match=r"100\.jpg: the image cannot be read"):
        read_image(scene)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM"])
@pytest.mark.filterwarnings("ignore")
def test_a_cut_image_fails_the_check_and_a_padded_one_passes(scene, kind):
    noise = np.random.default_rng(0).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
    Image.fromarray(noise).save(scene.image_path, kind)
    whole = scene.image_path.read_bytes()
    scene.image_path.write_bytes(whole + bytes(100))
    check_images([scene])
    scene.image_path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UserError, match=r"100\.jpg: (the image cannot be read|the file is not an image)"):
        check_images([scene])


def test_vrd_takes_missing_sizes_from_its_images(tmp_path):
    write_vrd(tmp_path, some_graphs())
    (tmp_path / "test_image_metadata.json").unlink()
    with pytest.raises(UserError, match="neither a file nor a size"):
        load(tmp_path)
    write_images(tmp_path / "elsewhere/sg_test_images", some_graphs())
    scenes = all_scenes(load(tmp_path, images=tmp_path / "elsewhere"))
    assert {(scene.width, scene.height) for scene in scenes} == {(WIDTH, HEIGHT)}


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (8, 1), (3, 2), (6, 3)])
def test_a_jpeg_is_read_as_a_viewer_shows_it(tmp_path, mode, orientation, quarter_turns):
    stored = np.zeros((16, 32, 3), np.uint8)
    stored[:8, :8] = 200, 40, 90
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(stored).convert(mode).save(tmp_path / "a.jpg", quality=100, subsampling=0, exif=exif)
    np.testing.assert_allclose(
        read_upright_image(tmp_path / "a.jpg"), np.rot90(stored, quarter_turns), atol=3
    )


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".gif", ".tif", ".bmp"])
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_image_is_read_or_named(tmp_path, suffix):
    chance, path = np.random.default_rng(0), tmp_path / f"a{suffix}"
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "maker", ExifTags.Base.XResolution: 72})
    Image.new("RGB", (8, 6), "teal").save(path, exif=exif)
    whole = np.frombuffer(path.read_bytes(), np.uint8)
    outcomes = set()
    for position in range(min(len(whole), 150)):
        damaged = whole.copy()
        damaged[position] = chance.integers(13)
        path.write_bytes(damaged.tobytes())
        try:
            outcomes.add(read_upright_image(path).mode)
        except UserError as error:
            outcomes.add(str(error).partition(": ")[0])
    assert outcomes == {"RGB", str(path)}


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_pillows(tmp_path, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"a{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3)).save(path, exif=exif)
    with Image.open(path) as image:
        assert np.array_equal(read_upright_image(path), ImageOps.exif_transpose(image))
