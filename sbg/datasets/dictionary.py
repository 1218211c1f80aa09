"""Dictionaries: files that give the names for a checkpoint's class and predicate numbers."""

from pathlib import Path
from typing import Any

from sbg.cache_schema.header import Vocabulary
from sbg.core.errors import UserError
from sbg.datasets.formats import coco, gqa200, open_images, vg_h5
from sbg.datasets.records import read_json


def read_dictionary(path: Path | str) -> Vocabulary:
    """Read the class and predicate names, background first, from a dictionary or a COCO-style file."""
    path = Path(path)
    keys = read_json(path, dict[str, Any])
    if "ind_to_classes" in keys:
        return Vocabulary(*gqa200.read_names(path))
    if "obj" in keys and "rel" in keys:
        (class_names, _), (predicate_names, _) = open_images.read_names(path)
        return Vocabulary(class_names, predicate_names)
    if "label_to_idx" in keys:
        classes, predicates = vg_h5.read_vocabularies(path)
    elif "rel_categories" in keys and "categories" in keys:
        classes, predicates = coco.vocabularies(path, read_json(path, coco.Categories))
    else:
        raise UserError(
            f"{path}: the file is not a dictionary of class and predicate names; "
            "give a file such as VG-SGG-dicts.json (with `label_to_idx` and `predicate_to_idx`), "
            "GQA_200_ID_Info.json, categories_dict.json or a COCO-style file"
        )
    return Vocabulary(classes.names, predicates.names)


def read_ids(path: Path) -> list[dict[int, str]]:
    """Return the real classes and the real predicates of a COCO-style dictionary, by their whole-number ids.

    Both are empty for any other kind of dictionary.
    """
    if not read_json(path, dict[str, Any]).keys() >= {"categories", "rel_categories"}:
        return [{}, {}]
    return [
        {
            int(key): vocabulary.names[index]
            for key, index in vocabulary.indices.items()
            if index and key.isdecimal()
        }
        for vocabulary in coco.vocabularies(path, read_json(path, coco.Categories))
    ]
