"""What sbg says while it works. Results go to stdout; notes and progress go to stderr."""

import os
import time
from collections.abc import Generator, Iterable, Sized
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")

_LOG_INTERVAL_SECONDS = 30
_is_follower = os.environ.get("RANK", "0") != "0"

# Markup and emoji codes are off because class and file names are the user's text.
stdout = Console(markup=False, emoji=False, highlight=False, quiet=_is_follower)
stderr = Console(markup=False, emoji=False, highlight=False, quiet=_is_follower, stderr=True)


def say(message: str) -> None:
    """Print one line of a command's result."""
    stdout.print(message, soft_wrap=True)


def note(message: str) -> None:
    """Print one line about the work that is going on."""
    stderr.print(message, soft_wrap=True)


def progress(items: Iterable[T], description: str, total: int | None = None) -> Generator[T, None, None]:
    """Yield `items` and show the time left: a bar on a terminal, a line every half minute in a log."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    if stderr.is_terminal:
        yield from track(items, description, total=total, console=stderr, transient=True)
        return
    logged, done_by_then = time.monotonic(), 0
    for done, item in enumerate(items, start=1):
        yield item
        if done == 1:
            logged, done_by_then = time.monotonic(), 1  # The first item also pays for starting up.
        elif total and (elapsed := time.monotonic() - logged) > _LOG_INTERVAL_SECONDS:
            seconds_left = elapsed * (total - done) / (done - done_by_then)
            note(f"{description}: {done}/{total}, {seconds_left:.0f} s left")
            logged, done_by_then = time.monotonic(), done
