"""detectron2's configs: read from a file, or made from sbg's `DetectorConfig`."""

from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from detectron2.utils.file_io import PathManager
from torch import Tensor

from sbg.core.errors import UserError
from sbg.models.detectors.config import ASPECT_RATIOS, DetectorConfig
from sbg.models.detectors.trunks import Trunk

# iopath's telemetry prints a traceback when the first file is opened.
PathManager.set_logging(False)

X101_CONFIG = Path(__file__).with_name("faster_rcnn_X_101_32x8d_FPN.yaml")

# These are the values that sbg supports for each entry. The first value is detectron2's default.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "MODEL.META_ARCHITECTURE": ("GeneralizedRCNN",),
    "MODEL.PROPOSAL_GENERATOR.NAME": ("RPN",),
    "MODEL.ROI_HEADS.NAME": ("Res5ROIHeads", "StandardROIHeads"),
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": (False,),
    "INPUT.FORMAT": ("BGR", "RGB"),
}


def default_config() -> CfgNode:
    """Return detectron2's default config, set to accept the entries that other versions of it write."""
    config = get_cfg()
    config.set_new_allowed(True)
    return config


def read_config(path: Path) -> CfgNode:
    """Read the YAML config of a Faster R-CNN at `path`, and turn off any mask or keypoint head."""
    if not path.is_file():
        raise UserError(f"{path}: no such file; check `config` under [detector] in the settings file")
    if path.suffix == ".py":
        raise UserError(f"{path}: a config in Python would run code, so sbg refuses it; use a YAML config")
    config = default_config()
    try:
        config.merge_from_file(str(path), allow_unsafe=False)
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AssertionError, OSError) as error:
        cause = " ".join(str(error).split())
        raise UserError(
            f"{path}: the file is not a detectron2 config in plain YAML ({cause}); correct the file"
        ) from None
    backbones = tuple(name for name, _ in BACKBONE_REGISTRY)
    for name, supported in (_SUPPORTED | {"MODEL.BACKBONE.NAME": backbones}).items():
        *sections, entry = name.split(".")
        node = config
        for section in sections:
            node = node[section]
        if node.get(entry, supported[0]) not in supported:
            raise UserError(f"{path}: {name} = {node[entry]} is not supported; use a Faster R-CNN config")
    config.MODEL.MASK_ON = config.MODEL.KEYPOINT_ON = False
    return config


def preset_config(preset: DetectorConfig) -> CfgNode:
    """Convert sbg's `DetectorConfig` to a detectron2 config."""
    trunk = Trunk(preset.backbone, preset.strides)
    levels = [f"p{stride.bit_length() - 1}" for stride in preset.strides]
    config = read_config(X101_CONFIG)
    sides, model = config.INPUT, config.MODEL
    sides.FORMAT, model.PIXEL_MEAN, model.PIXEL_STD = "RGB", list(trunk.mean), list(trunk.std)
    sides.MIN_SIZE_TEST, sides.MAX_SIZE_TEST = preset.short_side, preset.long_side
    model.BACKBONE.NAME = build_sbg_trunk_fpn.__name__
    model.BACKBONE.TRUNK, model.BACKBONE.STRIDES = preset.backbone, list(preset.strides)
    model.FPN.OUT_CHANNELS = preset.fpn_channels
    model.ANCHOR_GENERATOR.SIZES = [list(sizes) for sizes in preset.anchor_sizes]
    model.ANCHOR_GENERATOR.ASPECT_RATIOS = [list(ASPECT_RATIOS)]
    model.RPN.IN_FEATURES = model.ROI_HEADS.IN_FEATURES = levels
    model.RPN.PRE_NMS_TOPK_TRAIN = model.RPN.POST_NMS_TOPK_TRAIN = preset.proposals
    model.RPN.PRE_NMS_TOPK_TEST = model.RPN.POST_NMS_TOPK_TEST = preset.proposals
    model.ROI_HEADS.NUM_CLASSES = preset.num_classes - 1
    model.ROI_HEADS.BATCH_SIZE_PER_IMAGE = preset.sampled_proposals
    model.ROI_HEADS.POSITIVE_FRACTION = 0.5
    model.ROI_HEADS.SCORE_THRESH_TEST = preset.selection.min_score
    model.ROI_HEADS.NMS_THRESH_TEST = preset.selection.nms_iou
    model.ROI_BOX_HEAD.FC_DIM = preset.mlp_width
    config.TEST.DETECTIONS_PER_IMAGE = preset.selection.max_detections
    return config


class _TrunkBackbone(Backbone):
    def __init__(self, trunk: Trunk) -> None:
        super().__init__()
        self.trunk = trunk
        self._out_features = [f"stride{stride}" for stride in trunk.strides]
        self._out_feature_channels = dict(zip(self._out_features, trunk.channels, strict=True))
        self._out_feature_strides = dict(zip(self._out_features, trunk.strides, strict=True))

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return dict(zip(self._out_features, self.trunk(pixels), strict=True))


@BACKBONE_REGISTRY.register()
def build_sbg_trunk_fpn(config: CfgNode, _input_shape: object) -> FPN:
    """Build detectron2's feature pyramid on a timm trunk or on `tiny`."""
    bottom_up = _TrunkBackbone(Trunk(config.MODEL.BACKBONE.TRUNK, config.MODEL.BACKBONE.STRIDES))
    return FPN(bottom_up, list(bottom_up.output_shape()), config.MODEL.FPN.OUT_CHANNELS)
