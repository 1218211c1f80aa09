"""Picture files as 8-bit RGB."""

import struct
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from sbg.console import progress
from sbg.datasets.scene import Scene
from sbg.errors import UserError
from sbg.limits import MAX_PICTURE_PIXELS

PICTURE_SUFFIXES = frozenset(
    {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)

# Named, because some of Pillow's other decoders hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
# By EXIF orientation. `ImageOps.exif_transpose` also rewrites the other tags, and fails on odd ones.
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = (5, 6, 7, 8)

# Pillow's own limit is below what a 200-megapixel phone takes. `_opened` refuses what it would warn of.
Image.MAX_IMAGE_PIXELS = MAX_PICTURE_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_picture(scene: Scene) -> Image.Image:
    """The scene's picture in raw pixel order, which its boxes refer to. An EXIF rotation is ignored."""
    with _opened(_picture_path(scene)) as picture:
        _check_size(scene, picture)
        return _as_rgb(picture)


def read_upright_picture(path: Path) -> Image.Image:
    """The picture as a viewer shows it, with its EXIF rotation applied."""
    with _opened(path) as picture:
        # Decoding comes first: it turns a TIFF upright and removes its tag.
        stored = _as_rgb(picture)
        turn = _TO_UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
        return stored if turn is None else stored.transpose(turn)


def picture_size(path: Path) -> tuple[int, int]:
    """Width and height in raw pixel order, from the file's header."""
    with _opened(path) as picture:
        return picture.size


def check_pictures(scenes: Iterable[Scene]) -> None:
    """Refuse a picture that is missing, unreadable or not of its annotated size. Reads headers only."""
    scenes = list(scenes)
    if missing := [scene for scene in scenes if not _picture_path(scene).is_file()]:
        raise UserError(
            f"{missing[0].picture}: the picture of image {missing[0].image_id!r} is missing "
            f"({len(missing):,} of {len(scenes):,} are); put it there, or run `sbg init` with --images DIR, "
            "with --splits FILE to leave it out, or with --detector none to work without pictures"
        )
    for scene in progress(scenes, "Checking pictures"):
        with _opened(_picture_path(scene)) as picture:
            _check_size(scene, picture)


def _picture_path(scene: Scene) -> Path:
    if scene.picture is None:
        raise UserError(
            f"{scene.file_name}: the picture is missing, as are all others of the data set; run `sbg init` "
            "with --images DIR, or with --detector none to work from labels and boxes alone"
        )
    return scene.picture


def _check_size(scene: Scene, picture: Image.Image) -> None:
    if picture.size == (scene.width, scene.height):
        return
    remedy = "use the picture that was annotated, or mend the size and the boxes"
    is_turned = picture.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
    if is_turned and picture.size == (scene.height, scene.width):
        remedy = (
            "it was annotated with its EXIF rotation applied, so save it upright (`mogrify -auto-orient`)"
        )
    raise UserError(
        f"{scene.picture}: the picture is {picture.width}×{picture.height}, but image {scene.image_id!r} "
        f"is annotated as {scene.width}×{scene.height}; {remedy}"
    )


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Open a picture without decoding it. A failure to decode it inside the block names the file."""
    too_large = f"{path}: the picture is over the limit of {MAX_PICTURE_PIXELS:,} pixels; shrink it"
    try:
        with Image.open(path, formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PICTURE_PIXELS:
                raise UserError(too_large)
            yield picture
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    except FileNotFoundError:
        raise UserError(f"{path}: no such picture; check the path") from None
    except UnidentifiedImageError:
        raise UserError(f"{path}: not a picture that sbg can read; save it as JPEG or PNG") from None
    except (OSError, SyntaxError, TypeError, ValueError, struct.error) as error:
        raise UserError(f"{path}: the picture cannot be read ({error}); copy or save it again") from None


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255 instead of scaling it.
        levels = np.asarray(picture).clip(0, 65535) >> 8
        picture = Image.fromarray(levels.astype(np.uint8))
    elif picture.mode == "F":
        raise ValueError("its floating-point values have no agreed white; 8 or 16 bits have")
    elif picture.mode == "P":
        picture = picture.convert("RGBA")
    return picture.convert("RGB")
