"""Reading image files as 8-bit RGB, and checking them against their annotations."""

import os
import struct
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from sbg.core.console import progress
from sbg.core.errors import UserError
from sbg.core.limits import MAX_IMAGE_PIXELS
from sbg.datasets.scene import Scene
from sbg.settings import Exif, Size

IMAGE_SUFFIXES = frozenset(
    {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)

# The formats are listed because some of Pillow's other decoders pass the file to an external program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
# The transform for each EXIF orientation. `ImageOps.exif_transpose` is not used, because it also rewrites the
# other tags and fails on unusual ones.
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
_THUMBNAIL_SIDE, _DRAFT_SIDE = 16, 256
_BLANK_RANGE = 5
# The last bytes of a complete file. Pillow itself checks the length of a WebP file when it opens one.
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "WEBP": b""}
_pillow_limit_lock = threading.RLock()


class UndecidedRotationError(UserError):
    """An image's EXIF rotation keeps its size, so it is unknown whether the boxes follow the rotation."""


def read_image(scene: Scene) -> Image.Image:
    """Read the scene's image as it was annotated: with its EXIF rotation applied, or as it is stored."""
    with _opened(_image_path(scene)) as image:
        stored, orientation = _decode(image)
    return _upright(stored, orientation) if _is_annotated_upright(scene, stored.size, orientation) else stored


def read_upright_image(path: Path) -> Image.Image:
    """Read an image as a viewer shows it, with its EXIF rotation applied."""
    with _opened(path) as image:
        return _upright(*_decode(image))


def has_further_frames(path: Path) -> bool:
    """Return whether the file is an animation or has several pages. A camera's MPO file is one photo."""
    with suppress(UserError, EOFError), _opened(path) as image:
        return image.format != "MPO" and getattr(image, "is_animated", False)
    return False


def image_size(path: Path) -> tuple[int, int]:
    """Read the width and height from the file's header, ignoring any EXIF rotation."""
    with _opened(path) as image:
        return _stored_size(image)


def size_if_other(path: Path, annotated: Size, exif: Exif | None) -> Size | None:
    """Return the image's size if it differs from the `annotated` size, or else None.

    An unreadable image also gives None, because `check_images` reports it.
    """
    with suppress(UserError), _opened(path) as image:
        stored = _stored_size(image)
        upright = stored[::-1] if exif != "raw" and _orientation(image) in _QUARTER_TURNS else stored
        sizes = [upright] if exif == "upright" else [stored, upright]
        return None if annotated in sizes else sizes[0]
    return None


def with_image_suffix(name: str) -> str:
    """Add `.jpg` to a name that has no image suffix. Lists of images often leave the suffix out."""
    return name if Path(name).suffix.lower() in IMAGE_SUFFIXES else f"{name}.jpg"


def thumbnail(scene: Scene) -> NDArray[np.int16] | None:
    """Return the upright image shrunk to (16, 16, 3), or None if the image is blank.

    An unreadable image also gives None, because `check_images` reports it.
    """
    try:
        with _opened(_image_path(scene)) as image:
            image.draft(None, (_DRAFT_SIDE, _DRAFT_SIDE))  # A JPEG is then decoded at a fraction of its size.
            small = _upright(*_decode(image)).resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.BOX)
    except UserError:
        return None
    pixels = np.asarray(small, dtype=np.int16)
    return pixels if np.ptp(pixels, axis=(0, 1)).max() > _BLANK_RANGE else None


def check_images(scenes: Iterable[Scene]) -> None:
    """Refuse an image that is missing, unreadable, cut short or does not match its annotated size.

    An image is decoded only if the last bytes of its file do not show that the file is complete.
    """
    scenes = list(scenes)
    if missing := [scene for scene in scenes if not _image_path(scene).is_file()]:
        raise UserError(
            f"{missing[0].image_path}: the file of image {missing[0].image_id!r} is missing "
            f"({len(missing):,} of {len(scenes):,} image files are missing); put the file there, "
            "or run `sbg init` with --images DIR to name the folder of images, "
            "with --splits FILE to leave the image out, or with --detector none to work without pixels"
        )
    for scene in progress(scenes, "Checking images"):
        with _opened(_image_path(scene)) as image:
            _is_annotated_upright(scene, _stored_size(image), _orientation(image))
            if not _ends_with(_image_path(scene), _ENDINGS.get(image.format or "")):
                image.load()


def exif_evidence(scenes: Iterable[Scene]) -> Exif | None:
    """Infer whether the boxes follow the EXIF rotation, from the images whose rotation changes their size.

    The result is None if there are no such images, or if they disagree.
    """
    verdicts = set()
    for scene in scenes:
        with _opened(_image_path(scene)) as image:
            size, orientation = _stored_size(image), _orientation(image)
        if orientation in _QUARTER_TURNS and size[0] != size[1]:
            verdicts.add(_is_annotated_upright(scene, size, orientation))
    return None if len(verdicts) != 1 else "upright" if verdicts.pop() else "raw"


def _ends_with(path: Path, ending: bytes | None) -> bool:
    if ending is None:
        return False
    with path.open("rb", buffering=0) as file:
        file.seek(-len(ending), os.SEEK_END)
        return file.read() == ending


def _image_path(scene: Scene) -> Path:
    if scene.image_path is None:
        raise UserError(
            f"{scene.file_name}: the image file is missing, and so are all others of the data set; "
            "run `sbg init` with --images DIR, or with --detector none to work from labels and boxes alone"
        )
    return scene.image_path


def _is_annotated_upright(scene: Scene, stored_size: tuple[int, int], orientation: int) -> bool:
    """Return whether the boxes follow the image's EXIF rotation. Refuse an image that fits neither way."""
    annotated = scene.width, scene.height
    upright_size = stored_size[::-1] if orientation in _QUARTER_TURNS else stored_size
    fits: dict[Exif, bool] = {"raw": annotated == stored_size, "upright": annotated == upright_size}
    if scene.exif is None and orientation in _TO_UPRIGHT and all(fits.values()):
        raise UndecidedRotationError(
            f"{scene.image_path}: the EXIF orientation rotates or mirrors this image without changing "
            "its size, so sbg cannot tell how the image was annotated; "
            'set exif = "upright" under [data] in the settings file '
            "if the boxes fit the image as a viewer shows it, "
            'or "raw" if they fit the stored pixels (`sbg init --exif` sets this entry)'
        )
    reading = scene.exif or ("raw" if fits["raw"] else "upright")
    if fits[reading]:
        return reading == "upright"
    fix = "use the image that was annotated, or fix the size and the boxes"
    if fits["upright"]:
        fix = "unlike the other images, this one was annotated with its EXIF rotation, so save it upright"
    elif fits["raw"]:
        fix = "unlike the other images, this one was annotated without its EXIF rotation, so remove that tag"
    width, height = upright_size if scene.exif == "upright" else stored_size
    raise UserError(
        f"{scene.image_path}: the file is {width}×{height}, but image {scene.image_id!r} "
        f"is annotated as {scene.width}×{scene.height}; {fix}"
    )


def _orientation(image: Image.Image) -> int:
    # The base class reads only the header. PNG's own method would decode the image to look for a later tag.
    try:
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, TypeError, ValueError, struct.error):
        return 1  # Viewers show an image with a malformed EXIF block as it is stored.


def _stored_size(image: Image.Image) -> tuple[int, int]:
    if image.format != "TIFF":
        return image.size
    tags = image.getexif()
    return tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]


def _decode(image: Image.Image) -> tuple[Image.Image, int]:
    """Return the pixels as they are stored, and their EXIF orientation."""
    if image.format != "TIFF":
        return as_rgb(image), _orientation(image)
    # Decoding turns a TIFF upright and removes its tag. Only the two quarter turns are not their own inverse.
    orientation = _orientation(image)
    return _upright(as_rgb(image), {6: 8, 8: 6}.get(orientation, orientation)), orientation


def _upright(stored: Image.Image, orientation: int) -> Image.Image:
    return stored.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else stored


@contextmanager
def _without_pillow_limit() -> Iterator[int | None]:
    """Lift Pillow's global size limit inside the block. It is too low for a 200-megapixel phone photo."""
    with _pillow_limit_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield limit
        finally:
            Image.MAX_IMAGE_PIXELS = limit


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Open an image without decoding it. A decoding error inside the block becomes a `UserError`."""
    too_large = f"{path}: the image is over the limit of {MAX_IMAGE_PIXELS:,} pixels; shrink it"
    try:
        with ExitStack() as stack:
            with _without_pillow_limit() as limit:
                image = stack.enter_context(Image.open(path, formats=_FORMATS))
            pixels = image.width * image.height
            if pixels > MAX_IMAGE_PIXELS:
                raise UserError(too_large)
            if limit and pixels > limit:
                stack.enter_context(_without_pillow_limit())  # Some decoders check the limit again.
            yield image
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    except FileNotFoundError:
        raise UserError(f"{path}: no such image; check the path") from None
    except UnidentifiedImageError:
        raise UserError(
            f"{path}: the file is not an image that sbg can read; save it as JPEG or PNG"
        ) from None
    except (OSError, SyntaxError, TypeError, ValueError, struct.error) as error:
        raise UserError(f"{path}: the image cannot be read ({error}); copy or save it again") from None


def as_rgb(image: Image.Image) -> Image.Image:
    """Convert an image to 8-bit RGB, dropping transparency. Integer modes are read as 16-bit values."""
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255 instead of scaling it.
        levels = np.asarray(image).clip(0, 65535) >> 8
        image = Image.fromarray(levels.astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("floating-point pixels have no standard range, so sbg needs 8-bit or 16-bit pixels")
    elif image.mode in ("P", "La"):
        image = image.convert("RGBA" if image.mode == "P" else "LA")
    return image.convert("RGB")
