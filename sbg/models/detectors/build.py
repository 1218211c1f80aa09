"""Building, saving and loading a detector. A kind's library is imported only when that kind is used."""

from collections.abc import Sequence
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from typing import Any

from sbg.core.errors import UserError
from sbg.core.weight_files import DETECTOR_KEY, load_tensors, read_metadata, save_tensors
from sbg.models.detectors.base import Detector
from sbg.settings import Settings

# This maps the "kind" in a detector's description to the module and the class that implement it.
_KINDS = {
    "none": ("backbone", "NoDetector"),
    "backbone": ("backbone", "BackboneDetector"),
    "torchvision": ("faster_rcnn", "FasterRcnnDetector"),
    "dense": ("dense", "DenseDetector"),
    "detectron2": ("detectron2", "Detectron2Detector"),
    "maskrcnn-benchmark": ("maskrcnn_benchmark", "BenchmarkDetector"),
}
# For these kinds, the module's `load_detector` reads the weights that the kind's original library wrote.
_FOREIGN_LOADERS = {
    "detectron2": "sbg.models.detectors.detectron2",
    "maskrcnn-benchmark": "sbg.models.checkpoint.detector",
}
SUFFIX = ".safetensors"
FORMAT_VERSION = 1


def build_detector(settings: Settings, classes: Sequence[str]) -> Detector:
    """Build the frozen detector of `settings` for `classes` (background first), and load its weights.

    PredCls reads only the feature maps, so it also accepts a detector that was trained on other classes.
    """
    kind, path = settings.detector.kind, settings.detector.weights
    needs_classes = settings.model.task != "predcls"
    if kind == "none" or settings.has_hub_detector:
        detector = _class_of("none").from_settings(settings)
    elif kind == "torchvision" and path is None:
        detector = _class_of("backbone").from_settings(settings)
    elif path is None:
        _class_of(kind)  # A missing library is reported first, since `train-detector` needs it too.
        fix = "run `sbg train-detector`, or set" if kind == "detectron2" else "set"
        raise UserError(
            f"the settings name no weights for detector kind {kind}; {fix} `weights` under [detector]"
        )
    elif kind == "torchvision" or path.suffix == SUFFIX:
        detector = _load_saved(path, classes if needs_classes else None)
    else:
        detector = import_module(_FOREIGN_LOADERS[kind]).load_detector(path, settings.detector.config)
        if needs_classes and detector.num_classes != len(classes):
            raise UserError(
                f"{path}: the detector has {detector.num_classes - 1} classes, "
                f"but the data set has {len(classes) - 1}; "
                "use a detector that was trained on this data set, or run `sbg train-detector`"
            )
    return detector.eval().requires_grad_(False)


def rebuild_detector(description: dict[str, Any]) -> Detector:
    """Build a frozen detector from the result of `Detector.describe`. The caller loads its state dict."""
    return _class_of(description["kind"]).from_description(description).eval().requires_grad_(False)


def _check_names(path: Path, detector_classes: Sequence[str], data_classes: Sequence[str]) -> None:
    for index, (detector_class, data_class) in enumerate(
        zip_longest(detector_classes, data_classes, fillvalue="(none)")
    ):
        if detector_class != data_class:
            raise UserError(
                f"{path}: the detector's class {index} is {detector_class!r} "
                f"where the data set has {data_class!r}; "
                "train a detector for the data set's classes with `sbg train-detector --out NEW_FILE`"
            )


def _class_of(kind: str) -> Any:
    if kind not in _KINDS:
        raise UserError(f"detector kind {kind!r} comes from a newer sbg; upgrade sbg")
    module, name = _KINDS[kind]
    return getattr(import_module(f"sbg.models.detectors.{module}"), name)


def save_detector(detector: Detector, path: Path, classes: Sequence[str], training: dict[str, Any]) -> None:
    """Write `detector`, its `classes` (background first) and a JSON record of its `training`."""
    header = {
        "version": FORMAT_VERSION,
        "detector": detector.describe(),
        "classes": list(classes),
        "training": training,
    }
    save_tensors(path, detector.state_dict(), DETECTOR_KEY, header)


def _load_saved(path: Path, classes: Sequence[str] | None) -> Detector:
    if not path.is_file():
        raise UserError(
            f"{path}: no such file; "
            "run `sbg train-detector`, or correct `weights` under [detector] in the settings file"
        )
    if (header := read_metadata(path, DETECTOR_KEY)) is None:
        raise UserError(
            f"{path}: the file is cut short, or is not a detector from `sbg train-detector`; "
            "correct `weights` under [detector] in the settings file, "
            "or correct `kind` if another program trained the detector"
        )
    if header["version"] > FORMAT_VERSION:
        raise UserError(
            f"{path}: the file has format version {header['version']}, which comes from a newer sbg; "
            "upgrade sbg"
        )
    tensors = load_tensors(path, header)
    if classes is not None:
        _check_names(path, header["classes"], classes)
    detector = rebuild_detector(header["detector"])
    detector.load_state_dict(tensors)
    return detector
