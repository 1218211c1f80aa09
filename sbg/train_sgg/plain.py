"""The predictions of a plain model for true boxes and labels. Several debiasing methods start from them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sbg.core.loops import long_loop
from sbg.datasets import Scene
from sbg.models.batch import ObjectBatch
from sbg.models.model import SceneGraphModel
from sbg.models.sampling import Indices
from sbg.train_sgg.examples import Examples, View

_IMAGES_AT_ONCE, _PAIRS_AT_ONCE = 32, 1024


def pair_relations(view: View) -> Indices:
    """Return the (R, 3) relations of `view` whose subject and object are different boxes."""
    return view.relations[view.relations[:, 0] != view.relations[:, 1]]


@torch.no_grad()
def predict(
    model: SceneGraphModel, scenes: Sequence[Scene], choose_pairs: Callable[[View], Indices]
) -> Iterator[tuple[View, Indices, Tensor]]:
    """Score the pairs that `choose_pairs` picks in each scene.

    Yields:
        A view, its (n, 2) pairs, and their (n, P + 1) logits on the CPU. A view without pairs is skipped.
    """
    on_device = partial(torch.tensor, device=model.device)
    for start in long_loop(range(0, len(scenes), _IMAGES_AT_ONCE), "Running the plain model"):
        # Each image is needed only once. Every chunk gets a new `Examples`, so that no maps stay in memory.
        views = Examples(model).views(scenes[start : start + _IMAGES_AT_ONCE])
        chosen = [(view, pairs) for view in views if len(pairs := choose_pairs(view))]
        if not chosen:
            continue
        objects = ObjectBatch.join(
            [
                model.gather(view.maps, on_device(view.boxes), view.image.size, labels=on_device(view.labels))
                for view, _ in chosen
            ]
        )
        firsts = np.cumsum([0, *objects.counts[:-1]])
        joined = np.concatenate([pairs + first for (_, pairs), first in zip(chosen, firsts, strict=True)])
        context = model.relation.encode(objects)
        chunks = on_device(joined).split(_PAIRS_AT_ONCE)
        logits = torch.cat([model.relation.score(objects, context, chunk)[0].cpu() for chunk in chunks])
        for (view, pairs), view_logits in zip(
            chosen, logits.split([len(pairs) for _, pairs in chosen]), strict=True
        ):
            yield view, pairs, view_logits


def confusion_matrix(model: SceneGraphModel, scenes: Sequence[Scene]) -> Tensor:
    """Count how often each annotated predicate (row) is predicted as each predicate (column).

    The result has shape (P + 1, P + 1). The row and the column of the background are 0.
    """
    confusions = np.zeros((len(model.predicates),) * 2, dtype=np.int64)
    for view, _, logits in predict(model, scenes, lambda view: pair_relations(view)[:, :2]):
        np.add.at(confusions, (pair_relations(view)[:, 2], logits[:, 1:].argmax(dim=1).numpy() + 1), 1)
    return torch.from_numpy(confusions)
