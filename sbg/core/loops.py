"""Long loops that compute with torch, during which the memory of the process stays near what it uses."""

import ctypes
import os
import platform
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from sbg.core.console import progress

T = TypeVar("T")

_MOST_GROWTH = 1.25


def long_loop(items: Iterable[T], description: str, total: int | None = None) -> Generator[T, None, None]:
    """Yield `items`, show the progress, and give the memory that torch has freed back to the system."""
    with closing(progress(items, description, total)) as shown:
        yield from releasing_freed_memory(shown)


def releasing_freed_memory(items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, and give freed memory back to the system whenever the process has grown by a quarter.

    glibc cannot reuse an aligned buffer of torch's for the next of its size once small objects lie on both
    sides. A loop that keeps anything of each image would otherwise grow by a whole activation an image.
    """
    if sys.platform != "linux" or platform.libc_ver()[0] != "glibc":
        yield from items
        return
    with Path("/proc/self/statm").open("rb", buffering=0) as statm:
        settled = None
        for item in items:
            yield item
            resident = int(os.pread(statm.fileno(), 128, 0).split()[1])
            # Taken after an item, so that a loop which only reuses its buffers never pays for new pages.
            settled = settled or resident
            if resident > _MOST_GROWTH * settled:
                ctypes.CDLL(None).malloc_trim(0)
                settled = None
