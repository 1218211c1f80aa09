"""Checking the tensors that a model's loop gives to a correction, and making `Pairs` of them."""

from typing import Any

import torch
from torch import Tensor

from sbg.cache_schema import Header
from sbg.core.conventions import FAR_OUTSIDE, is_common, misfits
from sbg.core.errors import UserError
from sbg.metrics.scorer import Scorer
from sbg.pairs import Layout, Pairs


def pairs_of(
    header: Header, logits: Tensor, pairs: Any, boxes: Any, labels: Any, size: Any, images: Any
) -> Pairs:
    """Return pairs without features, on the device of `logits`. `Correction.score_image` has the shapes."""
    if logits.ndim != 2 or logits.shape[1] != header.logit_width:
        raise UserError(
            f"the logits have shape {tuple(logits.shape)}; give logits of shape (pairs, {header.logit_width})"
        )
    layout = None
    if pairs is not None and boxes is not None and labels is not None and size is not None:
        layout = _layout(pairs, boxes, labels, size, images, logits, len(header.classes))
    return Pairs(logits, None, layout, None, None, header.score_kind, header.has_background)


def features_if_read(scorer: Scorer, name: str, values: Any, device: torch.device) -> Tensor | None:
    """Return the features `values` on `device`, or None if the scorer does not read the features `name`."""
    if name not in scorer.feature_arrays:
        return None
    if values is None:
        raise UserError(
            f"{scorer.method} was trained with {name.replace('_', ' ')}; "
            "pass these features together with the logits"
        )
    return torch.as_tensor(values).to(device)


def _layout(
    pairs: Any, boxes: Any, labels: Any, size: Any, images: Any, logits: Tensor, num_classes: int
) -> Layout:
    pairs, boxes, labels, size = (
        torch.as_tensor(x, device=logits.device) for x in (pairs, boxes, labels, size)
    )
    pairs, boxes, labels, size = pairs.long(), boxes.float(), labels.long(), size.float()
    is_batch = images is not None
    images = torch.as_tensor(images, device=logits.device).long() if is_batch else torch.zeros_like(labels)
    # A compiled or exported graph cannot depend on the values of its inputs.
    if not (torch.compiler.is_compiling() or torch.jit.is_tracing() or logits.is_meta):
        _check_shapes(pairs, boxes, labels, size, images, len(logits), is_batch)
        _check_values(pairs.cpu(), boxes.detach().cpu(), labels.cpu(), size.cpu(), images.cpu(), num_classes)
    return Layout(pairs, labels, boxes / size.reshape(-1, 2).repeat(1, 2)[images], images)


def _check_shapes(
    pairs: Tensor, boxes: Tensor, labels: Tensor, size: Tensor, images: Tensor, rows: int, is_batch: bool
) -> None:
    objects = boxes.shape[:1]
    shapes = {
        "boxes": (boxes, (*objects, 4), "x1, y1, x2, y2 for each object"),
        "pairs": (pairs, (rows, 2), "a subject and an object for each row of the logits"),
        "labels": (labels, objects, "one class for each box"),
        "images": (images, objects, "the image of each box"),
        "size": (
            size,
            (*size.shape[:1], 2) if is_batch else (2,),
            "a width and a height for each image"
            if is_batch
            else "a width and a height, or add `images` for a batch",
        ),
    }
    for name, (given, shape, meaning) in shapes.items():
        if given.shape != shape:
            raise UserError(f"`{name}` has shape {tuple(given.shape)}; give {meaning}")


def _check_values(
    pairs: Tensor, boxes: Tensor, labels: Tensor, size: Tensor, images: Tensor, num_classes: int
) -> None:
    sizes = size.reshape(-1, 2).numpy()
    for name, indices, count in (
        ("pairs", pairs, len(boxes)),
        ("labels", labels, num_classes),
        ("images", images, len(sizes)),
    ):
        if len(wrong := indices[(indices < 0) | (indices >= count)]):
            raise UserError(f"`{name}` holds {wrong[0]}; give only numbers from 0 to {count - 1}")
    if not torch.equal(images[pairs[:, 0]], images[pairs[:, 1]]):
        raise UserError(
            "a pair joins objects of two images; `pairs` must index the objects of the whole batch"
        )
    # The indices of single images would all point to the objects of the first image.
    if len(pairs) and len(sizes) > 1 and len((pairs[:, 0] << 32 | pairs[:, 1]).unique()) < len(pairs):
        raise UserError("`pairs` holds a pair twice; it must index the objects of the whole batch")
    if not (sizes > 0).all():
        raise UserError("`size` must hold a width and a height above 0")
    corners, sizes = boxes.numpy(), sizes[images.numpy()]
    outside = int(misfits(corners, sizes, FAR_OUTSIDE).sum())
    if 0 < abs(corners).max(initial=0) < 2 < sizes.min():
        cause = "the boxes look like fractions of the image"
    elif is_common(outside, len(corners)) and not misfits(corners, sizes[:, ::-1]).any():
        cause = "the boxes fit only if the width and the height are swapped"
    elif outside > len(corners) / 2:
        cause = f"{outside} of the {len(corners)} boxes are inverted or lie far outside the image"
    else:
        return
    raise UserError(
        f"{cause}; give `boxes` as x1, y1, x2, y2 and `size` as width and height, in the same pixels"
    )


def as_cached(features: Tensor) -> Tensor:
    """Round features to float16. A value beyond its range becomes the largest one, and not an infinity."""
    largest = torch.finfo(torch.float16).max
    return features.float().clamp(-largest, largest).half()
