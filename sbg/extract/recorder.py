"""Running the frozen model on annotated scenes, and turning its outputs into records for the cache."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbg.cache_schema import CacheError, Coverage, Header, Part, Projection, make_record
from sbg.cache_schema.part import Array
from sbg.cache_schema.prefetch import prefetch
from sbg.cache_schema.record import convert_array, image_seed
from sbg.datasets import Scene, read_image
from sbg.models.detectors.base import Detector, PreprocessedImage, Size
from sbg.models.model import Objects, SceneGraphModel, best_pairs
from sbg.models.sampling import relations_among, sample_detected_pairs, sample_pairs
from sbg.settings import ExtractSettings

_COMPARED_PAIRS = 256
_BATCHES_AHEAD = 3

ImageObjects = tuple[int, PreprocessedImage, list[Tensor], Objects]
"""A scene's index, its preprocessed image, its feature maps and its objects."""


class Recorder:
    """A runner that applies `model` as `header` describes, and projects the features on the model's device.

    Attributes:
        overflows: the number of batches that were run again in float32, because their outputs in mixed
            precision were not finite.
    """

    def __init__(
        self, model: SceneGraphModel, header: Header, options: ExtractSettings, projection: Projection | None
    ) -> None:
        self._model, self._header, self._options = model, header, options
        self.overflows = 0
        self._projection = None
        if projection is not None:
            self._projection = [
                torch.from_numpy(array).to(model.device) for array in (projection.mean, projection.matrix)
            ]

    def records(self, scenes: Sequence[Scene], coverage: Coverage) -> Iterator[tuple[int, Part]]:
        """Yield each scene's index in `scenes` and its record, in the order of the batches."""
        is_mixed = self._header.precision == "mixed"

        def record(images: dict[int, PreprocessedImage], is_mixed: bool) -> list[tuple[int, Part]]:
            return [
                (row, self._record(scenes[row], image, maps, objects, coverage, is_mixed))
                for row, image, maps, objects in self._find(scenes, images, is_mixed)
            ]

        for images in self._batches(scenes):
            try:
                records = record(images, is_mixed)
            except CacheError:
                if not is_mixed:
                    raise
                records = record(images, is_mixed=False)
                self.overflows += 1
            yield from records

    def objects(self, scenes: Sequence[Scene]) -> Iterator[ImageObjects]:
        """Yield the objects of each scene, found in float32 and in the order of `records`. Score no pairs."""
        for images in self._batches(scenes):
            yield from self._find(scenes, images, is_mixed=False)

    def logits_on_true_boxes(self, scenes: Sequence[Scene], is_mixed: bool) -> Tensor:
        """Return the logits of some pairs of annotated boxes, which are the same pairs in both precisions."""
        model, logits = self._model, []
        for images in self._batches(scenes):
            for *_, objects in self._find(scenes, images, is_mixed, with_true_boxes=True):
                with self._precision(is_mixed):
                    pairs = model.candidate_pairs(objects)[:_COMPARED_PAIRS]
                    logits.append(model.score_pairs(objects, pairs)[0].float().cpu())
        return torch.cat(logits)

    def _batches(self, scenes: Sequence[Scene]) -> Iterator[dict[int, PreprocessedImage]]:
        """Yield the images of each batch, by scene index. A CPU gains nothing from batches of several."""
        batch_size = self._options.batch_size if self._model.device.type == "cuda" else 1
        batches = batch_rows(scenes, self._model.detector, batch_size)
        loaded = self._preprocess((scenes[row] for rows in batches for row in rows), batch_size)
        for rows in batches:
            yield dict(zip(rows, islice(loaded, len(rows)), strict=True))

    def _find(
        self,
        scenes: Sequence[Scene],
        images: dict[int, PreprocessedImage],
        is_mixed: bool,
        with_true_boxes: bool = False,
    ) -> Iterator[ImageObjects]:
        model = self._model
        with self._precision(is_mixed):
            batch_maps = model.feature_maps(list(images.values()))
        for (row, image), levels in zip(images.items(), batch_maps, strict=True):
            # Boxes are always decoded and suppressed in float32, where rounding flips fewer decisions.
            maps = [level.float() for level in levels]
            # A NaN fails every threshold, so without this check the image would seem to have no objects.
            if maps and not torch.stack([level.sum() for level in maps]).isfinite().all():
                raise CacheError(
                    f"image {scenes[row].image_id}: the feature maps hold a NaN or an infinity; "
                    "check the detector"
                )
            yield (
                row,
                image,
                maps,
                model.find_objects(image, maps, *self._given(scenes[row], with_true_boxes)),
            )

    def _preprocess(self, scenes: Iterable[Scene], batch_size: int) -> Iterator[PreprocessedImage]:
        detector = self._model.detector
        if not detector.strides:
            return (detector.prepare(None, (scene.width, scene.height)) for scene in scenes)
        return prefetch(
            lambda scene: detector.prepare(read_image(scene), (scene.width, scene.height)),
            scenes,
            ahead=_BATCHES_AHEAD * batch_size,
            threads=min(8, torch.get_num_threads()),
        )

    def _given(self, scene: Scene, with_true_boxes: bool) -> list[Tensor]:
        """Return what the model is given: boxes and labels (PredCls), boxes (SGCls) or nothing (SGDet).

        With a hub detector, the model is given the boxes, labels and scores that this detector finds.
        """
        model = self._model
        if model.hub_detector and not with_true_boxes:
            found = model.hub_detector.detect(read_image(scene))
            return [tensor.to(model.device) for tensor in (found.boxes, found.labels, found.scores)]
        task = "sgcls" if with_true_boxes and model.task == "sgdet" else model.task
        known = {"predcls": (scene.boxes, scene.labels), "sgcls": (scene.boxes,), "sgdet": ()}[task]
        return [torch.from_numpy(array[scene.visible_rows]).to(model.device) for array in known]

    def _record(
        self,
        scene: Scene,
        image: PreprocessedImage,
        maps: list[Tensor],
        objects: Objects,
        coverage: Coverage,
        is_mixed: bool,
    ) -> Part:
        model, source = self._model, self._header.feature_source
        pairs, chosen = choose_pairs(model, scene, objects, coverage)
        arrays: dict[str, Any] = dict(chosen)
        try:
            with self._precision(is_mixed):
                logits, features = model.score_pairs(objects, pairs, source, self._as_stored)
        except CacheError as error:
            raise CacheError(f"image {scene.image_id}: {error}") from None
        if coverage == "best" and (count := self._options.keep_best):
            kept, arrays["dropped_bounds"] = best_pairs(logits, pairs, objects.scores, count)
            pairs, logits, features = pairs[kept], logits[kept], features[kept.cpu()]
        if self._header.feature_width:
            arrays["union_features"] = features.numpy()
            if self._options.image_features:
                arrays["image_features"] = self._project(model.image_feature(image, maps, source))
        return make_record(
            self._header,
            **scene.annotated_image().record_fields(),
            boxes=objects.boxes,
            labels=objects.labels,
            scores=objects.scores,
            object_sources=None if model.scored_task == "sgdet" else scene.visible_rows,
            context_labels=objects.context_labels,
            pairs=pairs,
            logits=logits,
            copy=False,
            **arrays,
        )

    def _as_stored(self, features: Tensor) -> Tensor:
        """Project one chunk of features, and return it as float16 on the CPU."""
        if not self._header.feature_width:
            return torch.empty(len(features), 0)
        with torch.autocast(self._model.device.type, enabled=False):
            return torch.from_numpy(convert_array("union_features", self._project(features), self._header))

    def _project(self, features: Tensor) -> Tensor:
        if self._projection is None:
            return features
        mean, matrix = self._projection
        return (features - mean) @ matrix

    def _precision(self, is_mixed: bool) -> AbstractContextManager[Any]:
        return torch.autocast(self._model.device.type, torch.float16, enabled=is_mixed)


def batch_rows(scenes: Sequence[Scene], detector: Detector, batch_size: int) -> list[list[int]]:
    """Group the indices of `scenes` into batches.

    Padding changes the features, so all images of a batch must have the same padded size.
    """
    by_size: dict[Size, list[int]] = defaultdict(list)
    for row, scene in enumerate(scenes):
        by_size[detector.padded_size((scene.width, scene.height))].append(row)
    return [
        rows[start : start + batch_size]
        for rows in by_size.values()
        for start in range(0, len(rows), batch_size)
    ]


def choose_pairs(
    model: SceneGraphModel, scene: Scene, objects: Objects, coverage: Coverage
) -> tuple[Tensor, dict[str, Array]]:
    """Return the (n, 2) pairs to score, and their `pair_labels` and `pair_weights` if they were sampled."""
    if coverage in ("all", "best"):
        return model.candidate_pairs(objects), {}
    rng = np.random.default_rng(image_seed(scene.image_id))
    if model.scored_task == "sgdet":
        boxes = objects.boxes.cpu().numpy()
        pairs, labels, weights = sample_detected_pairs(boxes, scene.boxes, scene.labels, scene.relations, rng)
    else:
        relations = relations_among(scene.relations, scene.visible_rows, len(scene.boxes))
        if coverage == "annotated":
            pairs = np.unique(relations[:, :2], axis=0)
            return torch.from_numpy(pairs[pairs[:, 0] != pairs[:, 1]]), {}
        pairs, labels, weights = sample_pairs(len(objects), relations, rng)
    return torch.from_numpy(pairs), {"pair_labels": labels, "pair_weights": weights}
