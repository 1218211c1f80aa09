"""The h5 layout of VG150 (Xu et al., 2017), which VG-1800 and many users' own data sets share."""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from sbg.core.errors import UserError
from sbg.datasets.building import Annotations, SceneBuilder
from sbg.datasets.contents import Contents
from sbg.datasets.formats import vg_images
from sbg.datasets.records import Id, Name, read_json
from sbg.datasets.scene import SPLITS, Scene
from sbg.datasets.sizes import corrected_sizes
from sbg.datasets.source import Source
from sbg.datasets.vocabulary import NamesById

_VG1800_PREDICATES = 1_807


@dataclass
class _Dictionary:
    label_to_idx: dict[Name, Id]
    predicate_to_idx: dict[Name, Id]


@dataclass(frozen=True)
class _Arrays:
    """An h5 file's arrays. Spans are (images, 2): first and last row, inclusive. Pairs index the boxes."""

    flags: NDArray
    box_spans: NDArray
    relation_spans: NDArray
    boxes: NDArray
    box_scale: int
    labels: NDArray
    pair_indices: NDArray
    predicates: NDArray


def read(source: Source) -> Annotations:
    return _read(source, _find_h5(source, of_vg1800=False), is_public=False)


def read_vg1800(source: Source) -> Annotations:
    """Read VG-1800. Exact duplicates of a relation are merged, as its authors do."""
    annotations = _read(source, _find_h5(source, of_vg1800=True), is_public=True)
    annotations.merge_repeats(*SPLITS)
    return annotations


def is_vg1800(path: Path) -> bool:
    """Recognise VG-1800 by its number of predicates, since its layout is VG150's."""
    with suppress(OSError, UserError), h5py.File(path, "r") as file:
        return bool(_table(file, "predicates", 1).max(initial=0) == _VG1800_PREDICATES)
    return False


def read_vocabularies(path: Path, in_use: Collection[str] | None = None) -> tuple[NamesById, NamesById]:
    """Read the classes and the predicates of a dictionary such as VG-SGG-dicts.json.

    Args:
        in_use: the predicate ids that the annotations use. By default, every id but 0 counts as in use.
    """
    names = read_json(path, _Dictionary)
    in_use = set(names.predicate_to_idx.values() if in_use is None else in_use) - {"0"}
    classes, predicates = (
        [(key, name) for name, key in ids.items()] for ids in (names.label_to_idx, names.predicate_to_idx)
    )
    return NamesById.from_ids(path, "classes", classes), NamesById.from_ids(
        path, "predicates", predicates, in_use
    )


def _find_h5(source: Source, of_vg1800: bool) -> Path:
    """Find the h5 file. IETrans keeps VG150 and VG-1800 under one folder, so `of_vg1800` chooses one."""
    nearest = source.holding(Contents.VG_H5)
    found = [path for path in nearest if is_vg1800(path) == of_vg1800]
    if not found and of_vg1800 and source.path.is_dir():
        found = source.glob("1000/VG.h5")
    if len(found := found or nearest) > 1:
        raise source.ambiguity("the annotations", found, "give the right file as the data set")
    if found:
        return found[0]
    if damaged := source.find("*.h5", "*.hdf5", "*/*.h5"):
        return damaged
    raise UserError(
        f"{source.folder}: the h5 file of annotations is missing, and a dictionary alone holds only names; "
        "put VG-SGG.h5, image_data.json and VG-SGG-dicts.json there"
    )


def _find_dictionary(source: Source, h5_path: Path) -> Path:
    """Return the dictionary that is named after the h5 file, or else any one if all give the same names."""
    stem = h5_path.stem
    expected = h5_path.with_name(
        f"{stem.replace('-SGG', '-SGG-dicts') if '-SGG' in stem else f'{stem}-dicts'}.json"
    )
    if expected.is_file():
        return expected
    found = source.holding(Contents.VG_NAMES) or [
        source.require("the dictionary", expected.name, "*dicts*.json")
    ]
    if any(read_vocabularies(other) != read_vocabularies(found[0]) for other in found[1:]):
        raise source.ambiguity(
            f"the class and predicate names for {h5_path.name}",
            found,
            f"rename the right one to {expected.name}",
        )
    return found[0]


def _read(source: Source, path: Path, is_public: bool) -> Annotations:
    dictionary = _find_dictionary(source, path)
    arrays = _read_arrays(source.note(path))
    in_use = np.unique(arrays.predicates).astype(str).tolist()
    classes, predicates = read_vocabularies(source.note(dictionary), in_use)
    images, has_corrupt_images = _read_images(source, path, len(arrays.flags))
    is_whole = len(images) == vg_images.INTACT_IMAGES
    is_public |= is_whole
    places = [image.locate(source) for image in images]
    # Only Visual Genome's sizes are corrected. Elsewhere, a wrong size more likely means a wrong file.
    of_visual_genome = {
        name: (file, (image.width, image.height))
        for image, (name, file) in zip(images, places, strict=True)
        if is_public
        or name in (source.data.image_sizes or ())
        or "VG_100K" in f"{file.parent.name} {image.url}"
    }
    repairs: Counter[str] = Counter()
    sizes = corrected_sizes(source, of_visual_genome, repairs, is_public=is_public)
    labels = _indices(path, "labels", arrays.labels, classes, dictionary)
    relations = np.column_stack(
        [arrays.pair_indices, _indices(path, "predicates", arrays.predicates, predicates, dictionary)]
    )
    builder = SceneBuilder(
        source, path, classes.names, predicates.names, "cxcywh", box_scale=arrays.box_scale
    )
    boxes = _truncated(arrays.boxes) if source.data.box_format in (None, "cxcywh") else arrays.boxes
    splits: dict[str, list[Scene]] = {}
    withheld: list[Scene] = []
    rows = zip(arrays.flags.tolist(), arrays.box_spans.tolist(), arrays.relation_spans.tolist(), strict=True)
    for image, (name, file), (flag, box_span, relation_span) in zip(images, places, rows, strict=True):
        box_rows, size = _rows(box_span), sizes.get(name, (image.width, image.height))
        scene = builder.build(
            image.image_id,
            name,
            size,
            boxes[box_rows],
            labels[box_rows],
            relations[_rows(relation_span)] - (box_rows.start, box_rows.start, 0),
            file,
        )
        (splits.setdefault(SPLITS[flag], []) if 0 <= flag < len(SPLITS) else withheld).append(scene)
    builder.checked([scene for scenes in splits.values() for scene in scenes])
    if is_whole and "train" in splits and "val" not in splits:
        splits = vg_images.with_usual_validation(splits)
    corrupt_ids = vg_images.CORRUPT_IDS if has_corrupt_images or is_public else frozenset()
    return Annotations(classes.names, predicates.names, splits, repairs, withheld, is_public, corrupt_ids)


def _rows(span: list[int]) -> slice:
    return slice(span[0], span[1] + 1) if span[0] >= 0 else slice(0, 0)


def _read_images(source: Source, h5_path: Path, rows: int) -> tuple[list[vg_images.ListedImage], bool]:
    """Return the image of each row of the h5 file, and whether corrupt images were left out of the list."""
    path = vg_images.image_list(source)
    images = source.read_json(path, list[vg_images.ListedImage])
    intact = (
        images
        if len(images) == rows
        else [image for image in images if image.image_id not in vg_images.CORRUPT_IDS]
    )
    if len(intact) != rows:
        raise UserError(
            f"{path}: the file lists {len(images):,} images, but {h5_path.name} has {rows:,} images; "
            f"use the list of images from which {h5_path.name} was made"
        )
    return intact, len(intact) < len(images)


def _read_arrays(path: Path) -> _Arrays:
    try:
        with h5py.File(path, "r") as file:
            # `boxes_N` holds the boxes in an image whose longer side is N. Published results read 1024.
            scales = [int(name[6:]) for name in file if re.fullmatch(r"boxes_[1-9]\d*", name)]
            scale = 1024 if 1024 in scales else max(scales, default=1024)
            # SGG-Benchmark splits the relations by `split_rel`, and keeps `split` for its detector.
            flags = _table(file, "split_rel" if "split_rel" in file else "split", 1).astype(np.int64)
            boxes = _table(file, f"boxes_{scale}", 4)
            pair_indices = _table(file, "relationships", 2).astype(np.int64)
            return _Arrays(
                flags=flags,
                box_spans=_spans(file, "box", len(flags), len(boxes)),
                relation_spans=_spans(file, "rel", len(flags), len(pair_indices)),
                boxes=boxes,
                box_scale=scale,
                labels=_table(file, "labels", 1, len(boxes)).astype(np.int64),
                pair_indices=pair_indices,
                predicates=_table(file, "predicates", 1, len(pair_indices)).astype(np.int64),
            )
    except (OSError, KeyError, RuntimeError) as error:
        raise UserError(
            f"{path}: the file is cut short or is not HDF5 ({error}); copy or export it again"
        ) from None


def _table(file: h5py.File, name: str, width: int, rows: int | None = None) -> NDArray:
    """Read the array `name` as (rows, width), or as (rows,) for a width of 1."""
    if not isinstance(file.get(name), h5py.Dataset):
        raise UserError(f"{file.filename}: the array `{name}` is missing; export the file again with it")
    array = np.asarray(file[name])
    fits = array.ndim > 0 and array.size == width * len(array) and rows in (None, len(array))
    if not fits or array.dtype.kind not in "iuf":
        raise UserError(
            f"{file.filename}: `{name}` is {array.dtype} of shape {array.shape}; "
            f"write it as numbers of shape ({'rows' if rows is None else rows}, {width})"
        )
    array = array.reshape(-1, width)
    if len(flawed := np.flatnonzero(~np.isfinite(array).all(axis=1))):
        raise UserError(f"{file.filename}: `{name}`[{flawed[0]}] is not a finite number; fix that row")
    return array[:, 0] if width == 1 else array


def _spans(file: h5py.File, what: str, images: int, rows: int) -> NDArray[np.int64]:
    first, last = (
        _table(file, f"img_to_{end}_{what}", 1, images).astype(np.int64) for end in ("first", "last")
    )
    if len(flawed := np.flatnonzero((first >= 0) & ((last >= rows) | (last < first - 1)))):
        image = flawed[0]
        raise UserError(
            f"{file.filename}: `img_to_first_{what}` and `img_to_last_{what}` give image {image} the rows "
            f"{first[image]} to {last[image]}, which is not a valid range in an array of {rows} rows; "
            "fix those two entries (the last row is inclusive)"
        )
    return np.column_stack([first, last])


def _truncated(boxes: NDArray) -> NDArray[np.float64]:
    """Return centres and sizes as published results read them, with x1, y1 of integer boxes truncated."""
    centres, sizes = np.hsplit(boxes.astype(np.float64), 2)
    return np.hstack(
        [centres if boxes.dtype.kind == "f" else np.trunc(centres - sizes / 2) + sizes / 2, sizes]
    )


def _indices(
    path: Path, name: str, ids: NDArray, vocabulary: NamesById, dictionary: Path
) -> NDArray[np.int64]:
    distinct, inverse = np.unique(ids, return_inverse=True)
    indices = np.array([vocabulary.indices.get(str(key), 0) for key in distinct], np.int64)[inverse]
    if len(unknown := np.flatnonzero(indices == 0)):
        raise UserError(
            f"{path}: `{name}`[{unknown[0]}] is the unknown id {ids[unknown[0]]}; "
            f"add it to {dictionary.name}, or use the dictionary made with this file"
        )
    return indices
