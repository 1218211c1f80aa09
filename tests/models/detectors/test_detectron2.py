"""Files as detectron2 writes them, against what the library itself computes from them."""

import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from sbg.core.errors import UserError
from sbg.models.boxes import clip_boxes
from sbg.models.detectors.build import build_detector, rebuild_detector
from sbg.settings import DetectorSettings, ModelSettings, Settings, load_settings
from sbg.train_detector import train_detector
from tests.train_detector.kinds import needs_detectron2, sgdet

pytestmark = needs_detectron2

CLASSES = ("__background__", "a", "b", "c")
FPN = "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"
NARROW = {
    "MODEL.DEVICE": "cpu",
    "MODEL.WEIGHTS": "",
    "MODEL.PIXEL_STD": [57.0, 58.0, 59.0],
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.FPN.OUT_CHANNELS": 8,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
    "MODEL.ROI_HEADS.NUM_CLASSES": len(CLASSES) - 1,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 30,
    "INPUT.MIN_SIZE_TEST": 100,
    "SOLVER.IMS_PER_BATCH": 2,
}


def library_model(folder, name=FPN, **entries):
    """A narrow model of a zoo config, saved in `folder` as detectron2's trainer leaves it."""
    from detectron2 import model_zoo
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.modeling import build_model

    config = model_zoo.get_config(name)
    config.merge_from_list([part for entry in (NARROW | entries).items() for part in entry])
    torch.manual_seed(0)
    model = build_model(config).eval().requires_grad_(False)
    for layer in (model.roi_heads.box_predictor.cls_score, model.roi_heads.box_predictor.bbox_pred):
        layer.weight.normal_(std=0.05)
    for key, gain in model.state_dict().items():
        if key.endswith("conv3.norm.weight"):
            gain.fill_(0.1)  # Else activations explode in an untrained network.
    (folder / "config.yaml").write_text(config.dump())
    DetectionCheckpointer(model, str(folder)).save("model_final", iteration=1)
    return model


def load(weights, config=None, classes=CLASSES):
    detector = DetectorSettings(kind="detectron2", weights=weights, config=config)
    return build_detector(Settings(detector=detector, model=ModelSettings(task="sgdet")), classes)


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        (FPN, {}),
        (FPN, {"MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True, "INPUT.FORMAT": "RGB"}),
        ("COCO-Detection/faster_rcnn_R_50_C4_1x.yaml", {}),
        ("COCO-Detection/faster_rcnn_R_50_DC5_1x.yaml", {}),
        ("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml", {"MODEL.ROI_MASK_HEAD.CONV_DIM": 4}),
    ],
)
def test_detections_and_scores_are_the_librarys(tmp_path, name, entries):
    from detectron2.data.transforms import ResizeShortestEdge
    from detectron2.structures import Boxes, Instances

    model = library_model(tmp_path, name, **entries)
    rgb = np.random.default_rng(0).integers(0, 256, (61, 90, 3), dtype=np.uint8)
    values = rgb if entries.get("INPUT.FORMAT") == "RGB" else rgb[..., ::-1]
    values = ResizeShortestEdge(100, 1333).get_transform(values).apply_image(values)
    inputs = [{"image": torch.tensor(values).permute(2, 0, 1).float()}]
    (theirs,) = model.inference(inputs, do_postprocess=False)

    saved = load(tmp_path / "model_final.pth")
    detector = rebuild_detector(json.loads(json.dumps(saved.describe())))
    detector.load_state_dict(saved.state_dict())
    preprocessed = detector.prepare(Image.fromarray(rgb), (90, 61))
    maps = detector.feature_maps(preprocessed.pixels[None])
    ours = detector.detect(maps, preprocessed.size)

    # Each detection of theirs is one of ours under its class, which is one further along here.
    labels = theirs.pred_classes + 1
    gaps = (
        (ours.boxes_per_class[:, labels] - clip_boxes(theirs.pred_boxes.tensor, preprocessed.size))
        .abs()
        .amax(2)
    )
    gaps += 100 * (ours.logits.softmax(dim=1)[:, labels] - theirs.scores).abs()
    assert len(theirs) >= len(ours.boxes) > 3
    assert gaps.amin(dim=0).max() < 0.02
    assert gaps.amin(dim=1).max() < 0.02
    assert len(ours.logits.unique(dim=0)) == len(ours.logits)

    logits = []
    model.roi_heads.box_predictor.register_forward_hook(lambda *call: logits.append(call[2][0]))
    images, given = model.preprocess_image(inputs), torch.tensor([[5.0, 8, 70, 60], [30, 2, 140, 95]])
    proposals = Instances(images.image_sizes[0], proposal_boxes=Boxes(given))
    model.roi_heads(images, model.backbone(images.tensor), [proposals])
    torch.testing.assert_close(
        detector.classify(maps, given, preprocessed.size), logits[0][:, [3, 0, 1, 2]], atol=1e-4, rtol=0
    )


def test_the_shipped_config_takes_the_model_zoos_resnext_weights(tmp_path):
    from detectron2 import model_zoo
    from detectron2.modeling import build_model

    config = model_zoo.get_config("COCO-Detection/faster_rcnn_X_101_32x8d_FPN_3x.yaml")
    config.MODEL.DEVICE = "cpu"
    zoo = build_model(config).state_dict()
    arrays = {name: np.full(value.shape, 2, dtype=np.int8) for name, value in zoo.items()}
    (tmp_path / "model_final.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "zoo"}))

    detector = load(tmp_path / "model_final.pkl", classes=["class"] * 81)

    assert (detector.strides, detector.channels) == ((4, 8, 16, 32), (256,) * 4)
    assert all((value == 2).all() for value in detector.state_dict().values())


def test_weights_that_do_not_fit_the_config_are_refused(tmp_path):
    library_model(tmp_path)
    (tmp_path / "other.yaml").write_text("_BASE_: config.yaml\nMODEL: {ROI_BOX_HEAD: {FC_DIM: 32}}")
    with pytest.raises(UserError, match=r"fc1\.weight has shape"):
        load(tmp_path / "model_final.pth", tmp_path / "other.yaml")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "MODEL: {ROI_HEADS: {NAME: CascadeROIHeads}}", "CascadeROIHeads is not supported"),
        ("a.yaml", "MODEL: {META_ARCHITECTURE: RetinaNet}", "RetinaNet is not supported"),
        ("a.yaml", "MODEL: {BACKBONE: {NAME: build_swin_fpn}}", "build_swin_fpn is not supported"),
        ("a.yaml", "SEED: !!python/object/apply:eval ['1']", "plain YAML"),
        ("a.yaml", "_BASE_: absent.yaml", "absent.yaml"),
        ("a.yaml", "", "plain YAML"),
        ("a.py", "model = 1", "would run code"),
    ],
)
def test_an_unsupported_config_is_refused(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        load(tmp_path / "model_final.pth", tmp_path / name)


def test_training_starts_from_a_detector_for_other_classes(tmp_path, make_project):
    stem = library_model(tmp_path).backbone.bottom_up.stem.conv1.weight
    settings = load_settings(make_project(tmp_path, sgdet("detectron2"), scenes=(4, 1, 4)) / "sbg.toml")

    trained = train_detector(
        settings.override("detector", weights=tmp_path / "model_final.pth"), iterations=3
    )

    assert load(trained.path, classes=trained.classes).num_classes == 7
    torch.testing.assert_close(load_file(trained.path)["model.backbone.bottom_up.stem.conv1.weight"], stem)


def test_training_starts_from_the_configs_caffe2_backbone(tmp_path, make_project):
    imagenet = tmp_path / "R-50.pkl"
    library_model(tmp_path, **{"MODEL.WEIGHTS": str(imagenet), "MODEL.BACKBONE.FREEZE_AT": 1})
    blobs = {"conv1_w": np.full((8, 3, 7, 7), 0.01, "f"), "res_conv1_bn_s": np.full(8, 0.5, "f")}
    imagenet.write_bytes(pickle.dumps({"blobs": blobs}, protocol=2))
    settings = load_settings(make_project(tmp_path, sgdet("detectron2"), scenes=(4, 1, 4)) / "sbg.toml")

    trained = train_detector(settings.override("detector", config=tmp_path / "config.yaml"), iterations=1)

    assert load_file(trained.path)["model.backbone.bottom_up.stem.conv1.norm.weight"].tolist() == [0.5] * 8
