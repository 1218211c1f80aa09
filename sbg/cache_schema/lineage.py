"""The record of what an output was made from. Weights, caches, splits, generators and results have one."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from sbg.cache_schema.images import ImageDigests, decode_digests, encode_digests

_SPLIT, _GENERATOR, _FILE = " split", " generator", " file"


class Lineage(BaseModel):
    """The settings and inputs that an output was made from.

    A lineage holds no absolute path and no time. So a project can be moved, and a second run writes the same
    bytes.

    Attributes:
        settings: the value that was used for each setting that affects the output.
        overridden: for each setting that an option replaced, the value that the settings file had then.
        inputs: the digest of each input, by its key. `sbg.project.inputs` defines the kinds of input.
        images: the encoded digests of the images that the output was fitted or tuned on. `fitted_on` decodes
            them.
        owner: the relative path from the output to the settings file of its project, where that is needed.
        approximate: whether the output was fitted on a split that had dropped pairs.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    settings: dict[str, Any] = {}
    overridden: dict[str, Any] = {}
    inputs: dict[str, str] = {}
    images: str = ""
    owner: str | None = None
    approximate: bool = False

    @property
    def fitted_on(self) -> ImageDigests:
        return decode_digests(self.images)

    def with_images(self, *images: ImageDigests) -> Self:
        """Return a copy with `images` added to the images that the output was fitted on."""
        rows = np.unique(np.concatenate([self.fitted_on, *images]), axis=0)
        return self.model_copy(update={"images": encode_digests(rows)})

    def derived_from(self, *parents: "Lineage | None") -> Self:
        """Return a copy that includes the settings and inputs of `parents`.

        The output can then be checked even if its parents are missing.
        """
        records = [record for record in (*parents, self) if record]
        return self.model_copy(
            update={
                field: {name: value for record in records for name, value in getattr(record, field).items()}
                for field in ("settings", "overridden", "inputs")
            }
        )

    def changed_input(self, keys: Iterable[str], present: Callable[[str], str | None]) -> str | None:
        """Return the first of `keys` whose input has changed since the output was made, or None.

        Every check for an output that is out of date compares its inputs here.

        Args:
            keys: the inputs to compare. Those that the output was not made from are skipped.
            present: a function that returns an input's present digest, or None if it cannot be compared.
        """
        recorded = (key for key in keys if key in self.inputs)
        return next((key for key in recorded if present(key) not in (None, self.inputs[key])), None)

    @property
    def files(self) -> dict[str, str]:
        """The digest of each of the user's files that the output was made from, by its relative path."""
        return self._inputs_of(_FILE)

    @property
    def splits(self) -> dict[str, str]:
        """The digest of each split of the cache that the output was made from."""
        return self._inputs_of(_SPLIT)

    @property
    def generators(self) -> dict[str, str]:
        """The digest of each generator of the cache that the output was made from."""
        return self._inputs_of(_GENERATOR)

    def _inputs_of(self, suffix: str) -> dict[str, str]:
        return {
            key.removesuffix(suffix): digest for key, digest in self.inputs.items() if key.endswith(suffix)
        }


def split_key(split: str) -> str:
    """Return the key of a cache's split among the inputs of a lineage."""
    return split + _SPLIT


def generator_key(name: str) -> str:
    return name + _GENERATOR


def file_key(name: str) -> str:
    return name + _FILE


def relative_path(path: Path | str, folder: Path) -> str:
    """Return the path from `folder` to `path`, which stays valid when a whole project is moved.

    An `s3://` address is returned as it is.
    """
    if "://" in str(path):
        return str(path)
    try:
        return Path(os.path.relpath(Path(path).resolve(), folder.resolve())).as_posix()
    except ValueError:  # Windows has no relative path from one drive to another.
        return Path(path).resolve().as_posix()
