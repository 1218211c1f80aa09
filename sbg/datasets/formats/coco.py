"""COCO's detection format with `rel_annotations` and `rel_categories`: one file, or one for each split."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator

from sbg.cache_schema.header import BACKGROUND
from sbg.core.boxes import BoxFormat
from sbg.core.conventions import is_background, option
from sbg.core.errors import UserError
from sbg.datasets.building import Annotations, SceneBuilder
from sbg.datasets.contents import Contents
from sbg.datasets.records import Box, BoxMode, FileName, Id, Name, Side
from sbg.datasets.scene import Scene
from sbg.datasets.source import Source
from sbg.datasets.split_names import splits_in
from sbg.datasets.vocabulary import NamesById, with_background

T = TypeVar("T")

FILE_NAME = "_annotations.coco.json"
_SPLIT_FILES = ("{}.json", "{}/" + FILE_NAME, "*_{}.json")
_SPLIT_NAMES = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}


def _name_bare_strings(entries: Any) -> Any:
    if not isinstance(entries, list):
        return entries
    return [{"id": None, "name": entry} if isinstance(entry, str) else entry for entry in entries]


@dataclass(slots=True)
class _Category:
    id: Id
    name: Name


@dataclass(slots=True)
class _Predicate:
    id: Id | None
    """None if the entry is a plain string. Its position in the list then gives its id."""
    name: Name


@dataclass(slots=True)
class _Image:
    id: Id
    file_name: FileName
    width: Side
    height: Side


@dataclass(slots=True)
class _Object:
    id: Id
    image_id: Id
    category_id: Id
    bbox: Box
    bbox_mode: BoxMode | None = None


@dataclass(slots=True)
class _Relation:
    image_id: Id
    subject_id: Id
    object_id: Id
    predicate_id: Id


_Predicates = Annotated[list[_Predicate], BeforeValidator(_name_bare_strings)]


@dataclass
class Categories:
    """A file that serves as a dictionary of names."""

    categories: list[_Category]
    rel_categories: _Predicates
    rel_annotations: list[_Relation] = field(default_factory=list)


@dataclass
class Detections:
    """A plain COCO file."""

    categories: list[_Category]
    images: list[_Image]
    annotations: list[_Object]


@dataclass
class _File(Detections):
    rel_categories: _Predicates
    rel_annotations: list[_Relation]


@dataclass
class _Graph:
    """One image's records, collected while the file is read. `rows` maps annotation ids to box indices."""

    image: _Image
    rows: dict[str, int] = field(default_factory=dict)
    boxes: list[Box] = field(default_factory=list)
    box_formats: list[BoxFormat | None] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    relations: list[tuple[int, int, int]] = field(default_factory=list)


def read(source: Source) -> Annotations:
    """Read a COCO-style data set. Categories are matched by name, since each file may use different ids."""
    paths = {"train": source.path} if source.path.is_file() else _files_in(source)
    classes, predicates = {BACKGROUND: 0}, {BACKGROUND: 0}
    repairs: Counter[str] = Counter()
    graphs = {}
    for split, path in paths.items():
        file = source.read_json(path, _File)
        file_classes, file_predicates = vocabularies(path, file, source.data.first_predicate)
        graphs[split] = gather_objects(path, file, join(classes, file_classes))
        _gather_relations(path, file, graphs[split], join(predicates, file_predicates), repairs)
    class_names = with_background(source.path, "classes", list(classes)[1:])
    predicate_names = with_background(source.path, "predicates", list(predicates)[1:])
    splits = {}
    for split, path in paths.items():
        builder = SceneBuilder(source, path, class_names, predicate_names, "xywh")
        splits[split] = scenes_of(source, builder, path, split, graphs[split])
    return Annotations(class_names, predicate_names, splits, repairs)


def vocabularies(
    path: Path, file: Categories | _File, first_predicate: int | None = None
) -> tuple[NamesById, NamesById]:
    """Return the classes and the predicates of a COCO-style file.

    Predicates that are listed as plain strings count from `first_predicate`, or from 1 if that is None. A
    background at the start of the list is not counted.
    """
    first, entries = 1 if first_predicate is None else first_predicate, file.rel_categories
    in_use = {relation.predicate_id for relation in file.rel_annotations}
    if first:  # By convention, relations with predicate id 0 are examples of the background.
        in_use.discard("0")
    if entries and entries[0].id is None:
        needs_every_name = str(first + len(entries) - 1) in in_use
        if is_background(entries[0].name, is_in_use=needs_every_name):
            first, entries = (0, entries) if first else (0, entries[1:])
        elif needs_every_name:
            in_use.add(str(first))
    predicates = ((entry.id or str(key), entry.name) for key, entry in enumerate(entries, first))
    return classes_of(path, file.categories), NamesById.from_ids(path, "predicates", predicates, in_use)


def classes_of(path: Path, categories: list[_Category]) -> NamesById:
    return NamesById.from_ids(path, "classes", ((entry.id, entry.name) for entry in categories))


def _files_in(source: Source) -> dict[str, Path]:
    """Return each split's file. If none has relations, return plain COCO files, to report what they lack."""
    contents = Contents.COCO if source.holding(Contents.COCO) else Contents.COCO_WITHOUT_RELATIONS
    return source.by_split(contents, *_SPLIT_FILES, words=_SPLIT_NAMES)


def join(positions: dict[str, int], vocabulary: NamesById) -> dict[str, int]:
    """Add a file's new names to `positions`, and return the position of each of the file's ids."""
    joined = [positions.setdefault(name, len(positions)) for name in vocabulary.names]
    return {key: joined[index] for key, index in vocabulary.indices.items()}


def _look_up(path: Path, table: Mapping[str, T], record: Any, key: str, place: str, among: str) -> T:
    if (value := getattr(record, key)) not in table:
        raise UserError(f"{path}: {place} has the unknown {key} {value!r}; use the id of one of {among}")
    return table[value]


def gather_objects(path: Path, file: Detections, classes: dict[str, int]) -> dict[str, _Graph]:
    """Collect the boxes and labels by image id, in file order. `classes` maps category ids to labels."""
    graphs: dict[str, _Graph] = {}
    for position, image in enumerate(file.images):
        if image.id in graphs:
            raise UserError(
                f"{path}: images[{position}] repeats the id {image.id!r}; give each image a different id"
            )
        graphs[image.id] = _Graph(image)

    real_classes = {key: index for key, index in classes.items() if index}
    for position, entry in enumerate(file.annotations):
        place = f"annotations[{position}]"
        graph = _look_up(path, graphs, entry, "image_id", place, "the images")
        if entry.id in graph.rows:
            raise UserError(
                f"{path}: {place} repeats the id {entry.id!r}; give each annotation a different id"
            )
        graph.rows[entry.id] = len(graph.boxes)
        graph.boxes.append(entry.bbox)
        graph.box_formats.append(entry.bbox_mode)
        graph.labels.append(
            _look_up(
                path, real_classes, entry, "category_id", place, "the categories other than the background"
            )
        )
    return graphs


def _gather_relations(
    path: Path, file: _File, graphs: dict[str, _Graph], predicates: dict[str, int], repairs: Counter[str]
) -> None:
    among_predicates = "the rel_categories"
    if any(entry.id is None for entry in file.rel_categories):
        among_predicates += (
            f", where names without an id count from 1 unless you pass {option('first_predicate', 0)}"
        )
    names = {entry.id: entry.name for entry in file.rel_categories}
    for position, relation in enumerate(file.rel_annotations):
        place = f"rel_annotations[{position}]"
        graph = _look_up(path, graphs, relation, "image_id", place, "the images")
        among_boxes = f"the annotations of image {relation.image_id!r}"
        subject_row = _look_up(path, graph.rows, relation, "subject_id", place, among_boxes)
        object_row = _look_up(path, graph.rows, relation, "object_id", place, among_boxes)
        if predicate := _look_up(path, predicates, relation, "predicate_id", place, among_predicates):
            graph.relations.append((subject_row, object_row, predicate))
        else:
            name = names.get(relation.predicate_id, "background")
            repairs[f"relations were dropped, because their predicate {name!r} means the background"] += 1


def _image_folders(source: Source, path: Path, split: str) -> tuple[str, tuple[str, ...]]:
    """Return the prefix for the image names of the file `path`, and the folders to search for the images."""
    is_in_own_folder = path.parent != source.folder and splits_in(path.parent.name)
    split_folder = path.parent.name if is_in_own_folder else path.stem.rpartition("_")[2]
    names = dict.fromkeys(
        [split_folder, split_folder.lower(), *([split] if split in splits_in(path.name) else [])]
    )
    return f"{split_folder}/" if is_in_own_folder else "", tuple(
        name + end for name in names for end in ("", "/images")
    )


def scenes_of(
    source: Source, builder: SceneBuilder, path: Path, split: str, graphs: dict[str, _Graph], *folders: str
) -> list[Scene]:
    """Build the scenes of the COCO file `path`. Images are sought in the split's folders, then `folders`."""
    prefix, split_folders = _image_folders(source, path, split)
    scenes = [
        builder.build(
            graph.image.id,
            prefix + graph.image.file_name,
            (graph.image.width, graph.image.height),
            graph.boxes,
            graph.labels,
            graph.relations,
            source.image_path(graph.image.file_name, *split_folders, *folders),
            graph.box_formats,
        )
        for graph in graphs.values()
    ]
    return builder.checked(scenes, path)
