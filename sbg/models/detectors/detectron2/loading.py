"""Weights that detectron2 wrote. Its own checkpointer would unpickle anything and forgive missing tensors."""

from pathlib import Path

from detectron2.config import CfgNode

from sbg.models.detectors.detectron2.config import X101_CONFIG, read_config
from sbg.models.detectors.detectron2.detector import Detectron2Detector
from sbg.models.detectors.foreign import read_foreign_weights

_UNUSED = r"^roi_heads\.(mask|keypoint)_head\.|^pixel_(mean|std)$|\.cell_anchors\.|\.num_batches_tracked$"


def find_config(weights: Path | None, config: Path | None) -> CfgNode:
    """`config`, else the `config.yaml` that detectron2 left beside `weights`, else sbg's ResNeXt-101-FPN."""
    if config is None and weights is not None and weights.with_name("config.yaml").is_file():
        config = weights.with_name("config.yaml")
    return read_config(config or X101_CONFIG)


def load_detector(path: Path, config_path: Path | None = None) -> Detectron2Detector:
    """The trained Faster R-CNN in a `.pth` or `.pkl` file. The weights give the number of classes."""
    config = find_config(path, config_path)
    weights = read_foreign_weights(path)
    weights.discard(_UNUSED)
    config.MODEL.ROI_HEADS.NUM_CLASSES = weights.shape("roi_heads.box_predictor.cls_score.weight")[0] - 1
    detector = Detectron2Detector(config)
    for name, value in detector.model.state_dict().items():
        if not name.endswith(".num_batches_tracked"):
            value.copy_(weights.take(name, value.shape))
    weights.refuse_leftovers()
    return detector
