"""Recognising what a file holds, from the arrays of an h5 file or the keys of a JSON file."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

import h5py
import ijson

from sbg.datasets.records import open_as_utf8

SUFFIXES = (".json", ".h5", ".hdf5")
# A JSON object with more keys than this has one key for each image.
_MOST_TOP_LEVEL_KEYS = 1_000
# This many bytes hold the records of many images, which is enough to show the layout of the whole file.
_SAMPLED_BYTES = 1 << 19
_DEPTH_CHANGES = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


class Contents(Enum):
    """The kinds of file that data sets consist of."""

    COCO = auto()
    COCO_WITHOUT_RELATIONS = auto()
    GQA = auto()
    GQA200 = auto()
    GQA200_NAMES = auto()
    OPEN_IMAGES = auto()
    OPEN_IMAGES_NAMES = auto()
    PSG = auto()
    RELTR_RELATIONS = auto()
    VG_H5 = auto()
    VG_IMAGES = auto()
    VG_NAMES = auto()
    VG_OBJECTS = auto()
    VG_RELATIONSHIPS = auto()
    VG_SCENE_GRAPHS = auto()
    VRD = auto()
    DAMAGED = auto()
    UNKNOWN = auto()


def contents_of(path: Path) -> Contents:
    """Return what a file holds. A truncated file is `DAMAGED` only if its remains cannot be recognised."""
    try:
        found = _of_h5(path) if h5py.is_hdf5(path) else _of_json(path)
    except (OSError, ValueError, RecursionError):
        found = Contents.DAMAGED
    return Contents.UNKNOWN if found is Contents.DAMAGED and path.suffix.lower() not in SUFFIXES else found


def _of_h5(path: Path) -> Contents:
    with h5py.File(path, "r") as file:
        is_layout = "img_to_first_box" in file or "img_to_first_rel" in file
    return Contents.VG_H5 if is_layout else Contents.UNKNOWN


def _of_json(path: Path) -> Contents:
    sample = _first_keys_by_depth(path)
    if sample[1]:
        return _of_named_tables(_top_level_keys(path)) or _of_table_of_images(sample)
    return _of_list_of_images(sample) or _of_named_tables(_top_level_keys(path)) or Contents.UNKNOWN


def _first_keys_by_depth(path: Path) -> dict[int, set[str]]:
    """Return the keys at the start of a file by depth. Depth 1 is the top level; a list has no keys there."""
    keys, depth = defaultdict(set), 0
    with open_as_utf8(path) as file:
        start = re.sub(rb"NaN|Infinity", b"0", file.read(_SAMPLED_BYTES))  # Only the keys matter here.
    with suppress(ijson.JSONError):
        for event, value in ijson.basic_parse(start):
            depth += _DEPTH_CHANGES.get(event, 0)
            if event == "map_key":
                keys[depth].add(value)
    return keys


def _top_level_keys(path: Path) -> set[str]:
    """Return the top-level keys of a JSON file. Raise `ValueError` if the file is not JSON."""
    keys: set[str] = set()
    try:
        with open_as_utf8(path) as file:
            for prefix, event, value in ijson.parse(file, use_float=True):
                if not prefix and event != "start_map":
                    if event != "map_key" or len(keys) == _MOST_TOP_LEVEL_KEYS:
                        break
                    keys.add(value)
                    if value == "rel_annotations":  # No later key can change the result.
                        break
    except ijson.JSONError:
        # Python writes NaN into JSON files, and ijson does not read that.
        contents = json.loads(path.read_bytes())
        return set(contents) if isinstance(contents, dict) else set()
    return keys


def _of_named_tables(keys: set[str]) -> Contents | None:
    """Recognise a JSON object by its top-level keys. The first match decides."""
    matches = {
        Contents.COCO: "rel_annotations" in keys,
        Contents.COCO_WITHOUT_RELATIONS: keys >= {"images", "annotations", "categories"},
        Contents.RELTR_RELATIONS: "rel_categories" in keys and keys & {"train", "val", "test"},
        Contents.GQA200: keys & {"filenames_all", "gt_boxes_all", "relationships_all"},
        Contents.PSG: "data" in keys and keys & {"thing_classes", "predicate_classes"},
        Contents.VG_NAMES: keys & {"label_to_idx", "predicate_to_idx"},
        Contents.GQA200_NAMES: "ind_to_classes" in keys,
        Contents.OPEN_IMAGES_NAMES: keys >= {"obj", "rel"},
    }
    return next((contents for contents, is_match in matches.items() if is_match), None)


def _of_table_of_images(keys: dict[int, set[str]]) -> Contents:
    """Recognise a JSON object that has a key for each image."""
    if keys[3] >= {"subject", "object", "predicate"} and keys[4] >= {"category", "bbox"}:
        return Contents.VRD
    if keys[2] >= {"width", "height", "objects"} and keys[3] and keys[4] >= {"w", "h"}:
        return Contents.GQA
    return Contents.UNKNOWN


def _of_list_of_images(keys: dict[int, set[str]]) -> Contents | None:
    """Recognise a JSON list that has a record for each image."""
    record = keys[2]
    if "img_fn" in record and record & {"det_labels", "rel"}:
        return Contents.OPEN_IMAGES
    if not record & {"image_id", "id"} or "regions" in record:
        return None
    if keys[4] | keys[5] >= {"x", "y", "w", "h"}:
        if "relationships" in record:
            has_links = "objects" in record and ("subject_id" in keys[4] or "subject" not in keys[4])
            return Contents.VG_SCENE_GRAPHS if has_links else Contents.VG_RELATIONSHIPS
        return Contents.VG_OBJECTS if "objects" in record else None
    return Contents.VG_IMAGES if record >= {"width", "height"} and "objects" not in record else None
