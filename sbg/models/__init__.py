"""The detectors and relation models, which stage 1 freezes."""

from sbg.models.batch import Context, ObjectBatch
from sbg.models.detectors.base import PreprocessedImage
from sbg.models.model import FeatureSource, Objects, SceneGraphModel
from sbg.models.registry import register_model
from sbg.models.relation import RelationModel
from sbg.models.weights import load_model, load_weights

__all__ = [
    "Context",
    "FeatureSource",
    "ObjectBatch",
    "Objects",
    "PreprocessedImage",
    "RelationModel",
    "SceneGraphModel",
    "load_model",
    "load_weights",
    "register_model",
]
