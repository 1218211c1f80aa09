"""One image's predicted objects and relations."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import networkx
import numpy as np
from numpy.typing import NDArray

# Annotators name few of the true relations, so scores are low and the least score must be low too. But a
# relation that is much weaker than the best one of its image is seldom true.
LEAST_SCORE, _WEAKEST_SHARE = 0.01, 0.2
_CORNERS = ("x1", "y1", "x2", "y2")


@dataclass(frozen=True)
class Relation:
    """A pair of objects with its predicted predicate.

    Attributes:
        subject: The index of the subject among the graph's objects.
        object: The index of the object among the graph's objects.
        predicate: The index of the predicate in the graph's `predicates`.
        score: The product of the predicate's probability and the scores of both objects.
        uncorrected_predicate: The predicate that the model alone gives this pair.
        uncorrected_score: The score that the model alone gives this pair.
    """

    subject: int
    object: int
    predicate: int
    score: float
    uncorrected_predicate: int
    uncorrected_score: float


@dataclass(frozen=True)
class SceneGraph:
    """The N objects of one image, and the scores of P predicates for n ordered pairs of those objects.

    `Predictor.graph` returns a scene graph. The score arrays have no column for the background, so column 0
    belongs to predicate 1.

    Attributes:
        classes: The model's class names, with the background first. They are followed by the labels in this
            image that are not classes of the model.
        predicates: The predicate names, with the background first.
        boxes: (N, 4) x1, y1, x2, y2 in the pixels of the upright image.
        labels: (N,) the index of each object's label in `classes`.
        object_scores: (N,) the score of each object.
        pairs: (n, 2) the indices of each pair's subject and object.
        uncorrected: (n, P) the model's probabilities.
        corrected: (n, P) the scores after the correction. Without a correction they equal `uncorrected`.
        model: The name of the relation model.
        method: The name that tables give the generator or other correction, or None if there is none.
        strength: The strength at which the correction was applied, or None if it has none.
        detector: The name of the hub detector that found the objects, or None if no hub detector did.
        unmatched: The labels for which the model has no class. Objects with these labels are in no pair.
        stand_ins: The labels that the model does not know but saw as a similar class, each with that class.
        chosen_columns: (n,) the column of each pair's predicate. If it is None, each pair gets the predicate
            with the best corrected score.
        is_confident: (n,) whether each pair is likely enough to draw. If it is None, a pair is confident if
            its score reaches `default_min_score`.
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
        """Return the (n,) score of each pair's triplet.

        A generator only redistributes a pair's foreground probability among the predicates, so the corrected
        scores are scaled to the model's total. Without that, an unrelated pair with a rare predicate would
        rank above the sure relations.
        """
        confidence = self.object_scores[self.pairs].prod(axis=1)
        totals = self.corrected.sum(axis=1).clip(min=np.finfo(np.float32).tiny)
        chosen = self.corrected[np.arange(len(self.pairs)), self.columns]
        return confidence * chosen * (self.uncorrected.sum(axis=1) / totals)

    def relations(self, top: int | None = None) -> list[Relation]:
        """Return the `top` pairs, best first, each with one predicate. Ties keep the order of `pairs`."""
        return self._relations(self._best_rows(top))

    @property
    def default_min_score(self) -> float:
        """A fifth of the best relation's score, and at least 0.01."""
        return max(LEAST_SCORE, _WEAKEST_SHARE * float(self.pair_scores().max(initial=0)))

    def confident_relations(self, top: int | None = None, min_score: float | None = None) -> list[Relation]:
        """Return the relations that are likely to be true.

        The model names a predicate for unrelated pairs too, so most relations are not confident.

        Args:
            top: Only this many of the best relations are considered. By default, all are.
            min_score: If it is given, a relation is confident if its score reaches this value. By default,
                `is_confident` decides.

        Returns:
            The confident relations, best first.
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
        """Return the name of an object in drawings, such as `car #0`. `row` is the object's index."""
        return f"{self.classes[self.labels[row]]} #{row}"

    def headline(self, min_score: float | None = 0) -> str:
        """Describe the best of the `confident_relations` in words, or say why there is none."""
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
        return f"{objects}, and no relation reaches the score {min_score:g}; the best score is {highest:.2g}"

    def as_json(self, top: int | None = None, min_score: float | None = None) -> dict[str, Any]:
        """Return the graph in the JSON form of `sbg predict`, with names for labels and predicates.

        Args:
            top: How many of the best relations to list. By default, there is one for every pair.
            min_score: The least score of a confident relation, as in `confident_relations`. It changes only
                the entry `confident`.

        Returns:
            A dictionary with the entries `model`, `method`, `objects`, `relations` and `confident`. The
                relations come best first, and `confident` lists the positions of the confident relations. The
                entries `strength`, `detector`, `unmatched` and `stand_ins` are present only where they apply.
        """

        def named_predicate(predicate: int, score: float) -> dict[str, Any]:
            return {"predicate": self.predicates[predicate], "score": _rounded(score)}

        objects = [
            {"label": self.classes[label], "score": _rounded(score), "box": [round(side, 3) for side in box]}
            for label, score, box in zip(self.labels, self.object_scores, self.boxes.tolist(), strict=True)
        ]
        relations, rows = [], self._best_rows(top)
        for relation in self._relations(rows):
            entry = {"subject": relation.subject, "object": relation.object} | named_predicate(
                relation.predicate, relation.score
            )
            if self.method:
                entry["uncorrected"] = named_predicate(
                    relation.uncorrected_predicate, relation.uncorrected_score
                )
            relations.append(entry)
        optional = {
            "strength": self.strength,
            "detector": self.detector,
            "unmatched": list(self.unmatched) or None,
            "stand_ins": dict(self.stand_ins) or None,
        }
        return {
            "model": self.model,
            "method": self.method or "none",
            **{name: value for name, value in optional.items() if value is not None},
            "objects": objects,
            "relations": relations,
            "confident": np.flatnonzero(self._are_confident(min_score)[rows]).tolist(),
        }

    def as_networkx(self, top: int | None = None, min_score: float | None = None) -> networkx.DiGraph:
        """Return the confident relations as a directed graph of networkx.

        Args:
            top: Only this many of the best relations are considered. By default, all are.
            min_score: The least score of a confident relation, as in `confident_relations`. An object without
                a confident relation becomes a node only if it reaches this score, or by default
                `default_min_score`.

        Returns:
            A graph whose nodes are the indices of the objects. A node has the attributes `label`, `score`,
                `x1`, `y1`, `x2` and `y2`. An edge has the attributes `label`, `score` and `uncorrected`,
                which is the predicate of the model alone.
        """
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
