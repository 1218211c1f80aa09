"""Checking one image's outputs before they are written to a cache."""

from typing import Any

import numpy as np
import xxhash

from sbg.cache_schema.header import Header, Task
from sbg.cache_schema.matching import label_pairs, match_detections, match_given
from sbg.cache_schema.part import COLUMNS, RAGGED_LEVELS, Array, Part
from sbg.core.conventions import option
from sbg.core.errors import CacheError

_AXIS_LENGTHS = {"width_height": 2, "corner": 4, "triplet": 3, "end": 2}


def as_numpy(values: Any) -> Array:
    """Convert a list, an array, or a tensor of any type on any device to a numpy array."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
        return values.numpy()
    return np.asarray(values)


def image_seed(image_id: str) -> int:
    """Return a seed that depends only on the image, so that no random draw depends on the order of work."""
    return xxhash.xxh32_intdigest(image_id.encode())


def make_record(
    header: Header,
    *,
    image_id: str | int,
    size: Any,
    gt_boxes: Any,
    gt_labels: Any,
    gt_relations: Any,
    pairs: Any,
    logits: Any,
    boxes: Any = None,
    labels: Any = None,
    scores: Any = None,
    file_name: str = "",
    copy: bool = True,
    **optional: Any,
) -> Part:
    """Check one image's lists, arrays or tensors, and return them as a `Part`, which gives their shapes.

    Args:
        size: the width and the height of the image.
        boxes, labels, scores: the model's objects. PredCls needs none of the three, and SGCls needs no boxes.
            The ground truth is used for those that are not given.
        copy: False avoids copying arrays that already have the right type. The caller must not change those
            arrays afterwards.
        optional: any other array of `COLUMNS`. Give an image-level array without its first axis.
            `pair_labels` and `object_sources` are derived if they are not given.
    """
    if unknown := optional.keys() - COLUMNS.keys():
        raise TypeError(f"unknown arrays: {', '.join(sorted(unknown))}")
    if header.task != "predcls" and (labels is None or scores is None):
        raise CacheError(
            f"image {image_id}: the task {header.task} needs the predicted class and score of each object; "
            "give `labels` and `scores` (in an .npz, pred_labels and pred_scores)"
        )
    if header.task == "sgdet" and boxes is None:
        raise CacheError(
            f"image {image_id}: the task sgdet needs the detected boxes; "
            "give `boxes` (in an .npz, pred_boxes)"
        )
    boxes = gt_boxes if boxes is None else boxes
    given = {
        "image_sizes": size,
        "gt_boxes": gt_boxes,
        "gt_labels": gt_labels,
        "gt_relations": gt_relations,
        "object_boxes": boxes,
        "object_labels": gt_labels if labels is None else labels,
        "object_scores": np.ones(len(boxes)) if scores is None else scores,
        "pairs": pairs,
        "logits": logits,
        **optional,
    }
    try:
        arrays = {
            name: convert_array(name, values, header, copy)
            for name, values in given.items()
            if values is not None
        }
        _check_row_counts(arrays)
        _check_values(arrays, header)
    except CacheError as error:
        raise CacheError(f"image {image_id}: {error}") from None

    if "object_sources" not in arrays:
        arrays["object_sources"] = find_sources(arrays["object_boxes"], arrays["gt_boxes"], header.task)
    if "pair_labels" not in arrays:
        if header.task == "sgdet":
            matches = match_detections(arrays["object_boxes"], arrays["gt_boxes"], arrays["gt_labels"])[1] > 0
        else:
            matches = np.zeros((len(arrays["object_boxes"]), len(arrays["gt_boxes"])), dtype=bool)
            matches[match_given(arrays["object_sources"])] = True
        rng = np.random.default_rng(image_seed(str(image_id)))
        arrays["pair_labels"] = label_pairs(arrays["pairs"], matches, arrays["gt_relations"], rng)
    for level, name in RAGGED_LEVELS.items():
        arrays[f"{level}_offsets"] = np.array([0, len(arrays[name])], np.int64)
    return Part(image_ids=(str(image_id),), file_names=(file_name,), **arrays)


def convert_array(name: str, values: Any, header: Header, copy: bool = True) -> Array:
    """Check `values`, and convert them to the type in which the array `name` is stored."""
    column = COLUMNS[name]
    lengths = _AXIS_LENGTHS | {
        "logit": header.logit_width,
        "feature": header.feature_width,
        "predicate": header.num_predicates,
    }
    array = as_numpy(values)
    if array.dtype.kind not in "biuf":
        raise CacheError(f"{name} must hold numbers, not {array.dtype}")
    if column.level == "image":
        array = array[None]
    if array.size == 0 and all(axis in lengths for axis in column.axes):
        array = array.reshape(0, *(lengths[axis] for axis in column.axes))
    if array.ndim != 1 + len(column.axes) or any(
        length != lengths.get(axis, length) for axis, length in zip(column.axes, array.shape[1:], strict=True)
    ):
        expected = ", ".join(["rows", *(str(lengths.get(axis, "any")) for axis in column.axes)])
        hint = "; check the number of predicates and the background column" if name == "logits" else ""
        raise CacheError(f"{name} has shape {array.shape}, but the shape must be ({expected}){hint}")
    if not np.isfinite(array).all():
        raise CacheError(f"{name} holds a NaN or an infinity; check the model and its input")
    with np.errstate(over="ignore", invalid="ignore"):
        converted: Array = array.astype(column.dtype, copy=copy)
    if converted.dtype.kind == "i" and not np.array_equal(converted, array):
        raise CacheError(f"{name} must hold whole numbers that fit into {converted.dtype}")
    if converted.itemsize < array.itemsize and not np.isfinite(converted).all():
        raise CacheError(
            f"{name} holds a value of size {np.abs(array).max():.3g}, which overflows {converted.dtype}; "
            "scale the values down"
        )
    return converted


def _check_row_counts(arrays: dict[str, Array]) -> None:
    for name, array in arrays.items():
        reference = RAGGED_LEVELS.get(COLUMNS[name].level, "image_sizes")
        if len(array) != len(arrays[reference]):
            raise CacheError(
                f"{name} has {len(array)} rows, but {reference} has {len(arrays[reference])}; "
                "give both arrays the same number of rows"
            )


def _check_values(arrays: dict[str, Array], header: Header) -> None:
    last_class, last_box = len(header.classes) - 1, len(arrays["gt_boxes"]) - 1
    local = "indices count from 0 within each image"
    from_one = "classes and predicates count from 1"
    first_class, first_predicate = (
        f"{from_one}, unless you say {option(name, 0)}" for name in ("first_class", "first_predicate")
    )
    ranges = [
        ("size", arrays["image_sizes"], 1, np.inf, "give the width and height in pixels"),
        ("gt_labels", arrays["gt_labels"], 1, last_class, first_class),
        ("labels", arrays["object_labels"], 0, last_class, from_one),
        ("scores", arrays["object_scores"].round(3), 0, 1, "give probabilities, not logits or percentages"),
        ("gt_relations", arrays["gt_relations"][:, :2], 0, last_box, local),
        (
            "a predicate of gt_relations",
            arrays["gt_relations"][:, 2],
            1,
            header.num_predicates,
            first_predicate,
        ),
        ("pairs", arrays["pairs"], 0, len(arrays["object_boxes"]) - 1, local),
        ("pair_labels", arrays.get("pair_labels"), 0, header.num_predicates, from_one),
        ("object_sources", arrays.get("object_sources"), -1, last_box, local),
    ]
    for name, values, lowest, highest, fix in ranges:
        if values is not None and (wrong := values[(values < lowest) | (values > highest)]).size:
            raise CacheError(
                f"{name} holds {wrong[0]}, which is outside the range {lowest} to {highest}; {fix}"
            )
    for name, format_name in (("gt_boxes", "gt_box_format"), ("object_boxes", "box_format")):
        # A box's width is x2 - x1 + 1, so a detector's x2 may be up to one pixel less than its x1.
        if (arrays[name][:, 2:] - arrays[name][:, :2] < -1).any():
            raise CacheError(
                f"{name} holds a box with x2 < x1 or y2 < y1; give boxes as x1, y1, x2, y2, "
                f"or declare their format, as in {option(format_name, 'xywh')}"
            )
    pairs = arrays["pairs"].astype(np.int64)
    if len(np.unique(pairs[:, 0] << 32 | pairs[:, 1])) < len(pairs):
        raise CacheError(
            "the array pairs holds one pair twice; give each pair only once, with one row of logits"
        )


def find_sources(boxes: Array, gt_boxes: Array, task: Task) -> Array:
    """Return the index of the ground-truth box that each object was given as, or -1 for a detected object.

    Given boxes are usually in the order of the ground truth. Otherwise they are matched by their corners.
    """
    if task == "sgdet" or len(gt_boxes) == 0:
        return np.full(len(boxes), -1, dtype=np.int32)
    distances = np.abs(boxes[:, None] - gt_boxes[None]).max(axis=2)
    nearest = distances.min(axis=1)
    if len(boxes) == len(gt_boxes) and (distances.diagonal() <= nearest + 1).all():
        return np.arange(len(boxes), dtype=np.int32)
    return np.where(nearest <= 1, distances.argmin(axis=1), -1).astype(np.int32)
