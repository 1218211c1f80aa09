"""A frozen model and its generator, applied to one picture at a time."""

from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from PIL.Image import Image
from torch import Tensor

from sbg.devices import pick_device
from sbg.errors import UserError
from sbg.models import FeatureSource, Frame, Objects, SceneGraphModel
from sbg.pairs import Layout, Pairs
from sbg.predict.graph import SceneGraph
from sbg.train_bgan import Generator

# Full union features are up to 25 KB a pair, and 1,000 boxes make a million pairs.
_PAIRS_PER_CHUNK = 8192


class Predictor:
    """Pictures to scene graphs.

    Attributes:
        generator: trained from a cache of `model`, or None for the model's own graph.
        takes_labels: False if given boxes are classified even when they come with labels.
    """

    def __init__(
        self, model: SceneGraphModel, generator: Generator | None = None, takes_labels: bool = True
    ) -> None:
        if generator is not None:
            generator.check_model(model.classes, model.predicates, model.fingerprint)
        device = pick_device()
        self.model = model.to(device)
        self.generator = None if generator is None else generator.to(device)
        self.takes_labels = takes_labels

    def check_inputs(self, has_boxes: bool, has_labels: bool) -> None:
        """Refuse to start if the model needs boxes or labels that will not come."""
        if self.model.task == "predcls" and not (has_labels and self.takes_labels):
            raise UserError(
                "the model was trained for predcls, so it needs each picture's boxes and labels; "
                "give them with --boxes FILE, or use a model trained for sgdet"
            )
        if not has_boxes and self.model.detector.num_classes is None:
            raise UserError(
                "the model has no detector, so it needs each picture's boxes; "
                "give them with --boxes FILE, or use a model trained for sgdet"
            )

    @torch.no_grad()
    def graph(
        self, picture: Image, boxes: ArrayLike | None = None, labels: Sequence[int] | None = None
    ) -> SceneGraph:
        """The graph of an RGB picture. What is not given is predicted.

        Args:
            boxes: (N, 4) x1, y1, x2, y2 in the picture's pixels.
            labels: (N,) their classes, from 1.
        """
        model, device = self.model, self.model.device
        frame = model.detector.prepare(picture, picture.size)
        (maps,) = model.feature_maps([frame])
        objects = model.find_objects(
            frame,
            maps,
            None if boxes is None else torch.tensor(boxes, dtype=torch.float32, device=device).view(-1, 4),
            None if labels is None or not self.takes_labels else torch.tensor(labels, device=device).long(),
        )
        pairs = model.candidate_pairs(objects).long()
        uncorrected, corrected = self._score(frame, maps, objects, pairs)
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
            method=None if self.generator is None else self.generator.method,
        )

    def _score(
        self, frame: Frame, maps: list[Tensor], objects: Objects, pairs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """(n, P) scores before and after the correction."""
        model, generator = self.model, self.generator
        source: FeatureSource = generator.header.feature_source if generator else "model"
        logits, features = [], []
        for chunk in pairs.split(_PAIRS_PER_CHUNK):
            scored, union = model.score_pairs(objects, chunk, source)
            logits.append(scored)
            if generator and "union_features" in generator.feature_arrays:
                features.append(generator.project(union))
        uncorrected = torch.cat(logits).softmax(dim=1)[:, 1:]
        if not uncorrected.isfinite().all():
            raise UserError("the model's scores are not finite; train it again, or use another checkpoint")
        if generator is None or not len(pairs):
            return uncorrected, uncorrected
        layout = Layout(
            ends=pairs,
            labels=objects.labels,
            boxes=objects.boxes / objects.boxes.new_tensor(frame.original_size * 2),
            images=torch.zeros_like(objects.labels),
            context_labels=objects.context_labels,
        )
        whole = None
        if "image_features" in generator.feature_arrays:
            whole = generator.project(model.image_feature(frame, maps, source)[None])
        return uncorrected, generator.score(
            Pairs(torch.cat(logits), torch.cat(features) if features else None, layout, whole)
        )
