"""The loss and R@100 of a model on validation images. The evaluator of stage 3 computes the recall."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from sbg.cache_schema import Header, Part, make_record
from sbg.core.loops import long_loop
from sbg.corrections import Uncorrected
from sbg.datasets import Scene
from sbg.evaluate import score_parts
from sbg.metrics.tallies import DEFAULT_DEPTH
from sbg.models.model import SceneGraphModel, best_pairs, no_features
from sbg.train_sgg.examples import Examples, View
from sbg.train_sgg.method import Method
from sbg.train_sgg.objective import batch_loss

_IMAGES_PER_PART = 8


@torch.no_grad()
def validate(examples: Examples, scenes: Sequence[Scene], method: Method) -> tuple[float, float]:
    """Return the loss and R@100 in percent. The loss is computed on the same pairs in every call."""
    model = examples.model.eval()
    method.eval()
    header = Header(model=model.name, task=model.task, classes=model.classes, predicates=model.predicates)
    generator = np.random.default_rng(0)
    losses = []

    def parts() -> Iterator[Part]:
        for start in long_loop(range(0, len(scenes), _IMAGES_PER_PART), "Validating"):
            views = examples.views(scenes[start : start + _IMAGES_PER_PART])
            if scored := batch_loss(method, model.relation, examples.of(views), generator):
                losses.append(scored[0].item())
            yield Part.join([_record(model, header, view) for view in views])

    (scores,) = score_parts(header, parts(), [Uncorrected()], quick=True, device=torch.device("cpu"))
    return sum(losses) / max(len(losses), 1), scores["R", 100]


def _record(model: SceneGraphModel, header: Header, view: View) -> Part:
    scene = view.scene
    boxes = torch.tensor(scene.boxes[scene.visible_rows], device=model.device)
    labels = torch.tensor(view.labels, device=model.device)
    objects = model.find_objects(
        view.image,
        view.maps,
        boxes=None if model.task == "sgdet" else boxes,
        labels=labels if model.task == "predcls" else None,
    )
    pairs = model.candidate_pairs(objects)
    logits, _ = model.score_pairs(objects, pairs, compact=no_features)
    # Only the best pairs can count for R@100, and keeping all pairs of several images can take gigabytes.
    kept, _ = best_pairs(logits, pairs, objects.scores, DEFAULT_DEPTH)
    return make_record(
        header,
        **scene.annotated_image().record_fields(),
        boxes=objects.boxes,
        labels=objects.labels,
        scores=objects.scores,
        pairs=pairs[kept],
        logits=logits[kept],
        pair_labels=np.zeros(len(kept), dtype=np.int32),
    )
