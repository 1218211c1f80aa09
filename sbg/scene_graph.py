"""One image's predicted objects and relations."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import networkx
import numpy as np
from numpy.typing import NDArray

# Annotators name few of the true relations, so scores are low. But beside a sure one, a weak one is junk.
LEAST_SCORE, _WEAKEST_SHARE = 0.01, 0.2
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
        classes: the model's classes, followed by the labels of this image that are none of them.
        boxes: (N, 4) x1, y1, x2, y2 in the upright image's pixels.
        labels, object_scores: (N,).
        pairs: (n, 2) subject and object.
        uncorrected: (n, P) the model's probabilities, column 0 for predicate 1.
        corrected: (n, P) the generator's scores, or `uncorrected` if there is no generator.
        method, strength: the generator's name in tables, and how far it was applied; None without one.
        detector: the hub detector that found the objects, if one did.
        unmatched: the labels for which the model has no class. Their objects are in no pair.
        stand_ins: the other labels that are no class of the model, each with the class that the model saw.
        chosen_columns: (n,) the column of each pair's predicate. None stands for the best corrected score.
        is_confident: (n,) whether a pair is likely enough to draw. None leaves that to `default_min_score`.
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
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    chosen_columns: NDArray[np.integer] | None = None
    is_confident: NDArray[np.bool_] | None = None

    def __repr__(self) -> str:
        source = self.model + (f" + {self.method}" if self.method else "")
        best = f"{len(self.boxes)} objects, {len(self.pairs):,} pairs, best " if len(self.pairs) else ""
        return f"<SceneGraph by {source}: {best}{self.headline()}>"

    @property
    def columns(self) -> NDArray[np.integer]:
        """(n,) the column of each pair's predicate."""
        return self.corrected.argmax(axis=1) if self.chosen_columns is None else self.chosen_columns

    def pair_scores(self) -> NDArray[np.float32]:
        """(n,) the score of each pair's triplet.

        A generator only shares out the probability that the model gave a pair's predicates. Its own scores
        would lift an unrelated pair with a rare predicate over the sure ones.
        """
        confidence = self.object_scores[self.pairs].prod(axis=1)
        totals = self.corrected.sum(axis=1).clip(min=np.finfo(np.float32).tiny)
        chosen = self.corrected[np.arange(len(self.pairs)), self.columns]
        return confidence * chosen * (self.uncorrected.sum(axis=1) / totals)

    def relations(self, top: int | None = None) -> list[Relation]:
        """The `top` pairs, best first, each with one predicate. Ties keep the order of `pairs`."""
        return self._relations(self._best_rows(top))

    @property
    def default_min_score(self) -> float:
        """A fifth of the best relation's score, and at least 0.01."""
        return max(LEAST_SCORE, _WEAKEST_SHARE * float(self.pair_scores().max(initial=0)))

    def confident_relations(self, top: int | None = None, min_score: float | None = None) -> list[Relation]:
        """Those of the `top` relations that are likely to be true, or else those that reach `min_score`.

        A ranking names a predicate for unrelated pairs too, so most relations are not confident.
        """
        rows = self._best_rows(top)
        return self._relations(rows[self._are_confident(min_score)[rows]])

    def _best_rows(self, top: int | None) -> NDArray[np.intp]:
        return np.argsort(-self.pair_scores(), kind="stable")[:top]

    def _are_confident(self, min_score: float | None) -> NDArray[np.bool_]:
        if min_score is None and self.is_confident is not None:
            return self.is_confident
        return self.pair_scores() >= (self.default_min_score if min_score is None else min_score)

    def _relations(self, rows: NDArray[np.intp]) -> list[Relation]:
        scores, confidence = self.pair_scores(), self.object_scores[self.pairs].prod(axis=1)
        columns = self.columns
        return [
            Relation(
                subject=int(self.pairs[row, 0]),
                object=int(self.pairs[row, 1]),
                predicate=int(columns[row]) + 1,
                score=float(scores[row]),
                uncorrected_predicate=int(self.uncorrected[row].argmax()) + 1,
                uncorrected_score=float(confidence[row] * self.uncorrected[row].max()),
            )
            for row in rows
        ]

    def object_name(self, row: int) -> str:
        """What drawings call an object: its class and its row."""
        return f"{self.classes[self.labels[row]]} #{row}"

    def headline(self, min_score: float | None = 0) -> str:
        """The best of the `confident_relations` in words, or a sentence that says why there is none."""
        objects = {0: "no object", 1: "one object"}.get(len(self.boxes), f"{len(self.boxes)} objects")
        if not len(self.pairs):
            return f"{objects}, no relation" if len(self.boxes) else f"{objects} found"
        rows = self._best_rows(None)
        confident_rows = rows[self._are_confident(min_score)[rows]]
        if len(confident_rows):
            (best,) = self._relations(confident_rows[:1])
            subject, target = self.object_name(best.subject), self.object_name(best.object)
            return f"{subject} -[{self.predicates[best.predicate]}]-> {target}"
        if min_score is None:
            return f"{objects}, and no relation is likely enough to draw"
        highest = self.pair_scores().max()
        return f"{objects}, and no relation reaches the score {min_score:g}; the best has {highest:.2g}"

    def as_json(self, top: int | None = None, min_score: float | None = None) -> dict[str, Any]:
        """The graph with names in place of numbers. `confident` points to the `confident_relations`."""

        def verdict(predicate: int, score: float) -> dict[str, Any]:
            return {"predicate": self.predicates[predicate], "score": _rounded(score)}

        objects = [
            {"label": self.classes[label], "score": _rounded(score), "box": [round(side, 3) for side in box]}
            for label, score, box in zip(self.labels, self.object_scores, self.boxes.tolist(), strict=True)
        ]
        relations, rows = [], self._best_rows(top)
        for relation in self._relations(rows):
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
            "stand_ins": dict(self.stand_ins) or None,
        }
        return {
            "model": self.model,
            "method": self.method or "none",
            **{name: value for name, value in origin.items() if value is not None},
            "objects": objects,
            "relations": relations,
            "confident": np.flatnonzero(self._are_confident(min_score)[rows]).tolist(),
        }

    def as_networkx(self, top: int | None = None, min_score: float | None = None) -> networkx.DiGraph:
        """The `confident_relations`, and the objects that reach `min_score`. A node is an object's row."""
        relations = self.confident_relations(top, min_score)
        is_node = self.object_scores >= (self.default_min_score if min_score is None else min_score)
        is_node[[row for relation in relations for row in (relation.subject, relation.object)]] = True
        graph = networkx.DiGraph(model=self.model, method=self.method or "none")
        for row in np.flatnonzero(is_node).tolist():
            corners = {
                name: round(side, 3) for name, side in zip(_CORNERS, self.boxes[row].tolist(), strict=True)
            }
            graph.add_node(
                row, label=self.classes[self.labels[row]], score=_rounded(self.object_scores[row]), **corners
            )
        for relation in relations:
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
