"""Format `jsonl`: each line is the graph of one image, in the JSON of `sbg predict`."""

import json
from typing import IO

from sbg.cache_schema.part import Array
from sbg.core.scene_graph import SceneGraph
from sbg.corrections import Uncorrected
from sbg.export.images import ScoredSplit


class _GraphAsScored(SceneGraph):
    """A graph with the order and the scores of `sbg eval`. `sbg predict` reorders its graphs for a reader."""

    def pair_scores(self) -> Array:
        return self.corrected.max(axis=1) * self.object_scores[self.pairs].prod(axis=1)


def write(file: IO[bytes], scored: ScoredSplit, top: int) -> None:
    header, correction = scored.cache.header, scored.correction
    for image in scored:
        part = image.part
        graph = _GraphAsScored(
            classes=header.classes,
            predicates=header.predicates,
            boxes=part.object_boxes,
            labels=part.object_labels,
            object_scores=part.object_scores,
            pairs=part.pairs,
            uncorrected=image.probabilities,
            corrected=image.scores,
            model=header.model,
            method=None if correction.method == Uncorrected.method else correction.method,
            strength=None if correction.strength is None else float(correction.strength),
        )
        width, height = part.image_sizes[0].tolist()
        line = {
            "image_id": part.image_ids[0],
            "picture": part.file_names[0],
            "width": width,
            "height": height,
        }
        file.write(json.dumps(line | graph.as_json(top)).encode() + b"\n")
