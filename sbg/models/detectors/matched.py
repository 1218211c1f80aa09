"""A hub detector in front of a relation model, with its labels matched to the model's classes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from PIL.Image import Image

from sbg.core.devices import explain_out_of_memory, pick_device
from sbg.core.errors import UserError
from sbg.core.weight_files import digest
from sbg.models.detectors.class_matching import match_classes
from sbg.models.detectors.found import Found
from sbg.models.detectors.hub import DEFAULT_DETECTOR, load_hub_detector
from sbg.settings import DetectorSettings

# The default detector was trained on short sides from 480 to 800. At 600 it takes half as long as at 800.
_DEFAULT_SHORT_SIDE = 600
_MAX_LABELS_SHOWN = 30


class MatchedDetector:
    """A hub detector that reports its objects in the classes of a relation model.

    Args:
        name: The detector's name on the hub, or its folder.
        classes: The model's class names, with the background first.
        synonyms: A mapping from the detector's labels to classes.
        min_score: The lowest score of a reported object. The default is the detector's `confident_score`.

    Attributes:
        labels: The names of the things that the detector can find.
        match: The class of each of the detector's labels.
    """

    @explain_out_of_memory()
    def __init__(
        self,
        name: str | Path,
        classes: Sequence[str],
        synonyms: Mapping[str, str] | None = None,
        min_score: float | None = None,
    ) -> None:
        self.synonyms = given = synonyms or {}
        if unknown := match_classes(list(given), classes, given).unmatched:
            raise UserError(
                f"synonyms: the relation model has no class {given[unknown[0]]!r}; "
                f"map each label to a class of the model, such as {classes[1]!r}"
            )
        self.name = str(name)
        self._detector = load_hub_detector(name, classes[1:])
        self.labels = labels = self._detector.labels
        if unknown := match_classes(list(given), ["", *labels], {label: label for label in given}).unmatched:
            raise UserError(
                f"synonyms: the detector {name} has no label {unknown[0]!r}; "
                "in each entry, write the detector's label first and the model's class second"
            )
        self.match = match_classes(labels, classes, given)
        if not any(self.match.classes):
            raise UserError(
                f"no label of the detector {name} (such as {labels[-1]!r}) "
                f"is a class of the relation model (such as {classes[1]!r}); "
                "match labels to classes with --synonyms FILE, "
                "or give the class names of a checkpoint with --dictionary"
            )
        self.min_score = self._detector.confident_score if min_score is None else min_score
        if name == DEFAULT_DETECTOR:
            self._detector.limit_size(_DEFAULT_SHORT_SIDE)
            self._detector.to(memory_format=torch.channels_last)
        self._detector.to(pick_device())

    @classmethod
    def from_settings(cls, settings: DetectorSettings, classes: Sequence[str]) -> Self:
        if bool(settings.name) == bool(settings.weights):
            raise UserError(
                "detector kind transformers needs either `name` (a model on the Hugging Face hub) "
                "or `weights` (a folder); set exactly one of the two under [detector] in the settings file"
            )
        return cls(settings.name or settings.weights or "", classes, settings.synonyms, settings.min_score)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the weights and of everything else that the detected objects depend on."""
        canvas = ["fixed canvas"] if self._detector.has_fixed_canvas else []
        return digest([self.match.classes, self.min_score, *canvas], self._detector.state_dict())

    def describe_unmatched(self) -> list[str]:
        """Return a note that lists the labels which match no class, or an empty list if all match."""
        if not (labels := self.match.unmatched):
            return []
        listed = ", ".join(labels[:_MAX_LABELS_SHOWN]) + (", ..." if len(labels) > _MAX_LABELS_SHOWN else "")
        return [
            f"The relation model has no class for {len(labels):,} of the labels of {self.name}: {listed}. "
            "You can match labels to classes with --synonyms FILE."
        ]

    def detect(self, image: Image) -> Found:
        """Find the objects of an RGB `image` whose labels are classes of the model. Classes count from 1."""
        return self._detector.detect(image, self.min_score).matched(self.match.classes)

    def detect_unmatched(self, images: Sequence[Image]) -> list[Found]:
        """Find all objects of each RGB image. Their labels are indices into `labels`, and not classes."""
        return self._detector.detect_all(images, self.min_score)
