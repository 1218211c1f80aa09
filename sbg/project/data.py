"""A project's data set, which is loaded only if its files have changed or a stage needs its scenes.

What the checks need to know about the data set is kept as a summary in the user's cache folder. The summary
is not part of the project. If it is missing, a command loads the data set and writes the summary again.
"""

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from platformdirs import user_cache_path
from pydantic import BaseModel, ValidationError

import sbg
from sbg.cache_schema.header import Names
from sbg.cache_schema.images import ImageDigests, decode_digests, encode_digests
from sbg.core.digests import digest
from sbg.core.errors import UserError
from sbg.core.files import replacing
from sbg.datasets import Dataset, Scene, image_digests, load_dataset
from sbg.project.stamps import Stamps, stamp_of
from sbg.settings import DataSettings, Exif

# Some file systems keep times in steps of two seconds, so another edit within the same step would not show.
# No summary is written for files that changed so recently.
_SETTLING_NANOSECONDS = 2 * 10**9
_KEPT_SECONDS = 30 * 24 * 3600


class SplitSummary(BaseModel):
    """A summary of a split's images. Its two digests depend neither on their order nor on their ids.

    Attributes:
        ground_truth: The digest of the annotations.
        image_files: The digest of the image files, or None if no image has a file.
        origins: The annotation files that the images come from.
        encoded_digests: The digests of each image, as text.
        paths: The path of each image. The list is empty if no image has a file.
    """

    ground_truth: str
    image_files: str | None
    origins: list[str]
    encoded_digests: str
    paths: list[str]

    @classmethod
    def of(cls, scenes: Sequence[Scene]) -> Self:
        has_files = any(scene.file_digest for scene in scenes)
        files = sorted((scene.annotation_digest, scene.file_digest or scene.pixel_digest) for scene in scenes)
        return cls(
            ground_truth=digest(sorted((scene.annotation_digest, _repeats(scene)) for scene in scenes)),
            image_files=digest(files) if has_files else None,
            origins=list(dict.fromkeys(str(scene.origin) for scene in scenes)),
            encoded_digests=encode_digests(image_digests(scenes)),
            paths=[str(scene.image_path) for scene in scenes] if has_files else [],
        )

    @property
    def digests(self) -> ImageDigests:
        return decode_digests(self.encoded_digests)


class DataSummary(BaseModel):
    """All that the checks need to know about a data set.

    Attributes:
        listed_names: The classes and the predicates, in the order of the data set's files.
        classes: The same classes in the project's order.
        predicates: The same predicates in the project's order.
        files: The files that were read.
        unplaced: The number of images that have a relation but are not named in the split file.
        remembered: The values that `ProjectData.remembered` has computed, by key.
    """

    stamps: Stamps
    listed_names: tuple[Names, Names]
    classes: Names
    predicates: Names
    splits: dict[str, SplitSummary]
    files: list[str]
    unplaced: int
    exif: Exif | None
    remembered: dict[str, Any] = {}


class ProjectData:
    """The data set that `settings` describe.

    Args:
        orders: The lists of class names and of predicate names that the project's weights and cache use. If
            the data set has the names of such a list in another order, it is renumbered to match that list.
    """

    def __init__(self, settings: DataSettings, orders: Sequence[Names]) -> None:
        self._settings, self._orders = settings, orders
        self._summary: DataSummary | None = None
        self._is_settled = True

    @property
    def summary(self) -> DataSummary:
        self._summary = self._summary or self._read_summary()
        if self._summary is None:
            _ = self.dataset
        assert self._summary is not None
        return self._summary

    @cached_property
    def dataset(self) -> Dataset:
        """The data set, including the images without relations. Loading it also updates `summary`."""
        started = time.time_ns()
        listed = load_dataset(self._settings, keep_unrelated=True)
        stamps, dataset = Stamps.take(self._settings, listed), self._in_project_order(listed)
        self._is_settled = stamps.newest < started - _SETTLING_NANOSECONDS
        self._summary = self._summary or self._read_summary()
        if (
            self._summary is None
            or self._summary.stamps.read != stamps.read
            or self._summary.stamps.image_folders != stamps.image_folders
        ):
            self._summary = DataSummary(
                stamps=stamps,
                listed_names=(listed.classes, listed.predicates),
                classes=dataset.classes,
                predicates=dataset.predicates,
                splits={split: SplitSummary.of(scenes) for split, scenes in dataset.related().splits.items()},
                files=list(map(str, dataset.files)),
                unplaced=dataset.unplaced,
                exif=dataset.splits["test"][0].exif,
            )
            self._write_summary()
        return dataset

    @cached_property
    def with_copies(self) -> Dataset:
        """The same as `dataset`, but duplicate images stay in their splits."""
        return self._in_project_order(load_dataset(self._settings, keep_unrelated=True, keep_copies=True))

    def remembered(self, key: str, compute: Callable[[Dataset], Any]) -> Any:
        """Return `compute(dataset)`, which is computed only once while the data set's files are unchanged.

        The value is stored in the summary under `key`, so JSON must be able to hold it.
        """
        if key not in self.summary.remembered:
            value = compute(self.dataset)
            self.summary.remembered[key] = value
            self._write_summary()
        return self.summary.remembered[key]

    def _order_of(self, names: Names) -> Names:
        is_distinct = len(set(names)) == len(names)
        return next(
            (order for order in self._orders if is_distinct and sorted(order) == sorted(names)), names
        )

    def _in_project_order(self, dataset: Dataset) -> Dataset:
        return dataset.renumbered(self._order_of(dataset.classes), self._order_of(dataset.predicates))

    @cached_property
    def _summary_path(self) -> Path:
        """The file of the summary.

        Another version of sbg may read the same files differently, so the name depends on sbg's source too.
        """
        package = Path(sbg.__file__).parent
        source = [stamp_of(file)[1:3] for file in sorted(package.rglob("*.py"))]
        place = [str(self._settings.path.absolute()), self._settings.model_dump(mode="json")]
        return (
            Path(os.environ.get("SBG_CACHE_HOME") or user_cache_path("sbg"))
            / "data-sets"
            / f"{digest([place, source])}.json"
        )

    def _read_summary(self) -> DataSummary | None:
        try:
            summary = DataSummary.model_validate_json(self._summary_path.read_bytes())
        except (OSError, ValidationError):
            return None
        is_in_order = tuple(map(self._order_of, summary.listed_names)) == (
            summary.classes,
            summary.predicates,
        )
        return summary if is_in_order and summary.stamps.are_up_to_date(self._settings) else None

    def _write_summary(self) -> None:
        """Write the summary. A failure is ignored, because it only makes the next command slower."""
        if not self._is_settled:
            return
        with suppress(OSError, UserError, ValueError):
            # The folder is sbg's own, and a summary can always be computed again.
            with replacing(self._summary_path, lambda _: True) as scratch:
                scratch.write_text(self.summary.model_dump_json(), encoding="utf-8")
            for file in self._summary_path.parent.glob("*.json"):
                if file.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    file.unlink()


def _repeats(scene: Scene) -> list[tuple[Any, ...]]:
    """Return the relations that are listed several times, with their counts.

    An image's digest leaves these counts out.
    """
    counts = Counter(map(tuple, scene.relations.tolist()))
    if len(counts) == len(scene.relations):
        return []
    objects = [
        (*box, label) for box, label in zip(scene.boxes.round(1).tolist(), scene.labels.tolist(), strict=True)
    ]
    return sorted(
        (*objects[subject_index], *objects[object_index], predicate, count)
        for (subject_index, object_index, predicate), count in counts.items()
        if count > 1
    )
