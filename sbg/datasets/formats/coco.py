"""COCO's detection format with `rel_annotations` and `rel_categories`: one file, or one for each split."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator

from sbg.datasets.records import Box, FileName, Id, Name, Side, read_json
from sbg.datasets.scene import BACKGROUND, Scene
from sbg.datasets.source import Annotations, SceneBuilder, Source, corners
from sbg.datasets.vocabulary import Vocabulary, with_background
from sbg.errors import UserError

T = TypeVar("T")

FILE_NAME = "_annotations.coco.json"
_SPLIT_FILES = ("{}/" + FILE_NAME, "{}.json", "[!.]*_{}.json")
_SPLIT_NAMES = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}


def _number_bare_names(entries: Any) -> Any:
    if not isinstance(entries, list):
        return entries
    first = 0 if entries[:1] == [BACKGROUND] else 1
    return [
        {"id": key, "name": entry} if isinstance(entry, str) else entry
        for key, entry in enumerate(entries, first)
    ]


@dataclass(slots=True)
class _Category:
    id: Id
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


@dataclass(slots=True)
class _Relation:
    image_id: Id
    subject_id: Id
    object_id: Id
    predicate_id: Id


@dataclass
class Categories:
    categories: list[_Category]
    rel_categories: Annotated[list[_Category], BeforeValidator(_number_bare_names)]


@dataclass
class _File(Categories):
    images: list[_Image]
    annotations: list[_Object]
    rel_annotations: list[_Relation]


@dataclass
class _Graph:
    """One image's records as they are gathered. `rows` maps annotation ids to positions."""

    image: _Image
    rows: dict[str, int] = field(default_factory=dict)
    boxes: list[Box] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    relations: list[tuple[int, int, int]] = field(default_factory=list)


def read(source: Source) -> Annotations:
    """The files of several splits may number their categories differently: names decide."""
    paths = {"train": source.path} if source.path.is_file() else _files_in(source.path)
    classes, predicates = {BACKGROUND: 0}, {BACKGROUND: 0}
    repairs: Counter[str] = Counter()
    graphs = {}
    for split, path in paths.items():
        file = read_json(path, _File)
        own_classes, own_predicates = vocabularies(path, file)
        graphs[split] = _gather(
            path, file, _join(classes, own_classes), _join(predicates, own_predicates), repairs
        )
    class_names = with_background(source.path, "classes", list(classes)[1:])
    predicate_names = with_background(source.path, "predicates", list(predicates)[1:])
    splits = {
        split: [
            _scene(source, SceneBuilder(path, class_names, predicate_names), graph) for graph in graphs[split]
        ]
        for split, path in paths.items()
    }
    return Annotations(class_names, predicate_names, splits, repairs)


def vocabularies(path: Path, file: Categories) -> tuple[Vocabulary, Vocabulary]:
    return (
        Vocabulary.from_ids(path, "classes", ((entry.id, entry.name) for entry in file.categories)),
        Vocabulary.from_ids(path, "predicates", ((entry.id, entry.name) for entry in file.rel_categories)),
    )


def _files_in(folder: Path) -> dict[str, Path]:
    found = {}
    for split, names in _SPLIT_NAMES.items():
        patterns = [pattern.format(name) for name in names for pattern in _SPLIT_FILES]
        if path := next((path for pattern in patterns for path in sorted(folder.glob(pattern))), None):
            found[split] = path
    return found or {"train": _only_file(folder)}


def _only_file(path: Path) -> Path:
    files = sorted(file for file in path.glob("[!.]*.json") if "split" not in file.name)
    usual = [file for file in files if file.name in (FILE_NAME, "annotations.json")]
    if len(usual or files) != 1:
        found = ", ".join(file.name for file in files[:4]) or "none"
        raise UserError(f"{path}: which file holds the annotations? Found {found}; name the file itself")
    return (usual or files)[0]


def _join(positions: dict[str, int], vocabulary: Vocabulary) -> dict[str, int]:
    """Add a file's new names to `positions`, and return where each of its ids lands there."""
    joined = [positions.setdefault(name, len(positions)) for name in vocabulary.names]
    return {key: joined[index] for key, index in vocabulary.indices.items()}


def _gather(
    path: Path, file: _File, classes: dict[str, int], predicates: dict[str, int], repairs: Counter[str]
) -> list[_Graph]:
    def look_up(table: Mapping[str, T], record: Any, key: str, place: str, among: str) -> T:
        if (value := getattr(record, key)) not in table:
            raise UserError(f"{path}: {place} has the unknown {key} {value!r}; use the id of one of {among}")
        return table[value]

    graphs: dict[str, _Graph] = {}
    for position, image in enumerate(file.images):
        if image.id in graphs:
            raise UserError(
                f"{path}: images[{position}] repeats the id {image.id!r}; give each image its own"
            )
        graphs[image.id] = _Graph(image)

    real_classes = {key: index for key, index in classes.items() if index}
    for position, entry in enumerate(file.annotations):
        place = f"annotations[{position}]"
        graph = look_up(graphs, entry, "image_id", place, "the images")
        if entry.id in graph.rows:
            raise UserError(f"{path}: {place} repeats the id {entry.id!r}; give each annotation its own")
        graph.rows[entry.id] = len(graph.boxes)
        graph.boxes.append(entry.bbox)
        graph.labels.append(
            look_up(real_classes, entry, "category_id", place, "the categories, background aside")
        )

    for position, relation in enumerate(file.rel_annotations):
        place = f"rel_annotations[{position}]"
        graph = look_up(graphs, relation, "image_id", place, "the images")
        own = f"the annotations of image {relation.image_id!r}"
        subject_row = look_up(graph.rows, relation, "subject_id", place, own)
        object_row = look_up(graph.rows, relation, "object_id", place, own)
        if predicate := look_up(predicates, relation, "predicate_id", place, "the rel_categories"):
            graph.relations.append((subject_row, object_row, predicate))
        else:
            repairs["relations labelled as background: dropped"] += 1
    return list(graphs.values())


def _scene(source: Source, builder: SceneBuilder, graph: _Graph) -> Scene:
    image = graph.image
    in_subfolder = builder.path.parent != source.folder
    split_folder = builder.path.parent.name if in_subfolder else builder.path.stem.rpartition("_")[2]
    return builder.build(
        image.id,
        f"{split_folder}/{image.file_name}" if in_subfolder else image.file_name,
        (image.width, image.height),
        corners(graph.boxes),
        graph.labels,
        graph.relations,
        source.picture(image.file_name, split_folder, f"{split_folder}/images"),
    )
