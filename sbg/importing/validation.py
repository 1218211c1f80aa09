"""Converting another model's outputs from their declared conventions, and checking each split as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from sbg.cache_schema.header import BACKGROUND, Coverage, Header, ScoreKind, Task
from sbg.cache_schema.part import Array, Part
from sbg.cache_schema.record import as_numpy, make_record
from sbg.core.boxes import BoxFormat, to_corners
from sbg.core.conventions import BoxCheck, ScoreCheck, option, require_choice, strip_background
from sbg.core.errors import CacheError
from sbg.importing.checks import CoverageCheck, LabelCheck, LowScoreCheck

# This stands for the logarithm of 0. Its exponential is 0 in float32, and sums of it stay finite.
_LOWEST_LOGIT = -1e4
_CONVERTED = frozenset({"size", "gt_boxes", "boxes", "gt_labels", "labels", "gt_relations", "logits"})


@dataclass(frozen=True)
class Conventions:
    """The conventions that the user has declared for the outputs.

    Where the user declares nothing, sbg assumes its own convention and checks that the outputs follow it.

    Attributes:
        probabilities: True if `logits` holds probabilities. False states that it does not, and skips the
            check.
        background: the column of the logits that stands for "no relation".
        box_format, gt_box_format: the formats of the model's boxes and of the ground-truth boxes.
        first_class, first_predicate: the numbers of the first real class and of the first real predicate.
        coverage: `all` if the model chose its pairs without the ground truth.
    """

    probabilities: bool | None = None
    background: Literal["first", "last", "none"] | None = None
    box_format: BoxFormat | None = None
    gt_box_format: BoxFormat | None = None
    first_class: Literal[0, 1] = 1
    first_predicate: Literal[0, 1] = 1
    coverage: Literal["all", "annotated", "sampled"] | None = None

    def __post_init__(self) -> None:
        require_choice("background", self.background, ("first", "last", "none"))
        for name in ("box_format", "gt_box_format"):
            require_choice(name, getattr(self, name), get_args(BoxFormat))
        require_choice("first_class", self.first_class, (0, 1))
        require_choice("first_predicate", self.first_predicate, (0, 1))
        require_choice("coverage", self.coverage, ("all", "annotated", "sampled"))

    def header(
        self,
        model: str,
        task: Task,
        classes: Sequence[str],
        predicates: Sequence[str],
        score_kind: ScoreKind | None,
        has_background: bool,
        columns: int,
    ) -> Header:
        """Return the header of a cache for such outputs, whose logits have `columns` columns."""
        has_background = has_background and self.background != "none"
        if self.background in ("first", "last") and not has_background:
            raise CacheError(
                f"the background was declared as the {self.background} column, "
                "but the logits have no background column; remove --background"
            )
        if not (score_kind or has_background or self.probabilities):
            raise CacheError(
                "the logits have no background column, so they may be meant for a softmax or for sigmoids, "
                "and the two rank pairs differently; "
                "say --scores softmax or --scores sigmoid (score_kind=...)"
            )
        score_kind = score_kind or "softmax"
        is_every_name_scored = columns == len(predicates) + has_background
        predicates, named_at = strip_background(
            list(map(str, predicates)), range(columns * is_every_name_scored)
        )
        if has_background:
            require_declared_background(named_at, self.background)
        # A last class that is named like the background shifts no other class, and may be a real class.
        real_classes, class_at = strip_background(list(map(str, classes)))
        return Header(
            model=model,
            task=task,
            classes=(BACKGROUND, *(real_classes if class_at == "first" else map(str, classes))),
            predicates=(BACKGROUND, *predicates),
            score_kind=score_kind,
            has_background=has_background or bool(self.probabilities and score_kind == "softmax"),
        )

    @property
    def triplet_shift(self) -> Array:
        """What to add to a subject class, an object class and a predicate so that they count from 1."""
        return 1 - np.array([self.first_class, self.first_class, self.first_predicate])


def require_declared_background(named_at: str | None, declared: str | None) -> None:
    """Require the background's column to be declared if the background is the last of the predicate names.

    In that case its column may be either the first or the last.
    """
    if named_at == "last" and declared is None:
        raise CacheError(
            "the last predicate is the background, but its column in the logits is not known; "
            f"say {option('background', 'last')} if that column is the last, "
            "or --background first if it is the first"
        )


class OutputValidator:
    """A validator that makes the records of one split and collects evidence about the split's conventions.

    Args:
        is_kind_assumed: whether the header says softmax only because that is the default.
    """

    def __init__(self, header: Header, conventions: Conventions, is_kind_assumed: bool) -> None:
        self._conventions, self._is_kind_assumed = conventions, is_kind_assumed
        self._gt_boxes = BoxCheck(conventions.gt_box_format, name="gt_box_format")
        self._boxes = BoxCheck(conventions.box_format)
        self._scores = ScoreCheck(
            header.score_kind, header.has_background, conventions.probabilities, conventions.background
        )
        self._labels, self._coverage = LabelCheck(), CoverageCheck(header)
        self.low_scores = LowScoreCheck(header)
        self._has_own_boxes = False

    def record(self, header: Header, image_id: str | int, arrays: dict[str, Any]) -> Part:
        if arrays.get("logits") is None:
            raise CacheError(f"image {image_id}: no logits were given; give one row of logits for each pair")
        try:
            arrays = arrays | self._converted(header, arrays)
        except CacheError as error:
            raise CacheError(f"image {image_id}: {error}") from None
        record = make_record(header, image_id=image_id, copy=True, **arrays)
        self._has_own_boxes |= arrays.get("boxes") is not None
        if arrays.get("labels") is not None:
            self._labels.add(record)
        if arrays.get("labels") is not None or arrays.get("boxes") is not None:
            self.low_scores.add_objects(record)
        self._coverage.add(record)
        return record

    def add(self, part: Part) -> None:
        """Collect the evidence that is cheaper to count over a whole part than image by image."""
        self._gt_boxes.add(part.gt_boxes, part.image_sizes[part.images_of("gt_box")])
        if self._has_own_boxes:
            self._boxes.add(part.object_boxes, part.image_sizes[part.images_of("object")])
        assert part.logits is not None
        self._scores.add(part.logits, part.pair_labels)
        self.low_scores.add_predicates(part.logits, part.pair_labels)

    def problem(self) -> str | None:
        """Describe the first convention that the outputs so far break, with the fix, or return None."""
        problem = self._gt_boxes.problem("ground-truth boxes") or self._boxes.problem("boxes of the model")
        if not problem and self._boxes.lies_outside and not self._gt_boxes.lies_outside:
            problem = (
                "many of the model's boxes lie far outside their images, as if the images had been resized; "
                "scale the boxes back to the pixels of the original images, "
                f"or say {option('box_format', 'xyxy')} if the boxes are right"
            )
        return problem or self._labels.problem() or self._scores.problem()

    def coverage(self, split: str, array_names: Sequence[str]) -> Coverage:
        """Return which pairs the split holds, as the user declared it or as the pairs clearly show."""
        declared = self._conventions.coverage
        if declared in ("annotated", "sampled"):
            return declared
        if "pair_weights" in array_names:
            return "sampled"
        if "dropped_bounds" in array_names:
            return "best"
        if declared:
            return declared
        if self._coverage.is_annotated_only:
            return "annotated"
        if (doubt := self._coverage.doubt()) is None:
            return "all"
        if split == "train":
            return "sampled"  # Training pairs usually are sampled.
        raise CacheError(
            f"split {split}: {doubt}, so the pairs seem to have been chosen with the ground truth, "
            "which overstates recall; "
            f"say {option('coverage', 'annotated')} if the outputs hold only annotated pairs, "
            "or --coverage sampled if they also hold a sample of the other pairs. "
            "If the model chose the pairs itself, say --coverage all"
        )

    def _converted(self, header: Header, arrays: dict[str, Any]) -> dict[str, Array]:
        """Convert the arrays to sbg's conventions. `make_record` reports any of a wrong shape or type."""
        declared = self._conventions
        given = {name: as_numpy(arrays[name]) for name in _CONVERTED if arrays.get(name) is not None}
        given = {name: array for name, array in given.items() if array.dtype.kind in "iuf"}
        size = given.pop("size", np.zeros(0))
        for name, box_format in (("boxes", declared.box_format), ("gt_boxes", declared.gt_box_format)):
            if box_format and name in given and (given[name].shape[1:], size.shape) == ((4,), (2,)):
                given[name] = to_corners(given[name].astype(np.float64), box_format, size)
        for name in given.keys() & {"gt_labels", "labels"}:
            given[name] = given[name] + declared.triplet_shift[0]
        if "gt_relations" in given and given["gt_relations"].shape[1:] == (3,):
            given["gt_relations"] = given["gt_relations"] + declared.triplet_shift * (0, 0, 1)
        if "logits" in given and given["logits"].ndim == 2:
            logits = np.roll(given["logits"], 1, axis=1) if declared.background == "last" else given["logits"]
            lacks_background = declared.probabilities and logits.shape[1] == header.num_predicates
            if lacks_background and self._is_kind_assumed and (logits.sum(axis=1) > 1.05).any():
                raise CacheError(
                    "the probabilities of a pair sum to more than 1, so they do not come from a softmax; "
                    "if each predicate has its own sigmoid, say --scores sigmoid (score_kind='sigmoid')"
                )
            given["logits"] = to_logits(logits, header, are_probabilities=bool(declared.probabilities))
        return given


def to_logits(scores: Array, header: Header, *, are_probabilities: bool) -> Array:
    """Convert a model's (pairs, columns) scores to the logits that `header` describes."""
    if are_probabilities:
        if ((scores < -1e-3) | (scores > 1 + 1e-3)).any():
            raise CacheError(
                "the scores are read as probabilities, but some are outside the range 0 to 1; "
                "if the scores are logits, say --logits (probabilities=False) instead of --probabilities"
            )
        scores = scores.astype(np.float64).clip(0, 1)
        if header.has_background and scores.shape[1] == header.num_predicates:
            # A softmax over the predicates alone would lose how likely the pair is to be related at all.
            scores = np.column_stack([(1 - scores.sum(axis=1)).clip(min=0), scores])
        with np.errstate(divide="ignore"):
            logs = np.log(scores) - (np.log1p(-scores) if header.score_kind == "sigmoid" else 0)
        return logs.clip(_LOWEST_LOGIT, -_LOWEST_LOGIT)
    is_log_of_zero = np.isneginf(scores)
    return np.where(is_log_of_zero, _LOWEST_LOGIT, scores) if is_log_of_zero.any() else scores
