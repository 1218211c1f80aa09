"""Writing and reading tallies.npz, the file from which `Results` are restored without the cache."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sbg.cache_schema import Lineage
from sbg.cache_schema.part import Array
from sbg.core.errors import UserError
from sbg.core.files import replacing
from sbg.evaluate.legacy import upgraded_tallies
from sbg.evaluate.records import Record
from sbg.metrics.open_images import OpenImagesScores
from sbg.metrics.scores import Scores
from sbg.metrics.tallies import GroundTruth

TALLIES_FILE = "tallies.npz"
TALLIES_VERSION = 4
_GROUND_TRUTH_ARRAYS = ("images", "predicates", "is_distinct", "is_unseen", "boxes", "labels", "diversity")
_RECORD_LISTS = ("records", "left_out")


def write_tallies(folder: Path, fields: Mapping[str, Any]) -> None:
    """Write the `fields` of a `Results`. Arrays are stored as arrays, and the rest as one JSON text."""
    ground_truth, lineage = fields["ground_truth"], fields["lineage"]
    arrays = {
        name: array for name in _GROUND_TRUTH_ARRAYS if (array := getattr(ground_truth, name)) is not None
    }
    facts = {
        **{name: value for name, value in fields.items() if name != "ground_truth"},
        "version": TALLIES_VERSION,
        "lineage": lineage and lineage.model_dump(),
        "image_ids": ground_truth.image_ids,
        "predicate_groups": ground_truth.predicate_groups,
    }
    for name in _RECORD_LISTS:
        facts[name] = [
            _pack_record(record, f"{name}_{index}", arrays) for index, record in enumerate(fields[name])
        ]
    with replacing(folder / TALLIES_FILE) as scratch:
        np.savez_compressed(scratch, facts=np.bytes_(json.dumps(facts, default=str)), **arrays)


def read_tallies(folder: Path) -> dict[str, Any]:
    """Return the fields of the results in `folder`."""
    path = folder / TALLIES_FILE
    if not path.is_file():
        raise UserError(f"{path}: no such file; name a folder that `sbg eval` wrote")
    try:
        with path.open("rb") as file, np.load(file) as stored:
            arrays = dict(stored)
        facts = json.loads(arrays["facts"].item())
        version = facts.pop("version")
        if version < TALLIES_VERSION:
            facts, arrays = upgraded_tallies(facts, arrays, version, folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError):
        raise UserError(
            f"{path}: the file is damaged, or sbg did not write it; rename it, and run `sbg eval` again"
        ) from None
    if version > TALLIES_VERSION:
        raise UserError(f"{path}: format version {version} comes from a newer sbg; upgrade sbg")
    columns: list[Any] = [arrays.get(name) for name in _GROUND_TRUTH_ARRAYS]
    columns.append(facts.pop("predicate_groups") or {})
    ground_truth = GroundTruth(tuple(facts.pop("image_ids")), len(facts["predicates"]), *columns)
    for name in _RECORD_LISTS:
        facts[name] = [_unpack_record(entry, ground_truth, arrays) for entry in facts[name]]
    lineage = facts["lineage"] and Lineage.model_validate(facts["lineage"])
    return facts | {"ground_truth": ground_truth, "lineage": lineage}


def _pack_record(record: Record, suffix: str, arrays: dict[str, Array]) -> dict[str, Any]:
    points = enumerate(record.curve.items())
    curve = [(strength, _pack(scores, f"{suffix}_{point}", arrays)) for point, (strength, scores) in points]
    return record.model_dump() | {"scores": _pack(record.scores, suffix, arrays), "curve": curve}


def _unpack_record(entry: dict[str, Any], ground_truth: GroundTruth, arrays: Mapping[str, Array]) -> Record:
    curve = {strength: _unpack(point, ground_truth, arrays) for strength, point in entry["curve"]}
    scores = _unpack(entry["scores"], ground_truth, arrays)
    return Record.model_validate(entry | {"scores": scores, "curve": curve})


def _pack(scores: Scores, suffix: str, arrays: dict[str, Array]) -> dict[str, Any]:
    """Add the arrays of `scores` to `arrays`, with names that end in `suffix`, and return the rest."""
    arrays[f"ranks_{suffix}"] = np.array(list(scores.ranks.values()))
    if scores.predictions is not None:
        arrays[f"predictions_{suffix}"] = scores.predictions
    if scores.open_images:
        arrays |= {f"open_images_{name}_{suffix}": array for name, array in vars(scores.open_images).items()}
    facts = {name: getattr(scores, name) for name in ("method", "seed", "exact_k", "depth")}
    return facts | {"rankings": list(scores.ranks), "suffix": suffix}


def _unpack(entry: Mapping[str, Any], ground_truth: GroundTruth, arrays: Mapping[str, Array]) -> Scores:
    suffix = entry["suffix"]
    names = [f"open_images_{name}_{suffix}" for name in OpenImagesScores.__dataclass_fields__]
    return Scores(
        entry["method"],
        entry["seed"],
        ground_truth,
        dict(zip(entry["rankings"], arrays[f"ranks_{suffix}"], strict=True)),
        entry["exact_k"],
        arrays.get(f"predictions_{suffix}"),
        OpenImagesScores(*(arrays[name] for name in names)) if names[0] in arrays else None,
        entry["depth"],
    )
