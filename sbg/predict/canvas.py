"""What all drawings share: colours, and text in any script that is drawn exactly as it is written."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib import font_manager, style
from matplotlib.figure import Figure

from sbg.core.files import replacing

INK, GREY, CHANGED = "#222222", "#8a8f98", "#e05a00"
DPI = 144

_FONT = "DejaVu Sans"
_LONGEST_NAME = 32


def shortened(name: str) -> str:
    """Return `name` on one line. A long name loses its middle, since its end may be an object's number."""
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 9]}…{name[-8:]}"


@contextmanager
def plain_text(names: Iterable[str]) -> Iterator[None]:
    """Draw text literally inside the block, so that `$` and `\\` have no special meaning.

    Installed fonts supply the letters of `names` that the default font lacks.
    """
    settings = {
        "font.family": _fonts_for(names),
        "font.size": 11,
        "text.parse_math": False,
        "text.usetex": False,
    }
    with style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        # A fallback font may have no bold face. The user does not need a warning about that.
        log = logging.getLogger("matplotlib.font_manager")
        level = log.level
        log.setLevel(logging.ERROR)
        try:
            yield
        finally:
            log.setLevel(level)


def save(figure: Figure, path: Path) -> None:
    # A higher compression level takes twice as long, and hardly shrinks a photograph.
    options: dict[str, Any] = {"pil_kwargs": {"compress_level": 3}} if path.suffix == ".png" else {}
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=DPI, **options)


def _fonts_for(names: Iterable[str]) -> list[str]:
    missing = {ord(letter) for name in names for letter in name if not letter.isascii()}
    regular = (
        font for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400)
    )
    families = [_FONT]
    for font in sorted(regular, key=lambda font: (font.name != _FONT, "Sans" not in font.name, font.name)):
        if not missing:
            break
        if "Last Resort" in font.name or not Path(font.fname).is_file():
            continue
        if found := missing & font_manager.get_font(font.fname).get_charmap().keys():
            families.append(font.name)
            missing -= found
    return families
