"""Making a detector of any kind. A kind's library is imported only when that kind is asked for."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from sbg.errors import UserError
from sbg.models.detectors.base import Detector
from sbg.settings import Settings

# The "kind" of a description, and the module and class that answer to it.
_KINDS = {
    "none": ("none", "NoDetector"),
    "backbone": ("backbone", "BackboneDetector"),
    "torchvision": ("faster_rcnn", "FasterRcnnDetector"),
    "detectron2": ("detectron2", "Detectron2Detector"),
    "maskrcnn-benchmark": ("maskrcnn_benchmark", "BenchmarkDetector"),
}


def build_detector(settings: Settings, classes: Sequence[str]) -> Detector:
    """The frozen detector of `settings` with its weights, for `classes` (background first)."""
    kind = settings.detector.kind
    bare = kind == "torchvision" and settings.detector.weights is None
    detector = _class_of("backbone" if bare else kind).from_settings(settings)
    return detector.eval().requires_grad_(False)


def rebuild_detector(description: dict[str, Any]) -> Detector:
    """The architecture that `Detector.describe` gave, frozen and waiting for its state dict."""
    return _class_of(description["kind"]).from_description(description).eval().requires_grad_(False)


def _class_of(kind: str) -> Any:
    if kind not in _KINDS:
        raise UserError(f"detector kind {kind!r} comes from a newer sbg; upgrade sbg")
    module, name = _KINDS[kind]
    return getattr(import_module(f"sbg.models.detectors.{module}"), name)
