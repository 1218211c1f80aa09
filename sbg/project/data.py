"""A project's data set, which is loaded only if its files have changed or a stage needs its scenes.

What the checks need to know of it is kept as a summary in the user's cache folder. That file is no part of
the project: without it, a command loads the data set and writes the summary again.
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
from sbg.cache_schema.bundle import digest
from sbg.cache_schema.images import ImageDigests, decode_digests, encode_digests
from sbg.datasets import Dataset, Scene, image_digests, load_dataset
from sbg.errors import UserError
from sbg.files import replacing
from sbg.project.stamps import Stamps, stamp_of
from sbg.settings import DataSettings, Exif

Names = tuple[str, ...]

# Some file systems keep times in steps of two seconds, and a second edit within one step would not show.
_SETTLING_NANOSECONDS = 2 * 10**9
_KEPT_SECONDS = 30 * 24 * 3600


class SplitSummary(BaseModel):
    """Some images, in a form that depends neither on their order nor on their ids.

    Attributes:
        ground_truth, image_files: digests. The second is None if no image has a file here.
        origins: the files that annotate them.
        encoded_digests, paths: of each image. There are no paths if no image has a file here.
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
    """All that the checks need to know of a data set.

    Attributes:
        listed_names: the classes and the predicates in the order of the data set's files.
        classes, predicates: the same names in the project's order.
        files: those that were read.
        unplaced: how many images with a relation the split file does not name.
        remembered: what `ProjectData.remembered` has computed.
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
    """The data set of `settings`.

    Args:
        orders: the lists of names that the project's weights and cache use. If the data set has the names of
            one of them in another order, it is renumbered to that list.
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
        """With the images that have no relation. The summary is then of these very scenes."""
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
        """As `dataset`, with the copies of an image left in their split."""
        return self._in_project_order(load_dataset(self._settings, keep_unrelated=True, keep_copies=True))

    def remembered(self, key: str, compute: Callable[[Dataset], Any]) -> Any:
        """What `compute` gives for the data set, as JSON holds it. It is computed once for these files."""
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
        """Another version of sbg may read the same files otherwise, so its source is part of the name."""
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
        return summary if is_in_order and summary.stamps.still_hold(self._settings) else None

    def _write_summary(self) -> None:
        """A cache folder that cannot be written only costs time."""
        if not self._is_settled:
            return
        with suppress(OSError, UserError, ValueError):
            with replacing(self._summary_path) as scratch:
                scratch.write_text(self.summary.model_dump_json(), encoding="utf-8")
            for file in self._summary_path.parent.glob("*.json"):
                if file.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    file.unlink()


def _repeats(scene: Scene) -> list[tuple[Any, ...]]:
    """The relations that are listed several times, with the counts that an image's digest leaves out."""
    counts = Counter(map(tuple, scene.relations.tolist()))
    if len(counts) == len(scene.relations):
        return []
    objects = [
        (*box, label) for box, label in zip(scene.boxes.round(1).tolist(), scene.labels.tolist(), strict=True)
    ]
    return sorted(
        (*objects[one], *objects[other], predicate, count)
        for (one, other, predicate), count in counts.items()
        if count > 1
    )
