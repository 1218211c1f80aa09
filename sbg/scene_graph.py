"""One image's predicted objects and relations."""

from dataclasses import dataclass
from typing import Any

import networkx
import numpy as np
from numpy.typing import NDArray

# Annotators name few of the true relations, so scores are low. But beside a sure one, a weak one is junk.
_LEAST_SCORE, _WEAKEST_SHARE = 0.01, 0.2
_CORNERS = ("x1", "y1", "x2", "y2")


@dataclass(frozen=True)
class Relation:
    """A pair with its best predicate. A score is the product of the predicate's and both objects'.

    Attributes:
        subject, object: rows of the graph's objects.
        uncorrected_predicate, uncorrected_score: what the model alone says of this pair.
    """

    subject: int
    object: int
    predicate: int
    score: float
    uncorrected_predicate: int
    uncorrected_score: float


@dataclass(frozen=True)
class SceneGraph:
    """Objects, and the predicate scores of their ordered pairs. Both vocabularies have the background first.

    Attributes:
        boxes: (N, 4) x1, y1, x2, y2 in the upright image's pixels.
        labels, object_scores: (N,).
        pairs: (n, 2) subject and object.
        uncorrected: (n, P) the model's probabilities, column 0 for predicate 1.
        corrected: (n, P) the generator's scores, or `uncorrected` if there is no generator.
        method, strength: the generator's name in tables, and how far it was applied; None without one.
        detector: the hub detector that found the objects, if one did.
        unmatched: the labels of what it found beside them, which are no class of the model.
    """

    classes: tuple[str, ...]
    predicates: tuple[str, ...]
    boxes: NDArray[np.float32]
    labels: NDArray[np.integer]
    object_scores: NDArray[np.float32]
    pairs: NDArray[np.integer]
    uncorrected: NDArray[np.float32]
    corrected: NDArray[np.float32]
    model: str
    method: str | None = None
    strength: float | None = None
    detector: str | None = None
    unmatched: tuple[str, ...] = ()

    def __repr__(self) -> str:
        source = self.model + (f" + {self.method}" if self.method else "")
        best = f"{len(self.boxes)} objects, {len(self.pairs):,} pairs, best " if len(self.pairs) else ""
        return f"<SceneGraph by {source}: {best}{self.headline()}>"

    def pair_scores(self) -> NDArray[np.float32]:
        """(n,) the score of each pair's best triplet.

        A generator only shares out the probability that the model gave a pair's predicates. Its own scores
        would lift an unrelated pair with a rare predicate over the sure ones.
        """
        confidence = self.object_scores[self.pairs].prod(axis=1)
        totals = self.corrected.sum(axis=1).clip(min=np.finfo(np.float32).tiny)
        return confidence * self.corrected.max(axis=1) * (self.uncorrected.sum(axis=1) / totals)

    def relations(self, top: int | None = None) -> list[Relation]:
        """The `top` pairs, best first, each with one predicate. Ties keep the order of `pairs`."""
        scores, confidence = self.pair_scores(), self.object_scores[self.pairs].prod(axis=1)
        return [
            Relation(
                subject=int(self.pairs[row, 0]),
                object=int(self.pairs[row, 1]),
                predicate=int(self.corrected[row].argmax()) + 1,
                score=float(scores[row]),
                uncorrected_predicate=int(self.uncorrected[row].argmax()) + 1,
                uncorrected_score=float(confidence[row] * self.uncorrected[row].max()),
            )
            for row in np.argsort(-scores, kind="stable")[:top]
        ]

    @property
    def default_min_score(self) -> float:
        """A fifth of the best relation's score, and at least 0.01."""
        return max([_LEAST_SCORE, *(_WEAKEST_SHARE * best.score for best in self.relations(1))])

    def confident_relations(self, top: int | None = None, min_score: float | None = None) -> list[Relation]:
        """Those of the `top` that reach `min_score`. A ranking names a predicate for unrelated pairs too."""
        min_score = self.default_min_score if min_score is None else min_score
        return [relation for relation in self.relations(top) if relation.score >= min_score]

    def object_name(self, row: int) -> str:
        """What drawings call an object: its class and its row."""
        return f"{self.classes[self.labels[row]]} #{row}"

    def headline(self, min_score: float | None = 0) -> str:
        """The best relation in words, or that none reaches `min_score`."""
        objects = {0: "no object", 1: "one object"}.get(len(self.boxes), f"{len(self.boxes)} objects")
        if not len(self.pairs):
            return f"{objects}, no relation" if len(self.boxes) else f"{objects} found"
        (best,) = self.relations(1)
        min_score = self.default_min_score if min_score is None else min_score
        if best.score < min_score:
            return (
                f"{objects}, and no relation reaches the score {min_score:g}; the best has {best.score:.2g}"
            )
        subject, target = self.object_name(best.subject), self.object_name(best.object)
        return f"{subject} -[{self.predicates[best.predicate]}]-> {target}"

    def as_json(self, top: int | None = None) -> dict[str, Any]:
        """The graph with names in place of class and predicate numbers."""

        def verdict(predicate: int, score: float) -> dict[str, Any]:
            return {"predicate": self.predicates[predicate], "score": _rounded(score)}

        objects = [
            {"label": self.classes[label], "score": _rounded(score), "box": [round(side, 3) for side in box]}
            for label, score, box in zip(self.labels, self.object_scores, self.boxes.tolist(), strict=True)
        ]
        relations = []
        for relation in self.relations(top):
            entry = {"subject": relation.subject, "object": relation.object} | verdict(
                relation.predicate, relation.score
            )
            if self.method:
                entry["uncorrected"] = verdict(relation.uncorrected_predicate, relation.uncorrected_score)
            relations.append(entry)
        origin = {
            "strength": self.strength,
            "detector": self.detector,
            "unmatched": list(self.unmatched) or None,
        }
        return {
            "model": self.model,
            "method": self.method or "none",
            **{name: value for name, value in origin.items() if value is not None},
            "objects": objects,
            "relations": relations,
        }

    def as_networkx(self, top: int | None = None, min_score: float | None = None) -> networkx.DiGraph:
        """The objects and the `top` relations that reach `min_score`. Nodes are rows of the objects."""
        min_score = self.default_min_score if min_score is None else min_score
        graph = networkx.DiGraph(model=self.model, method=self.method or "none")
        for row in np.flatnonzero(self.object_scores >= min_score).tolist():
            corners = {
                name: round(side, 3) for name, side in zip(_CORNERS, self.boxes[row].tolist(), strict=True)
            }
            graph.add_node(
                row, label=self.classes[self.labels[row]], score=_rounded(self.object_scores[row]), **corners
            )
        for relation in self.confident_relations(top, min_score):
            graph.add_edge(
                relation.subject,
                relation.object,
                label=self.predicates[relation.predicate],
                score=_rounded(relation.score),
                uncorrected=self.predicates[relation.uncorrected_predicate],
            )
        return graph


def _rounded(score: float) -> float:
    return float(f"{score:.6g}")
