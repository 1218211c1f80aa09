"""`sbg train-detector`."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import torch

from sbg.core.boxes import MATCH_IOU
from sbg.core.console import note
from sbg.core.devices import explain_out_of_memory, pick_device
from sbg.core.errors import UserError
from sbg.core.files import remove_if_own
from sbg.core.loops import long_loop
from sbg.datasets import Dataset, Scene, check_images, fingerprint, read_image
from sbg.models.boxes import box_iou
from sbg.models.detectors.backbone import SIDES
from sbg.models.detectors.base import Detector
from sbg.models.detectors.build import SUFFIX, save_detector
from sbg.models.detectors.found import Found
from sbg.models.detectors.trunks import is_transformer
from sbg.project.decisions import require_replaceable_detector
from sbg.project.lineages import detector_lineage
from sbg.project.project import Project
from sbg.project.records import default_detector_path
from sbg.settings import PRETRAINED_TRANSFORMER, Settings
from sbg.train_detector.batches import Batches
from sbg.train_detector.coco_map import AveragePrecision, average_precision
from sbg.train_detector.loop import Learner, fit
from sbg.train_detector.recipe import choose_training, images_at_once
from sbg.train_detector.with_transformer import dense_learner

_WEAKEST_SHOWN = 5
_LEAST_RELATIONS_FOUND = 10.0


@dataclass(frozen=True)
class TrainedDetector:
    """The result of `train_detector`.

    Attributes:
        path: The weights file.
        iterations: The number of training iterations.
        classes: The class names, with the background first.
        validation: The COCO mAP on the validation split, or None if that split has no box.
        relations_found: The percentage of validation relations whose subject and object were both detected,
            or None if that split has no relation.
    """

    path: Path
    iterations: int
    classes: tuple[str, ...]
    validation: AveragePrecision | None
    relations_found: float | None = None


@explain_out_of_memory('set detector.images_at_once to 1, or model.preset to "small"')
def train_detector(
    settings: Settings, *, iterations: int | None = None, out: Path | str | None = None, force: bool = False
) -> TrainedDetector:
    """Train a detector on all boxes of the training split, including images without relations.

    This is `sbg train-detector` as a function, except that it does not change `sbg.toml`. To train a relation
    model on the detector, use `settings.override("detector", weights=result.path)`. A training that was
    stopped resumes.

    Args:
        settings: The project's settings, as `sbg.load_settings` returns them.
        iterations: The number of training iterations. By default, the preset chooses it from the number of
            images, or a detectron2 config gives it.
        out: The weights file, whose name must end in `.safetensors`. The default is the entry
            `detector.weights` if that is such a file. Otherwise it is `detector.safetensors` beside the
            model's weights, or `NAME-detector.safetensors` if those are `NAME-model.safetensors`.
        force: Whether to replace this project's detector, or an unfinished training with other settings.

    Returns:
        The path of the weights, and the detector's scores on the validation split.

    Raises:
        UserError: If the settings name a detector that cannot be trained, the training split has no box, an
            image cannot be read, or the output exists and `force` is not set. Also if the loss is not finite,
            or the GPU runs out of memory.
    """
    path = Path(out or _default_path(settings))
    _check_request(settings, path)
    project = Project(settings)
    require_replaceable_detector(project, path, force)
    dataset = project.require_data().dataset
    scenes, validation = dataset.splits.get("train", []), dataset.splits.get("val", [])
    if not _has_boxes(scenes):
        raise UserError(
            f"{settings.require_data().path}: the training split has no box; annotate boxes in its images"
        )
    check_images([*scenes, *validation])
    path.parent.mkdir(parents=True, exist_ok=True)

    seed, flip, device = settings.train.seed, settings.require_data().flip, pick_device()
    torch.manual_seed(seed)
    learner = _make_learner(settings, dataset, iterations, device)
    detector = learner.detector
    detector.store_outputs(settings.frozen_outputs)
    note(f"Training on {len(scenes):,} images for {learner.iterations:,} iterations.")
    run = {
        "data": fingerprint(scenes),
        "seed": seed,
        "flip": flip,
        "iterations": learner.iterations,
        "batch_size": learner.batch_size,
        "learning_rates": sorted(set(learner.scheduler.base_lrs)),
    }
    state_path = path.with_suffix(".unfinished")
    batches = Batches(scenes, detector.transform, learner.batch_size, flip, seed, learner.zooms)
    lineage = detector_lineage(project, path, iterations)
    pixels = lineage.inputs.get("detector files"), lineage.settings.get("data.exif")
    resumable = run | {"detector": detector.describe(), "pictures": pixels}
    fit(learner, batches, images_at_once(settings), state_path, resumable, force)
    save_detector(detector, path, dataset.classes, run | {"lineage": lineage.model_dump()})
    remove_if_own(state_path)

    if not _has_boxes(validation):
        return TrainedDetector(path, learner.iterations, dataset.classes, None)
    found = _detect(detector.eval(), validation, device)
    scores = average_precision(validation, found), relations_found(validation, found)
    return TrainedDetector(path, learner.iterations, dataset.classes, *scores)


def relations_found(scenes: Sequence[Scene], found: Sequence[Found]) -> float | None:
    """Return the percentage of relations whose subject and object were both `found`, with the right class.

    Like R@K, it is a mean over the images that have a relation. It is None if there is no such image.
    """
    shares = []
    for scene, detected in zip(scenes, found, strict=True):
        if len(scene.relations):
            overlaps = box_iou(detected.boxes, torch.tensor(scene.boxes)) >= MATCH_IOU
            is_found = (
                (overlaps & (detected.labels[:, None] == torch.tensor(scene.labels))).any(dim=0).numpy()
            )
            shares.append(float(is_found[scene.relations[:, :2]].all(axis=1).mean()))
    return 100 * sum(shares) / len(shares) if shares else None


def describe_detector(trained: TrainedDetector) -> str:
    """Return the summary of the validation scores that the user sees after training."""
    if (scores := trained.validation) is None:
        return "COCO mAP cannot be computed, because the validation split has no box."
    weakest = sorted(scores.by_class.items(), key=lambda entry: entry[1])[:_WEAKEST_SHOWN]
    listed = ", ".join(f"{trained.classes[label]} {value:.1f}" for label, value in weakest)
    lines = [
        f"COCO mAP on val: {scores.mean:.1f} (AP50 {scores.at_50:.1f})",
        f"Classes with the lowest AP: {listed}",
    ]
    if (share := trained.relations_found) is not None:
        lines.append(
            f"The detector finds both objects of {share:.1f}% of the relations in val. "
            "The recall of SGDet cannot be much higher than that."
        )
        if share < _LEAST_RELATIONS_FOUND:
            lines.append(
                "This detector is too weak to build on, because it misses the objects of most relations. "
                "Annotate more images, keep fewer classes, or train for more --iterations. "
                f"For photographs, check that detector.backbone is {PRETRAINED_TRANSFORMER}."
            )
    return "\n".join(lines)


def _default_path(settings: Settings) -> Path:
    weights = settings.detector.weights
    return weights if weights is not None and weights.suffix == SUFFIX else default_detector_path(settings)


def _check_request(settings: Settings, path: Path) -> None:
    kind = settings.detector.kind
    if settings.model.checkpoint is not None:
        raise UserError(
            f"{settings.model.checkpoint}: this checkpoint already has a detector; go on with `sbg extract`"
        )
    if settings.has_hub_detector:
        raise UserError(
            "a detector from the transformers library is used as it is, without training; "
            "go on with `sbg train-sgg`"
        )
    if kind not in ("torchvision", "detectron2"):
        raise UserError(
            f"detector kind {kind} cannot be trained; "
            'set kind = "torchvision" or "detectron2" under [detector] in the settings file'
        )
    if kind == "detectron2":
        import_module("sbg.models.detectors.detectron2")  # Its error says how to install the library.
    if path.suffix != SUFFIX:
        raise UserError(
            f"{path}: the weights are saved in the safetensors format; "
            f"give --out a name that ends in {SUFFIX}"
        )


def _make_learner(
    settings: Settings, dataset: Dataset, iterations: int | None, device: torch.device
) -> Learner:
    detector, scenes, num_classes = settings.detector, dataset.splits["train"], len(dataset.classes)
    library = import_module(f"sbg.train_detector.with_{detector.kind}")
    if detector.kind == "detectron2":
        start = detector.weights if detector.weights and detector.weights.suffix != SUFFIX else None
        if detector.config or start or (settings.model.preset == "paper" and detector.backbone is None):
            return library.config_learner(detector.config, start, num_classes, iterations, device)
    training = choose_training(settings)
    iterations = iterations or training.iterations(len(scenes))
    if detector.kind == "torchvision" and is_transformer(training.backbone):
        config = training.dense_config(scenes, num_classes, SIDES[settings.model.preset])
        return dense_learner(config, training, iterations, device, scenes)
    return library.preset_learner(training.detector_config(scenes, num_classes), training, iterations, device)


def _has_boxes(scenes: Sequence[Scene]) -> bool:
    return any(len(scene.visible_rows) for scene in scenes)


@torch.inference_mode()
def _detect(detector: Detector, scenes: Sequence[Scene], device: torch.device) -> list[Found]:
    found = []
    for scene in long_loop(scenes, "Scoring the detector"):
        image = detector.prepare(read_image(scene), (scene.width, scene.height))
        assert image.pixels is not None
        maps = detector.feature_maps(image.pixels[None].to(device))
        found.append(Found.from_detections(detector.detect(maps, image.size), image))
    return found
