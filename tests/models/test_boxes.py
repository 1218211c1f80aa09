import numpy as np
import pytest
import torch
import torchvision

from sbg.models.boxes import box_iou, clip_boxes, decode_boxes, exclusive_corners, late_nms, nms


@pytest.fixture(scope="module")
def golden(shared):
    with np.load(shared / "reference/checkpoints/outputs/ops.npz") as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def test_nms_counts_pixels_inclusively_and_keeps_input_order(golden):
    assert nms(golden["nms/boxes"], golden["nms/scores"], 0.3).tolist() == golden["nms/keep"].tolist()


@pytest.mark.parametrize("case", ["late", "late_exhausted"])
@pytest.mark.parametrize("variant", ["motif", "transformer", "final"])
def test_late_nms_equals_the_golden_labels(golden, case, variant):
    labels = late_nms(golden[f"{case}/logits"], golden[f"{case}/boxes_per_cls"], 0.5, variant)
    assert labels.tolist() == golden[f"{case}/{variant}"].tolist()


def test_late_nms_of_no_objects_gives_no_labels():
    assert late_nms(torch.zeros(0, 5), torch.zeros(0, 5, 4), 0.5, "final").shape == (0,)


def test_decoded_and_clipped_boxes_equal_the_golden_ones(golden):
    deltas = golden["post/deltas"].unflatten(1, (-1, 4))
    boxes = clip_boxes(decode_boxes(deltas, golden["post/proposals"][:, None], (10, 10, 5, 5)), (200, 180))
    kept = boxes[golden["post/det_proposal"]]
    torch.testing.assert_close(kept, golden["post/boxes_per_cls"], atol=1e-3, rtol=0)


def test_iou_equals_torchvisions_on_exclusive_corners(golden):
    boxes = golden["nms/boxes"]
    expected = torchvision.ops.box_iou(exclusive_corners(boxes[:30]), exclusive_corners(boxes))
    torch.testing.assert_close(box_iou(boxes[:30], boxes), expected)
