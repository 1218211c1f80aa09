"""Format `eval_results`: the `eval_results.pytorch` of Scene-Graph-Benchmark, with every pair."""

import pickle
from typing import IO, Any

import numpy as np

from sbg.cache_schema import Part
from sbg.cache_schema.part import Array
from sbg.export.images import ScoredImage, ScoredSplit
from sbg.export.spool import append_spool, new_spool
from sbg.export.torch_file import Instance, TorchFileWriter


def write(file: IO[bytes], scored: ScoredSplit, top: int) -> None:
    """Write the split to `file`. `top` is ignored, because the evaluator ranks all pairs in several ways."""
    cache, header = scored.cache, scored.cache.header
    is_softmax = header.score_kind == "softmax"
    with new_spool(file) as blocks, new_spool(file) as ground_truth:
        writer = TorchFileWriter(file, blocks)
        file.write(writer.pickled("exported_by") + writer.pickled("sbg") + pickle.SETITEM)
        file.write(writer.pickled("predictions") + pickle.EMPTY_LIST)
        ground_truth.write(pickle.SETITEM + writer.pickled("groundtruths") + pickle.EMPTY_LIST)
        for image in scored:
            prediction, scores = _prediction(image, has_given_labels=header.task == "predcls")
            is_softmax &= np.array_equal(scores, image.probabilities)
            file.write(writer.pickled(prediction) + pickle.APPEND)
            truth = {"labels": image.part.gt_labels, "relation_tuple": image.part.gt_relations}
            ground_truth.write(
                writer.pickled(_box_list(image.part, image.part.gt_boxes, truth)) + pickle.APPEND
            )
        append_spool(file, ground_truth)
        # The evaluator ignores this entry. It lets `sbg import` read the file without options or guesses.
        coverage, seen_triplets = cache.manifest(scored.split).coverage, cache.seen_triplets()
        metadata = {
            "task": header.task,
            "classes": list(header.classes),
            "predicates": list(header.predicates),
            # Corrected scores do not sum to 1, and a softmax would change their order.
            "score_kind": "softmax" if is_softmax else "sigmoid",
            "coverage": "all" if coverage == "best" else coverage,
            "seen_triplets": None if seen_triplets is None else seen_triplets.tolist(),
        }
        file.write(pickle.SETITEM + writer.pickled("sbg") + writer.pickled(metadata) + pickle.SETITEM)
        writer.finish()


def _prediction(image: ScoredImage, has_given_labels: bool) -> tuple[Instance, Array]:
    """Return the image's BoxList, and the (pairs, P) scores that it holds, in the cache's order of pairs."""
    part, scores = image.part, image.scores
    boxes, labels, object_scores, pairs = (
        part.object_boxes,
        part.object_labels,
        part.object_scores,
        part.pairs,
    )
    fields = {}
    if has_given_labels and (part.object_sources >= 0).all():
        # In PredCls, the evaluator replaces the predicted objects by the annotated ones, each with score 1.
        boxes, labels, object_scores = part.gt_boxes, part.gt_labels, np.ones(len(part.gt_labels))
        pairs, scores = part.object_sources[pairs], scores * image.confidences[:, None]
        fields["labels"] = labels
    ranked = scores[image.order]
    background = (1 - ranked.sum(axis=1, dtype=np.float64)).clip(min=0)
    fields |= {
        "pred_labels": labels,
        "pred_scores": object_scores,
        "rel_pair_idxs": pairs[image.order],
        "pred_rel_scores": np.column_stack([background, ranked]),
        "pred_rel_labels": ranked.argmax(axis=1) + 1,
    }
    # The order in the cache decides between equal scores, so `sbg import` restores it.
    return _box_list(part, boxes, fields, cache_rows=image.order), scores


def _box_list(part: Part, boxes: Array, fields: dict[str, Any], **further: Any) -> Instance:
    attributes = {
        "bbox": boxes,
        "size": tuple(part.image_sizes[0].tolist()),
        "mode": "xyxy",
        "extra_fields": fields,
        "triplet_extra_fields": [],
        "image_id": part.image_ids[0],
        "image_path": part.file_names[0],
    }
    return Instance("maskrcnn_benchmark.structures.bounding_box", "BoxList", attributes | further)
