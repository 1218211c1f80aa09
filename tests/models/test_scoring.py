"""Scoring in chunks against scoring all pairs at once."""

import pytest
import torch

from sbg.models import SceneGraphModel
from sbg.models.config import RelationConfig
from sbg.models.detectors.backbone import NoDetector
from sbg.models.registry import preset_entries
from sbg.models.scoring import best_pairs, score_in_chunks


@pytest.fixture(params=["transformer", "frequency"])
def scene(request, monkeypatch):
    """A model, twelve objects and their pairs. The frequency baseline's scores are all ties."""
    monkeypatch.setattr("sbg.models.scoring._PAIRS_PER_CHUNK", 25)
    torch.manual_seed(0)
    entries = preset_entries("small", request.param) | {
        "features": "compact",
        "pixels": False,
        "frequency_keys": 1,
    }
    config = RelationConfig(name=request.param, num_classes=4, num_predicates=6, classifies=False, **entries)
    model = SceneGraphModel(NoDetector(), config, "predcls", "_abc", "_defgh").eval()
    starts = torch.rand(12, 2) * 50
    image = model.detector.prepare(None, (100, 100))
    objects = model.find_objects(image, [], torch.hstack([starts, starts + 20]), torch.randint(1, 4, (12,)))
    return model, objects, model.candidate_pairs(objects)


def test_all_pairs(scene):
    model, objects, pairs = scene
    logits, features = model.score_pairs(objects, pairs)
    scored = score_in_chunks(model, objects, pairs, compact=lambda full: full[:, :3].half())
    torch.testing.assert_close(tuple(scored[:3]), (pairs, logits, features[:, :3].half()))


def test_the_best_pairs_and_the_bound_on_the_others(scene, monkeypatch):
    model, objects, pairs = scene
    logits, features = model.score_pairs(objects, pairs)
    kept, bounds = best_pairs(logits, pairs, objects.scores, 30)
    sizes, score_pairs = [], model.score_pairs
    monkeypatch.setattr(model, "score_pairs", lambda *each: sizes.append(len(each[1])) or score_pairs(*each))
    scored = score_in_chunks(model, objects, pairs, compact=lambda full: full, keep_best=30)
    torch.testing.assert_close(tuple(scored), (pairs[kept], logits[kept], features[kept], bounds))
    assert max(sizes) == 25
