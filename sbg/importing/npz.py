"""`sbg import`: a split from one `.npz` file of any model's outputs."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sbg.cache_schema.bundle import digest
from sbg.cache_schema.cache import Cache
from sbg.cache_schema.header import Manifest, ScoreKind, Task
from sbg.cache_schema.part import Array
from sbg.cache_schema.tables import COMPACT_FEATURE_WIDTH
from sbg.cache_schema.weights import digest_tensors
from sbg.conventions import strip_background
from sbg.errors import CacheError
from sbg.importing.writer import CacheWriter

# For each array of the file: the argument of `CacheWriter.add` that it fills, and its offsets.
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


def import_outputs(
    file: str | Path,
    cache: str | Path,
    *,
    split: str,
    task: Task,
    name: str | None = None,
    score_kind: ScoreKind | None = None,
    feature_width: int | None = COMPACT_FEATURE_WIDTH,
    largest_vocabulary: tuple[int, int] | None = None,
    **conventions: Any,
) -> Manifest:
    """Write the arrays of `file`, which docs/own-model.md lists, as one split of `cache`.

    A name, vocabulary or score kind that is not given is that of the cache, if it exists already.
    `largest_vocabulary` bounds the numbers of classes and predicates. `conventions` are `CacheWriter`'s.
    """
    arrays = _load(Path(file))
    existing = Cache.find(cache)
    known = existing.header if existing else None
    source, writer = digest_tensors(sorted(arrays.items())), None
    try:
        _check_layout(arrays)
        counts = int(arrays["num_object_classes"].item()), int(arrays["num_predicates"].item())
        for count, limit, what in zip(
            counts, largest_vocabulary or counts, ("classes", "predicates"), strict=True
        ):
            if not 1 <= count <= limit:
                raise CacheError(f"{count} {what} are outside the supported 1 to {limit}")
        predicates = _names(arrays, "predicate_names", counts[1], known.predicates if known else ())
        writer = CacheWriter(
            cache,
            split=split,
            task=task,
            classes=_names(arrays, "class_names", counts[0], known.classes if known else ()),
            predicates=predicates,
            model=name or (known.model if known else "model"),
            score_kind=score_kind or (known.score_kind if known else "softmax"),
            has_background=arrays["rel_logits"].shape[-1] != len(strip_background(predicates)[0]),
            feature_width=feature_width,
            seen_triplets=arrays.get("train_triplets"),
            source=digest([source, conventions]) if conventions else source,
            **conventions,
        )
        for image in _images(arrays):
            writer.add(**image)
        return writer.close()
    except CacheError as error:
        if writer:
            writer.discard()
        raise CacheError(f"{file}: {error}") from None


def _load(file: Path) -> dict[str, Array]:
    wanted = {*_REQUIRED, *_OPTIONAL, *_RAGGED, *(offsets for _, offsets in _RAGGED.values())}
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            return {name: archive[name] for name in archive.files if name in wanted}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise CacheError(
            f"{file}: not a whole .npz of plain arrays ({error}); save it with numpy.savez"
        ) from None


def _check_layout(arrays: dict[str, Array]) -> None:
    needed = [*_REQUIRED, *(offsets for name, (_, offsets) in _RAGGED.items() if name in arrays)]
    if missing := [name for name in needed if name not in arrays]:
        raise CacheError(f"the array {missing[0]} is missing; docs/own-model.md lists what is needed")
    for name in ("num_object_classes", "num_predicates"):
        if arrays[name].size != 1 or arrays[name].dtype.kind not in "iu":
            raise CacheError(f"{name} must be one integer")
    if arrays["image_sizes"].ndim != 2 or len(arrays["image_sizes"]) == 0:
        raise CacheError("image_sizes must have a row of width and height for each image, and at least one")
    images = len(arrays["image_sizes"])
    for name in ("image_ids", "file_names"):
        if name in arrays and arrays[name].shape != (images,):
            raise CacheError(f"{name} must have one entry for each of the {images} images")
    for name in [name for name in _RAGGED if name in arrays]:
        offsets_name = _RAGGED[name][1]
        offsets, rows = arrays[offsets_name], len(np.atleast_1d(arrays[name]))
        is_index = offsets.shape == (images + 1,) and offsets.dtype.kind in "iu" and arrays[name].ndim > 0
        if not is_index or offsets[0] != 0 or offsets[-1] != rows or (offsets[1:] < offsets[:-1]).any():
            raise CacheError(
                f"{offsets_name} must be {images + 1} integers that rise from 0 to the {rows} rows of {name}"
            )


def _names(arrays: dict[str, Array], key: str, count: int, known: tuple[str, ...]) -> list[str]:
    if key not in arrays:
        return list(known[1:]) if len(known) == count + 1 else [str(number) for number in range(1, count + 1)]
    if arrays[key].shape not in ((count,), (count + 1,)):
        raise CacheError(f"{key} must hold {count} names, or {count + 1} with the background")
    names = [_text(name) for name in arrays[key]]
    if len(names) == count:
        return names
    if strip_background(names)[1] != "last":
        return names[1:]
    # The writer asks where the column of a last background is.
    return names if key == "predicate_names" else names[:-1]


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _images(arrays: dict[str, Array]) -> Iterator[dict[str, Any]]:
    for row, size in enumerate(arrays["image_sizes"]):
        image = {
            argument: arrays[name][arrays[offsets][row] : arrays[offsets][row + 1]]
            for name, (argument, offsets) in _RAGGED.items()
            if name in arrays
        }
        yield image | {
            "size": size,
            "image_id": _text(arrays["image_ids"][row]) if "image_ids" in arrays else row,
            "file_name": _text(arrays["file_names"][row]) if "file_names" in arrays else "",
        }
