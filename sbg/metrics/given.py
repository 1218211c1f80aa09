"""Checking the predictions and targets that `SceneGraphRecall` is given, and joining them into a `Part`.

The checks run once for a whole batch, because checks of single images would take longer than the ranking.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbg.cache_schema import Part
from sbg.cache_schema.header import Task
from sbg.cache_schema.part import Array
from sbg.cache_schema.record import find_sources
from sbg.core.errors import UserError
from sbg.core.limits import MAX_CLASSES
from sbg.metrics.scorer import highest_scores

Images = Sequence[Mapping[str, Any]]

_NEEDED_KEYS = {"predcls": (), "sgcls": ("labels", "scores"), "sgdet": ("labels", "scores", "boxes")}
_LOCAL = "indices count from 0 within each image"


class _Column:
    """The rows that all images of a batch have under one key."""

    def __init__(self, argument: str, key: str, values: Sequence[Any], *shape: int) -> None:
        self._argument, self._key, tensors = argument, key, []
        for image, value in enumerate(values):
            if value is None:
                raise UserError(f"{argument}[{image}] has no entry {key!r}; add it")
            try:
                tensor = torch.as_tensor(value)
            except (TypeError, ValueError, RuntimeError):
                raise self._error(image, "is not an array of numbers; give a tensor") from None
            if tensor.ndim == 0 or tensor.shape[1:] != shape:
                if tensor.numel():
                    expected = ", ".join(map(str, ("rows", *shape)))
                    raise self._error(image, f"has shape {tuple(tensor.shape)}; give the shape ({expected})")
                tensor = tensor.reshape(0, *shape)
            tensors.append(tensor)
        self.counts = np.array([tensor.shape[0] for tensor in tensors])
        self.offsets = np.concatenate([[0], self.counts.cumsum()])
        # An empty list gives a float tensor on the CPU, which must not decide the type or the device.
        filled = [tensor for tensor in tensors if tensor.shape[0]] or tensors
        self.tensor = torch.cat([tensor.to(filled[0].device) for tensor in filled]).detach()

    def floats(self) -> Array:
        array = self.tensor.float().cpu().numpy()
        self.require(np.isfinite(array), "holds a NaN or an infinity; check the model and its input")
        return array

    def integers(self) -> Array:
        if not self.tensor.is_floating_point():
            return self.tensor.long().cpu().numpy()
        array = self.floats()
        self.require(array == array.round(), "must hold whole numbers")
        return array.astype(np.int64)

    def require(self, is_valid: Array, problem: str) -> None:
        """Refuse the first image that has an invalid row. `is_valid` has one or more flags for each row."""
        if not is_valid.all():
            raise self.error_in_row(int(np.argwhere(~is_valid)[0, 0]), problem)

    def require_indices(self, indices: Array, of: "_Column") -> None:
        limits = of.counts.repeat(self.counts)[:, None]
        self.require((indices >= 0) & (indices < limits), f"refers to a box that the image lacks; {_LOCAL}")

    def require_length_of(self, other: "_Column") -> None:
        if len(wrong := np.flatnonzero(self.counts != other.counts)):
            image = wrong[0]
            raise self._error(
                image,
                f"has {self.counts[image]} rows, but {other._key!r} has {other.counts[image]}; "
                "give both the same number of rows",
            )

    def error_in_row(self, row: int, problem: str) -> UserError:
        return self._error(int(np.searchsorted(self.offsets, row, side="right")) - 1, problem)

    def _error(self, image: int, problem: str) -> UserError:
        return UserError(f"{self._argument}[{image}][{self._key!r}] {problem}")


def joined_part(
    predictions: Images, targets: Images, task: Task, num_predicates: int, with_sources: bool
) -> Part:
    """Return the objects, pairs and annotations of at least one image. The part holds no logits.

    Args:
        with_sources: whether to find the annotated box that each object was given as, for the accuracies.
    """

    def annotated(key: str, *shape: int) -> _Column:
        return _Column("targets", key, [target.get(key) for target in targets], *shape)

    def predicted(key: str, *shape: int) -> _Column | None:
        values = [prediction.get(key) for prediction in predictions]
        is_used = key in ("pairs", *_NEEDED_KEYS[task]) or any(value is not None for value in values)
        return _Column("predictions", key, values, *shape) if is_used else None

    true_boxes, true_labels, relations = annotated("boxes", 4), annotated("labels"), annotated("relations", 3)
    boxes, labels = predicted("boxes", 4) or true_boxes, predicted("labels") or true_labels
    pairs, scores = predicted("pairs", 2), predicted("scores")
    assert pairs is not None
    true_labels.require_length_of(true_boxes)
    labels.require_length_of(boxes)

    gt_relations, pair_indices = relations.integers(), pairs.integers()
    relations.require_indices(gt_relations[:, :2], true_boxes)
    relations.require(
        (gt_relations[:, 2] >= 1) & (gt_relations[:, 2] <= num_predicates),
        f"has a predicate outside 1 to {num_predicates}; a row is subject, object and predicate, "
        "and predicates count from 1",
    )
    pairs.require_indices(pair_indices, boxes)
    _require_distinct(pairs, pair_indices + boxes.offsets[:-1].repeat(pairs.counts)[:, None])

    gt_boxes, gt_labels = _checked_boxes(true_boxes), _checked_labels(true_labels)
    object_boxes = gt_boxes if boxes is true_boxes else _checked_boxes(boxes)
    object_scores, sources = np.ones(len(object_boxes), np.float32), np.full(len(object_boxes), -1)
    if scores:
        scores.require_length_of(boxes)
        object_scores = scores.floats()
        is_probability = (object_scores >= 0) & (object_scores.round(3) <= 1)
        scores.require(is_probability, "is outside 0 to 1; give probabilities, not logits or percentages")
    if with_sources:
        images = np.split(object_boxes, boxes.offsets[1:-1]), np.split(gt_boxes, true_boxes.offsets[1:-1])
        sources = np.concatenate([find_sources(*image, task) for image in zip(*images, strict=True)])
    return Part(
        image_ids=("",) * len(targets),
        file_names=("",) * len(targets),
        image_sizes=np.ones((len(targets), 2), np.int32),
        gt_boxes=gt_boxes,
        gt_labels=gt_labels,
        gt_box_offsets=true_boxes.offsets,
        gt_relations=gt_relations,
        gt_relation_offsets=relations.offsets,
        object_boxes=object_boxes,
        object_labels=gt_labels if labels is true_labels else _checked_labels(labels),
        object_scores=object_scores,
        object_sources=sources,
        object_offsets=boxes.offsets,
        pairs=pair_indices,
        pair_labels=np.zeros(len(pair_indices), np.int32),
        pair_offsets=pairs.offsets,
    )


def predicate_scores(predictions: Images, part: Part, num_predicates: int) -> tuple[Tensor, Tensor]:
    """Return the (pairs, P) float32 scores of all images, and the highest score of each pair."""
    keys = {
        key for each in predictions for key in ("logits", "predicate_scores") if each.get(key) is not None
    }
    if len(keys) != 1:
        raise UserError("give either `logits` or `predicate_scores` in every prediction, but not both")
    key = keys.pop()
    width = num_predicates + (key == "logits")  # Only the logits have a column for the background.
    column = _Column("predictions", key, [prediction.get(key) for prediction in predictions], width)
    if len(wrong := np.flatnonzero(column.offsets != part.pair_offsets)):
        raise UserError(
            f"predictions[{wrong[0] - 1}][{key!r}] must have one row for each of the image's pairs"
        )
    scores = column.tensor.float()
    scores = scores if scores.is_cuda else scores.cpu()
    if key == "logits":
        if len(scores) > 1 and scores.amin() >= 0 and ((scores.sum(dim=1) - 1).abs() < 0.01).all():
            raise UserError(
                "the logits look like probabilities; give logits, "
                "or give the probabilities without the background as `predicate_scores`"
            )
        scores = scores.softmax(dim=1)[:, 1:]
    highest, pair = highest_scores(scores := scores.contiguous())
    if pair is not None:
        fault = "holds a NaN or an infinity; check the model and its input"
        if key != "logits":
            fault = (
                "holds a score that is negative or not finite; give probabilities, or use the key `logits`"
            )
        raise column.error_in_row(pair, fault)
    return scores, highest


def _checked_boxes(column: _Column) -> Array:
    boxes = column.floats()
    # A side is x2 - x1 + 1 long, so x2 may be one pixel below x1, and all boxes in fractions would overlap.
    column.require(boxes[:, 2:] >= boxes[:, :2] - 1, "has a box with x2 < x1 or y2 < y1; give x1, y1, x2, y2")
    if 0 < np.abs(boxes).max(initial=0) < 2:
        raise column.error_in_row(0, "looks like fractions of the image; give the boxes in pixels")
    return boxes


def _checked_labels(column: _Column) -> Array:
    labels = column.integers()
    column.require((labels >= 0) & (labels <= MAX_CLASSES), f"has a class outside 0 to {MAX_CLASSES:,}")
    return labels


def _require_distinct(pairs: _Column, objects: Array) -> None:
    """Refuse a repeated pair. `objects` holds the (pairs, 2) indices into the objects of the whole batch."""
    keys = objects[:, 0] << 32 | objects[:, 1]
    ordered = np.sort(keys)
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise pairs.error_in_row(
            int(np.argmax(keys == repeated[0])), "holds a pair twice; give each pair once"
        )
