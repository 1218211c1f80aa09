"""A store for a costly frozen network's outputs, so that it runs once for each image across all stages."""

import shutil
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sbg.core.errors import UserError
from sbg.core.files import replacing
from sbg.core.weight_files import digest

_MAX_BYTES = 4 * 1024**3


class OutputStore:
    """A folder with the outputs of `network` for each image, which stages, processes and projects may share.

    A file is named by a digest of the weights and the pixels, so it cannot be out of date.

    Args:
        description: JSON data of everything else that the outputs depend on.
    """

    def __init__(self, folder: Path, network: nn.Module, description: object) -> None:
        self._folder, self._network, self._description = folder, network, description

    def fetch(self, pixels: Tensor, compute: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
        """Return `compute(pixels)`, and read it from the folder if an intact file is there.

        On a GPU the folder is not used, because computing is faster there.
        """
        if pixels.device.type != "cpu":
            return list(compute(pixels))
        path = self._folder / f"{digest([self._network_digest, pixels.shape], {'': pixels})}.npz"
        # Reading the archive checks its CRC, so a damaged file is computed again.
        with (
            suppress(OSError, EOFError, ValueError, zipfile.BadZipFile),
            path.open("rb") as file,
            np.load(file) as arrays,
        ):
            return [torch.from_numpy(array) for array in arrays.values()]
        outputs = list(compute(pixels))
        # A folder that is full or cannot be written costs only time.
        with suppress(OSError, UserError):
            self._bytes_left -= sum(output.nbytes for output in outputs)
            if self._bytes_left >= 0:
                with replacing(path, lambda _: True) as scratch:  # Only a damaged file has this name.
                    np.savez(scratch, *(output.numpy() for output in outputs))
        return outputs

    @cached_property
    def _network_digest(self) -> str:
        return digest(self._description, self._network.state_dict())

    @cached_property
    def _bytes_left(self) -> int:
        """The bytes that may still be written. Most of the disk is left to the weights and the cache."""
        self._folder.mkdir(exist_ok=True)
        used = sum(file.stat().st_size for file in self._folder.glob("[!.]*.npz"))
        return min(_MAX_BYTES, (used + shutil.disk_usage(self._folder).free) // 4) - used
