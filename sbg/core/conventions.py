"""Conventions for boxes, labels and scores, and the checks that detect an undeclared convention.

`CacheWriter`, `sbg import`, the data set readers and `sbg predict` all use these checks. A check counts over
all the data, so a single outlier can neither trigger it nor hide a problem. Its message names the option that
declares the convention.
"""

import math
import re
from collections import Counter
from collections.abc import Container, Sequence
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from sbg.core.boxes import BoxFormat, to_corners
from sbg.core.errors import CacheError

PIXEL_FORMATS: tuple[BoxFormat, ...] = ("xyxy", "xywh", "cxcywh")
# Names that may mean the background, in lower case and without punctuation. The clearest ones come first.
_NO_RELATION_WORDS = {"norel", "norelation", "norelationship", "nopredicate", "noobject"}
_BACKGROUND_WORDS = {"background", "bg"}
_NOTHING_WORDS = {"none", "null", "na", "unrelated"}
FEWEST_TO_JUDGE = 5
FAR_OUTSIDE = 0.1
"""A box lies far outside its image if it exceeds a side by this share."""


def option(name: str, value: object) -> str:
    """Format an option for a message, both as it is written on the command line and in Python."""
    return f"--{name.replace('_', '-')} {value} ({name}={value!r})"


def flag(name: str) -> str:
    """Format an option that takes no value, both as it is written on the command line and in Python."""
    return f"--{name.replace('_', '-')} ({name}=True)"


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """Raise `CacheError` unless the option's `value` is None or one of `choices`."""
    if value is not None and value not in choices:
        raise CacheError(f"{name} is {value!r}; choose one of {', '.join(map(repr, choices))}")


def is_common(count: int, total: int) -> bool:
    """Return whether `count` of `total` are too many to be outliers."""
    return count > total / 2 or count > max(1, total / 5)


def is_clearly_more(count: int, rival: int) -> bool:
    """Return whether `count` is over twice `rival`, and more than three standard errors above it."""
    return count > 2 * rival and count - rival > 3 * math.sqrt(count + rival)


def is_background(name: str, *, at_an_end: bool = True, is_in_use: bool = False) -> bool:
    """Return whether a class or predicate with this name is the background.

    "no relation" is always the background. "background" counts only at either end of its list. "none" and
    "unrelated" count only at either end, and only if they are not in use.

    Args:
        at_an_end: whether the name is the first or the last of its list.
        is_in_use: whether the annotations or the logits treat the name as a real class or predicate.
    """
    word = re.sub(r"[\W_]", "", name).casefold()
    if word in _NO_RELATION_WORDS or name.casefold() == "__background__":
        return True
    return at_an_end and (word in _BACKGROUND_WORDS or (word in _NOTHING_WORDS and not is_in_use))


def strip_background(
    names: Sequence[str], in_use: Container[int] = ()
) -> tuple[list[str], Literal["first", "last"] | None]:
    """Return `names` without a background at either end, and the end at which the background was.

    Args:
        in_use: the positions of the names that the annotations or the logits treat as real.
    """
    if names and is_background(names[0], is_in_use=0 in in_use):
        return list(names[1:]), "first"
    if names and is_background(names[-1], is_in_use=len(names) - 1 in in_use):
        return list(names[:-1]), "last"
    return list(names), None


def as_written(corners: NDArray, box_format: BoxFormat) -> NDArray:
    """Convert (N, 4) corners back to the pixel format that they were read from."""
    sides = corners[:, 2:] - corners[:, :2]
    if box_format == "xyxy":
        return corners
    return np.hstack([corners[:, :2] + (sides / 2 if box_format == "cxcywh" else 0), sides])


class BoxCheck:
    """A check that boxes are written in the format in which they were read.

    Args:
        declared: the format that the user declared, or None.
        assumed: the format in which the boxes were read if none was declared.
        name: the option that declares the format.
    """

    def __init__(
        self, declared: BoxFormat | None, assumed: BoxFormat = "xyxy", name: str = "box_format"
    ) -> None:
        require_choice(name, declared, get_args(BoxFormat))
        self._declared, self._assumed, self._name = declared, assumed, name
        self._counts: Counter[str] = Counter()

    def add(self, corners: NDArray, sizes: NDArray) -> None:
        """Count (N, 4) boxes as they were read, with the (N, 2) or (2,) width and height of their images."""
        sizes = np.broadcast_to(sizes, (len(corners), 2))
        largest_coordinate = np.abs(corners).max(axis=1, initial=0)
        is_whole = (corners == corners.round()).all(axis=1)
        written = as_written(corners, self._assumed)
        kinds = {
            "all": np.ones(len(corners), dtype=bool),
            "small": largest_coordinate < 2,
            # The h5 layout scales its boxes by the image's longer side.
            "fractions": ~is_whole & (largest_coordinate < np.maximum(2, sizes.max(axis=1, initial=0) / 300)),
            "inverted": (corners[:, 2:] < corners[:, :2] - 1).any(axis=1),
            "far outside": misfits(corners, sizes, FAR_OUTSIDE),
            "swapped": misfits(corners, sizes[:, ::-1]),
        } | {
            box_format: misfits(to_corners(written, box_format, None), sizes) for box_format in PIXEL_FORMATS
        }
        self._counts.update({kind: int(flags.sum()) for kind, flags in kinds.items()})

    @property
    def lies_outside(self) -> bool:
        """Whether many boxes reach well beyond their images, though no format was declared."""
        count = self._counts["far outside"]
        return not self._declared and count >= FEWEST_TO_JUDGE and is_common(count, self._counts["all"])

    def problem(self, what: str = "boxes") -> str | None:
        """Return a message with the cause and the fix if the boxes seem to be misread, or else None."""
        counts, total = self._counts, self._counts["all"]
        # Boxes whose corners are whole numbers below 2 may really be tiny, unless all boxes are that small.
        if is_common(counts["fractions"], total) or 0 < total == counts["small"]:
            return (
                f"the {what} look like fractions of the image size instead of pixels "
                f"({max(counts['small'], counts['fractions']):,} of {total:,} boxes); write boxes in pixels, "
                f"or declare their format, as in {option(self._name, f'normalized-{self._assumed}')}"
            )
        count = counts[self._assumed]
        best = min(PIXEL_FORMATS, key=counts.__getitem__)
        hint = f"declare their format, as in {option(self._name, best if best != self._assumed else 'xywh')}"
        if is_common(counts["inverted"], total):
            return f"{counts['inverted']:,} of {total:,} {what} have a negative width or height; {hint}"
        if self._declared or count < FEWEST_TO_JUDGE or not is_common(count, total):
            return None
        outside = f"{count:,} of {total:,} {what} extend beyond their image"
        override = f"pass --{self._name.replace('_', '-')} {self._assumed} if the boxes are right as they are"
        if counts["swapped"] <= min(count / 10, counts[best]):
            return (
                f"{outside}, but fit if the image's width and height are swapped; "
                f"give sizes as width, height, or {override}"
            )
        if counts[best] <= count / 10:
            return f"{outside} when read as {self._assumed}, but fit as {best}; {hint}, or {override}"
        return None


def misfits(corners: NDArray, sizes: NDArray, margin: float = 0.02) -> NDArray:
    """Return (N,) flags for boxes that are inverted, or over `margin` of a side plus 2 pixels outside."""
    slack, start, end = margin * sizes + 2, corners[:, :2], corners[:, 2:]
    return np.logical_or(*((end < start - 1) | (start < -slack) | (end > sizes + slack)).T)


class ScoreCheck:
    """A check that logits are not probabilities, and that their columns match the predicate labels.

    Args:
        probabilities: whether the scores are probabilities, as the user declared it; None if undeclared.
        background: where the background column is, as the user declared it; None if undeclared.
    """

    def __init__(
        self,
        score_kind: str,
        has_background: bool,
        probabilities: bool | None = None,
        background: str | None = None,
    ) -> None:
        self._score_kind, self._has_background = score_kind, has_background
        self._probabilities, self._background = probabilities, background
        self._columns = 1
        self._counts: Counter[str] = Counter()

    def add(self, logits: NDArray, labels: NDArray) -> None:
        """Count (pairs, columns) logits with their (pairs,) labels, 0 for a pair without a relation."""
        lowest, highest, sums = logits.min(axis=1), logits.max(axis=1), logits.sum(axis=1)
        varies = (lowest < highest) | ((logits.shape[1] == 1) & (highest != 0))
        has_background, self._columns = self._has_background, logits.shape[1]
        related, last = np.flatnonzero(labels), logits.shape[1] - 1
        rows, predicates = logits[related], labels[related]
        best = logits.argmax(axis=1)[(labels == 0) & varies]
        kinds = {
            "rows": varies,
            "within 0 and 1": varies & (lowest >= 0) & (highest <= 1),
            "distributions": varies
            & (lowest >= 0)
            & (np.isclose(sums, 1, 0.01) | np.isclose(sums, 100, 0.01)),
            "unrelated": best >= 0,
            "unrelated first": best == 0,
            "unrelated last": best == last,
            "related": predicates > 0,
        }
        if self._probabilities and self._score_kind == "softmax":
            kinds["not normalised"] = ~np.isclose(np.exp(logits).sum(axis=1), 1, 0.05)
        if last:
            # Count the right predictions twice: with the predicates starting at column 1, and at column 0.
            kinds["hits first"] = rows[:, 1:].argmax(axis=1) + 1 == predicates
            kinds["hits last"] = (rows[:, :-1] if has_background else rows).argmax(axis=1) + 1 == predicates
        self._counts.update({kind: int(flags.sum()) for kind, flags in kinds.items()})

    def problem(self) -> str | None:
        """Return a message with the cause and the fix if the logits seem to be misread, or else None."""
        counts, rows = self._counts, self._counts["rows"]
        if is_common(counts["not normalised"], rows):
            return (
                f"{counts['not normalised']:,} rows of probabilities do not sum to 1; "
                "if each predicate has its own sigmoid, pass --scores sigmoid (score_kind='sigmoid')"
            )
        is_bounded = counts["within 0 and 1"] > max(rows / 2, 20 / self._columns)
        if self._probabilities is None and (is_bounded or is_common(counts["distributions"], rows)):
            return (
                "the logits look like probabilities "
                f"({max(counts['within 0 and 1'], counts['distributions']):,} of {rows:,} rows); "
                "give logits or log-probabilities, or pass --probabilities (probabilities=True). "
                "If the values really are logits, pass --logits (probabilities=False)"
            )
        if self._background is None and self._has_background and self._favours("last", "first"):
            return (
                "the logits match the annotations only with the background in the last column; "
                f"pass {option('background', 'last')}, or --background first if the background is first"
            )
        if self._background is None and not self._has_background and self._favours("first", "last"):
            return (
                "the logits match the annotations only with a background in the first column; "
                "do not count that column as a predicate in `predicates` (in an .npz, num_predicates), "
                "or pass --background none (background='none') if there really is no background column"
            )
        return None

    def _favours(self, place: str, other: str) -> bool:
        """Return whether the model is right with the background at `place`, but not at `other`."""
        counts = self._counts
        hits, rival_hits = counts[f"hits {place}"], counts[f"hits {other}"]
        if is_clearly_more(hits, rival_hits) and hits > counts["related"] / 4:
            return True
        # Without a background column, a real predicate may well score highest on most unrelated pairs.
        if is_clearly_more(rival_hits, hits) or not self._has_background:
            return False
        leads = counts[f"unrelated {place}"]
        return leads > counts["unrelated"] / 2 and is_clearly_more(leads, counts[f"unrelated {other}"])
