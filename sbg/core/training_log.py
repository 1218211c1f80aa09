"""Logging losses and validation metrics to TensorBoard, for every kind of training."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import SupportsFloat

from sbg.core.errors import UserError, pip_install

_logger: ContextVar[Callable[[str, int, Mapping[str, SupportsFloat]], None] | None] = ContextVar(
    "logger", default=None
)


@contextmanager
def tensorboard(folder: Path | str) -> Iterator[None]:
    """Log all training inside a `with` block to TensorBoard.

    Args:
        folder: The folder for the logs. It is created if necessary, and each run gets a subfolder.

    Returns:
        A context manager. Logging ends when its block ends.

    Raises:
        UserError: If TensorBoard is not installed.
    """
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise UserError(f"TensorBoard is not installed; run {pip_install('tensorboard')}") from None
    Path(folder).mkdir(parents=True, exist_ok=True)
    writers: dict[str, SummaryWriter] = {}

    def log(run: str, step: int, values: Mapping[str, SupportsFloat]) -> None:
        if run not in writers:
            # `purge_step` hides what an earlier run of this name logged from that step on.
            writers[run] = stack.enter_context(SummaryWriter(Path(folder, run), purge_step=step))
        for name, value in values.items():
            writers[run].add_scalar(name, float(value), step)

    with ExitStack() as stack:
        stack.callback(_logger.reset, _logger.set(log))
        yield


def log_scalars(run: str, step: int, values: Mapping[str, SupportsFloat]) -> None:
    """Log `values` at `step` of the run called `run`.

    Nothing is logged outside a `tensorboard` block. Under torchrun, only the first process logs.
    """
    if (log := _logger.get()) and os.environ.get("RANK", "0") == "0":
        log(run, step, values)
