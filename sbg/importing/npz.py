"""Reading any model's outputs from one `.npz` file."""

import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sbg.cache_schema.header import BACKGROUND, Names, Vocabulary
from sbg.cache_schema.part import Array
from sbg.core.conventions import strip_background
from sbg.core.errors import CacheError
from sbg.datasets import read_dictionary
from sbg.importing.id_gaps import in_model_order
from sbg.importing.numbering import merged_names, numbered
from sbg.importing.outputs import Outputs, check_vocabulary_size
from sbg.importing.validation import require_declared_background

# For each array of the file, this gives the argument of `CacheWriter.add` and the name of the offsets.
_RAGGED = {
    "gt_boxes": ("gt_boxes", "gt_box_offsets"),
    "gt_labels": ("gt_labels", "gt_box_offsets"),
    "gt_rels": ("gt_relations", "gt_rel_offsets"),
    "pred_boxes": ("boxes", "pred_box_offsets"),
    "pred_labels": ("labels", "pred_box_offsets"),
    "pred_scores": ("scores", "pred_box_offsets"),
    "pairs": ("pairs", "pair_offsets"),
    "rel_logits": ("logits", "pair_offsets"),
    "union_features": ("union_features", "pair_offsets"),
}
_REQUIRED = (
    "num_object_classes",
    "num_predicates",
    "image_sizes",
    "gt_boxes",
    "gt_labels",
    "gt_rels",
    "pairs",
    "rel_logits",
)
_OPTIONAL = ("image_ids", "file_names", "class_names", "predicate_names", "train_triplets")


def read_npz(path: Path, dictionary: Path | None, options: dict[str, Any]) -> Outputs:
    """Read the arrays that docs/reference/importing.md lists. `options` are keywords for `CacheWriter`."""
    if "task" not in options:
        raise CacheError("an .npz file does not state its task; say --task predcls, sgcls or sgdet")
    arrays = _load(path)
    _check_layout(arrays)
    counts = int(arrays["num_object_classes"].item()), int(arrays["num_predicates"].item())
    check_vocabulary_size(*counts)
    classes, _ = _names(arrays, "class_names", counts[0])
    predicates, background = _names(arrays, "predicate_names", counts[1])
    names = Vocabulary(classes, predicates)
    if dictionary:
        firsts = options.get("first_class"), options.get("first_predicate")
        by_rank, labels = read_dictionary(dictionary), range(1, len(classes))
        given = in_model_order(dictionary, by_rank, labels, len(predicates) - 1, firsts)
        names = merged_names(given, names, (str(dictionary), "the .npz file"))
    has_background = arrays["rel_logits"].shape[-1] != len(predicates) - 1
    if has_background:
        require_declared_background(background, options.get("background"))
    triplets = arrays["train_triplets"].tolist() if "train_triplets" in arrays else None
    settled = names._asdict() | {"has_background": has_background, "seen_triplets": triplets}
    return Outputs(len(arrays["image_sizes"]), partial(_image, arrays), options | settled)


def _load(file: Path) -> dict[str, Array]:
    wanted = {*_REQUIRED, *_OPTIONAL, *_RAGGED, *(offsets for _, offsets in _RAGGED.values())}
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            return {name: archive[name] for name in archive.files if name in wanted}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise CacheError(
            f"the file is damaged, or is not an .npz of plain arrays ({error}); "
            "save it again with numpy.savez"
        ) from None


def _check_layout(arrays: dict[str, Array]) -> None:
    needed = [*_REQUIRED, *(offsets for name, (_, offsets) in _RAGGED.items() if name in arrays)]
    if missing := [name for name in needed if name not in arrays]:
        raise CacheError(
            f"the array {missing[0]} is missing; docs/reference/importing.md lists what is needed"
        )
    for name in ("num_object_classes", "num_predicates"):
        if arrays[name].size != 1 or arrays[name].dtype.kind not in "iu":
            raise CacheError(f"{name} must be one integer")
    if arrays["image_sizes"].ndim != 2 or len(arrays["image_sizes"]) == 0:
        raise CacheError(
            f"the array image_sizes has shape {arrays['image_sizes'].shape}, "
            "but image_sizes must have one row of width and height for each image, and at least one row"
        )
    images = len(arrays["image_sizes"])
    for name in ("image_ids", "file_names"):
        if name in arrays and arrays[name].shape != (images,):
            raise CacheError(
                f"the array {name} has shape {arrays[name].shape}, "
                f"but {name} must have one entry for each of the {images} images"
            )
    for name in [name for name in _RAGGED if name in arrays]:
        offsets_name = _RAGGED[name][1]
        offsets, rows = arrays[offsets_name], len(np.atleast_1d(arrays[name]))
        is_index = offsets.shape == (images + 1,) and offsets.dtype.kind in "iu" and arrays[name].ndim > 0
        if not is_index or offsets[0] != 0 or offsets[-1] != rows or (offsets[1:] < offsets[:-1]).any():
            raise CacheError(
                f"{offsets_name} must be {images + 1} integers that start at 0, never decrease, "
                f"and end at {rows}, which is the number of rows of {name}"
            )


def _names(arrays: dict[str, Array], key: str, count: int) -> tuple[Names, str | None]:
    """Return the names with the background first, and where the file lists the background, if it does."""
    if key not in arrays:
        return numbered(count), None
    if arrays[key].shape not in ((count,), (count + 1,)):
        raise CacheError(
            f"the array {key} has shape {arrays[key].shape}, "
            f"but {key} must hold {count} names, or {count + 1} with the background"
        )
    names = [_text(name) for name in arrays[key]]
    real, place = strip_background(names, in_use=range(count) if len(names) == count else ())
    if len(real) > count:
        real, place = names[1:], "first"
    elif len(names) == count and place == "last" and key == "class_names":
        # A last class that is named like the background shifts no other class, and may be a real class.
        real, place = names, None
    return (BACKGROUND, *real), place


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _image(arrays: dict[str, Array], row: int) -> dict[str, Any]:
    image = {
        argument: arrays[name][arrays[offsets][row] : arrays[offsets][row + 1]]
        for name, (argument, offsets) in _RAGGED.items()
        if name in arrays
    }
    return image | {
        "size": arrays["image_sizes"][row],
        "image_id": _text(arrays["image_ids"][row]) if "image_ids" in arrays else row,
        "file_name": _text(arrays["file_names"][row]) if "file_names" in arrays else "",
    }
