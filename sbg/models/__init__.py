"""The detectors and relation models, which stage 1 freezes."""

from sbg.models.batch import Context, ObjectBatch
from sbg.models.model import SceneGraphModel
from sbg.models.registry import register_model
from sbg.models.relation import RelationModel
from sbg.models.weights import load_model, load_weights

__all__ = [
    "Context",
    "ObjectBatch",
    "RelationModel",
    "SceneGraphModel",
    "load_model",
    "load_weights",
    "register_model",
]
