"""A frozen detector and a relation model, used one image at a time."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sbg.errors import UserError
from sbg.models.batch import Context, ObjectBatch, best_classes
from sbg.models.box_classifier import BoxClassifier
from sbg.models.boxes import box_iou, clip_boxes, late_nms
from sbg.models.config import RelationConfig
from sbg.models.detectors.base import Detector, PreprocessedImage, Size
from sbg.models.detectors.matched import MatchedDetector
from sbg.models.pooling import AVERAGED_LEVELS, average_cells, backbone_grid, pool_unions, union_keys
from sbg.models.registry import model_class
from sbg.models.sampling import all_pairs
from sbg.settings import Task
from sbg.weight_files import digest

FeatureSource = Literal["model", "backbone"]

_PAIRS_PER_CHUNK = 1024


@dataclass(frozen=True)
class Objects:
    """One image's objects as a model reports them, on its device.

    Attributes:
        boxes: (N, 4) in the original image's pixels.
        labels, scores: (N,); a label is 0 only where late NMS ran out of classes.
        context_labels: (N,) the labels that the relation logits are conditioned on.
        features: (N, width) the edge context.
        encoded: what `score_pairs` goes on from; None if there is no object.
    """

    boxes: Tensor
    labels: Tensor
    scores: Tensor
    context_labels: Tensor
    features: Tensor
    encoded: tuple[ObjectBatch, Context] | None

    def __len__(self) -> int:
        return len(self.boxes)


class SceneGraphModel(nn.Module):
    """Images to objects and relation logits: `feature_maps`, then `find_objects`, then `score_pairs`.

    Attributes:
        name: what tables call the model.
        classes, predicates: names, the background first.
        box_classifier: stands in for the box head that a bare backbone lacks, in SGCls.
        label_frequencies: (P,) DLFE's running estimate of `c`, if its training recorded one.
        hub_detector: gives boxes and labels to a model that finds none itself. It is no part of the weights.
    """

    def __init__(
        self,
        detector: Detector,
        config: RelationConfig,
        task: Task,
        classes: Sequence[str],
        predicates: Sequence[str],
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.config, self.task = config, task
        self.classes, self.predicates = tuple(classes), tuple(predicates)
        self.name = name or config.name + ("+tde" if config.effect == "TDE" else "")
        self.detector = detector
        self.relation = model_class(config.name)(config, detector)
        self.label_frequencies: list[float] | None = None
        self.hub_detector: MatchedDetector | None = None
        self.box_classifier = None
        if task == "sgcls" and detector.num_classes is None:
            self.box_classifier = BoxClassifier(detector, config.num_classes)

    @property
    def device(self) -> torch.device:
        return next(self.relation.parameters()).device

    @property
    def scored_task(self) -> Task:
        """`task` is what it was trained for. With a hub detector it does SGDet, whatever that was."""
        return "sgdet" if self.hub_detector else self.task

    def describe(self) -> dict[str, Any]:
        """JSON of everything but the weights that fixes this model's outputs."""
        return {
            "task": self.task,
            "classes": self.classes,
            "predicates": self.predicates,
            "detector": self.detector.describe(),
            "relation": asdict(self.config),
        }

    @cached_property
    def fingerprint(self) -> str:
        """A digest of `describe` and of the weights as they are when it is first asked for."""
        return digest(self.describe(), self.state_dict())

    def feature_width(self, source: FeatureSource = "model") -> int:
        """The width of the features that `score_pairs` and `image_feature` return."""
        if source == "model":
            return self.relation.union_width
        if not self.detector.strides:
            raise UserError("detector kind `none` has no backbone to pool from; use --features model")
        return sum(self.detector.channels[-AVERAGED_LEVELS:]) * backbone_grid(self.detector) ** 2

    def frequency_table(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """What the logits hold of the frequency term, as `FrequencyTerm.table` gives it."""
        term = self.relation.frequency
        return None if term is None or self.config.effect == "TDE" else term.table()

    @torch.no_grad()
    def feature_maps(self, images: Sequence[PreprocessedImage]) -> list[list[Tensor]]:
        """The maps (B = 1) of each of `images`, which have one padded size; empty without pixels."""
        pixels = [image.pixels for image in images if image.pixels is not None]
        levels = self.detector.feature_maps(torch.stack(pixels).to(self.device)) if pixels else []
        return [[level[index, None] for level in levels] for index in range(len(images))]

    @torch.no_grad()
    def classify_boxes(self, maps: list[Tensor], boxes: Tensor, size: Size) -> Tensor:
        """(N, C + 1) detector logits of boxes in the resized image."""
        if self.box_classifier is None:
            return self.detector.classify(maps, boxes, size).float()
        return self.box_classifier(self.box_classifier.features(maps, boxes, size)).float()

    def average_maps(self, maps: list[Tensor], boxes: Tensor, grid: int) -> Tensor:
        """`average_cells` of the detector's maps."""
        return average_cells(maps, boxes, self.detector.strides, self.detector.aligned, grid)

    def gather(self, maps: list[Tensor], boxes: Tensor, size: Size, **known: Any) -> ObjectBatch:
        """One image's objects as the relation model takes them; `known` are fields of `ObjectBatch`."""
        return ObjectBatch(
            counts=[len(boxes)],
            maps=[maps],
            boxes=boxes,
            sizes=boxes.new_tensor(size).expand(len(boxes), 2),
            pooled=self.relation.pool_boxes(maps, boxes),
            **known,
        )

    @torch.no_grad()
    def find_objects(
        self,
        image: PreprocessedImage,
        maps: list[Tensor],
        boxes: Tensor | None = None,
        labels: Tensor | None = None,
        given_scores: Tensor | None = None,
    ) -> Objects:
        """Detect objects, classify given `boxes`, or take given `boxes` and `labels` as they are.

        Args:
            boxes: (N, 4) with area, in the original image's pixels. They come back unchanged.
            labels: (N,) classes, from 1.
            given_scores: (N,) how sure the source of `boxes` is of them. They multiply the objects' scores.
        """
        self._check_ability(has_boxes=boxes is not None, has_labels=labels is not None)
        logits = boxes_per_class = detected = None
        if boxes is None:
            found = self.detector.detect(maps, image.size)
            resized, logits, boxes_per_class = found.boxes, found.logits.float(), found.boxes_per_class
            detected = found.labels
        else:
            clipped = clip_boxes(boxes, image.original_size, self.detector.inclusive_boxes)
            resized = rescale(clipped, image.original_size, image.size)
        if not len(resized):
            return self._no_objects()
        if labels is None and logits is None:
            logits = self.classify_boxes(maps, resized, image.size)
        batch = self.gather(
            maps,
            resized,
            image.size,
            labels=labels,
            logits=logits,
            boxes_per_class=boxes_per_class,
            detected_labels=detected,
        )
        context = self.encode(batch)

        labels, scores = context.labels, resized.new_ones(len(resized))
        if context.logits is not None:
            rows = torch.arange(len(resized), device=resized.device)
            labels = best_classes(context.logits)
            if boxes_per_class is not None:
                labels = late_nms(context.logits, boxes_per_class, self.config.late_nms_threshold, "final")
                boxes = rescale(boxes_per_class[rows, labels], image.size, image.original_size)
            scores = context.logits.float().softmax(dim=1)[rows, labels] * (labels > 0)
        assert boxes is not None
        if given_scores is not None:
            scores = scores * given_scores
        return Objects(boxes, labels, scores, context.labels, context.edges, (batch, context))

    def encode(self, objects: ObjectBatch) -> Context:
        """The context whose logits label one image's objects, and from which its pairs are scored."""
        return self.relation.encode(objects)

    def candidate_pairs(self, objects: Objects) -> Tensor:
        """(n, 2) all ordered pairs, subject-major, or the overlapping ones if a checkpoint says so."""
        pairs = torch.from_numpy(all_pairs(len(objects))).to(self.device)
        if self.config.require_overlap and objects.encoded and objects.encoded[0].boxes_per_class is not None:
            return overlapping(pairs, objects.encoded[0].boxes)
        return pairs

    @torch.no_grad()
    def score_pairs(
        self, objects: Objects, pairs: Tensor, source: FeatureSource = "model"
    ) -> tuple[Tensor, Tensor]:
        """(n, P + 1) logits and (n, `feature_width(source)`) union features of (n, 2) rows of `objects`.

        Source `backbone` gives averages of the frozen maps over a few cells of the union box.
        """
        logits = torch.empty(len(pairs), self.config.num_predicates, device=self.device)
        features = torch.empty(len(pairs), self.feature_width(source), device=self.device)
        if objects.encoded is None or not len(pairs):
            return logits, features
        batch, context = objects.encoded
        pairs = pairs.to(self.device, torch.long)
        # Pairs that share a union box go into one chunk, where it is pooled once.
        for rows in union_keys(batch.boxes, pairs).argsort(stable=True).split(_PAIRS_PER_CHUNK):
            scored, union = self.relation.score(batch, context, pairs[rows])
            if source == "backbone":
                pool = partial(self.average_maps, grid=backbone_grid(self.detector))
                distinct, indices = pool_unions(batch, pairs[rows], pool)
                union = distinct[indices]
            logits[rows], features[rows] = scored.float(), union.float()
        return logits, features

    @torch.no_grad()
    def image_feature(
        self, image: PreprocessedImage, maps: list[Tensor], source: FeatureSource = "model"
    ) -> Tensor:
        """(`feature_width(source)`,) the union feature of two unlabelled boxes that fill the image."""
        width, height = image.original_size
        whole = torch.tensor([[0.0, 0.0, width - 1, height - 1]] * 2, device=self.device)
        objects = self.find_objects(image, maps, whole, whole.new_zeros(2, dtype=torch.long))
        return self.score_pairs(objects, torch.tensor([[0, 1]]), source)[1][0]

    def _no_objects(self) -> Objects:
        none = torch.zeros(0, device=self.device)
        features = none.view(0, self.relation.object_width)
        return Objects(none.view(0, 4), none.long(), none, none.long(), features, None)

    def _check_ability(self, has_boxes: bool, has_labels: bool) -> None:
        if not has_labels and self.task == "predcls":
            raise UserError(
                "the model was trained for predcls, so it needs boxes with labels; give them, or use a "
                "model trained for sgcls or sgdet"
            )
        if not has_boxes and self.detector.num_classes is None:
            raise UserError(
                "the model has a backbone but no detector, so it needs boxes; give them, or train for sgdet "
                "after `sbg train-detector`"
            )


def overlapping(pairs: Tensor, boxes: Tensor) -> Tensor:
    """Those of the (n, 2) `pairs` whose rows of the (N, 4) `boxes` overlap."""
    return pairs[box_iou(boxes, boxes)[pairs[:, 0], pairs[:, 1]] > 0]


def rescale(boxes: Tensor, source: Size, target: Size) -> Tensor:
    """`boxes` of an image of size `source`, in the same image at size `target`."""
    return boxes * boxes.new_tensor([target[0] / source[0], target[1] / source[1]] * 2)
