"""Measurements on a few images that choose a new cache's projection and precision."""

from collections.abc import Sequence
from typing import Literal

import torch

from sbg.cache_schema import Header, Projection
from sbg.core.console import note
from sbg.core.errors import CacheError, UserError
from sbg.core.loops import long_loop
from sbg.datasets import Scene
from sbg.extract.recorder import Recorder, choose_pairs
from sbg.models.model import SceneGraphModel
from sbg.settings import ExtractSettings

_PROJECTION_IMAGES = 200
_PROJECTION_PAIRS = 32
_PRECISION_IMAGES = 16
# Rounding may change an object's label, and so the logits of a few pairs. These pairs are not counted.
_SHARE_OF_PAIRS, _LARGEST_ERROR = 0.95, 0.05


def evenly_spaced(scenes: Sequence[Scene], count: int) -> Sequence[Scene]:
    """Return at most `count` scenes, evenly spaced over `scenes`."""
    return scenes[:: max(1, len(scenes) // count)][:count]


def fit_projection(
    model: SceneGraphModel, header: Header, options: ExtractSettings, scenes: Sequence[Scene]
) -> Projection:
    """Fit a projection onto the principal directions of the union features of some training pairs.

    Within each image, the annotated pairs are taken first.
    """
    scenes = evenly_spaced(scenes, _PROJECTION_IMAGES)
    found = Recorder(model, header, options, None).objects(scenes)
    samples = []
    for row, _, _, objects in long_loop(found, "Fitting the feature projection", len(scenes)):
        pairs = choose_pairs(model, scenes[row], objects, "sampled")[0][:_PROJECTION_PAIRS]
        features = model.score_pairs(objects, pairs, header.feature_source)[1].cpu()
        if not features.isfinite().all():
            raise UserError(
                f"image {scenes[row].image_id}: the union features hold a NaN or an infinity; check the model"
            )
        samples.append(features)
    rows = torch.cat(samples)
    if len(rows) < header.feature_width:
        return Projection.random(rows.shape[1], header.feature_width)
    mean = rows.mean(dim=0)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        directions = torch.svd_lowrank(rows - mean, q=header.feature_width, niter=4)[2]
    return Projection(mean.numpy(), directions.contiguous().numpy())


def choose_precision(
    model: SceneGraphModel, header: Header, options: ExtractSettings, scenes: Sequence[Scene]
) -> Literal["float32", "mixed"]:
    """Return `mixed` if mixed precision hardly changes the logits of a few `scenes`, or else `float32`."""
    scenes, recorder = evenly_spaced(scenes, _PRECISION_IMAGES), Recorder(model, header, options, None)
    exact = recorder.logits_on_true_boxes(scenes, is_mixed=False)
    try:
        errors = (recorder.logits_on_true_boxes(scenes, is_mixed=True) - exact).abs().amax(dim=1)
    except CacheError:
        errors = torch.tensor([torch.inf])
    if not len(errors) or not errors.isfinite().all():
        note("Mixed precision gives no finite logits for this model, so the model will run in float32.")
        return "float32"
    error = errors.quantile(_SHARE_OF_PAIRS).item()
    precision: Literal["float32", "mixed"] = "mixed" if error <= _LARGEST_ERROR else "float32"
    note(
        f"Mixed precision changes the logits of {_SHARE_OF_PAIRS:.0%} of the pairs by at most {error:.3f}, "
        f"so the model will run in {precision} precision."
    )
    return precision
