"""Format `sgbench`: the prediction JSON of the `sgbench` package. Classes and predicates count from 0.

The same file holds the ground truth, under the keys that the package reads from its annotation file.
"""

import json
from typing import IO, Any

import numpy as np

from sbg.export.images import ScoredImage, ScoredSplit
from sbg.export.spool import append_spool, new_spool


def write(file: IO[bytes], scored: ScoredSplit, top: int) -> None:
    header = scored.cache.header
    start = {"version": 1, "exported_by": "sbg", "thing_classes": header.classes[1:], "stuff_classes": []}
    start["predicate_classes"] = header.predicates[1:]
    file.write(json.dumps(start).encode().removesuffix(b"}") + b', "images": [')
    with new_spool(file) as ground_truth, new_spool(file) as image_ids:
        for index, image in enumerate(scored):
            entries = _prediction(image, top), _ground_truth(image), image.part.image_ids[0]
            for section, entry in zip((file, ground_truth, image_ids), entries, strict=True):
                section.write((b",\n" if index else b"\n") + json.dumps(entry).encode())
        for key, spool in ((b"data", ground_truth), (b"test_image_ids", image_ids)):
            file.write(b'],\n"%s": [' % key)
            append_spool(file, spool)
    file.write(b"]}\n")


def _prediction(image: ScoredImage, top: int) -> dict[str, Any]:
    part, best, width = image.part, image.order[:top], image.scores.shape[1]
    # Only the best pairs can hold one of the best triplets. Their stored order decides ties.
    candidates = np.sort(best)
    triplet_scores = image.scores[candidates] * image.confidences[candidates, None]
    rows, columns = np.divmod(np.argsort(-triplet_scores.ravel(), kind="stable")[:top], width)
    # The package fails on an image without boxes, and on a class below 0, which the background would be.
    is_real = part.object_labels > 0
    boxes = (part.object_boxes * is_real[:, None]).tolist() or [[0, 0, 0, 0]]
    categories = (part.object_labels - is_real).tolist() or [0]
    return {
        "id": part.image_ids[0],
        # The package's README describes these two keys, but its code reads `annotation`.
        "bboxes": boxes,
        "categories": categories,
        "annotation": [
            {"bbox": box, "category": label} for box, label in zip(boxes, categories, strict=True)
        ],
        "triplets": np.column_stack([part.pairs[best], image.scores[best].argmax(axis=1)]).tolist(),
        "ng_triplets": np.column_stack([part.pairs[candidates[rows]], columns]).tolist(),
    }


def _ground_truth(image: ScoredImage) -> dict[str, Any]:
    part = image.part
    objects = zip(part.gt_boxes.tolist(), (part.gt_labels - 1).tolist(), strict=True)
    width, height = part.image_sizes[0].tolist()
    return {
        "image_id": part.image_ids[0],
        "file_name": part.file_names[0],
        "width": width,
        "height": height,
        "annotations": [{"bbox": box, "bbox_mode": 0, "category_id": label} for box, label in objects],
        "relations": (part.gt_relations - (0, 0, 1)).tolist(),
    }
