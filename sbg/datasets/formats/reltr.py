"""RelTR's layout, which EGTR shares: a plain COCO file for each split, and all relations in `rel.json`."""

from collections import Counter
from dataclasses import dataclass, field, replace

from sbg.cache_schema.header import BACKGROUND
from sbg.core.errors import UserError
from sbg.datasets.building import Annotations, SceneBuilder
from sbg.datasets.contents import Contents
from sbg.datasets.formats import coco
from sbg.datasets.records import Id, Index, Name
from sbg.datasets.scene import SPLITS
from sbg.datasets.sizes import corrected_sizes
from sbg.datasets.source import Source
from sbg.datasets.vocabulary import listed_predicates, with_background

_Relations = dict[Id, list[tuple[Index, Index, Index]]]
"""The relations by image id. Subject and object are positions among that image's annotations."""


@dataclass
class _File:
    rel_categories: list[Name]
    train: _Relations = field(default_factory=dict)
    val: _Relations = field(default_factory=dict)
    test: _Relations = field(default_factory=dict)


def read(source: Source) -> Annotations:
    """Read RelTR's layout. Predicates are positions in `rel_categories`, which may list a background."""
    relations_path = source.annotation_file("rel.json", Contents.RELTR_RELATIONS)
    file = source.read_json(relations_path, _File)
    in_use = {
        relation[2]
        for split in SPLITS
        for relations in getattr(file, split).values()
        for relation in relations
    }
    predicates, first_predicate = listed_predicates(relations_path, file.rel_categories, in_use)
    words = {split: [split] for split in SPLITS if getattr(file, split)}
    paths = source.by_split(Contents.COCO_WITHOUT_RELATIONS, "{}.json", words=words)
    positions = {BACKGROUND: 0}
    graphs = {}
    for split, path in paths.items():
        detections = source.read_json(path, coco.Detections)
        file_classes = coco.join(positions, coco.classes_of(path, detections.categories))
        graphs[split] = coco.gather_objects(path, detections, file_classes)
        if graphs[split].keys().isdisjoint(getattr(file, split)):
            raise UserError(
                f"{relations_path}: the entry `{split}` names none of the images of {path.name}; "
                "use files that were made together, and put the split into the name of each COCO file"
            )
    classes = with_background(source.path, "classes", list(positions)[1:])

    repairs: Counter[str] = Counter()
    for split in SPLITS:
        for image_id, relations in getattr(file, split).items():
            if image_id in graphs.get(split, ()):
                graphs[split][image_id].relations = relations
            else:
                repairs["relations were dropped, because their image is not in the COCO files"] += len(
                    relations
                )
    splits = {}
    for split, path in paths.items():
        builder = SceneBuilder(source, relations_path, classes, predicates, "xywh", None, first_predicate)
        splits[split] = coco.scenes_of(source, builder, path, split, graphs[split], "", "../images")
    # RelTR and EGTR take each size from the image, so Visual Genome's wrong sizes went unnoticed there.
    listed = {
        scene.file_name: (scene.image_path, (scene.width, scene.height))
        for scenes in splits.values()
        for scene in scenes
        if scene.image_path
    }
    sizes = corrected_sizes(source, listed, repairs)
    for scenes in splits.values():
        for position, scene in enumerate(scenes):
            if size := sizes.get(scene.file_name):
                scenes[position] = replace(scene, width=size[0], height=size[1])
    return Annotations(classes, predicates, splits, repairs, is_public=True)
