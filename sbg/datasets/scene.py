"""`Scene` and `Dataset`, the in-memory form that every annotation format is read into."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sbg.cache_schema.images import AnnotatedImage, ImageDigests, digests_of
from sbg.settings import Exif, Size

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Scene:
    """One annotated image.

    Attributes:
        image_id: the image's id, which is unique within the data set.
        file_name: the name of the image's file, possibly with folders. It is unique within the data set.
        width: the image's width in pixels.
        height: the image's height in pixels.
        boxes: (N, 4) x1, y1, x2, y2 in the image's pixels, clamped to the image. A box without area stays in
            the ground truth, but no model sees it.
        labels: (N,) the class of each box, counted from 1.
        relations: (R, 3) subject, object and predicate. Subject and object are indices into `boxes`, and
            predicates count from 1. A relation may repeat. A relation may also join a box to itself; it is
            then part of the ground truth, but never a candidate pair.
        image_path: where the image file is expected, or None for a data set without image files.
        origin: the annotation file that the scene was read from.
        exif: "raw" if the boxes refer to the image's stored pixels, and "upright" if they refer to the image
            after its EXIF rotation. If it is None, the annotated size decides.
        file_digest: a digest of the bytes of the image file, or 0 if there is no file.
        pixel_digest: a digest that is equal for scenes that show the same picture, even if it was saved
            again or resized. It is 0 if the image file was never seen.
    """

    image_id: str
    file_name: str
    width: int
    height: int
    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]
    relations: NDArray[np.int64]
    image_path: Path | None = None
    origin: Path | None = None
    exif: Exif | None = None
    file_digest: int = 0
    pixel_digest: int = 0

    @property
    def annotation_digest(self) -> int:
        """A digest of the size, boxes, labels and relations, whatever their order. It is 0 without boxes."""
        return self._clamped.digest

    def annotated_image(self, with_pixels: bool = True) -> AnnotatedImage:
        """Return the scene's ground truth in the form that a cache holds.

        Args:
            with_pixels: whether to include `pixel_digest`. Without it, only annotations can be compared.

        Returns:
            The size, clamped boxes, labels and relations of the image, with its id and file name.
        """
        image = replace(self._clamped, pixel_digest=self.pixel_digest if with_pixels else 0)
        image.digest = self.annotation_digest
        return image

    @cached_property
    def _clamped(self) -> AnnotatedImage:
        size = self.width, self.height
        boxes = np.minimum(np.maximum(self.boxes, 0), np.array(size * 2, np.float32) - 1)
        return AnnotatedImage(size, boxes, self.labels, self.relations, self.image_id, self.file_name)

    @property
    def visible_rows(self) -> NDArray[np.int64]:
        """The indices of the boxes that have an area. A model sees only these boxes."""
        return np.flatnonzero((self.boxes[:, 2:] > self.boxes[:, :2]).all(axis=1))


Splits = dict[str, list[Scene]]


@dataclass(frozen=True)
class Dataset:
    """A data set's names and scenes.

    Attributes:
        classes: the class names, with the background at index 0.
        predicates: the predicate names, with the background at index 0.
        splits: the scenes of `train`, `val` and `test`.
        repairs: how often each kind of flaw was found. Each key names the flaw and how it was treated.
        seeded_splits: the splits that the data set lacked, and that were drawn from its training images.
        files: the annotation, dictionary and split files that were read.
        unplaced: how many images with a relation the split file does not name.
        measured_sizes: the true sizes of the images that are listed with a wrong size, by file name. It is
            None if the images were not measured.
        image_record: the digests of the image files, as the text that `sbg init` saves. It is None if there
            are no image files.
        image_folders: the folders that were searched for image files.
        image_suffixes: the suffixes of the images' file names.
        name: what tables call the data set, if it was read for an import.
        test_notes: sentences to show with every table of the test split.
    """

    classes: tuple[str, ...]
    predicates: tuple[str, ...]
    splits: Splits
    repairs: Counter[str] = field(default_factory=Counter)
    seeded_splits: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    unplaced: int = 0
    measured_sizes: dict[str, Size] | None = None
    image_record: str | None = None
    image_folders: frozenset[Path] = frozenset()
    image_suffixes: frozenset[str] = frozenset()
    name: str | None = None
    test_notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(scenes):,} {split}" for split, scenes in self.splits.items())
        names = f"{len(self.classes) - 1:,} classes, {len(self.predicates) - 1:,} predicates"
        return f"<Dataset: {names}; {sizes} images>"

    def related(self) -> Self:
        """Return the data set without the images that have no relation."""
        splits = {
            split: [scene for scene in scenes if len(scene.relations)]
            for split, scenes in self.splits.items()
        }
        return replace(self, splits=splits)

    def renumbered(self, classes: tuple[str, ...], predicates: tuple[str, ...]) -> Self:
        """Return the data set with its labels renumbered to the order of `classes` and `predicates`."""
        if (classes, predicates) == (self.classes, self.predicates):
            return self
        class_numbers, predicate_numbers = (
            _new_numbers(self.classes, classes),
            _new_numbers(self.predicates, predicates),
        )

        def renumber(scene: Scene) -> Scene:
            relations = np.column_stack([scene.relations[:, :2], predicate_numbers[scene.relations[:, 2]]])
            return replace(scene, labels=class_numbers[scene.labels], relations=relations)

        splits = {split: list(map(renumber, scenes)) for split, scenes in self.splits.items()}
        return replace(self, classes=classes, predicates=predicates, splits=splits)


def _new_numbers(names: tuple[str, ...], order: tuple[str, ...]) -> NDArray[np.int64]:
    numbers = {name: number for number, name in enumerate(order)}
    return np.arange(len(names)) if names == order else np.array([numbers[name] for name in names])


def image_digests(scenes: Iterable[Scene]) -> ImageDigests:
    """Return the (scenes, 2) digests of each scene's annotation and pixels."""
    return digests_of(scene.annotated_image() for scene in scenes)


def fingerprint(scenes: Iterable[Scene]) -> str:
    """Return a digest of the scenes' order, ids, sizes and annotations. It does not depend on paths."""
    digest = hashlib.sha256()
    for scene in scenes:
        counts = (scene.width, scene.height, len(scene.boxes), len(scene.relations))
        digest.update(ascii((scene.image_id, *map(int, counts))).encode())
        digest.update(scene.boxes.astype("<f4").tobytes())
        digest.update(scene.labels.astype("<i8").tobytes())
        digest.update(scene.relations.astype("<i8").tobytes())
    return digest.hexdigest()[:32]
