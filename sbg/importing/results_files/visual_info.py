"""Reading the `visual_info.json` beside a results file, which names the images and the classes."""

import sys
from pathlib import Path
from typing import NamedTuple

import ijson

from sbg.core.console import note
from sbg.datasets.records import open_as_utf8
from sbg.importing.results_files.layouts import ResultsFile

VISUAL_INFO = "visual_info.json"


class _Entry(NamedTuple):
    """One image's file name, and the class names of its ground-truth boxes and of its predicted boxes."""

    file_name: str
    true_names: list[str]
    predicted_names: list[str]


def apply_visual_info(path: Path, results: ResultsFile) -> dict[int, str]:
    """Give the predictions their file names from the file `path`, and return the names of the classes.

    Nothing is taken from a file that is missing, is damaged, or describes other boxes than `results` has.
    """
    if not path.is_file():
        return {}
    entries = _read(path)
    if (class_names := _class_names(results, entries)) is None:
        note(f"{path} is damaged or belongs to another run, so it was not used.")
        return {}
    for prediction, entry in zip(results.predictions, entries, strict=True):
        prediction.file_name = entry.file_name
    return class_names


def _read(path: Path) -> list[_Entry]:
    """Read the entries without the boxes' corners, which take ten times as much memory as their text."""
    try:
        with open_as_utf8(path) as file:
            return [
                _Entry(
                    entry["img_file"].replace("\\", "/"),
                    *([sys.intern(box[4]) for box in entry[key]] for key in ("groundtruth", "prediction")),
                )
                for entry in ijson.items(file, "item", use_float=True)
            ]
    except (ijson.JSONError, ValueError, LookupError, TypeError, AttributeError):
        return []


def _class_names(results: ResultsFile, entries: list[_Entry]) -> dict[int, str] | None:
    """Return the name of each class, or None unless every box has a name and every class has only one."""
    if len(entries) != len(results.predictions):
        return None
    lists = [
        (prediction.labels, entry.predicted_names)
        for prediction, entry in zip(results.predictions, entries, strict=True)
    ]
    if results.ground_truth:
        lists += [
            (truth.labels, entry.true_names)
            for truth, entry in zip(results.ground_truth, entries, strict=True)
        ]
    if any(len(labels) != len(names) for labels, names in lists):
        return None
    named = {pair for labels, names in lists for pair in zip(labels.tolist(), names, strict=True)}
    return dict(named) if len(dict(named)) == len(named) else None
