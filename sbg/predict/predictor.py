"""A frozen model and its generator, applied to new images."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import islice

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from PIL.Image import Image
from torch import Tensor

from sbg.cache_schema.record import as_numpy
from sbg.core.boxes import BoxFormat
from sbg.core.devices import exact_convolutions, explain_out_of_memory, pick_device
from sbg.core.errors import UserError
from sbg.core.scene_graph import LEAST_SCORE, SceneGraph
from sbg.core.weight_files import digest
from sbg.corrections import Correction
from sbg.corrections.graph_rules import GraphRules
from sbg.metrics.scorer import score_pairs
from sbg.models import SceneGraphModel
from sbg.models.detectors.base import PreprocessedImage, rows_by_shape
from sbg.models.detectors.matched import MatchedDetector
from sbg.models.model import FeatureSource, Objects, no_features
from sbg.pairs import Layout, Pairs
from sbg.predict.given_boxes import checked_boxes, checked_labels, checked_scores, checked_size
from sbg.predict.images import ImageLike, rgb_image
from sbg.predict.labels import Label, classes_for, labels_of_detector, with_given_labels
from sbg.settings import Size
from sbg.train_bgan import Generator

Labels = Sequence[int | str] | NDArray | Tensor

# A CPU gains nothing from a batch.
_GPU_BATCH_SIZE = 8
# A relation needs this share of the score that its predicate typically has where the model is right.
_TYPICAL_SHARE = 0.4


@dataclass(frozen=True)
class GivenImage:
    """An image and what is known of its N objects. Its values have been checked.

    Attributes:
        image: the RGB image, or None if only its `size` is known.
        size: the width and the height.
        boxes: (N, 4) x1, y1, x2, y2 in the image's pixels.
        scores: (N,) the score of each box, from 0 to 1.
        detector: the name of the hub detector that found the boxes, if one did.
    """

    image: Image | None
    size: Size
    boxes: Tensor | None = None
    labels: list[Label] | None = None
    scores: Tensor | None = None
    detector: str | None = None


def require_same_model(correction: Correction, model: SceneGraphModel) -> None:
    """Raise a `UserError` unless `correction` was trained for `model` and its vocabulary."""
    header, fix = correction.header, "run `sbg train-bgan` on this model's cache"
    if (tuple(model.classes), tuple(model.predicates)) != header.vocabulary:
        raise UserError(
            f"{correction.method} was trained for other classes or predicates than this model has; {fix}"
        )
    if model.fingerprint != header.fingerprints.get("model"):
        raise UserError(f"{correction.method} was trained for another model ({header.model}); {fix}")


class Predictor:
    """Predicts the scene graphs of images. `load_predictor` makes one.

    Attributes:
        model: The frozen relation model with its own detector.
        generator: A generator or other correction that was fitted on a cache of `model`. If it is None, the
            graphs are those of the model alone.
        takes_labels: Whether given labels are used. If it is False, the model classifies given boxes even
            when they come with labels.
        detector: A hub detector, or None. It takes the place of the model's own detector for an image that
            comes without boxes.
        remarks: Sentences that tell the user how the predictor was put together, such as why a generator is
            left out. `sbg predict` prints them.
        rules: The rules for which predicates a generator may replace, and for which relations are likely
            enough to draw.
        batch_size: How many images `graphs` gives to the networks at once.
        takes_boxes: Whether given boxes are used. It is False if the task `sgdet` was asked for.
    """

    @explain_out_of_memory()
    def __init__(
        self,
        model: SceneGraphModel,
        generator: Correction | None = None,
        takes_labels: bool = True,
        detector: MatchedDetector | None = None,
        remarks: Sequence[str] = (),
        rules: GraphRules | None = None,
        batch_size: int | None = None,
        takes_boxes: bool = True,
    ) -> None:
        if generator is not None:
            require_same_model(generator, model)
            if "object_features" in generator.feature_arrays:
                raise UserError(
                    f"{generator.method} reads object features, which sbg's models do not give; "
                    "use another correction"
                )
        self.model, self.generator = model.to(pick_device()), generator
        self.takes_labels, self.detector, self.remarks = takes_labels, detector, list(remarks)
        counts = (
            generator.counts if isinstance(generator, Generator) else torch.zeros(len(model.predicates) - 1)
        )
        self.rules = rules or GraphRules.from_counts(as_numpy(counts))
        self.takes_boxes = takes_boxes
        # `Found` holds numbers, so each label of the hub detector gets the place of its `Label` in a list.
        labels = labels_of_detector(detector, model.classes) if detector else []
        self._labels: list[Label] = [0, *labels]
        self._label_places = list(map(self._labels.index, labels))
        self.batch_size = batch_size or (_GPU_BATCH_SIZE if self.model.device.type == "cuda" else 1)

    def __repr__(self) -> str:
        model = self.model
        correction = "" if self.generator is None else f" + {self.generator.method}"
        task = f"behind {self.detector.name}" if self.detector else f"for {model.task}"
        return (
            f"<Predictor: {model.name}{correction} {task}, {len(model.classes) - 1:,} classes, "
            f"{len(model.predicates) - 1:,} predicates, on {model.device}>"
        )

    def fingerprint(self) -> str:
        """Return a digest of all that a graph depends on, apart from its image.

        The user's own code may depend on anything, so with such a correction every call gives a new value.
        """
        model, generator, detector = self.model, self.generator, self.detector
        description = [
            version("sbg"),
            [model.name, model.fingerprint, self.takes_labels],
            detector and [detector.name, detector.fingerprint, detector.labels, dict(detector.synonyms)],
            self.rules.model_dump(),
        ]
        if isinstance(generator, Generator):
            return digest(
                [*description, generator.method, generator.recipe.model_dump()], generator.state_dict()
            )
        return digest(description, {}) if generator is None else uuid.uuid4().hex

    def check_inputs(self, has_boxes: bool, has_labels: bool) -> None:
        """Raise a `UserError` if the model needs boxes or labels that will not be given."""
        if self.detector and not has_boxes:
            return
        fix = "give them with --boxes FILE, find them with --detector NAME, or use a model trained for sgdet"
        if self.model.task == "predcls" and not (has_labels and self.takes_labels):
            raise UserError(
                f"the model was trained for predcls, so it needs each image's boxes and labels; {fix}"
            )
        if not has_boxes and self.model.detector.num_classes is None:
            raise UserError(f"the model has no detector, so it needs each image's boxes; {fix}")

    def check_without_images(self, has_labels: bool) -> None:
        """Raise a `UserError` unless the graph of an image follows from its size, boxes and labels alone."""
        model, generator = self.model, self.generator
        if model.config.pixels or (model.detector.strides and model.task != "predcls"):
            raise UserError(f"the model {model.name} reads pixels; give the image itself")
        if generator and generator.feature_arrays and generator.header.feature_source == "backbone":
            raise UserError(
                f"{generator.method} reads pixels; give the image itself, or leave out the generator"
            )
        if not (has_labels and self.takes_labels and self.takes_boxes):
            raise UserError(
                "without the image, the model cannot find its objects; give their boxes and labels"
            )

    def graph(
        self,
        image: ImageLike | None = None,
        boxes: ArrayLike | None = None,
        labels: Labels | None = None,
        *,
        size: Sequence[int] | None = None,
        scores: ArrayLike | None = None,
        box_format: BoxFormat | None = None,
        first_class: int = 1,
    ) -> SceneGraph:
        """Predict the scene graph of one image. Boxes and labels that are not given are predicted too.

        Args:
            image: A path, a PIL image of any mode, or an array or tensor. A file is turned upright by its
                EXIF tag, and a PIL image is used as it is. An array or tensor has shape (H, W), (H, W, C) or
                (C, H, W) in RGB order, and holds integers from 0 to 255, `uint16` values, or floats from 0 to
                1. A model that reads no pixels needs no image, but then `size`, `boxes` and `labels`.
            boxes: (N, 4) x1, y1, x2, y2 in the image's pixels, unless `box_format` says otherwise.
            labels: (N,) the class of each box, as a name or a number. An object with a name that the model
                does not know keeps that name. It has no relations, unless the model has a similar class.
            size: The width and the height of the image, in place of `image`.
            scores: (N,) the confidence of each box, from 0 to 1. These values multiply the objects' scores.
            box_format: The format of `boxes`, such as `"xywh"` or `"normalized-xyxy"`. By default, they are
                corners in pixels.
            first_class: The number of the first class, 0 or 1, for labels that are given as numbers.

        Returns:
            The graph, with the scores before and after the correction.

        Raises:
            UserError: If the image cannot be read, the boxes, labels or scores are invalid, or the model
                needs boxes or labels that are not given. Also if the model's scores are not finite, or the
                GPU runs out of memory.
        """
        given = self.checked(image, boxes, labels, scores, box_format, first_class, size)
        return self.graphs_of_batch([given])[0]

    def graphs(self, images: Iterable[ImageLike]) -> Iterator[SceneGraph]:
        """Predict the scene graphs of many images. Only one batch of images is in memory at a time.

        No boxes can be given here, so the predictor needs a hub detector or a model for SGDet.

        Args:
            images: The images, each in any form that `graph` takes.

        Yields:
            The graph of each image, in the order of `images`.

        Raises:
            UserError: If `images` is a single string, or for any reason that `graph` raises it.
        """
        if isinstance(images, str):
            raise UserError(f"`graphs` takes many images; give a list, or call `graph({images!r})`")
        checked = map(self.checked, images)
        while batch := list(islice(checked, self.batch_size)):
            yield from self.graphs_of_batch(batch)

    def checked(
        self,
        image: ImageLike | None,
        boxes: ArrayLike | None = None,
        labels: Labels | None = None,
        scores: ArrayLike | None = None,
        box_format: BoxFormat | None = None,
        first_class: int = 1,
        size: Sequence[int] | None = None,
    ) -> GivenImage:
        """Read and check the arguments of `graph`, so that one bad image does not spoil its batch."""
        if image is not None and size is None:
            given = GivenImage(pixels := rgb_image(image), pixels.size)
        elif image is None and size is not None:
            self.check_without_images(has_labels=boxes is not None and labels is not None)
            given = GivenImage(None, checked_size(as_numpy(size)))
        elif image is None:
            raise UserError("the image is None; give either an image or its `size`")
        else:
            raise UserError("give either an image or its `size`, but not both")
        if not self.takes_boxes:
            return given
        count = None
        if boxes is not None:
            corners = torch.tensor(checked_boxes(as_numpy(boxes), given.size, box_format)).float()
            given, count = replace(given, boxes=corners), len(corners)
        if labels is not None and self.takes_labels:
            if (values := as_numpy(labels)).shape != (count,):
                raise UserError(
                    f"there are {count or 0} boxes but {values.size} labels; give one label for each box"
                )
            # Labels are converted one by one, because an array of names and numbers would hold only text.
            plain = [as_numpy(label).item() for label in labels]
            given = replace(given, labels=checked_labels("a box", plain, self.model.classes, first_class))
        if scores is not None:
            given = replace(given, scores=torch.from_numpy(checked_scores(as_numpy(scores), count)))
        return given

    @torch.no_grad()
    @exact_convolutions()
    @explain_out_of_memory("stop other programs that use the GPU, or lower --batch-size")
    def graphs_of_batch(self, batch: Sequence[GivenImage]) -> list[SceneGraph]:
        """Return the graph of each image. A graph does not depend on the other images of the batch."""
        batch = self._with_detections(batch)
        preprocessed = [self.model.detector.prepare(given.image, given.size) for given in batch]
        graphs = {}
        for rows in rows_by_shape(image.pixels for image in preprocessed):
            for row, maps in zip(
                rows, self.model.feature_maps([preprocessed[row] for row in rows]), strict=True
            ):
                graphs[row] = self._apply_rules(self._scored_graph(batch[row], preprocessed[row], maps))
        return [graphs[row] for row in range(len(batch))]

    def _with_detections(self, batch: Sequence[GivenImage]) -> list[GivenImage]:
        """Let the hub detector find the objects of the images that have no boxes."""
        completed, rows = list(batch), [row for row, given in enumerate(batch) if given.boxes is None]
        if self.detector and rows:
            detections = self.detector.detect_unmatched(
                [image for row in rows if (image := batch[row].image)]
            )
            for row, detected in zip(rows, detections, strict=True):
                found = detected.matched(self._label_places)
                labels = (
                    [self._labels[place] for place in found.labels.tolist()] if self.takes_labels else None
                )
                completed[row] = replace(
                    batch[row],
                    boxes=found.boxes,
                    labels=labels,
                    scores=found.scores,
                    detector=self.detector.name,
                )
        return completed

    def _scored_graph(
        self, given: GivenImage, preprocessed: PreprocessedImage, maps: list[Tensor]
    ) -> SceneGraph:
        """Score all pairs. An object is hidden from the model if the model has no class for its label."""
        model, classes = self.model, None
        seen: Tensor | slice = slice(None)
        if given.labels is not None:
            classes = torch.tensor(classes_for(given.labels, model.classes), dtype=torch.long)
            seen = classes > 0
        known = (given.boxes, classes, given.scores)
        objects = model.find_objects(
            preprocessed,
            maps,
            *(None if values is None else values[seen].to(model.device) for values in known),
        )
        pairs = model.candidate_pairs(objects).long()
        uncorrected, corrected = self._score(preprocessed, maps, objects, pairs)
        graph = SceneGraph(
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
            detector=given.detector,
        )
        if given.boxes is None or given.labels is None or classes is None:
            return graph
        return with_given_labels(graph, given.boxes, given.labels, classes.tolist(), given.scores)

    def _apply_rules(self, graph: SceneGraph) -> SceneGraph:
        """Choose each pair's predicate, and the pairs to draw.

        The rules limit which predicates a generator may choose. A user's own correction may choose any.
        """
        if isinstance(self.generator, Generator):
            graph = replace(graph, chosen_columns=self.rules.refined(graph.uncorrected, graph.corrected))
        return replace(graph, is_confident=confident_pairs(graph, self.rules))

    def _score(
        self, preprocessed: PreprocessedImage, maps: list[Tensor], objects: Objects, pairs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (n, P) scores before and after the correction."""
        model, generator = self.model, self.generator
        source: FeatureSource = generator.header.feature_source if generator else "model"
        reads_features = generator is not None and "union_features" in generator.feature_arrays
        compact = generator.project_union_features if generator and reads_features else no_features
        logits, features = model.score_pairs(objects, pairs, source, compact)
        uncorrected = logits.softmax(dim=1)[:, 1:]
        if not uncorrected.isfinite().all():
            raise UserError(
                "the model's scores are not finite; train the model again, or use another checkpoint"
            )
        if generator is None or not len(pairs):
            return uncorrected, uncorrected
        layout = Layout(
            pair_indices=pairs,
            labels=objects.labels,
            boxes=objects.boxes / objects.boxes.new_tensor(preprocessed.original_size * 2),
            images=torch.zeros_like(objects.labels),
            context_labels=objects.context_labels,
        )
        image_features = None
        if "image_features" in generator.feature_arrays:
            image_features = generator.project_union_features(
                model.image_feature(preprocessed, maps, source)[None]
            )
        given, shape = (
            Pairs(logits, features if reads_features else None, layout, image_features),
            uncorrected.shape,
        )
        return uncorrected, score_pairs(
            generator, given, (shape[0], shape[1]), logits.device, lambda _: "this image"
        )[0]


def confident_pairs(graph: SceneGraph, rules: GraphRules) -> NDArray[np.bool_]:
    """Return (n,) whether each pair is confident. At most one of the pairs (i, j) and (j, i) is.

    The model's own scores decide. A correction only chooses among predicates, and knows no better than the
    model whether two objects are related. docs/reference/predict.md gives the reasons for the rules.
    """
    object_scores = graph.object_scores[graph.pairs].prod(axis=1)
    scores = graph.uncorrected.max(axis=1) * object_scores
    if rules.typical_scores is None:
        least_scores = np.full(len(scores), graph.default_min_score)
    else:
        typical_scores = np.array(rules.typical_scores)[graph.uncorrected.argmax(axis=1)]
        least_scores = np.maximum(LEAST_SCORE, _TYPICAL_SHARE * typical_scores)
    rows = np.flatnonzero(scores >= LEAST_SCORE)
    scores[rows] *= rules.competition(graph.pairs[rows], graph.uncorrected[rows], scores[rows])
    if graph.detector:
        # A hub detector is overconfident. An object with a score of 0.85 is often wrong, and then all its
        # relations are wrong too.
        scores *= object_scores**2
    rows = np.flatnonzero(scores >= least_scores)
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    _, first_of_pair = np.unique(np.sort(graph.pairs[rows], axis=1), axis=0, return_index=True)
    return np.isin(np.arange(len(scores)), rows[first_of_pair])
