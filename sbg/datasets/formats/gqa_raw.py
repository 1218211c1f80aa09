"""GQA's own scene graph files (Hudson and Manning, 2019), cut down to the paper's vocabulary."""

from collections import Counter
from dataclasses import dataclass, field

from sbg.cache_schema.header import BACKGROUND
from sbg.core.errors import UserError
from sbg.datasets.building import Annotations, SceneBuilder
from sbg.datasets.contents import Contents
from sbg.datasets.public_names import GQA_CLASSES, GQA_PREDICATES
from sbg.datasets.records import Coordinate, Id, Name, Side
from sbg.datasets.scene import Scene
from sbg.datasets.source import Source

_CLASS_INDICES = {name: index for index, name in enumerate(GQA_CLASSES, start=1)}
_PREDICATE_INDICES = {name: index for index, name in enumerate(GQA_PREDICATES, start=1)}


@dataclass(slots=True)
class _Relation:
    name: Name
    object: Id


@dataclass(slots=True)
class _Object:
    name: Name
    x: Coordinate
    y: Coordinate
    w: Coordinate
    h: Coordinate
    relations: list[_Relation] = field(default_factory=list)


@dataclass(slots=True)
class _Image:
    width: Side
    height: Side
    objects: dict[str, _Object]


def read(source: Source) -> Annotations:
    """Read all GQA files into one pool, as the paper does. Its split is not published, so sbg draws one."""
    if source.path.is_file() and source.contents(source.path) is Contents.GQA:
        paths = [source.path]
    else:
        paths = sorted(
            source.glob("*sceneGraphs.json") or source.by_split(Contents.GQA, "{}_sceneGraphs.json").values()
        )
    classes, predicates = (BACKGROUND, *GQA_CLASSES), (BACKGROUND, *GQA_PREDICATES)
    repairs: Counter[str] = Counter()
    scenes = []
    for path in paths:
        builder = SceneBuilder(source, path, classes, predicates, "xywh")
        images = source.read_json(path, dict[Id, _Image])
        scenes += builder.checked(
            [_scene(source, builder, key, image, repairs) for key, image in images.items()]
        )
    return Annotations(classes, predicates, {"train": scenes}, repairs, is_public=True)


def _scene(
    source: Source, builder: SceneBuilder, image_id: str, image: _Image, repairs: Counter[str]
) -> Scene:
    kept = {key: entry for key, entry in image.objects.items() if entry.name in _CLASS_INDICES}
    rows = {key: row for row, key in enumerate(kept)}
    repairs["boxes were dropped, because their class is not among the SBG paper's 160 classes"] += len(
        image.objects
    ) - len(kept)
    relations = []
    for key, subject in image.objects.items():
        for relation in subject.relations:
            if relation.object not in image.objects:
                raise UserError(
                    f"{builder.path}: object {key!r} of image {image_id!r} is related to the unknown object "
                    f"{relation.object!r}; fix or remove that relation"
                )
            if key in rows and relation.object in rows and relation.name in _PREDICATE_INDICES:
                relations.append((rows[key], rows[relation.object], _PREDICATE_INDICES[relation.name]))
            else:
                repairs["relations were dropped, because the SBG paper lacks their class or predicate"] += 1
    file_name = f"{image_id}.jpg"
    return builder.build(
        image_id,
        file_name,
        (image.width, image.height),
        [(entry.x, entry.y, entry.w, entry.h) for entry in kept.values()],
        [_CLASS_INDICES[entry.name] for entry in kept.values()],
        relations,
        source.image_path(file_name),
    )
