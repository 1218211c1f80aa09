"""Correcting the few images that Visual Genome lists with a wrong size.

As in Scene-Graph-Benchmark, the size of the image file replaces the listed size.
"""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from sbg.core.console import progress
from sbg.datasets.images import size_if_other
from sbg.datasets.source import Source
from sbg.settings import Size


def corrected_sizes(
    source: Source, listed: Mapping[str, tuple[Path, Size]], repairs: Counter[str], *, is_public: bool = True
) -> dict[str, Size]:
    """Return the true sizes, by file name, of the images whose `listed` size is wrong.

    The images are measured only if the settings do not hold the sizes. `sbg init` saves the sizes there, so
    that later commands open no image for this, and give the same scenes on a machine without the images.
    """
    sizes = source.data.image_sizes
    if sizes is None:
        exif = source.data.exif or ("raw" if is_public else None)
        present = {name: entry for name, entry in listed.items() if entry[0].is_file()}
        sizes = {
            name: size
            for name, entry in progress(present.items(), "Measuring images")
            if (size := size_if_other(*entry, exif))
        }
        if len(sizes) > len(present) / 2:
            return {}  # These are other or resized images, which `check_images` refuses.
        source.measured_sizes = sizes if present else None
    sizes = {name: size for name, size in sizes.items() if name in listed and size != listed[name][1]}
    repairs["images are listed with a wrong size, so sbg uses the size of the image file"] += len(sizes)
    return sizes
