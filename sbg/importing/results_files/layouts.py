"""The fields of a results file, in the layouts of Scene-Graph-Benchmark, SGG-Benchmark and detectron2."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError

from sbg.cache_schema.header import ScoreKind, Task
from sbg.cache_schema.images import AnnotatedImage
from sbg.cache_schema.part import Array
from sbg.core.boxes import BoxFormat, to_corners
from sbg.core.conventions import option
from sbg.core.errors import CacheError
from sbg.core.torch_file import StandIn, load_torch_file
from sbg.importing.validation import Conventions

T = TypeVar("T")
Fields = Mapping[str, Any]

_DETECTRON2_CONVENTIONS: dict[str, Any] = {"first_class": 0, "first_predicate": 0, "background": "last"}


@dataclass
class Prediction:
    """One image's prediction after the model's post-processing. The arrays of pairs stay in the file.

    Attributes:
        size: the width and height of the image that the boxes refer to, as the file states them.
        boxes, labels, scores: the objects' (N, 4) corners, (N,) classes counted from 1, and (N,) scores.
        stored_pairs, stored_scores: the (n, 2) pairs and their (n, columns) scores, with the best pair first.
        stored_relatedness: (n,) PySGG's `relness`, which PySGG may have used to rank the pairs.
        cache_rows: (n,) each pair's position in the cache that sbg exported it from, or None if sbg did not
            write the file.
    """

    size: tuple[int, int]
    boxes: Array
    labels: Array
    scores: Array
    stored_pairs: Any
    stored_scores: Any
    stored_relatedness: Any
    pair_count: int
    image_id: str
    file_name: str
    cache_rows: Any = None

    def read_pairs(self) -> Array:
        pairs = np.asarray(self.stored_pairs).astype(np.int64).reshape(-1, 2)
        if pairs.size and not 0 <= pairs.min() <= pairs.max() < len(self.boxes):
            wrong = pairs.min() if pairs.min() < 0 else pairs.max()
            raise CacheError(
                f"a prediction has {len(self.boxes)} boxes, but a pair refers to box {wrong}; "
                "the indices in rel_pair_idxs must count from 0 within each image"
            )
        return pairs

    def read_relatedness(self) -> Array:
        """Return the (n,) relatedness of the pairs, or ones if the file has none."""
        values = np.asarray(self.stored_relatedness, np.float32).ravel()
        return values if len(values) == self.pair_count else np.ones(self.pair_count, np.float32)


class ExportMetadata(BaseModel):
    """The metadata that `sbg export` stores in a results file. The names have the background first."""

    task: Task
    classes: tuple[str, ...]
    predicates: tuple[str, ...]
    score_kind: ScoreKind
    coverage: Literal["all", "annotated", "sampled"]
    seen_triplets: list[tuple[int, int, int]] | None


@dataclass
class ResultsFile:
    """The images of a results file, in the file's order.

    Attributes:
        ground_truth: the ground truth for each prediction, or None if the file has none.
        conventions: the conventions of the file's layout, except where the user declared others.
        is_sgg_benchmark: whether SGG-Benchmark wrote the file. That fork keeps only each image's best pairs.
        export_metadata: None unless `sbg export` wrote the file.
    """

    predictions: list[Prediction]
    ground_truth: list[AnnotatedImage] | None
    conventions: Conventions
    is_sgg_benchmark: bool
    export_metadata: ExportMetadata | None


def read_results_file(path: Path, declared: Mapping[str, Any]) -> ResultsFile:
    """Read a results file in any layout. `declared` holds the fields of `Conventions` that the user gave."""
    contents = load_torch_file(path)
    is_wrapped = isinstance(contents, dict) and "predictions" in contents
    entries = _entries(contents["predictions"] if is_wrapped else contents)
    is_dictionary = isinstance(entries[0], dict)
    is_detectron2 = is_dictionary and "instances" in entries[0]
    conventions = Conventions(**(_DETECTRON2_CONVENTIONS if is_detectron2 else {}) | dict(declared))
    predictions = _read_each("prediction", entries, lambda _, entry: _prediction(_fields(entry), conventions))
    ground_truth = None
    if is_wrapped and contents.get("groundtruths"):
        if len(truth_entries := _entries(contents["groundtruths"])) != len(entries):
            raise CacheError(
                f"the file has predictions for {len(entries):,} images, "
                f"but ground truth for {len(truth_entries):,} images; run the model's test script again"
            )
        # detectron2's ground truth states no image size. It has been scaled to the size of its prediction.
        ground_truth = _read_each(
            "ground truth",
            truth_entries,
            lambda row, entry: _ground_truth(
                {"image_size": predictions[row].size, **_fields(entry)}, conventions
            ),
        )
    try:
        export_metadata = (
            ExportMetadata.model_validate(contents["sbg"]) if is_wrapped and "sbg" in contents else None
        )
    except ValidationError:
        raise CacheError(
            "the file's entry `sbg` has an unexpected format; export the file again with `sbg export`"
        ) from None
    return ResultsFile(
        predictions, ground_truth, conventions, is_dictionary and not is_detectron2, export_metadata
    )


def _entries(images: Any) -> list[Any]:
    if isinstance(images, dict) and all(isinstance(key, int) for key in images):
        images = [images[key] for key in sorted(images)]
    if not isinstance(images, list | tuple) or not all(isinstance(entry, StandIn | dict) for entry in images):
        raise CacheError(
            "the file holds no list of predictions; "
            "give the eval_results.pytorch that the model's test script wrote, "
            "not result_dict.pytorch or a checkpoint"
        )
    if not images:
        raise CacheError("the file has predictions for 0 images; run the model's test script again")
    return list(images)


def _read_each(what: str, entries: list[Any], read: Callable[[int, Any], T]) -> list[T]:
    images = []
    for row, entry in enumerate(entries):
        try:
            images.append(read(row, entry))
        except KeyError as error:
            raise CacheError(
                f"{what} {row} has no field {error}; give the results file of a relation model"
            ) from None
        except CacheError as error:
            raise CacheError(f"{what} {row}: {error}") from None
        except (ValueError, TypeError, AttributeError) as error:
            cause = str(error).partition("\n")[0][:120]
            raise CacheError(f"{what} {row} has an unexpected format: {cause}") from None
    return images


def _fields(entry: StandIn | dict[str, Any]) -> Fields:
    """Return the fields of one image in any layout, under the names that SGG-Benchmark's dictionaries use."""
    if isinstance(entry, StandIn):  # A BoxList.
        attributes = vars(entry)
        frame = {"boxes": attributes["bbox"], "image_size": attributes["size"], "mode": attributes["mode"]}
        return (
            {key: attributes.get(key) for key in ("image_id", "image_path", "cache_rows")}
            | attributes["extra_fields"]
            | frame
        )
    if "instances" in entry:  # detectron2's Instances, whose size is height and width.
        instances = vars(entry["instances"])
        objects = instances["_fields"]
        return entry | {
            "boxes": vars(objects["pred_boxes"])["tensor"],
            "image_size": np.asarray(instances["_image_size"])[::-1],
            "pred_labels": objects["pred_classes"],
            "pred_scores": objects["scores"],
            "image_path": entry.get("file_name"),
        }
    if isinstance(entry.get("gt_boxes"), StandIn):  # detectron2's Boxes.
        return entry | {"boxes": vars(entry["gt_boxes"])["tensor"]}
    return entry


def _array(fields: Fields, name: str, dtype: type, *columns: int) -> Array:
    array = np.asarray(fields[name])
    if array.size and (array.ndim != 1 + len(columns) or array.shape[1:] != columns):
        expected = f"(n, {columns[0]})" if columns else "(n,)"
        raise ValueError(f"{name} has shape {array.shape}, but the shape must be {expected}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds a NaN or an infinity")
    return array.astype(dtype).reshape(-1, *columns)


def _frame(fields: Fields, declared: BoxFormat | None) -> tuple[tuple[int, int], Array]:
    """Return the image's width and height, and the (N, 4) corners of its boxes."""
    width, height = map(int, np.asarray(fields["image_size"]))
    boxes, mode = _array(fields, "boxes", np.float32, 4), fields.get("mode", "xyxy")
    if mode not in ("xyxy", "xywh") or min(width, height) < 1:
        raise ValueError(
            f"the box mode is {mode!r} and the image size is {width} × {height}, "
            "but sbg needs xyxy or xywh and a positive size"
        )
    if declared:
        boxes = to_corners(boxes, declared, (width, height)).astype(np.float32)
    elif mode == "xywh":  # In a BoxList, the width is x2 - x1 + 1.
        boxes = np.hstack([boxes[:, :2], boxes[:, :2] + (boxes[:, 2:] - 1).clip(min=0)])
    return (width, height), boxes


def _ground_truth(fields: Fields, conventions: Conventions) -> AnnotatedImage:
    size, boxes = _frame(fields, conventions.gt_box_format)
    labels = _array(fields, "labels", np.int64) + conventions.triplet_shift[0]
    relations = _array(fields, "relation_tuple", np.int64, 3) + conventions.triplet_shift * (0, 0, 1)
    if len(labels) != len(boxes):
        raise ValueError(f"the image has {len(boxes)} boxes but {len(labels)} labels")
    if ((relations[:, :2] < 0) | (relations[:, :2] >= len(boxes))).any():
        raise ValueError(f"relation_tuple refers to a box that is not among the image's {len(boxes)} boxes")
    for kind, numbers in (("class", labels), ("predicate", relations[:, 2])):
        if (numbers < 1).any():
            raise CacheError(
                f"a {kind} has a number below 1; "
                f"if the numbers count from 0, say {option(f'first_{kind}', 0)}"
            )
    return AnnotatedImage(size, boxes, labels, relations)


def _prediction(fields: Fields, conventions: Conventions) -> Prediction:
    size, boxes = _frame(fields, conventions.box_format)
    # For an image without boxes, forks leave the other fields out, or add a pair of boxes that do not exist.
    if not len(boxes):
        names = "pred_labels", "pred_scores", "rel_pair_idxs", "pred_rel_scores"
        fields = {**fields, **dict.fromkeys(names, np.empty(0))}
    labels = _array(fields, "pred_labels", np.int64) + conventions.triplet_shift[0]
    scores = _array(fields, "pred_scores", np.float32)
    if not len(boxes) == len(labels) == len(scores):
        raise ValueError(f"the {len(boxes)} boxes do not have one label and one score each")
    pairs, predicate_scores = (
        np.asarray(fields[name]) if isinstance(fields[name], list) else fields[name]
        for name in ("rel_pair_idxs", "pred_rel_scores")
    )
    count = pairs.shape[0] if pairs.shape and all(pairs.shape) else 0
    if count and (
        pairs.shape != (count, 2) or len(predicate_scores.shape) != 2 or predicate_scores.shape[0] != count
    ):
        raise ValueError(
            f"rel_pair_idxs has shape {pairs.shape}, and pred_rel_scores has shape {predicate_scores.shape}, "
            "but they must be (n, 2) and (n, scores)"
        )
    image_id, path = fields.get("image_id"), fields.get("image_path")
    return Prediction(
        *(size, boxes, labels, scores, pairs, predicate_scores, fields.get("relness", ()), count),
        image_id=str(image_id) if isinstance(image_id, int | str) else "",
        cache_rows=fields.get("cache_rows"),
        file_name=path.replace("\\", "/") if isinstance(path, str) else "",
    )
