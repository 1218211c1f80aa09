"""Synthetic scenes with a long tail of predicates, in which the pixels tell more than the labels and boxes.

The layout of a pair determines its coarse predicate, and the two classes decide how likely each fine
predicate is. A yellow or cyan patch behind the subject usually marks a fine predicate, without moving any
box. Some patches are missing or wrong, so no method can be always right. Each pair has a quarter of the image
to itself, so that no other patch falls inside its union box.
"""

import json
import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from PIL import Image, ImageDraw

from sbg.core.files import replacing_together
from sbg.datasets.formats.coco import FILE_NAME

SIDE = 128
_CELL = SIDE // 2
_SIZE_JITTER = 4
_PATCH_COLOURS = (None, (255, 225, 0), (0, 235, 255))
# This share of the pairs gets a random patch colour, or no patch, whatever its predicate is.
_RANDOM_PATCH_SHARE = 0.3
_SMALLEST_SIZES = {
    "car": (32, 22),
    "person": (22, 30),
    "bird": (28, 20),
    "tree": (24, 28),
    "house": (28, 26),
    "road": (50, 20),
}


@dataclass(frozen=True)
class _Arrangement:
    """A kind of pair. `predicates` has the coarse one first, then one for each patch colour."""

    subject: str
    target: str
    layout: Literal["on", "near", "above"]
    predicates: dict[str, int]
    """How many of 1,000 relations have each predicate."""


_ARRANGEMENTS = (
    _Arrangement("car", "road", "on", {"on": 250, "parked on": 70, "driving on": 25}),
    _Arrangement("person", "road", "on", {"on": 130, "walking on": 45, "standing on": 10}),
    _Arrangement("bird", "road", "on", {"on": 22, "walking on": 4, "standing on": 14}),
    _Arrangement("person", "house", "near", {"near": 160, "looking at": 15, "walking to": 20}),
    _Arrangement("person", "tree", "near", {"near": 45, "looking at": 30, "walking to": 5}),
    _Arrangement("bird", "house", "above", {"above": 70, "flying over": 40, "landing on": 3}),
    _Arrangement("bird", "tree", "above", {"above": 23, "flying over": 5, "landing on": 14}),
)
CLASSES = tuple(_SMALLEST_SIZES)
PREDICATES = tuple(dict.fromkeys(name for arrangement in _ARRANGEMENTS for name in arrangement.predicates))


@dataclass
class _Thing:
    name: str
    width: int
    height: int
    x: int = 0
    y: int = 0
    patch: tuple[int, int, int] | None = None


def write_scenes(
    folder: Path | str, train: int = 600, val: int = 150, test: int = 250, seed: int = 0
) -> Path:
    """Draw synthetic scenes, and write them into `folder` as a COCO-style data set.

    Each image is 128 pixels square and shows 3 to 7 objects of 6 classes. Each split gets a subfolder with
    its PNG images and its annotation file. A split of 0 scenes is left out. What the scenes of one split show
    does not depend on the size of another split.

    Args:
        folder: where to write the data set. It is created if necessary, and files with the same names are
            replaced.
        train: the number of training scenes.
        val: the number of validation scenes.
        test: the number of test scenes.
        seed: the random seed. The same seed gives the same scenes.

    Returns:
        The folder, which can be given to `sbg init`.

    Raises:
        UserError: if `folder` has a file of the same name that sbg must not replace.
    """
    folder = Path(folder)
    first_id = 0
    for split, count in {"train": train, "val": val, "test": test}.items():
        if count:
            file_names = {image_id: f"{image_id:05}.png" for image_id in range(first_id, first_id + count)}
            with replacing_together(folder / split, [*file_names.values(), FILE_NAME]) as scratch:
                _write_split(scratch, file_names, random.Random(f"{seed} {split}"))
        first_id += count
    return folder


def _write_split(folder: Path, file_names: dict[int, str], rng: random.Random) -> None:
    images: list[dict[str, Any]] = []
    boxes: list[dict[str, Any]] = []
    relations: list[dict[str, Any]] = []
    for image_id, file_name in file_names.items():
        things, triplets = _compose(rng)
        _draw(things, rng).save(folder / file_name, compress_level=1)
        images.append({"id": image_id, "file_name": file_name, "width": SIDE, "height": SIDE})
        for subject, target, predicate in triplets:
            pair = {"subject_id": len(boxes) + subject, "object_id": len(boxes) + target}
            label = {"predicate_id": PREDICATES.index(predicate) + 1}
            relations.append({"id": len(relations), "image_id": image_id} | pair | label)
        for thing in things:
            box = {
                "category_id": CLASSES.index(thing.name) + 1,
                "bbox": [thing.x, thing.y, thing.width, thing.height],
            }
            boxes.append({"id": len(boxes), "image_id": image_id} | box)
    contents = {
        "images": images,
        "annotations": boxes,
        "rel_annotations": relations,
        "categories": [{"id": key, "name": name} for key, name in enumerate(CLASSES, start=1)],
        "rel_categories": [{"id": key, "name": name} for key, name in enumerate(PREDICATES, start=1)],
    }
    (folder / FILE_NAME).write_text(json.dumps(contents), encoding="utf-8")


def _compose(rng: random.Random) -> tuple[list[_Thing], list[tuple[int, int, str]]]:
    """Return three to seven things, and their relations as subject, object and predicate."""
    pairs, singles = rng.choice([(1, 1), (2, 0), (2, 1), (2, 1), (3, 0), (3, 0), (3, 1), (3, 1)])
    cells = rng.sample([(x, y) for x in (0, _CELL) for y in (0, _CELL)], pairs + singles)
    things: list[_Thing] = []
    triplets = []
    for position, (left, top) in enumerate(cells):
        if position < pairs:
            group, predicate = _pair(rng)
            triplets.append((len(things), len(things) + 1, predicate))
        else:
            group = [_thing(rng.choice(("tree", "house", "car")), rng)]
        left += rng.randint(1, _CELL - 1 - max(thing.x + thing.width for thing in group))
        top += rng.randint(1, _CELL - 1 - max(thing.y + thing.height for thing in group))
        for thing in group:
            thing.x += left
            thing.y += top
        things += group
    return things, triplets


def _thing(name: str, rng: random.Random) -> _Thing:
    width, height = (side + rng.randrange(_SIZE_JITTER) for side in _SMALLEST_SIZES[name])
    return _Thing(name, width, height)


def _pair(rng: random.Random) -> tuple[list[_Thing], str]:
    """Return a subject and its object, laid out from the origin, and their predicate."""
    (kind,) = rng.choices(_ARRANGEMENTS, [sum(kind.predicates.values()) for kind in _ARRANGEMENTS])
    subject, target = _thing(kind.subject, rng), _thing(kind.target, rng)
    if kind.layout == "near":
        first, second = rng.sample([subject, target], 2)
        second.x = first.width + rng.randint(2, 5)
        for thing in (subject, target):
            thing.y = max(subject.height, target.height) - thing.height
    else:
        narrow, wide = sorted([subject, target], key=lambda thing: thing.width)
        narrow.x = rng.randint(0, wide.width - narrow.width)
        target.y = subject.height + (-2 if kind.layout == "on" else rng.randint(4, 8))
    ((predicate, subject.patch),) = rng.choices(
        list(zip(kind.predicates, _PATCH_COLOURS, strict=True)), list(kind.predicates.values())
    )
    if rng.random() < _RANDOM_PATCH_SHARE:
        subject.patch = rng.choice(_PATCH_COLOURS)
    return [subject, target], predicate


def _draw(things: list[_Thing], rng: random.Random) -> Image.Image:
    grey = rng.randint(228, 244)
    image = Image.new("RGB", (SIDE, SIDE), (grey, grey, grey))
    # Objects are drawn first, so that each subject appears in front of its object.
    for thing in reversed(things):
        if thing.patch:
            box = (thing.x, thing.y, thing.x + thing.width - 1, thing.y + thing.height - 1)
            ImageDraw.Draw(image).rounded_rectangle(box, radius=3, fill=thing.patch)
        sprite = _sprite(thing.name, thing.width, thing.height)
        image.paste(sprite, (thing.x, thing.y), sprite)
    return image


@cache
def _sprite(name: str, width: int, height: int) -> Image.Image:
    """Draw a thing's shape on a square of 100 pixels and shrink it, which smooths the edges."""
    sprite = Image.new("RGBA", (100, 100))
    pen = ImageDraw.Draw(sprite)
    match name:
        case "car":
            pen.polygon([(20, 44), (34, 2), (66, 2), (80, 44)], fill="#d62828")
            pen.polygon([(33, 42), (40, 14), (60, 14), (67, 42)], fill="white")
            pen.rounded_rectangle((0, 44, 99, 78), radius=10, fill="#d62828")
            for x in (14, 64):
                pen.ellipse((x, 66, x + 22, 99), fill="#222222")
        case "person":
            pen.ellipse((32, 0, 68, 26), fill="#3a3ad0")
            pen.line([(50, 24), (50, 64)], fill="#3a3ad0", width=26)
            pen.line([(4, 56), (50, 32), (96, 56)], fill="#3a3ad0", width=11)
            pen.line([(22, 99), (50, 56), (78, 99)], fill="#3a3ad0", width=15)
        case "bird":
            pen.polygon(
                [(0, 4), (34, 20), (50, 50), (66, 20), (99, 4), (60, 74), (62, 99), (38, 99), (40, 74)],
                "#111111",
            )
            pen.ellipse((41, 24, 59, 54), fill="#111111")
        case "tree":
            pen.rectangle((40, 60, 60, 99), fill="#6b4423")
            pen.ellipse((0, 0, 99, 74), fill="#1f8f3a")
        case "house":
            pen.rectangle((10, 42, 89, 99), fill="#c779c0")
            pen.polygon([(0, 44), (50, 0), (99, 44)], fill="#7b2d8b")
            pen.rectangle((40, 62, 60, 99), fill="#7b2d8b")
        case "road":
            pen.rectangle((0, 0, 99, 99), fill="#6c7078")
            for x in (8, 40, 72):
                pen.rectangle((x, 45, x + 20, 56), fill="white")
    return sprite.resize((width, height), Image.Resampling.LANCZOS)
