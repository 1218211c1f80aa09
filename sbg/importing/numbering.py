"""Converting a data set's numbers of classes and predicates to a model's numbers.

A cache keeps the model's numbers. A class or predicate whose name is not known yet has its number as a name.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from sbg.cache_schema import CacheError
from sbg.cache_schema.header import BACKGROUND, Names, Vocabulary
from sbg.cache_schema.images import AnnotatedImage
from sbg.cache_schema.part import Array
from sbg.overlap.rule import Images, annotations_agree, coinciding, find_same_images

Votes = Counter[tuple[int, int]]
"""How often each (model's number, annotations' number) was seen on the same box or relation."""
Matches = list[tuple[int, int]]
"""Pairs of indices: an image of an imported split, and the same image in the data set."""

_KINDS = ("class", "predicate")
_FIX = "use --dictionary FILE to give the class and predicate names that the model was trained with"
_DATA_FIX = "use --annotations to give the data set that the model was trained on"


def merged_names(first: Vocabulary, second: Vocabulary, origins: tuple[str, str]) -> Vocabulary:
    """Combine the names of two vocabularies, which must agree. `origins` names both in error messages."""
    if len(first.predicates) != len(second.predicates):
        raise CacheError(
            f"the number of predicates is {len(first.predicates) - 1} in {origins[0]} "
            f"and {len(second.predicates) - 1} in {origins[1]}, so they belong to different data sets; "
            f"{_FIX}, or choose another --cache"
        )
    return Vocabulary(*(_merged(*each, origins) for each in zip(_KINDS, first, second, strict=True)))


def numbered(count: int, known: Mapping[int, str] = {}) -> Names:
    return (BACKGROUND, *(known.get(number, str(number)) for number in range(1, count + 1)))


class Renumbering(NamedTuple):
    """The map from the annotations' numbers to the model's, for the classes or for the predicates.

    Attributes:
        kind: `class` or `predicate`.
        names: the model's names, completed from the annotations.
        numbers: the model's number for each number of the annotations, or 0 if the model has none.
        assumed: how many numbers were matched by assumption, without a name or an image to confirm them.
    """

    kind: str
    names: Names
    annotated_names: Names
    numbers: Array
    assumed: int
    is_identity: bool

    def require(self, used: Array) -> None:
        """Refuse the annotations if one of their `used` numbers has no number in the model."""
        if lacking := [
            self.annotated_names[number] for number in np.unique(used) if not self.numbers[number]
        ]:
            raise CacheError(
                f"the annotations use the {self.kind} {lacking[0]!r}, which the model does not have "
                f"(in all, the model lacks {len(lacking)} of the annotations' {self.kind} names); {_DATA_FIX}"
            )


def renumbering(kind: str, stated: Names, annotated: Names, votes: Votes | None = None) -> Renumbering:
    """Match the `annotated` names to the model's `stated` names, by name and by the `votes` of images."""
    places = {_key(name): number for number, name in enumerate(annotated)}
    found = {0: 0}
    for number, name in enumerate(stated):
        if number and name != str(number) and _key(name) in places:
            is_in_place = number < len(annotated) and _key(annotated[number]) == _key(name)
            found[number] = number if is_in_place else places[_key(name)]
    for number, other in dict(pair for pair, _ in reversed(votes.most_common() if votes else [])).items():
        if found.setdefault(number, other) != other:
            raise CacheError(
                f"{kind} {number} of the imported results is called {stated[number]!r}, "
                f"but the annotations of the same images say {annotated[other]!r}; "
                "import the results file into a new cache, "
                "either with the --dictionary that the model was trained with or without --dictionary"
            )
    if len(taken := set(found.values())) < len(found):
        twice = Counter(found.values()).most_common(1)[0][0]
        raise CacheError(
            f"several of the model's {kind} numbers stand for the same {kind} of the annotations, "
            f"{annotated[twice]!r}; {_DATA_FIX}"
        )
    unnamed = [number for number, name in enumerate(stated) if number not in found and name == str(number)]
    left = [number for number in range(len(annotated)) if number not in taken]
    if all(number == other for number, other in found.items()) and set(unnamed) <= set(left):
        found |= {number: number for number in unnamed}
    elif len(unnamed) == len(left) == 1:
        found[unnamed[0]] = left[0]
    elif unnamed:
        raise CacheError(
            f"the model and the annotations use different {kind} numbers, "
            f"and sbg cannot find the name of the model's {kind} {unnamed[0]}; {_FIX}"
        )
    names = [
        annotated[found[number]] if name == str(number) and number in found else name
        for number, name in enumerate(stated)
    ]
    # A results file does not show how many classes there are, so the annotations' other classes are added.
    if kind == "class" and len(found) == len(stated):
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
    """Return `image` with the model's numbers for its classes and predicates."""
    if classes.is_identity and predicates.is_identity:
        return image
    relations = np.column_stack([image.relations[:, :2], predicates.numbers[image.relations[:, 2]]])
    return replace(image, labels=classes.numbers[image.labels], relations=relations)


def find_matches(images: Images, known: Images, splits: Sequence[str]) -> Matches:
    """Find the imported `images` in the data set, without using any class or predicate.

    The frames of a fixed camera have no rare boxes. They are found if they come in the data set's order.

    Args:
        known, splits: the data set's images, and the split of each image.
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
    annotated: Vocabulary,
    known: Images,
    splits: Sequence[str],
    imported: Mapping[str, Images],
    matches: Mapping[str, Matches],
) -> tuple[Vocabulary, list[AnnotatedImage]]:
    """Return the model's names, completed from a data set, and the data set's images in the model's numbers.

    Args:
        stated: the model's names, as far as they are known. None if no outputs and no dictionary were given.
        annotated, known, splits: the data set's names, its images, and the split of each image.
        matches: the result of `find_matches` for each `imported` split.
    """
    stated = stated or annotated
    if stated.predicates == numbered(len(stated.predicates) - 1) and len(stated.predicates) != len(
        annotated.predicates
    ):
        raise CacheError(
            f"the imported results have {len(stated.predicates) - 1} predicates, "
            f"but the annotations have {len(annotated.predicates) - 1} predicates; {_DATA_FIX}"
        )
    # A split is used only if at least half of its images were found. A few matches are too little evidence.
    pairs = [
        (images[row], known[other])
        for name, images in imported.items()
        if 2 * len(dict(matches[name])) >= sum(len(image.relations) > 0 for image in images)
        for row, other in dict(matches[name]).items()
    ]
    classes, predicates = (
        renumbering(*arguments)
        for arguments in zip(_KINDS, stated, annotated, _count_votes(pairs), strict=True)
    )
    if not pairs and (classes.assumed or predicates.assumed):
        raise CacheError(
            "the annotations do not contain the imported images, so sbg cannot check that the annotations "
            f"and the model use the same numbers for classes and predicates; {_FIX}"
        )
    train = [image for image, split in zip(known, splits, strict=True) if split == "train"]
    classes.require(np.concatenate([image.labels for image in train]))
    predicates.require(np.concatenate([image.relations[:, 2] for image in train]))
    return Vocabulary(classes.names, predicates.names), [
        renumbered(image, classes, predicates) for image in known
    ]


def _count_votes(matches: Iterable[tuple[AnnotatedImage, AnnotatedImage]]) -> tuple[Votes, Votes]:
    """Count the votes for classes and for predicates. Each match is an imported image and its annotation."""
    votes: tuple[Votes, Votes] = Counter(), Counter()
    for image, annotated in matches:
        columns = (image.labels, annotated.labels), (image.relations[:, 2], annotated.relations[:, 2])
        for counts, (numbers, annotated_numbers), coincide in zip(
            votes, columns, coinciding(image, annotated), strict=True
        ):
            for number, is_same in zip(numbers.tolist(), coincide, strict=True):
                # Equal boxes, or several predicates of one pair, could be confused, so they give no vote.
                if len(candidates := set(annotated_numbers[is_same].tolist())) == 1:
                    counts[number, candidates.pop()] += 1
    return votes


def _merged(kind: str, first: Names, second: Names, origins: tuple[str, str]) -> Names:
    names = []
    for number, both in enumerate(zip_longest(first, second)):
        given = [name for name in both if name not in (None, str(number))]
        if len(set(map(_key, given))) > 1:
            raise CacheError(
                f"{kind} {number} is {given[0]!r} in {origins[0]} and {given[1]!r} in {origins[1]}; "
                f"{_FIX}, or choose another --cache"
            )
        names.append(given[0] if given else str(number))
    return tuple(names)


def _key(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()
