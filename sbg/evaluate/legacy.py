"""Converting the results of earlier releases into the present format."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sbg.cache_schema.lineage import file_key, generator_key
from sbg.cache_schema.part import Array
from sbg.core.digests import digest

# The settings that each baseline of a table was asked for.
_BASELINES: dict[str, dict[str, Any]] = {
    "none": {"class": "Uncorrected"},
    "logit-adjust": {"class": "LogitAdjust", "tau": 1.0, "background": "uniform", "strength": 1.0},
    "dlfe": {"class": "Dlfe", "strength": 1.0},
    "reweight": {"class": "Reweight", "strength": 1.0},
}
_KINDS = {"Inf": "baseline", "BalancedGenerator": "generator", "PaperGenerator": "generator", "": "generator"}
_DEPTH = 100
# A remark on a single row limits a comparison if it starts like one of these.
_LIMITING_REMARKS = ("dlfe: c is the static estimate", "inf: ")


def upgraded_tallies(
    facts: dict[str, Any], arrays: dict[str, Array], version: int, folder: Path
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Convert the contents of an earlier tallies.npz in `folder` into those of version 4.

    Earlier versions knew a row only by its label, and kept what else they knew of it in the lineage.
    """
    facts, arrays = _as_version_3(facts, arrays) if version < 3 else (facts, arrays)
    lineage = facts["lineage"] or {"settings": {}, "inputs": {}}
    entries = {(entry["method"], entry["seed"]): entry for entry in lineage["settings"].pop("rows", ())}
    with suppress(OSError, ValueError, KeyError):  # Only run.json held the times.
        for entry in json.loads((folder / "run.json").read_bytes())["rows"]:
            entries[entry["method"], entry["seed"]]["fit_seconds"] = entry.get("fit_seconds")
    options = lineage["settings"].pop("options", {})
    lineage["inputs"] |= {file_key(name): value for name, value in options.get("files", {}).items()}
    lineage["inputs"]["scored"] = facts["split"]
    curves, facts["records"] = facts.pop("curves"), []
    for scores in facts.pop("scores"):
        entry = {"command": options.get("command") or "sbg eval"} | entries.get(
            (scores["method"], scores["seed"]), {}
        )
        source = entry.get("source")  # The earliest records name only the file of the class.
        files = {source["file"]: source["digest"]} if source else entry.get("files", {})
        key = _key(scores, entries, entry.get("script") or (source and source["file"]), files)
        generator = generator_key(f"{key['name'].partition(' (')[0]}-seed{key['seed']}")
        inputs = {
            name: value
            for name, value in lineage["inputs"].items()
            if name.endswith(" split") or name in ("scored", generator)
        }
        inputs |= {file_key(file): value for file, value in files.items()}
        entry["remarks"] = [remark.partition(": ")[2] for remark in entry.get("remarks", ())]
        entry["lineage"] = {"settings": entry.get("settings", {}), "inputs": inputs}
        facts["records"].append(
            entry | {"key": key, "scores": scores, "curve": curves.pop(scores["method"], [])}
        )
    return facts | {"left_out": []}, arrays


def _key(
    scores: dict[str, Any], entries: Mapping[Any, Any], file: str | None, files: Mapping[str, str]
) -> dict[str, Any]:
    labelled = re.fullmatch(r"(.+)@(val|-?[\d.]+(?:e[+-]\d+)?)", scores["method"])
    name, strength = labelled.groups() if labelled else (scores["method"], None)
    original: dict[str, Any] = next((entry for (method, _), entry in entries.items() if method == name), {})
    settings = dict(_BASELINES.get(name) or original.get("settings", {}))
    # The settings were recorded after the fit, and `request` is a digest of those before the fit.
    is_changed_by_fit = original.get("request") not in (None, digest(repr(sorted(settings.items()))))
    class_name = settings.pop("class", "")
    kind = "baseline" if name in _BASELINES else _KINDS.get(class_name, "own")
    if kind == "generator" and settings.get("strength") == 0:
        settings["strength"] = 1.0
    elif kind == "own" and is_changed_by_fit:
        settings = {"request": original["request"]}
    code = sorted(value for path, value in files.items() if path.endswith(".py"))
    source = {"kind": kind, "class_name": class_name, "file": file, "code": digest(code) if code else ""}
    settings = {key: value for key, value in settings.items() if value is not None}
    return {
        "name": name,
        "settings": settings,
        "strength": strength,
        "seed": scores["seed"],
        "source": source,
    }


def _as_version_3(facts: dict[str, Any], arrays: dict[str, Array]) -> tuple[dict[str, Any], dict[str, Array]]:
    """Convert the contents of a tallies.npz of version 1 or 2 into those of version 3.

    Those versions did not say which notes limit a comparison. So every note on the whole table is taken to
    limit it.
    """
    rows = tuple(start for method, *_ in facts["scores"] for start in (f"{method}: ", f"{method}, seed "))
    facts["caveats"] = [
        note for note in facts["notes"] if note.startswith(_LIMITING_REMARKS) or not note.startswith(rows)
    ]
    facts["scores"] = [
        {"method": method, "seed": seed, "rankings": rankings, "exact_k": exact_k}
        | {"depth": _DEPTH, "suffix": str(index)}
        for index, (method, seed, rankings, exact_k) in enumerate(facts["scores"])
    ]
    facts["ground_truth_digest"] = facts.pop("ground_truth")
    facts |= {
        name: json.loads(arrays[name].item()) for name in ("predicate_groups", "warnings") if name in arrays
    }
    ranks = {f"ranks_{index}": row for index, row in enumerate(arrays["ranks"])}
    return {"lineage": None, "predicate_groups": None, "curves": {}} | facts, arrays | ranks
