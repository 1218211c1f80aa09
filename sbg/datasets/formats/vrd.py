"""Stanford VRD (Lu et al., 2016): lists of triplets, each with its own two boxes."""

from dataclasses import dataclass
from pathlib import Path

from sbg.core.errors import UserError
from sbg.datasets.building import Annotations, SceneBuilder
from sbg.datasets.contents import Contents
from sbg.datasets.images import image_size
from sbg.datasets.records import Box, FileName, Index, Name, Side
from sbg.datasets.scene import Scene
from sbg.datasets.source import Source
from sbg.datasets.vocabulary import Kind, listed_classes, listed_predicates


@dataclass(frozen=True)
class _Object:
    category: Index
    bbox: Box
    """ymin, ymax, xmin, xmax."""


@dataclass
class _Triplet:
    subject: _Object
    object: _Object
    predicate: Index


@dataclass
class _Size:
    width: Side
    height: Side


def read(source: Source) -> Annotations:
    classes, first_class = listed_classes(*_read_names(source, "classes", "objects.json"))
    predicate_names = _read_names(source, "predicates", "predicates.json")
    paths = source.by_split(Contents.VRD, "annotations_{}.json")
    files = {split: source.read_json(path, dict[FileName, list[_Triplet]]) for split, path in paths.items()}
    in_use = {triplet.predicate for file in files.values() for image in file.values() for triplet in image}
    predicates, first_predicate = listed_predicates(*predicate_names, in_use)
    splits = {}
    for split, path in paths.items():
        builder = SceneBuilder(source, path, classes, predicates, "xyxy", first_class, first_predicate)
        splits[split] = _scenes(source, split, builder, files[split])
    return Annotations(classes, predicates, splits, is_public=True)


def _read_names(source: Source, kind: Kind, file_name: str) -> tuple[Path, list[str]]:
    path = source.require(f"the list of {kind}", file_name, f"*/{file_name}")
    return path, source.read_json(path, list[Name])


def _scenes(
    source: Source, split: str, builder: SceneBuilder, images: dict[str, list[_Triplet]]
) -> list[Scene]:
    sizes_path = source.find(sizes_name := f"{split}_image_metadata.json", f"*/{sizes_name}")
    sizes = source.read_json(sizes_path, dict[FileName, _Size]) if sizes_path else {}
    # One image is a .gif that the annotations call .jpg.
    names_by_stem = {Path(name).stem: name for name in sizes}
    scenes = []
    for name, triplets in images.items():
        stem = Path(name).stem
        stored_name = name if name in sizes else names_by_stem.get(stem, name)
        image_path = _find_image(source, split, name, stored_name, f"{stem}.gif")
        if stored_name in sizes:
            size = sizes[stored_name].width, sizes[stored_name].height
        elif image_path.is_file():
            size = image_size(image_path)
        else:
            raise UserError(
                f"{builder.path}: image {name!r} has neither a file nor a size; "
                f"name the images' folder with --images, or give the image's width and height in {sizes_name}"
            )
        rows: dict[_Object, int] = {}
        relations = [
            (rows.setdefault(t.subject, len(rows)), rows.setdefault(t.object, len(rows)), t.predicate)
            for t in triplets
        ]
        boxes = [entry.bbox for entry in rows]
        if source.data.box_format is None:
            boxes = [(left, top, right, bottom) for top, bottom, left, right in boxes]
        scenes.append(
            builder.build(stem, name, size, boxes, [entry.category for entry in rows], relations, image_path)
        )
    return builder.checked(scenes)


def _find_image(source: Source, split: str, *names: str) -> Path:
    folders = f"sg_{split}_images", f"sg_dataset/sg_{split}_images"
    candidates = [source.image_path(name, *folders) for name in dict.fromkeys(names)]
    return next((path for path in candidates if path.is_file()), candidates[0])
