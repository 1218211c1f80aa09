"""Drawing the splits that a data set lacks: seeded, stratified, and with look-alike images kept together."""

from collections import Counter
from collections.abc import Mapping
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from sbg.core.console import progress
from sbg.core.errors import UserError
from sbg.datasets.images import thumbnail
from sbg.datasets.scene import SPLITS, Scene, Splits
from sbg.overlap.groups import group_look_alikes

TEST_SHARE = 0.30
VALIDATION_SHARE = 0.16
MAX_VALIDATION_IMAGES = 5_000
_SEED = 0

Sides = dict[int, str]
"""The split ("side") that each scene is assigned to, keyed by `id(scene)`."""


def draw_missing_splits(
    path: Path, splits: Splits, known: Mapping[int, str], repairs: Counter[str]
) -> Splits:
    """Return `splits` with a missing `test` and a missing `val` drawn from `train`.

    Args:
        known: the splits that some scenes must stay in, keyed by `id(scene)`. The other scenes are shared out
            in the usual proportions.
    """
    pool, missing = splits["train"], [split for split in ("test", "val") if split not in splits]
    if (related := _count_related(pool)) <= len(missing):
        raise UserError(
            f"{path}: only {related} training images have a relation, "
            f"which is too few to split off {' and '.join(missing)}; annotate more images"
        )
    drawn = _draw_images(pool, missing, known)
    thumbnails = [
        thumbnail(scene) if scene.file_digest else None for scene in progress(pool, "Comparing images")
    ]
    index_groups = group_look_alikes([scene.annotated_image() for scene in pool], thumbnails)
    groups = [[pool[index] for index in group] for group in index_groups]
    sides = _keep_groups_together(groups, drawn, known)
    repairs[
        "images look alike or share a folder, as frames of one video do, but are in different splits; "
        + (
            "rename the saved split file to draw new splits"
            if known
            else "sbg divided them by folder, or else in the order of their names"
        )
    ] += sum(len(group) for group in groups if len({sides[id(scene)] for scene in group}) > 1)
    splits = splits | {
        split: [scene for scene in pool if sides[id(scene)] == split] for split in ("train", *missing)
    }
    return {split: splits[split] for split in SPLITS}


def _draw_images(pool: list[Scene], missing: list[str], known: Mapping[int, str]) -> Sides:
    """Assign each image to a split on its own, ignoring which images look alike."""
    sides: Sides = {}
    for split in missing:
        related = [scene for scene in pool if len(scene.relations)]
        new = [scene for scene in related if id(scene) not in known]
        held_out = {id(scene) for scene in pool if known.get(id(scene)) == split}
        count = _size_of(split, len(related)) - _size_of(split, len(related) - len(new))
        if held_out.isdisjoint(map(id, related)):
            count = max(1, count)
        held_out |= _stratified_sample(new if len(new) >= count else related, count)
        sides |= dict.fromkeys(held_out, split)
        pool = [scene for scene in pool if id(scene) not in held_out]
    return sides | dict.fromkeys(map(id, pool), "train")


def _keep_groups_together(groups: list[list[Scene]], drawn: Sides, known: Mapping[int, str]) -> Sides:
    """Change the draw as little as is needed to put each group into a single split."""
    wanted = Counter(drawn[id(scene)] for group in groups for scene in group if len(scene.relations))
    settled: list[tuple[Scene, str]] = []
    undivided, divided = [], []
    for group in groups:
        if known_sides := Counter(drawn[id(scene)] for scene in group if id(scene) in known):
            ((commonest, _),) = known_sides.most_common(1)
            settled += [(scene, drawn[id(scene)] if id(scene) in known else commonest) for scene in group]
        elif len({drawn[id(scene)] for scene in group}) == 1:
            undivided.append(group)
        else:
            divided.append(group)

    placed = _place(
        divided, [*settled, *((scene, drawn[id(scene)]) for group in undivided for scene in group)], wanted
    )
    movable = [*divided, *undivided]
    while not _is_balanced(placed, wanted):
        placed = _place(movable, settled, wanted)
        largest = max(movable, key=_count_related, default=[])
        if _is_balanced(placed, wanted) or _count_related(largest) < 2:
            break
        movable = [*(group for group in movable if group is not largest), *_cut(largest, wanted)]
    return {id(scene): side for scene, side in placed}


def _place(
    groups: list[list[Scene]], placed: list[tuple[Scene, str]], wanted: Counter[str]
) -> list[tuple[Scene, str]]:
    """Return `placed` plus `groups`, largest first, each put into the split that lacks the most images."""
    placed, lacking = list(placed), wanted.copy()
    lacking.subtract(side for scene, side in placed if len(scene.relations))
    train_predicates = _predicates([scene for scene, side in placed if side == "train"])
    shuffled = [groups[position] for position in _permutation(len(groups))]
    groups_left = sum(_count_related(group) > 0 for group in groups)
    for group in sorted(shuffled, key=_count_related, reverse=True):
        size, sides = _count_related(group), [side for side in SPLITS if side in wanted]
        empty = [side for side in sides if lacking[side] == wanted[side]]
        if 0 < groups_left <= len(empty):
            sides = empty
        elif not size or (size <= lacking["train"] and not _predicates(group) <= train_predicates):
            sides = ["train"]
        side = max(sides, key=lacking.__getitem__)
        placed += [(scene, side) for scene in group]
        lacking[side] -= size
        groups_left -= 1
        if side == "train":
            train_predicates |= _predicates(group)
    return placed


def _is_balanced(placed: list[tuple[Scene, str]], wanted: Counter[str]) -> bool:
    """Return whether each split has at least a third of the images that it should have."""
    counts = Counter(side for scene, side in placed if len(scene.relations))
    return all(3 * counts[side] >= count for side, count in wanted.items())


def _cut(group: list[Scene], wanted: Counter[str]) -> list[list[Scene]]:
    """Divide a group that is too large for any split: by folder, or else into a run of images per split."""
    folders: dict[str, list[Scene]] = {}
    for scene in group:
        folders.setdefault(scene.file_name.rpartition("/")[0], []).append(scene)
    if len(folders) > 1:
        return list(folders.values())
    related = [position for position, scene in enumerate(group) if len(scene.relations)]
    shares = (
        end / wanted.total() for end in accumulate(wanted[side] for side in SPLITS) if end < wanted.total()
    )
    starts = {related[min(max(1, round(share * len(related))), len(related) - 1)] for share in shares}
    return [group[start:stop] for start, stop in pairwise([0, *sorted(starts), len(group)])]


def _count_related(scenes: list[Scene]) -> int:
    return sum(len(scene.relations) > 0 for scene in scenes)


def _predicates(scenes: list[Scene]) -> set[int]:
    return {predicate for scene in scenes for predicate in scene.relations[:, 2].tolist()}


def _permutation(count: int) -> list[int]:
    # RandomState, unlike Generator, promises the same numbers in every NumPy version.
    return np.random.RandomState(_SEED).permutation(count).tolist()


def _size_of(split: str, images: int) -> int:
    return round(
        images * TEST_SHARE if split == "test" else min(images * VALIDATION_SHARE, MAX_VALIDATION_IMAGES)
    )


def _stratified_sample(scenes: list[Scene], count: int) -> set[int]:
    """Sample `count` scenes that have relations, and return `id(scene)` for each.

    Scenes are grouped by their rarest predicate, and each group gives its share. Where the numbers allow it,
    one image of each predicate stays out of the sample, so that the predicate can be learned.
    """
    related = sorted((scene for scene in scenes if len(scene.relations)), key=lambda scene: scene.file_name)
    related = [related[position] for position in _permutation(len(related))]
    predicates = [set(scene.relations[:, 2].tolist()) for scene in related]
    images_with = Counter(predicate for in_image in predicates for predicate in in_image)
    rarest = [min((images_with[predicate], predicate) for predicate in in_image) for in_image in predicates]

    kept_predicates: set[int] = set()
    spare = len(related) - count
    candidates = []
    for position in sorted(range(len(related)), key=rarest.__getitem__):
        if spare and not predicates[position] <= kept_predicates:
            kept_predicates |= predicates[position]
            spare -= 1
        else:
            candidates.append(related[position])
    return {id(candidates[(2 * step + 1) * len(candidates) // (2 * count)]) for step in range(count)}
