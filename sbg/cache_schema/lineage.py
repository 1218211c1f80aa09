"""What an output was made from. Weights, caches, splits, generators and results all carry one such record."""

from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from sbg.cache_schema.images import ImageDigests, decode_digests, encode_digests

_SPLIT, _GENERATOR = " split", " generator"


class Lineage(BaseModel):
    """Nothing in it is an absolute path or a time, so a project can be moved and a rerun gives its bytes.

    Attributes:
        settings: the value that was used for each entry that shaped the output.
        overridden: what the settings file said at the time, for the entries that an option replaced.
        inputs: the digest of each input, by its key. `sbg.project.inputs` has the kinds of input.
        images: those that it was fitted or tuned on; see `fitted_on`.
        owner: the way from the output to the settings file of its project, if that matters.
        approximate: whether it was fitted on a split that had dropped pairs.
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
        """This record with `images` among those that it was fitted on."""
        rows = np.unique(np.concatenate([self.fitted_on, *images]), axis=0)
        return self.model_copy(update={"images": encode_digests(rows)})

    def derived_from(self, *parents: "Lineage | None") -> Self:
        """This record with the settings and inputs of `parents`, so that it can be checked without them."""
        records = [record for record in (*parents, self) if record]
        return self.model_copy(
            update={
                field: {name: value for record in records for name, value in getattr(record, field).items()}
                for field in ("settings", "overridden", "inputs")
            }
        )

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
    """The key of a cache's split among the inputs of a lineage."""
    return split + _SPLIT


def generator_key(name: str) -> str:
    return name + _GENERATOR
