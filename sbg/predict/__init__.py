"""The scene graph of a new image, before and after a correction."""

from sbg.core.scene_graph import Relation, SceneGraph
from sbg.predict.drawing import draw_graph
from sbg.predict.files import predict_files
from sbg.predict.given_boxes import BoxesFile
from sbg.predict.loading import load_predictor
from sbg.predict.pair_plot import draw_pair
from sbg.predict.predictor import Predictor

__all__ = [
    "BoxesFile",
    "Predictor",
    "Relation",
    "SceneGraph",
    "draw_graph",
    "draw_pair",
    "load_predictor",
    "predict_files",
]
