"""The way from a data set's numbers of classes and predicates to a model's.

A cache keeps the model's numbers. One whose name is not known yet is called by its number.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from sbg.cache_schema import CacheError
from sbg.cache_schema.header import BACKGROUND
from sbg.cache_schema.images import AnnotatedImage
from sbg.cache_schema.part import Array
from sbg.overlap.rule import Images, annotations_agree, coinciding, find_same_images

Names = tuple[str, ...]
Votes = Counter[tuple[int, int]]
"""How often the model's number and the annotations' were seen on one box or relation."""
Twins = list[tuple[int, int]]
"""Rows of an imported split, each with the row of the same image in the data set."""

_KINDS = ("class", "predicate")
_FIX = "give the model's own names with --dictionary"


class Vocabulary(NamedTuple):
    """Both with the background first."""

    classes: Names
    predicates: Names

    def merged(self, other: "Vocabulary", origins: tuple[str, str]) -> "Vocabulary":
        """With the names of both, which must agree. `origins` says where each comes from."""
        if len(self.predicates) != len(other.predicates):
            raise CacheError(
                f"{origins[0]} has {len(self.predicates) - 1} predicates and {origins[1]} has "
                f"{len(other.predicates) - 1}; they belong to different data sets"
            )
        return Vocabulary(*(_merged(*each, origins) for each in zip(_KINDS, self, other, strict=True)))


def numbered(count: int, known: Mapping[int, str] = {}) -> Names:
    return (BACKGROUND, *(known.get(number, str(number)) for number in range(1, count + 1)))


class Renumbering(NamedTuple):
    """For one `kind`: the classes, or the predicates.

    Attributes:
        names: the model's, completed from the annotations.
        numbers: for each number of the annotations, the model's; 0 if it has none.
        assumed: how many were taken to be equal without a name or an image to show it.
    """

    kind: str
    names: Names
    annotated_names: Names
    numbers: Array
    assumed: int
    is_identity: bool

    def require(self, used: Array) -> None:
        """Refuse if the model has no number for one of the annotations' `used` numbers."""
        if lacking := [
            self.annotated_names[number] for number in np.unique(used) if not self.numbers[number]
        ]:
            raise CacheError(
                f"the model has no {self.kind} {lacking[0]!r} ({len(lacking)} in all); give the data set "
                "that it was trained on"
            )


def renumbering(kind: str, stated: Names, annotated: Names, votes: Votes | None = None) -> Renumbering:
    """Match the `annotated` names to the model's: by name, and by the images that both have."""
    places = {_key(name): number for number, name in enumerate(annotated)}
    found = {0: 0}
    for number, name in enumerate(stated):
        if number and name != str(number) and _key(name) in places:
            is_in_place = number < len(annotated) and _key(annotated[number]) == _key(name)
            found[number] = number if is_in_place else places[_key(name)]
    for number, other in dict(pair for pair, _ in reversed(votes.most_common() if votes else [])).items():
        if found.setdefault(number, other) != other:
            raise CacheError(
                f"{kind} {number} of the results is called {stated[number]!r}, but the annotations of the "
                f"same images say {annotated[other]!r}; import the results into a new cache, with the right "
                "--dictionary or none"
            )
    if len(taken := set(found.values())) < len(found):
        twice = Counter(found.values()).most_common(1)[0][0]
        raise CacheError(
            f"several numbers of the results stand for the {kind} {annotated[twice]!r}; give the data set "
            "that the model was trained on"
        )
    unnamed = [number for number, name in enumerate(stated) if number not in found and name == str(number)]
    left = [number for number in range(len(annotated)) if number not in taken]
    if all(number == other for number, other in found.items()) and set(unnamed) <= set(left):
        found |= {number: number for number in unnamed}
    elif len(unnamed) == len(left) == 1:
        found[unnamed[0]] = left[0]
    elif unnamed:
        raise CacheError(
            f"the results and the annotations number each {kind} differently, and nothing shows which is "
            f"{kind} {unnamed[0]}; {_FIX}"
        )
    names = [
        annotated[found[number]] if name == str(number) and number in found else name
        for number, name in enumerate(stated)
    ]
    if kind == "class" and len(found) == len(stated):  # A results file does not show how many there are.
        for other in sorted(set(left) - set(found.values())):
            found[len(names)] = other
            names.append(annotated[other])
    numbers = np.zeros(len(annotated), dtype=np.int64)
    numbers[list(found.values())] = list(found)
    return Renumbering(
        kind,
        tuple(names),
        annotated,
        numbers,
        len(unnamed),
        bool((numbers == np.arange(len(annotated))).all()),
    )


def renumbered(image: AnnotatedImage, classes: Renumbering, predicates: Renumbering) -> AnnotatedImage:
    """`image` in the model's numbers."""
    if classes.is_identity and predicates.is_identity:
        return image
    relations = np.column_stack([image.relations[:, :2], predicates.numbers[image.relations[:, 2]]])
    return replace(image, labels=classes.numbers[image.labels], relations=relations)


def find_twins(images: Images, known: Images, splits: Sequence[str]) -> Twins:
    """Each imported row with its row in the data set, found without reading a class or a predicate.

    The frames of a fixed camera have no rare boxes. They are found if they come in the data set's order.

    Args:
        known, splits: the data set's images, and the split of each.
    """
    related = [row for row, image in enumerate(images) if len(image.relations)]
    for split in dict.fromkeys(splits):
        rows = [row for row, name in enumerate(splits) if name == split]
        if len(rows) == len(related):
            in_order = list(zip(related, rows, strict=True))
            if all(annotations_agree(images[row], known[other]) for row, other in in_order):
                return in_order
    return find_same_images(images, known, by_labels=False)


def in_model_numbers(
    stated: Vocabulary | None,
    own: Vocabulary,
    known: Images,
    splits: Sequence[str],
    imported: Mapping[str, Images],
    twins: Mapping[str, Twins],
) -> tuple[Vocabulary, list[AnnotatedImage]]:
    """The model's names, completed from a data set, and the data set's images as the model numbers them.

    Args:
        stated: what is known of the model's names. None if no model and no dictionary has been seen.
        own, known, splits: the data set's names, its images, and the split of each.
        twins: for each `imported` split, from `find_twins`.
    """
    stated = stated or own
    if stated.predicates == numbered(len(stated.predicates) - 1) and len(stated.predicates) != len(
        own.predicates
    ):
        raise CacheError(
            f"the results have {len(stated.predicates) - 1} predicates and the annotations have "
            f"{len(own.predicates) - 1}; give the data set that the model was trained on"
        )
    # A few twins in a split that the annotations lack would say too little.
    pairs = [
        (images[row], known[other])
        for name, images in imported.items()
        if 2 * len(dict(twins[name])) >= sum(len(image.relations) > 0 for image in images)
        for row, other in dict(twins[name]).items()
    ]
    classes, predicates = (
        renumbering(*each) for each in zip(_KINDS, stated, own, _count_votes(pairs), strict=True)
    )
    if not pairs and (classes.assumed or predicates.assumed):
        raise CacheError(
            "the annotations lack the imported images, so nothing shows that they number the classes and "
            f"predicates as the model does; {_FIX}"
        )
    train = [image for image, split in zip(known, splits, strict=True) if split == "train"]
    classes.require(np.concatenate([image.labels for image in train]))
    predicates.require(np.concatenate([image.relations[:, 2] for image in train]))
    return Vocabulary(classes.names, predicates.names), [
        renumbered(image, classes, predicates) for image in known
    ]


def _count_votes(twins: Iterable[tuple[AnnotatedImage, AnnotatedImage]]) -> tuple[Votes, Votes]:
    """For classes and for predicates, from images as the results have them and as the annotations do."""
    votes: tuple[Votes, Votes] = Counter(), Counter()
    for image, twin in twins:
        columns = (image.labels, twin.labels), (image.relations[:, 2], twin.relations[:, 2])
        for counts, (numbers, twin_numbers), coincide in zip(
            votes, columns, coinciding(image, twin), strict=True
        ):
            for number, is_same in zip(numbers.tolist(), coincide, strict=True):
                # Boxes that lie on each other, or predicates of one pair, could be taken for each other.
                if len(candidates := set(twin_numbers[is_same].tolist())) == 1:
                    counts[number, candidates.pop()] += 1
    return votes


def _merged(kind: str, first: Names, second: Names, origins: tuple[str, str]) -> Names:
    names = []
    for number, both in enumerate(zip_longest(first, second)):
        given = [name for name in both if name not in (None, str(number))]
        if len(set(map(_key, given))) > 1:
            raise CacheError(
                f"{kind} {number} is {given[0]!r} in {origins[0]} and {given[1]!r} in {origins[1]}; give the "
                "model's own names, or choose another --cache"
            )
        names.append(given[0] if given else str(number))
    return tuple(names)


def _key(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()
