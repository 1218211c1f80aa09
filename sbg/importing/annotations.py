"""Importing a data set's annotations. A cache stores all of them, to compare later imports with them."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from sbg.cache_schema import Cache, Header, Part, make_record
from sbg.cache_schema.header import DATASET_KEY, Vocabulary
from sbg.cache_schema.images import GROUND_TRUTH_ARRAYS, AnnotatedImage, unpack_images
from sbg.cache_schema.part import Array
from sbg.datasets import Dataset, load_dataset
from sbg.settings import DataSettings, load_settings

_PREFIX = "data_set_"


def read_annotations(data: Path | str, **entries: Any) -> Dataset:
    """Read the data set at `data`, or the data set that the settings file `data` names.

    `entries` are entries of the section `[data]` of a settings file. No split is drawn at random, because the
    model was trained on all the data set's training images.
    """
    path = Path(data)
    settings = load_settings(path).require_data() if path.suffix == ".toml" else DataSettings(path=path)
    dataset = load_dataset(DataSettings(**settings.model_dump() | entries), draw=False)
    return replace(dataset, name=settings.name)


@dataclass(frozen=True)
class ImportedAnnotations:
    """All splits of a data set, and the options that they were imported with.

    Classes and predicates have the data set's numbers here, which may differ from the model's.

    Attributes:
        splits: for each of `images`, the name of its split in the data set.
        model_names: the model's names, as far as dictionaries and imported files have stated them.
    """

    names: Vocabulary
    images: list[AnnotatedImage]
    splits: list[str]
    model_names: Vocabulary | None
    drop_shared: bool
    allow_overlap: bool
    dataset_name: str | None = None

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, model_names: Vocabulary | None, drop_shared: bool, allow_overlap: bool
    ) -> Self:
        places = [(split, scene) for split, scenes in dataset.related().splits.items() for scene in scenes]
        return cls(
            Vocabulary(dataset.classes, dataset.predicates),
            [scene.annotated_image(with_pixels=False) for _, scene in places],
            ["train" if split in dataset.seeded_splits else split for split, _ in places],
            model_names,
            drop_shared,
            allow_overlap,
            dataset.name,
        )

    @classmethod
    def from_cache(cls, cache: Cache) -> Self | None:
        """Read the annotations that `cache` stores, or return None if it stores none.

        A cache stores them if its split train came from annotations, in format version 4 or later.
        """
        if not cache.has_annotations_as_train() or (text := cache.table(f"{_PREFIX}names")) is None:
            return None
        names, lineage = json.loads(text.tobytes()), cache.manifest("train").lineage
        assert lineage is not None
        arrays: dict[str, Any] = {name: cache.table(_PREFIX + name) for name in GROUND_TRUTH_ARRAYS}
        stated = lineage.settings["model_names"]
        return cls(
            Vocabulary(tuple(names["classes"]), tuple(names["predicates"])),
            unpack_images(arrays, names["image_ids"], names["file_names"]),
            names["splits"],
            stated and Vocabulary(*map(tuple, stated)),
            lineage.settings["drop_shared"],
            lineage.settings["allow_overlap"],
            lineage.settings.get(DATASET_KEY),
        )

    def settings(self) -> dict[str, Any]:
        """Return the settings for train's lineage. A change to them makes no generator out of date."""
        names = self.model_names and list(map(list, self.model_names))
        entries = {"model_names": names, "drop_shared": self.drop_shared, "allow_overlap": self.allow_overlap}
        return entries | ({DATASET_KEY: self.dataset_name} if self.dataset_name else {})

    def tables(self) -> dict[str, Array]:
        """Return the images as arrays. All text is in one further array, as the bytes of a JSON object."""
        images = self.images
        names = self.names._asdict() | {
            "splits": self.splits,
            "image_ids": [image.image_id for image in images],
            "file_names": [image.file_name for image in images],
        }
        arrays: dict[str, Array] = {
            "names": np.frombuffer(json.dumps(names).encode(), np.uint8),
            "image_sizes": np.array([image.size for image in images], np.int32),
            "gt_boxes": np.concatenate([image.boxes for image in images], dtype=np.float32),
            "gt_labels": np.concatenate([image.labels for image in images], dtype=np.int32),
            "gt_relations": np.concatenate([image.relations for image in images], dtype=np.int32),
            "gt_box_offsets": np.cumsum([0, *(len(image.boxes) for image in images)], dtype=np.int64),
            "gt_relation_offsets": np.cumsum(
                [0, *(len(image.relations) for image in images)], dtype=np.int64
            ),
        }
        return {_PREFIX + name: array for name, array in arrays.items()}


def record_without_logits(header: Header, image: AnnotatedImage) -> Part:
    """Return a record of the image's annotated pairs, as `sbg extract --pairs annotated` would keep them.

    Boxes without area are left out of the objects and the pairs.
    """
    visible = np.flatnonzero((image.boxes[:, 2:] > image.boxes[:, :2]).all(axis=1))
    objects = np.full(len(image.boxes), -1)
    objects[visible] = np.arange(len(visible))
    pairs = np.unique(objects[image.relations[:, :2]], axis=0)
    return make_record(
        header.model_copy(update={"task": "predcls"}),
        **image.record_fields(),
        boxes=image.boxes[visible],
        labels=image.labels[visible],
        object_sources=visible,
        pairs=pairs[(pairs >= 0).all(axis=1) & (pairs[:, 0] != pairs[:, 1])],
        logits=None,
    )
