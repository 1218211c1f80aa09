"""Which relations of a graph are likely enough to draw. docs/reference/predict.md gives the reasons."""

import numpy as np
from numpy.typing import NDArray

from sbg.core.scene_graph import LEAST_SCORE, SceneGraph
from sbg.corrections.graph_rules import GraphRules

# A relation needs this share of the score that its predicate typically has where the model is right.
_TYPICAL_SHARE = 0.4


def confident_pairs(graph: SceneGraph, rules: GraphRules) -> NDArray[np.bool_]:
    """Return (n,) whether each pair is confident. At most one of the pairs (i, j) and (j, i) is.

    The model's own scores decide. A correction only chooses among predicates, and knows no better than the
    model whether two objects are related.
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
