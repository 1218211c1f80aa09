"""The result of a format's reader, and the builder that turns a file's records into checked scenes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sbg.core.boxes import BoxFormat, to_corners
from sbg.core.conventions import BoxCheck, option
from sbg.core.errors import UserError
from sbg.core.limits import MAX_BOXES_PER_IMAGE, MAX_IMAGE_PIXELS
from sbg.datasets.box_scale import ScaleCheck
from sbg.datasets.scene import Scene, Splits
from sbg.datasets.source import Source


@dataclass(frozen=True)
class Annotations:
    """A data set as it is in its files: boxes are not clamped yet, and images may have no relation.

    Attributes:
        splits: the splits that the files define. If they define none, all images are under `train`.
        withheld: images that belong to no split unless a split file names them.
        is_public: whether the data set is a published one, whose boxes ignore any EXIF rotation.
        corrupt_ids: the ids of the images that are left out because their files are known to be corrupt.
        test_notes: sentences to show with every table of the data set's own test split.
    """

    classes: tuple[str, ...]
    predicates: tuple[str, ...]
    splits: Splits
    repairs: Counter[str] = field(default_factory=Counter)
    withheld: list[Scene] = field(default_factory=list)
    is_public: bool = False
    corrupt_ids: frozenset[str] = frozenset()
    test_notes: tuple[str, ...] = ()

    def merge_repeats(self, *splits: str) -> None:
        """Keep only the first occurrence of each relation in every image of `splits`."""
        for scenes in (self.splits.get(split, []) for split in splits):
            for position, scene in enumerate(scenes):
                firsts = np.sort(np.unique(scene.relations, axis=0, return_index=True)[1])
                self.repairs["repeated relations: merged"] += len(scene.relations) - len(firsts)
                scenes[position] = replace(scene, relations=scene.relations[firsts])


class SceneBuilder:
    """A builder for the scenes of the file `path`. It refuses a scene that breaks the rules of `Scene`.

    Args:
        box_format: the format of the file's boxes, unless the settings declare another.
        first_class: the number of the file's first real class, unless the settings declare another. None
            means that the reader has already numbered the classes from 1.
        first_predicate: the same for predicates.
        box_scale: the longer side of the image in which the file measures its boxes, unless the settings
            declare another. None means that the boxes are in pixels.
    """

    def __init__(
        self,
        source: Source,
        path: Path,
        classes: tuple[str, ...],
        predicates: tuple[str, ...],
        box_format: BoxFormat = "xyxy",
        first_class: int | None = None,
        first_predicate: int | None = None,
        box_scale: int | None = None,
    ) -> None:
        self.path, self.classes, self.predicates = path, classes, predicates
        self._box_check = BoxCheck(source.data.box_format, box_format)
        self._declared_format, self._usual_format = source.data.box_format, box_format
        self._is_scale_declared, scale = source.data.box_scale is not None, source.data.box_scale or box_scale
        is_normalized = (self._declared_format or "").startswith("normalized")
        self._scale = scale if isinstance(scale, int) and not is_normalized else None
        self._first_numbers = {
            what: usual if usual is None or declared is None else declared
            for what, usual, declared in (
                ("class", first_class, source.data.first_class),
                ("predicate", first_predicate, source.data.first_predicate),
            )
        }

    def checked(self, scenes: list[Scene], boxes_path: Path | None = None) -> list[Scene]:
        """Check that the boxes of all the scenes of the file fit their images, and return the scenes.

        Args:
            boxes_path: the file that holds the boxes, if that is not `path`.
        """
        if scenes and (problem := self._problem(scenes)):
            raise UserError(f"{boxes_path or self.path}: {problem}")
        return scenes

    def _problem(self, scenes: list[Scene]) -> str | None:
        counts = [len(scene.boxes) for scene in scenes]
        sizes = np.array([(scene.width, scene.height) for scene in scenes]).repeat(counts, axis=0)
        corners = np.concatenate([scene.boxes for scene in scenes])
        check = ScaleCheck(corners, sizes)
        self._box_check.add(corners, sizes)
        problem = self._box_check.problem()
        if self._scale and not (problem or self._is_scale_declared):
            problem = check.pixels_problem(self._scale, self._declared_format or self._usual_format)
        return problem or check.problem(self._declared_format is not None, self._is_scale_declared)

    def build(
        self,
        image_id: str,
        file_name: str,
        size: tuple[int, int],
        boxes: ArrayLike,
        labels: ArrayLike,
        relations: ArrayLike,
        image_path: Path,
        stated_formats: Sequence[BoxFormat | None] = (),
    ) -> Scene:
        """Check one image's annotations, and return them as a scene.

        Args:
            stated_formats: the format of each box, if the file can state it.
        """
        place = f"{self.path}: image {file_name!r}"
        boxes = np.array(boxes, np.float64).reshape(-1, 4) * (max(size) / self._scale if self._scale else 1)
        if self._declared_format or not any(stated_formats):
            boxes = _corners(boxes, self._declared_format or self._usual_format, size)
        else:
            for row, stated in enumerate(stated_formats):
                boxes[row] = _corners(boxes[row], stated or self._usual_format, size)
        labels = np.array(labels, np.int64).reshape(-1)
        relations = np.array(relations, np.int64).reshape(-1, 3)
        if size[0] * size[1] > MAX_IMAGE_PIXELS:
            raise UserError(
                f"{place} is over the limit of {MAX_IMAGE_PIXELS:,} pixels; shrink it, or cut it into tiles"
            )
        if len(boxes) > MAX_BOXES_PER_IMAGE:
            raise UserError(
                f"{place} has {len(boxes):,} boxes, over the limit of {MAX_BOXES_PER_IMAGE:,}; "
                "cut the image into tiles"
            )
        if len(labels) != len(boxes):
            raise UserError(
                f"{place} has {len(boxes)} boxes but {len(labels)} classes; give each box one class"
            )
        labels = self._from_one(place, "class", labels, len(self.classes) - 1)
        relations[:, 2] = self._from_one(place, "predicate", relations[:, 2], len(self.predicates) - 1)
        _check_range(place, "box", relations[:, :2], 0, len(boxes))
        return Scene(
            image_id, file_name, *size, boxes.astype(np.float32), labels, relations, image_path, self.path
        )

    def _from_one(self, place: str, what: str, ids: NDArray[np.int64], count: int) -> NDArray[np.int64]:
        first = self._first_numbers[what]
        if first is None:
            return ids
        _check_range(place, what, ids, first, count, f", or pass {option(f'first_{what}', 1 - first)}")
        return ids + (1 - first)


def _corners(boxes: NDArray, box_format: BoxFormat, size: tuple[int, int]) -> NDArray:
    corners = to_corners(boxes, box_format, size)
    if box_format == "xywh":  # A box that was drawn backwards has a negative size.
        return np.sort(corners.reshape(-1, 2, 2), axis=1).reshape(boxes.shape)
    return corners


def _check_range(
    place: str, what: str, ids: NDArray[np.int64], first: int, count: int, hint: str = ""
) -> None:
    if len(unknown := ids[(ids < first) | (ids >= first + count)]):
        plural = {"box": "boxes", "class": "classes", "predicate": "predicates"}[what]
        raise UserError(
            f"{place} refers to the unknown {what} {unknown[0]} "
            f"(there are {count} {plural}, counted from {first}); fix or remove that entry{hint}"
        )
