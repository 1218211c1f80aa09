"""A frozen detector and a relation model, used one image at a time."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sbg.core.errors import UserError
from sbg.core.weight_files import digest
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

FeatureSource = Literal["model", "backbone"]

_PAIRS_PER_CHUNK, _PAIRS_PER_GPU_CHUNK = 1024, 8192


@dataclass(frozen=True)
class Objects:
    """The N objects that a model found in one image. The tensors are on the model's device.

    Attributes:
        boxes: (N, 4) x1, y1, x2, y2 in the original image's pixels.
        labels: (N,) the classes, from 1. A label is 0 only if late NMS left no class for the object.
        scores: (N,) the confidence in each label.
        context_labels: (N,) the labels that the relation logits are conditioned on.
        features: (N, width) the edge context.
        encoded: The input and the output of the context stage, which `score_pairs` needs. It is None if the
            image has no object.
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
    """A detector and a relation model, which turn an image into objects and relation logits.

    Prepare an image with `detector.prepare`. Then call `feature_maps`, `find_objects`, `candidate_pairs` and
    `score_pairs`, in that order. In shapes, P is the number of predicates without the background.

    Args:
        detector: The frozen detector.
        config: The architecture of the relation model, which is built with untrained weights.
        task: The task that the model is trained for: "predcls", "sgcls" or "sgdet".
        classes: The class names, with the background first.
        predicates: The predicate names, with the background first.
        name: The model's name in tables. The default is `config.name`, followed by "+tde" under TDE.

    Attributes:
        detector: The frozen detector.
        relation: The `RelationModel`.
        config: The architecture of the relation model.
        task: The task that the model was trained for.
        name: The model's name in tables.
        classes: The class names, with the background first.
        predicates: The predicate names, with the background first.
        box_classifier: The classifier of given boxes in SGCls, if the detector is a bare backbone without a
            box head. Otherwise None.
        label_frequencies: DLFE's running estimate of `c` for each of the P predicates, or None if the
            training recorded none.
        hub_detector: A pretrained detector that gives boxes and labels to a model that cannot detect objects,
            or None. It is not part of the model's weights.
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
        """The task that the outputs are scored as: SGDet with a hub detector, and otherwise `task`."""
        return "sgdet" if self.hub_detector else self.task

    def describe(self) -> dict[str, Any]:
        """Return, as JSON data, everything apart from the weights that determines the model's outputs."""
        return {
            "task": self.task,
            "classes": self.classes,
            "predicates": self.predicates,
            "detector": self.detector.describe(),
            "relation": asdict(self.config),
        }

    @cached_property
    def fingerprint(self) -> str:
        """A digest of `describe()` and the weights. It is computed on first use and is not updated."""
        return digest(self.describe(), self.state_dict())

    def feature_width(self, source: FeatureSource = "model") -> int:
        """Return the width of the features that `score_pairs` and `image_feature` give for `source`."""
        if source == "model":
            return self.relation.union_width
        if not self.detector.strides:
            raise UserError(
                "detector kind `none` has no backbone to pool features from; use --features model"
            )
        return sum(self.detector.channels[-AVERAGED_LEVELS:]) * backbone_grid(self.detector) ** 2

    def frequency_table(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """Return `FrequencyTerm.table()`, or None if the model's logits contain no frequency term."""
        term = self.relation.frequency
        return None if term is None or self.config.effect == "TDE" else term.table()

    @torch.no_grad()
    def feature_maps(self, images: Sequence[PreprocessedImage]) -> list[list[Tensor]]:
        """Run the detector's backbone on a batch of images.

        Args:
            images: Images from `detector.prepare`. They must all have the same padded size.

        Returns:
            For each image, a list with one (1, channels, H / stride, W / stride) feature map for each stride,
                on the model's device. The lists are empty if the detector reads no pixels.
        """
        pixels = [image.pixels for image in images if image.pixels is not None]
        levels = self.detector.feature_maps(torch.stack(pixels).to(self.device)) if pixels else []
        return [[level[index, None] for level in levels] for index in range(len(images))]

    @torch.no_grad()
    def classify_boxes(self, maps: list[Tensor], boxes: Tensor, size: Size) -> Tensor:
        """Return the detector's (N, C + 1) class logits for (N, 4) boxes in the resized image."""
        if self.box_classifier is None:
            return self.detector.classify(maps, boxes, size).float()
        return self.box_classifier(self.box_classifier.features(maps, boxes, size)).float()

    def average_maps(self, maps: list[Tensor], boxes: Tensor, grid: int) -> Tensor:
        """Apply `average_cells` to the detector's feature maps."""
        return average_cells(maps, boxes, self.detector.strides, self.detector.aligned, grid)

    def gather(self, maps: list[Tensor], boxes: Tensor, size: Size, **fields: Any) -> ObjectBatch:
        """Build the `ObjectBatch` of one image. `fields` are further fields of that class."""
        return ObjectBatch(
            counts=[len(boxes)],
            maps=[maps],
            boxes=boxes,
            sizes=boxes.new_tensor(size).expand(len(boxes), 2),
            pooled=self.relation.pool_boxes(maps, boxes),
            **fields,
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
        """Find the objects of one image, and encode them for `score_pairs`.

        Without `boxes`, the model detects the objects (SGDet). With `boxes` alone, it classifies them
        (SGCls). With `boxes` and `labels`, it takes both as they are (PredCls). Tensors must be on the
        model's device.

        Args:
            image: The image, from `detector.prepare`.
            maps: The image's feature maps, from `feature_maps`.
            boxes: (N, 4) x1, y1, x2, y2 in the original image's pixels. Each box must have an area. The boxes
                are returned unchanged.
            labels: (N,) the classes of `boxes`, from 1.
            given_scores: (N,) the confidence that the source of `boxes` has in each box. The objects' scores
                are multiplied by these.

        Returns:
            The objects, with their `boxes`, `labels` and `scores`. There may be none.

        Raises:
            UserError: If `labels` is missing and the model was trained for PredCls, or if `boxes` is missing
                and the model has no trained detector.
        """
        self._check_inputs_suffice(has_boxes=boxes is not None, has_labels=labels is not None)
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
        """Run the context stage on one image's objects. Its result gives their labels and scores pairs."""
        return self.relation.encode(objects)

    def candidate_pairs(self, objects: Objects) -> Tensor:
        """List the pairs of objects that the model should score.

        These are all ordered pairs of different objects, unless a checkpoint's config limits them, for
        example to detections that overlap.

        Args:
            objects: The objects of one image, from `find_objects`.

        Returns:
            (n, 2) the indices of each pair's subject and object, sorted by subject and then by object.
        """
        pairs = torch.from_numpy(all_pairs(len(objects))).to(self.device)
        if self.config.require_overlap and objects.encoded and objects.encoded[0].boxes_per_class is not None:
            return overlapping(pairs, objects.encoded[0].boxes)
        return pairs

    @torch.no_grad()
    def score_pairs(
        self,
        objects: Objects,
        pairs: Tensor,
        source: FeatureSource = "model",
        compact: Callable[[Tensor], Tensor] = lambda features: features,
    ) -> tuple[Tensor, Tensor]:
        """Compute the relation logits and the union features of pairs of objects.

        Args:
            objects: The objects of one image, from `find_objects`.
            pairs: (n, 2) the indices of each pair's subject and object, as `candidate_pairs` returns them.
            source: Which union features to return. "model" gives the relation model's. "backbone" gives
                averages of the frozen feature maps over a few cells of the union box.
            compact: A function that reduces the union features of some pairs to what is kept. The pairs are
                scored in chunks, because 1,000 boxes make a million pairs, and a feature takes up to 25 KB.

        Returns:
            The (n, P + 1) logits, with the background in column 0, and the (n, `feature_width(source)`) union
                features after `compact`. Both are in the order of `pairs`.

        Raises:
            UserError: If `source` is "backbone" and the detector has no backbone.
        """
        logits = torch.empty(len(pairs), self.config.num_predicates, device=self.device)
        no_rows = compact(torch.empty(0, self.feature_width(source), device=self.device))
        features = no_rows.new_empty(len(pairs), no_rows.shape[1])
        if objects.encoded is None or not len(pairs):
            return logits, features
        batch, context = objects.encoded
        pairs = pairs.to(self.device, torch.long)
        size = _PAIRS_PER_GPU_CHUNK if pairs.is_cuda else _PAIRS_PER_CHUNK
        # Pairs that share a union box go into one chunk, where it is pooled once.
        for rows in union_keys(batch.boxes, pairs).argsort(stable=True).split(size):
            scored, union = self.relation.score(batch, context, pairs[rows])
            if source == "backbone":
                pool = partial(self.average_maps, grid=backbone_grid(self.detector))
                distinct, indices = pool_unions(batch, pairs[rows], pool)
                union = distinct[indices]
            logits[rows], features[rows.to(features.device)] = scored.float(), compact(union.float())
        return logits, features

    @torch.no_grad()
    def image_feature(
        self, image: PreprocessedImage, maps: list[Tensor], source: FeatureSource = "model"
    ) -> Tensor:
        """Return a (`feature_width(source)`,) feature of the whole image.

        It is the union feature of two unlabelled boxes that both fill the image.
        """
        width, height = image.original_size
        whole = torch.tensor([[0.0, 0.0, width - 1, height - 1]] * 2, device=self.device)
        objects = self.find_objects(image, maps, whole, whole.new_zeros(2, dtype=torch.long))
        return self.score_pairs(objects, torch.tensor([[0, 1]]), source)[1][0]

    def _no_objects(self) -> Objects:
        empty = torch.zeros(0, device=self.device)
        features = empty.view(0, self.relation.object_width)
        return Objects(empty.view(0, 4), empty.long(), empty, empty.long(), features, None)

    def _check_inputs_suffice(self, has_boxes: bool, has_labels: bool) -> None:
        if has_labels and not has_boxes:
            raise UserError("labels were given without boxes; give their boxes too, or leave the labels out")
        if not has_labels and self.task == "predcls":
            raise UserError(
                "the model was trained for predcls, so it needs boxes with labels; "
                "give boxes and labels, or use a model that was trained for sgcls or sgdet"
            )
        if not has_boxes and self.detector.num_classes is None:
            raise UserError(
                "the model has a backbone but no detector, so it needs boxes; "
                "give boxes, or run `sbg train-detector` and then train a model for sgdet"
            )


def no_features(features: Tensor) -> Tensor:
    return features.new_empty(len(features), 0)


def best_pairs(logits: Tensor, pairs: Tensor, object_scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Select the `count` pairs with the best triplet scores.

    A NaN counts as the best score, so that its pair is kept and a later check can find it.

    Returns:
        The indices of the selected pairs in ascending order, and (P,) each predicate's best triplet score
            among the other pairs.
    """
    scores = logits.softmax(dim=1)[:, 1:] * object_scores[pairs].prod(dim=1, keepdim=True)
    order = scores.amax(dim=1).argsort(descending=True, stable=True)
    dropped = torch.cat([scores[order[count:]], scores.new_zeros(1, scores.shape[1])])
    return order[:count].sort().values, dropped.amax(dim=0)


def overlapping(pairs: Tensor, boxes: Tensor) -> Tensor:
    """Return the (n, 2) `pairs` whose two boxes overlap. The pairs index the (N, 4) `boxes`."""
    return pairs[box_iou(boxes, boxes)[pairs[:, 0], pairs[:, 1]] > 0]


def rescale(boxes: Tensor, source: Size, target: Size) -> Tensor:
    """Scale `boxes` from an image of size `source` to the same image at size `target`."""
    return boxes * boxes.new_tensor([target[0] / source[0], target[1] / source[1]] * 2)
