"""Which settings and inputs shape each output of a project, and reading that record back from the output.

Format version 1 kept less. What it did keep is read into the same form, so one check serves both.
"""

from pathlib import Path
from typing import Any

from sbg.cache_schema import Header, Lineage
from sbg.cache_schema.bundle import digest
from sbg.datasets import image_digests
from sbg.project.inputs import Project
from sbg.settings import NO_DEBIASING, Settings
from sbg.weight_files import DETECTOR_KEY, MODEL_KEY, read_metadata, tensors_digest

_VOCABULARY = ("classes", "predicates")


def detector_lineage(project: Project, path: Path, iterations: int | None) -> Lineage:
    """Of a detector that is trained now and saved at `path`. `iterations` is the option, if it was given."""
    entries = [
        "detector.kind",
        "detector.backbone",
        "detector.config",
        "model.preset",
        "train.seed",
        "data.flip",
    ]
    lineage = project.record(
        [*entries, *_exif(project)], ["classes", *_data("detector", True), "detector.config"]
    )
    update = {
        "settings": lineage.settings | {"iterations": iterations},
        "owner": _detector_owner(project, path),
    }
    return lineage.model_copy(update=update).with_images(image_digests(project.scenes("detector")))


def model_lineage(project: Project, needs_plain: bool) -> Lineage:
    """Of a relation model that is trained now. Its detector's and plain model's images count as its own."""
    settings = project.settings
    model, detector = settings.model, settings.detector
    has_detector = detector.kind != "none" and not settings.has_hub_detector
    reads_pixels = has_detector and (model.task != "predcls" or (model.pixels and model.name != "frequency"))
    files = ["model.word_vectors", *(["detector.weights", "detector.config"] if has_detector else [])]
    files += ["train.plain_weights"] if needs_plain else []
    entries = [
        *(f"model.{name}" for name in ("name", "task", "preset", "pixels", "frequency_term")),
        *(f"train.{name}" for name in type(settings.train).model_fields if name != "plain_weights"),
        *("data.flip", "detector.kind", *files),
        *(["detector.backbone"] if has_detector and detector.weights is None else []),
        *(_exif(project) if reads_pixels else []),
    ]
    inputs = [*_VOCABULARY, *_data("train", reads_pixels), *_data("val", reads_pixels), *files]
    given = read_detector_lineage(project, detector.weights) if has_detector and detector.weights else None
    plain_weights = settings.train.plain_weights
    plain = read_model_lineage(project, plain_weights) if needs_plain and plain_weights else None
    return project.record(entries, inputs).with_images(
        image_digests([*project.scenes("train"), *project.scenes("val")]),
        *(parent.fitted_on for parent in (given, plain) if parent),
    )


def training_data(lineage: Lineage) -> Lineage:
    """What the lineage of a relation model says of the data set, without its settings and other files."""
    subjects = (*_VOCABULARY, "train", "val")
    return Lineage(
        inputs={
            name: value
            for name, value in lineage.inputs.items()
            if name.removeprefix("v1 ").split()[0] in subjects
        },
        images=lineage.images,
    )


def cache_lineage(project: Project, model_task: str, is_mixed: bool) -> Lineage:
    """Of a cache that is made now: what holds for all its splits. Its tables are counted on train."""
    is_foreign = project.settings.model.checkpoint is not None
    entries = ["model.checkpoint", "model.effect", "extract.features", "extract.feature_width"]
    files = ["model.checkpoint", "model.checkpoint_config"] if is_foreign else ["model.weights"]
    if project.settings.has_hub_detector:
        entries += [f"detector.{name}" for name in ("name", "weights", "synonyms", "min_score")]
        files.append("detector.weights")
    lineage = project.record(
        [*entries, *(["extract.mixed_precision"] if is_mixed else [])],
        [*_VOCABULARY, *_data("train", False), *files],
    )
    weights = Lineage(settings={"model.task": model_task}) if is_foreign else read_model_lineage(project)
    return lineage.derived_from(weights)


def split_lineage(project: Project, split: str, reads_pixels: bool) -> Lineage:
    """Of a split that is extracted now."""
    entries = [
        "extract.pairs",
        "extract.image_features",
        *([] if split == "train" else ["extract.keep_best"]),
        *(["data.allow_overlap"] if project.settings.require_data().allow_overlap else []),
    ]
    return project.record([*entries, *(_exif(project) if reads_pixels else [])], _data(split, reads_pixels))


def default_detector_path(settings: Settings) -> Path:
    """`detector.safetensors` beside the model, with the prefix that the model's file has."""
    model = settings.model.weights
    prefix = model.stem.removesuffix("model") if model.stem.endswith("model") else f"{model.stem}-"
    return model.with_name(f"{prefix}detector.safetensors")


def owns_detector(project: Project, path: Path, lineage: Lineage) -> bool:
    """Whether this project trained the detector. One that it was only given cannot be out of date."""
    return lineage.owner == _detector_owner(project, path)


def read_detector_lineage(project: Project, path: Path) -> Lineage | None:
    """None unless `path` is a whole file from `sbg train-detector`."""
    header = read_metadata(path, DETECTOR_KEY)
    if header is None:
        return None
    training = header.get("training", {})
    if "lineage" in training:
        return Lineage.model_validate(training["lineage"])
    if "data" not in training:
        return Lineage()
    is_own = path.resolve() == default_detector_path(project.settings).resolve()
    return Lineage(
        settings={"data.flip": training.get("flip", False), "data.exif": "raw"},
        overridden={"data.exif": None},
        inputs={"v1 detector": training["data"]},
        owner=_detector_owner(project, path) if is_own else None,
    )


def read_model_lineage(project: Project, path: Path | None = None) -> Lineage | None:
    """None unless `path`, by default the project's weights, is a whole file from `sbg train-sgg`."""
    path = path or project.settings.model.weights
    header = read_metadata(path, MODEL_KEY)
    if header is None:
        return None
    training = header.get("training", {})
    if "lineage" in training:
        lineage = Lineage.model_validate(training["lineage"])
    elif "recipe" in training:
        lineage = _version_1_model(path, header)
    else:
        return Lineage()
    # Weights from before this entry are out of date once it is set.
    return lineage.derived_from(Lineage(settings={"train.debias": NO_DEBIASING}))


def read_cache_lineage(header: Header) -> Lineage | None:
    """None for a cache that was imported, which no project made."""
    if header.lineage or not {"model", "data"} <= header.fingerprints.keys():
        return header.lineage
    names = {kind: digest(getattr(header, kind)) for kind in _VOCABULARY}
    return Lineage(
        inputs=names | {"v1 all": header.fingerprints["data"], "v1 model": header.fingerprints["model"]}
    )


def _version_1_model(path: Path, header: dict[str, Any]) -> Lineage:
    """The seed, the iterations and RTPB are left out: options may have set them, and nothing says so."""
    recipe, data = header["training"]["recipe"], header["training"]["data"]
    relation, detector = header["relation"], header["detector"]
    is_bare = detector["kind"] == "backbone"
    chosen = {
        "model.name": relation["name"],
        "model.task": header["task"],
        "model.preset": "paper" if recipe["optimiser"] == "sgd" else "small",
        "data.flip": recipe["flip"],
    }
    # These may have been left to the preset.
    resolved = {"train.batch_size": recipe["batch_size"], "train.learning_rate": recipe["learning_rate"]}
    if relation["name"] != "frequency":
        resolved["model.frequency_term"] = relation["frequency_keys"] is not None
    if detector["kind"] != "none":
        resolved["data.exif"] = "raw"
        chosen |= {} if relation["name"] == "frequency" else {"model.pixels": relation["pixels"]}
        chosen["detector.weights"] = None if is_bare else "a file"
    if is_bare:
        resolved["detector.backbone"] = detector["name"]
    if is_bare or detector["kind"] == "none":
        chosen["detector.kind"] = "torchvision" if is_bare else "none"
    inputs = {kind: digest(header[kind]) for kind in _VOCABULARY}
    inputs |= {"v1 train": data["train"], f"v1 val {recipe['validation_images']}": data["val"]}
    if chosen.get("detector.weights"):
        inputs["v1 detector.weights"] = tensors_digest(path, "detector.")
    return Lineage(settings=chosen | resolved, overridden=dict.fromkeys(resolved), inputs=inputs)


def _data(images: str, with_files: bool) -> list[str]:
    return [f"{images} {kind}" for kind in ("images", "annotations", "files")[: 2 + with_files]]


def _exif(project: Project) -> list[str]:
    """Where only their sizes have decided how images are read, setting it later changes none of them."""
    return ["data.exif"] if any(scene.exif for scene in project.scenes("test")) else []


def _detector_owner(project: Project, path: Path) -> str:
    return f"{path.name} of {project.owner(path.parent)}"
