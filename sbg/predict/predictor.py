"""A frozen model and its generator, applied to one image at a time."""

from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from sbg.boxes import BoxFormat
from sbg.cache_schema.record import as_numpy
from sbg.corrections import Correction
from sbg.devices import exact_convolutions, naming_a_full_gpu, pick_device
from sbg.errors import UserError
from sbg.metrics.scorer import score_pairs
from sbg.models import FeatureSource, Objects, PreprocessedImage, SceneGraphModel
from sbg.models.detectors.matched import MatchedDetector
from sbg.models.scoring import no_features, score_in_chunks
from sbg.pairs import Layout, Pairs
from sbg.predict.given_boxes import checked_boxes, checked_labels, checked_scores
from sbg.predict.images import ImageLike, rgb_image
from sbg.scene_graph import SceneGraph

Labels = Sequence[int | str] | NDArray | Tensor


def require_same_model(correction: Correction, model: SceneGraphModel) -> None:
    """Refuse any vocabulary or model but the one that `correction` was trained for."""
    header, fix = correction.header, "run `sbg train-bgan` on this model's cache"
    if (tuple(model.classes), tuple(model.predicates)) != (header.classes, header.predicates):
        raise UserError(f"{correction.method} was trained for another vocabulary; {fix}")
    if model.fingerprint != header.fingerprints.get("model"):
        raise UserError(f"{correction.method} was trained for another model ({header.model}); {fix}")


class Predictor:
    """Images to scene graphs.

    Attributes:
        generator: a correction that was fitted on a cache of `model`, or None for the model's own graph.
        takes_labels: False if given boxes are classified even when they come with labels.
        detector: finds the objects of an image that comes without boxes, in place of the model's own.
        remarks: what its user should know of how it was put together.
    """

    @naming_a_full_gpu("stop what else uses it")
    def __init__(
        self,
        model: SceneGraphModel,
        generator: Correction | None = None,
        takes_labels: bool = True,
        detector: MatchedDetector | None = None,
        remarks: Sequence[str] = (),
    ) -> None:
        if generator is not None:
            require_same_model(generator, model)
            if "object_features" in generator.feature_arrays:
                raise UserError(f"{generator.method} reads object features, which sbg's models do not give")
        self.model, self.generator = model.to(pick_device()), generator
        self.takes_labels, self.detector, self.remarks = takes_labels, detector, list(remarks)

    def __repr__(self) -> str:
        model = self.model
        correction = "" if self.generator is None else f" + {self.generator.method}"
        task = f"behind {self.detector.name}" if self.detector else f"for {model.task}"
        return (
            f"<Predictor: {model.name}{correction} {task}, {len(model.classes) - 1:,} classes, "
            f"{len(model.predicates) - 1:,} predicates, on {model.device}>"
        )

    def check_inputs(self, has_boxes: bool, has_labels: bool) -> None:
        """Refuse to start if the model needs boxes or labels that will not come."""
        if self.detector and not has_boxes:
            return
        fix = "give them with --boxes FILE, find them with --detector NAME, or use a model trained for sgdet"
        if self.model.task == "predcls" and not (has_labels and self.takes_labels):
            raise UserError(
                f"the model was trained for predcls, so it needs each image's boxes and labels; {fix}"
            )
        if not has_boxes and self.model.detector.num_classes is None:
            raise UserError(f"the model has no detector, so it needs each image's boxes; {fix}")

    @torch.no_grad()
    @exact_convolutions()
    @naming_a_full_gpu("stop what else uses it")
    def graph(
        self,
        image: ImageLike,
        boxes: ArrayLike | None = None,
        labels: Labels | None = None,
        *,
        scores: ArrayLike | None = None,
        box_format: BoxFormat | None = None,
        first_class: int = 1,
    ) -> SceneGraph:
        """The graph of an image. What is not given is predicted.

        Args:
            image: a file, which is turned upright; a PIL image of any mode; or an array or tensor of shape
                (H, W), (H, W, C) or (C, H, W), with integers from 0 to 255 or floats from 0 to 1.
            boxes: (N, 4) x1, y1, x2, y2 in the image's pixels, unless `box_format` says otherwise.
            labels: (N,) their classes, by name or by number from `first_class`.
            scores: (N,) how sure their source is of them, from 0 to 1. They multiply the objects' scores.
        """
        model, device = self.model, self.model.device
        image = rgb_image(image)
        corners = classes = confidence = count = None
        unmatched: tuple[str, ...] = ()
        if boxes is not None:
            corners = torch.tensor(checked_boxes(as_numpy(boxes), image.size, box_format)).float()
            count = len(corners)
        if labels is not None and self.takes_labels:
            classes = self._checked_labels(labels, count, first_class)
        if scores is not None:
            confidence = torch.from_numpy(checked_scores(as_numpy(scores), count))
        if corners is None and self.detector:
            found, unmatched = self.detector.detect(image)
            corners, classes, confidence = (
                found.boxes,
                found.labels if self.takes_labels else None,
                found.scores,
            )
        preprocessed = model.detector.prepare(image, image.size)
        (maps,) = model.feature_maps([preprocessed])
        given = (None if tensor is None else tensor.to(device) for tensor in (corners, classes, confidence))
        objects = model.find_objects(preprocessed, maps, *given)
        pairs = model.candidate_pairs(objects).long()
        uncorrected, corrected = self._score(preprocessed, maps, objects, pairs)
        return SceneGraph(
            classes=model.classes,
            predicates=model.predicates,
            boxes=objects.boxes.cpu().numpy(),
            labels=objects.labels.cpu().numpy(),
            object_scores=objects.scores.cpu().numpy(),
            pairs=pairs.cpu().numpy(),
            uncorrected=uncorrected.cpu().numpy(),
            corrected=corrected.cpu().numpy(),
            model=model.name,
            method=self.generator.method if self.generator else None,
            strength=self.generator.strength if self.generator else None,
            detector=self.detector.name if self.detector and boxes is None else None,
            unmatched=unmatched,
        )

    def _checked_labels(self, labels: Labels, count: int | None, first_class: int) -> Tensor:
        if (given := as_numpy(labels)).shape != (count,):
            raise UserError(f"there are {count or 0} boxes but {given.size} labels; give each box one")
        # One by one, because an array of names and numbers would hold the numbers as text.
        plain = [as_numpy(label).item() for label in labels]
        classes = checked_labels("a box", plain, self.model.classes, first_class)
        return torch.tensor(classes, dtype=torch.long)

    def _score(
        self, preprocessed: PreprocessedImage, maps: list[Tensor], objects: Objects, pairs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """(n, P) scores before and after the correction."""
        model, generator = self.model, self.generator
        source: FeatureSource = generator.header.feature_source if generator else "model"
        reads_features = generator is not None and "union_features" in generator.feature_arrays
        compact = generator.project_union_features if generator and reads_features else no_features
        _, logits, features, _ = score_in_chunks(model, objects, pairs, source, compact)
        uncorrected = logits.softmax(dim=1)[:, 1:]
        if not uncorrected.isfinite().all():
            raise UserError("the model's scores are not finite; train it again, or use another checkpoint")
        if generator is None or not len(pairs):
            return uncorrected, uncorrected
        layout = Layout(
            pair_indices=pairs,
            labels=objects.labels,
            boxes=objects.boxes / objects.boxes.new_tensor(preprocessed.original_size * 2),
            images=torch.zeros_like(objects.labels),
            context_labels=objects.context_labels,
        )
        whole = None
        if "image_features" in generator.feature_arrays:
            whole = generator.project_union_features(model.image_feature(preprocessed, maps, source)[None])
        given, shape = Pairs(logits, features if reads_features else None, layout, whole), uncorrected.shape
        return uncorrected, score_pairs(
            generator, given, (shape[0], shape[1]), logits.device, lambda _: "this image"
        )[0]
