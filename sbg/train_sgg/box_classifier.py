"""Fitting the classifier that gives class scores to given boxes when the detector is a bare backbone."""

import copy
from collections.abc import Sequence

import torch

from sbg.core.loops import long_loop
from sbg.datasets import Scene
from sbg.models.box_classifier import MOST_IMAGES, BoxClassifier
from sbg.train_sgg.examples import Examples

_IMAGES_AT_ONCE = 16
_FOLDS = 3


def fit_box_classifier(
    classifier: BoxClassifier, examples: Examples, scenes: Sequence[Scene], flip: bool
) -> None:
    """Fit `classifier` to the true boxes and labels of the training `scenes`.

    A vision transformer has so many features that the classifier memorises its training boxes. So in that
    case the classifier also sees mirrored images, if `flip` allows it. Each of its images also gets, in
    `examples`, a classifier that was fitted without that image. The relation model then trains on class
    scores like those of a new image.
    """
    device, is_transformer = examples.model.device, examples.model.detector.has_patch_maps
    flips = (False, True) if flip and is_transformer else (False,)
    chosen = [scenes[index] for index in torch.randperm(len(scenes))[: MOST_IMAGES // len(flips)].tolist()]
    per_view = []
    for start in long_loop(range(0, len(chosen), _IMAGES_AT_ONCE), "Fitting the box classifier"):
        chunk = chosen[start : start + _IMAGES_AT_ONCE]
        for is_flipped in flips:
            for index, view in enumerate(examples.views(chunk, [is_flipped] * len(chunk)), start):
                box_features = classifier.features(
                    view.maps, torch.tensor(view.boxes, device=device), view.image.size
                )
                labels = torch.tensor(view.labels, device=device)
                per_view.append((box_features, labels, torch.full_like(labels, index % _FOLDS)))
    features, labels, folds = map(torch.cat, zip(*per_view, strict=True))
    classifier.fit(features, labels, views=len(flips))
    for fold in range(_FOLDS) if is_transformer else ():
        if (in_other_folds := folds != fold).any():
            held_out = copy.deepcopy(classifier)
            held_out.fit(features[in_other_folds], labels[in_other_folds], views=len(flips))
            examples.box_classifiers |= {scene.image_id: held_out for scene in chosen[fold::_FOLDS]}
