"""The learners of detectron2's models."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.solver import build_lr_scheduler, build_optimizer
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from detectron2.utils.file_io import PathManager

from sbg.core.console import note
from sbg.core.errors import UserError
from sbg.models.detectors.config import DetectorConfig
from sbg.models.detectors.detectron2 import Detectron2Detector
from sbg.models.detectors.detectron2.config import preset_config
from sbg.models.detectors.detectron2.detector import find_config
from sbg.models.detectors.foreign import read_foreign_weights
from sbg.train_detector.batches import DetectorSample
from sbg.train_detector.loop import Learner, prepare_training
from sbg.train_detector.recipe import DetectorTraining


def preset_learner(
    config: DetectorConfig, training: DetectorTraining, iterations: int, device: torch.device
) -> Learner:
    detector = Detectron2Detector(preset_config(config)).to(device)
    optimizer, scheduler = prepare_training(detector, training, iterations)
    return Learner(detector, optimizer, scheduler, iterations, training.batch_size, partial(_loss, detector))


def config_learner(
    config_path: Path | None,
    start: Path | None,
    num_classes: int,
    iterations: int | None,
    device: torch.device,
) -> Learner:
    """Return a learner with the model and the solver of a detectron2 config.

    Training starts from the weights file `start`, or else from the config's `MODEL.WEIGHTS`.
    """
    config = find_config(start, config_path)
    config.MODEL.ROI_HEADS.NUM_CLASSES = num_classes - 1
    solver = config.SOLVER
    if iterations:
        stretch = iterations / solver.MAX_ITER
        solver.STEPS = tuple(sorted({round(step * stretch) for step in solver.STEPS} - {0, iterations}))
        solver.MAX_ITER, solver.WARMUP_ITERS = iterations, min(solver.WARMUP_ITERS, iterations // 10)
    detector = Detectron2Detector(config)
    if start or config.MODEL.WEIGHTS:
        _start_from(detector, start or _fetch(config.MODEL.WEIGHTS))
    optimizer = build_optimizer(config, detector.to(device).model)
    scheduler, loss = build_lr_scheduler(config, optimizer), partial(_loss, detector)
    return Learner(detector, optimizer, scheduler, solver.MAX_ITER, solver.IMS_PER_BATCH, loss)


def _fetch(address: str) -> Path:
    try:
        return Path(PathManager.get_local_path(address))
    except OSError as error:
        raise UserError(
            f"{address}: the config's MODEL.WEIGHTS could not be fetched ({error}); "
            "download the file and set it as weights under [detector] in the settings file"
        ) from None


def _start_from(detector: Detectron2Detector, path: Path) -> None:
    """Copy the tensors of the file `path` that fit the detector.

    The file may hold a backbone from ImageNet, or a whole detector for other classes.
    """
    state, loaded = detector.model.state_dict(), read_foreign_weights(path).tensors
    loaded = {name: value for name, value in loaded.items() if not name.endswith("_momentum")}
    if "conv1_w" in loaded or not loaded.keys() & state.keys():
        loaded = align_and_update_state_dicts(state, loaded, c2_conversion="conv1_w" in loaded)
    fitting = {name for name in loaded.keys() & state.keys() if loaded[name].shape == state[name].shape}
    # A frozen layer is never trained, so it would stay random if the file did not fill it.
    frozen = (name for name, value in detector.model.named_parameters() if not value.requires_grad)
    if not fitting or not fitting.issuperset(frozen):
        raise UserError(
            f"{path}: these weights do not fit the backbone of the config; "
            "set detector.config to the config that belongs to these weights"
        )
    for name in fitting:
        state[name].copy_(loaded[name])
    note(
        f"Training starts from the weights in {path}, "
        f"which give the values of {len(fitting)} of the detector's {len(state)} tensors."
    )


def _loss(detector: Detectron2Detector, batch: list[DetectorSample]) -> torch.Tensor:
    with EventStorage():  # detectron2's models need an event storage to log into.
        return torch.stack(list(detector.model(list(map(_as_input, batch))).values())).sum()


def _as_input(sample: DetectorSample) -> dict[str, Any]:
    width, height = sample.image.size
    assert sample.image.pixels is not None
    instances = Instances((height, width), gt_boxes=Boxes(sample.boxes), gt_classes=sample.labels - 1)
    return {"image": sample.image.pixels[:, :height, :width], "instances": instances}
