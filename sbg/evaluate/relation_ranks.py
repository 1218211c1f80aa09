"""The rank of every annotated relation under every method, for metrics that users write themselves."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from sbg.core.errors import UserError
from sbg.metrics.scores import Scores

_RANK_COLUMNS = {
    "graph": "rank",
    "ng": "ng_rank",
    "pair": "pair_rank",
    "independent": "independent_rank",
    "predicate": "predicate_rank",
    "triplet": "triplet_rank",
}


def relation_ranks(rows: Sequence[Scores], classes: Sequence[str], predicates: Sequence[str]) -> pd.DataFrame:
    """Return the DataFrame of `Results.ranks`. `classes` and `predicates` do not include the background."""
    ground_truth = rows[0].ground_truth
    if ground_truth.boxes is None or ground_truth.labels is None:
        raise UserError(
            "an older sbg wrote these results, and did not save each relation's subject and object; "
            "run `sbg eval` again"
        )
    class_names, predicate_names = (np.array([None, *names], dtype=object) for names in (classes, predicates))
    relations = {
        "image_id": np.array(ground_truth.image_ids, dtype=object)[ground_truth.images],
        "subject_box": ground_truth.boxes[:, 0],
        "object_box": ground_truth.boxes[:, 1],
        "subject": class_names[ground_truth.labels[:, 0]],
        "predicate": predicate_names[ground_truth.predicates],
        "object": class_names[ground_truth.labels[:, 1]],
        "is_repeat": ~ground_truth.is_distinct,
    }
    if ground_truth.is_unseen is not None:
        relations["is_zero_shot"] = ground_truth.is_unseen
    frames = []
    for scores in rows:
        # A miss has an infinite rank and not NaN, so that `rank <= k` is false and a mean counts the miss.
        ranks = {
            _RANK_COLUMNS[ranking]: np.where(positions < scores.depth, positions + 1.0, np.inf)
            for ranking, positions in scores.ranks.items()
        }
        predicted = None if scores.predictions is None else predicate_names[scores.predictions]
        identity = {"method": scores.method, "seed": scores.seed, "depth": scores.depth}
        frames.append(
            pd.DataFrame(identity | relations | {"predicted": predicted} | ranks).astype({"seed": "Int64"})
        )
    return pd.concat(frames, ignore_index=True)
