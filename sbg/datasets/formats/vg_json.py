"""Visual Genome's own JSON (Krishna et al., 2017), cut down to its most frequent classes and predicates."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, Field

from sbg.core.errors import UserError
from sbg.datasets.building import Annotations, SceneBuilder
from sbg.datasets.contents import Contents
from sbg.datasets.formats import vg_images
from sbg.datasets.records import Coordinate, read_text
from sbg.datasets.scene import Scene, Splits
from sbg.datasets.sizes import corrected_sizes
from sbg.datasets.source import Source
from sbg.datasets.vocabulary import Kind, with_background

CONTENTS = (Contents.VG_SCENE_GRAPHS, Contents.VG_RELATIONSHIPS)
ENTRIES = ("top_classes", "top_predicates", "class_aliases", "predicate_aliases")
"""The entries under `[data]` that only this format reads."""

_TOP_CLASSES, _TOP_PREDICATES = 150, 50
_TRAINING_SHARE = 0.7
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)

# Object ids must be numbers, since turning millions of ids into text would take most of the loading time.
_ObjectId = Annotated[int, Field(gt=-(2**63), lt=2**63)]


@dataclass(slots=True)
class _Object:
    object_id: Annotated[_ObjectId, Field(validation_alias=AliasChoices("object_id", "id"))]
    x: Coordinate
    y: Coordinate
    w: Coordinate
    h: Coordinate
    names: Annotated[list[str] | str, Field(validation_alias=AliasChoices("names", "name"))]
    merged_object_ids: list[_ObjectId] = field(default_factory=list)


@dataclass(slots=True)
class _Objects:
    """A record of objects.json."""

    image_id: vg_images.ImageId
    objects: list[_Object]


@dataclass(slots=True)
class _Link:
    predicate: str
    subject_id: int
    object_id: int


@dataclass(slots=True)
class _SceneGraph(_Objects):
    relationships: list[_Link]


@dataclass(slots=True)
class _Relationship:
    predicate: str
    subject: _Object
    object: _Object


@dataclass(slots=True)
class _Relationships:
    """A record of relationships.json. Some files also list the objects here."""

    image_id: vg_images.ImageId
    relationships: list[_Relationship]
    objects: list[_Object] = field(default_factory=list)


_Record = TypeVar("_Record", bound=_Objects | _Relationships)


class _Graph(NamedTuple):
    """One image before the vocabulary is known. It is compact, because there are millions of objects.

    Attributes:
        boxes: (N, 4) x, y, w, h.
        names: the names of each box.
        ids: (ids, 2) an object's id, or an id that was merged into the object, and its row of `boxes`.
        pairs: (R, 2) the rows of subject and object in `boxes`, or -1 for an unknown object.
        predicates: the predicate name of each of the R relations.
    """

    boxes: NDArray[np.float64]
    names: list[tuple[str, ...]]
    ids: NDArray[np.int64]
    pairs: NDArray[np.int64]
    predicates: list[str]


_EMPTY = _Graph(np.zeros((0, 4)), [], np.zeros((0, 2), np.int64), np.zeros((0, 2), np.int64), [])


def read(source: Source) -> Annotations:
    """Read scene_graphs.json, or else relationships.json together with objects.json if that exists."""
    path = source.annotation_file("scene_graphs.json", *CONTENTS)
    list_path = vg_images.image_list(source)
    images = {image.image_id: image for image in source.read_records(list_path, vg_images.ListedImage)}
    repairs: Counter[str] = Counter()
    graphs = _read_graphs(source, path, repairs)
    if unlisted := next((key for key in graphs if key not in images), None):
        raise UserError(
            f"{list_path}: image {unlisted!r} of {path.name} is not listed; add the image and its size"
        )

    keys = [key for key in images if key in graphs]
    intact = [key for key in keys if key not in vg_images.CORRUPT_IDS]
    if is_whole := len(intact) == vg_images.INTACT_IMAGES:
        repairs["images were left out, because their files are corrupt in Visual Genome"] += len(keys) - len(
            intact
        )
        keys = intact
    class_counts = Counter(name for key in keys for names in graphs[key].names for name in names)
    predicate_counts = Counter(name for key in keys for name in graphs[key].predicates)
    classes = _most_frequent(path, "classes", class_counts, source.data.top_classes or _TOP_CLASSES)
    predicates = _most_frequent(
        path, "predicates", predicate_counts, source.data.top_predicates or _TOP_PREDICATES
    )
    apply_vocabulary = _VocabularyFilter(classes, predicates, class_counts, repairs)

    places = {key: images[key].locate(source) for key in keys}
    listed = {name: (file, (images[key].width, images[key].height)) for key, (name, file) in places.items()}
    sizes = corrected_sizes(source, listed, repairs)
    builder = SceneBuilder(source, path, classes, predicates, "xywh")
    scenes = [
        builder.build(key, name, sizes.get(name, listed[name][1]), *apply_vocabulary(graphs[key]), file)
        for key, (name, file) in places.items()
    ]
    builder.checked(scenes)
    splits = _as_vg150(scenes) if is_whole else {"train": scenes}
    corrupt_ids = vg_images.CORRUPT_IDS if is_whole else frozenset()
    return Annotations(classes, predicates, splits, repairs, is_public=True, corrupt_ids=corrupt_ids)


def _as_vg150(scenes: list[Scene]) -> Splits:
    """Split the scenes as VG150 does, so that no test image of VG150 is trained on."""
    first_test = int(len(scenes) * _TRAINING_SHARE)
    return vg_images.with_usual_validation({"train": scenes[:first_test], "test": scenes[first_test:]})


def _read_graphs(source: Source, path: Path, repairs: Counter[str]) -> dict[str, _Graph]:
    class_name = _name_resolver(source, source.data.class_aliases)
    predicate_name = _name_resolver(source, source.data.predicate_aliases)

    @cache
    def class_names(written: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(class_name, written)))

    def extended(graph: _Graph, objects: Sequence[_Object], links: Sequence[_Link]) -> _Graph:
        """Return `graph` with the `objects` that it lacks added, and with `links` as its relations."""
        rows, boxes, names = dict(graph.ids.tolist()), graph.boxes.tolist(), list(graph.names)
        with_several_boxes = set()
        for entry in objects:
            box = [entry.x, entry.y, entry.w, entry.h]
            if entry.object_id not in rows:
                rows[entry.object_id] = len(boxes)
                boxes.append(box)
                written = (entry.names,) if isinstance(entry.names, str) else tuple(entry.names)
                names.append(class_names(written))
            elif box != boxes[rows[entry.object_id]]:
                with_several_boxes.add(entry.object_id)
        repairs["object ids have several boxes, so sbg uses the first box"] += len(with_several_boxes)
        for entry in objects:
            for merged in entry.merged_object_ids:
                rows.setdefault(merged, rows[entry.object_id])
        pairs = [(rows.get(link.subject_id, -1), rows.get(link.object_id, -1)) for link in links]
        return _Graph(
            np.array(boxes, np.float64).reshape(-1, 4),
            names,
            np.array(list(rows.items()), np.int64).reshape(-1, 2),
            np.array(pairs, np.int64).reshape(-1, 2),
            [predicate_name(link.predicate) for link in links],
        )

    if source.contents(path) is not Contents.VG_RELATIONSHIPS:
        records = _unique_records(source, path, _SceneGraph)
        return {image.image_id: extended(_EMPTY, image.objects, image.relationships) for image in records}
    graphs = {}
    if source.holding(Contents.VG_OBJECTS) or source.find("objects.json"):
        objects_path = source.companion("the list of objects", Contents.VG_OBJECTS, "objects.json")
        for image in _unique_records(source, objects_path, _Objects):
            graphs[image.image_id] = extended(_EMPTY, image.objects, [])
    for record in _unique_records(source, path, _Relationships):
        relationships = record.relationships
        objects = record.objects + [entry for link in relationships for entry in (link.subject, link.object)]
        links = [
            _Link(link.predicate, link.subject.object_id, link.object.object_id) for link in relationships
        ]
        graphs[record.image_id] = extended(graphs.get(record.image_id, _EMPTY), objects, links)
    return graphs


def _unique_records(source: Source, path: Path, schema: type[_Record]) -> Iterator[_Record]:
    seen = set()
    for position, record in enumerate(source.read_records(path, schema)):
        if record.image_id in seen:
            raise UserError(
                f"{path}: entry [{position}] repeats the image {record.image_id!r}; merge the two entries"
            )
        seen.add(record.image_id)
        yield record


def _normalise(name: str) -> str:
    """Return a name in lower case and Unicode form NFKC, without punctuation, and with single spaces."""
    name = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", unicodedata.normalize("NFKC", name))
    return " ".join(name.lower().translate(_WITHOUT_PUNCTUATION).split())


def _name_resolver(source: Source, path: Path | None) -> Callable[[str], str]:
    """Return a function that normalises a name, and replaces an alias by the first on its line of `path`."""
    aliases: dict[str, str] = {}
    if path:
        for line in read_text(source.note(path)).splitlines():
            names = [name for name in map(_normalise, re.split("[,;\t]", line)) if name]
            if len(names) > 1:
                aliases |= dict.fromkeys(names, aliases.get(names[0], names[0]))
        if not aliases:
            raise UserError(f"{path}: no line has two names; write each line as NAME,ALIAS,ALIAS")
    return cache(lambda written: aliases.get(name := _normalise(written), name))


def _most_frequent(path: Path, kind: Kind, counts: Counter[str], limit: int) -> tuple[str, ...]:
    """Return the `limit` most frequent names in alphabetical order, which also breaks ties of frequency."""
    ranked = sorted(filter(None, counts), key=lambda name: (-counts[name], name))
    return with_background(path, kind, sorted(ranked[:limit]))


class _VocabularyFilter:
    """A filter that keeps a graph's boxes and relations within a vocabulary, and counts what it drops."""

    def __init__(
        self, classes: Sequence[str], predicates: Sequence[str], counts: Counter[str], repairs: Counter[str]
    ) -> None:
        self._classes = {name: index for index, name in enumerate(classes) if index}
        self._predicates = {name: index for index, name in enumerate(predicates) if index}
        self._counts, self._repairs = counts, repairs

    def __call__(self, graph: _Graph) -> tuple[NDArray, NDArray, NDArray]:
        labels = np.array([self._label(names) for names in graph.names], np.int64)
        predicates = np.array([self._predicates.get(name, 0) for name in graph.predicates], np.int64)
        is_kept = labels > 0
        # An unknown object has the index -1, which selects the appended last entry.
        rows = np.append(np.where(is_kept, np.cumsum(is_kept) - 1, -1), -1)
        relations = np.column_stack([rows[graph.pairs], predicates])
        relations = relations[(relations[:, :2] >= 0).all(axis=1) & (predicates > 0)]
        unknown = int((graph.pairs < 0).any(axis=1).sum())
        self._repairs["boxes were dropped, because their class is too rare"] += int((~is_kept).sum())
        self._repairs["relations were dropped, because their image lacks their subject or object"] += unknown
        self._repairs["relations were dropped, because a class or the predicate is too rare"] += (
            len(predicates) - len(relations) - unknown
        )
        return graph.boxes[is_kept], labels[is_kept], relations

    def _label(self, names: tuple[str, ...]) -> int:
        """Return the class of the most frequent of a box's names, or 0 if none of them is a class."""
        kept = [name for name in names if name in self._classes]
        return self._classes[max(kept, key=self._counts.__getitem__)] if kept else 0
