"""The records in the weights, caches and results of earlier releases, and the digests that they hold.

Format version 1 kept no lineage, so a lineage is built from what it did keep. In versions 2 and 3, the digest
of a split depended on the order and the ids of its images, and the digest of an image file covered only three
blocks of the file.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from sbg.cache_schema import Header, Lineage, Manifest
from sbg.cache_schema.images import ImageDigests, encode_digests
from sbg.core.digests import digest
from sbg.core.weight_files import DETECTOR_KEY, MODEL_KEY, read_metadata, tensors_digest
from sbg.datasets import SPLITS, Dataset, Scene, fingerprint
from sbg.datasets.splits import validation_sample
from sbg.project.inputs import (
    DETECTOR_IMAGES,
    Input,
    data_files,
    ground_truth,
    has_image_files,
    image_files,
    scenes_of,
)
from sbg.project.output import Output
from sbg.project.project import Project, recorded_entries
from sbg.settings import NO_DEBIASING, DataSettings, Settings

_DEFAULTS = recorded_entries(Settings(data=DataSettings(path=Path())))
_BLOCK_BYTES = 4096
_COMPRESSED_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"GIF8")


def upgraded_output(project: Project, output: Output, entries: Sequence[str]) -> Output:
    """Complete an output with what an earlier release did not record. `entries` are its stage's settings."""
    if (lineage := output.lineage) is None:
        return output
    lineage, unattributed = _with_debias_entry(lineage), {}
    # Version 1 kept only some settings. Later versions kept all that they had, so a missing one is newer.
    if lineage.settings and not any(key.startswith("v1 ") for key in lineage.inputs):
        defaults = {entry: _DEFAULTS[entry] for entry in entries}
        lineage = lineage.model_copy(update={"settings": defaults | lineage.settings})
    if isinstance(output.content, Manifest):
        unattributed = _split_options(output.content)
    elif isinstance(output.content, dict):
        unattributed = _model_options(project, output.content)
    return replace(
        output, lineage=lineage, unattributed=unattributed, further_inputs=_inputs(project, lineage)
    )


def upgraded_lineage(project: Project, lineage: Lineage) -> Lineage:
    """Return the lineage of weights with today's entries, and with today's digests of the test images."""
    lineage = _with_debias_entry(lineage)
    if not any(key.endswith(" pictures") for key in lineage.inputs) or project.data is None:
        return lineage
    if not (test := project.data.summary.splits["test"]).image_files:
        return lineage
    sampled = project.data.remembered(
        "sampled test files", lambda dataset: _sampled_digests(scenes_of(dataset, "test"))
    )
    present, images = dict(zip(sampled, test.digests[:, 1].tolist(), strict=True)), lineage.fitted_on.copy()
    images[:, 1] = [old and present.get(old, old) for old in images[:, 1].tolist()]
    return lineage.model_copy(update={"images": encode_digests(images)})


def _with_debias_entry(lineage: Lineage) -> Lineage:
    """Return `lineage` with the entry `train.rtpb` converted into `train.debias`."""
    if "train.rtpb" not in lineage.settings:
        return lineage
    used, in_file = (
        "rtpb" if entries["train.rtpb"] else entries.get("train.debias", NO_DEBIASING)
        for entries in (lineage.settings, lineage.settings | lineage.overridden)
    )
    settings, overridden = (
        {entry: value for entry, value in entries.items() if entry not in ("train.rtpb", "train.debias")}
        for entries in (lineage.settings, lineage.overridden)
    )
    settings["train.debias"] = used
    overridden |= {"train.debias": in_file} if in_file != used else {}
    return lineage.model_copy(update={"settings": settings, "overridden": overridden})


def detector_lineage(training: dict[str, Any], owner: str | None) -> Lineage:
    """Return the lineage of a version 1 detector, from the record of its `training`."""
    if "data" not in training:
        return Lineage()
    return Lineage(
        settings={"data.flip": training.get("flip", False), "data.exif": "raw"},
        overridden={"data.exif": None},
        inputs={f"v1 {DETECTOR_IMAGES}": training["data"]},
        owner=owner,
    )


def model_lineage(project: Project, path: Path, header: dict[str, Any]) -> Lineage:
    """Return the lineage of version 1 weights.

    Settings that an option may have set are left out. `_model_options` returns those.
    """
    if "recipe" not in header.get("training", {}):
        return Lineage()
    recipe, data = header["training"]["recipe"], header["training"]["data"]
    relation, detector = header["relation"], header["detector"]
    is_bare = detector["kind"] == "backbone"
    chosen = {
        "model.name": relation["name"],
        "model.task": header["task"],
        "model.preset": "paper" if recipe["optimiser"] == "sgd" else "small",
        "data.flip": recipe["flip"],
    }
    if project.settings.train.debias not in (NO_DEBIASING, "rtpb"):  # Version 1 had no other method.
        chosen["train.debias"] = NO_DEBIASING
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
    inputs = {kind: digest(header[kind]) for kind in ("classes", "predicates")}
    inputs |= {"v1 train": data["train"], f"v1 val {recipe['validation_images']}": data["val"]}
    if chosen.get("detector.weights"):
        inputs["v1 detector.weights"] = tensors_digest(path, "detector.")
    return Lineage(settings=chosen | _only_set_entries(project, resolved), inputs=inputs)


def _model_options(project: Project, header: dict[str, Any]) -> dict[str, Any]:
    """Return the seed, iterations and debiasing method of version 1 weights.

    The file does not say whether an entry or an option set them.
    """
    training = header.get("training", {})
    if "lineage" in training or "recipe" not in training:
        return {}
    recipe = training["recipe"]
    method = "rtpb" if recipe.get("rtpb") else NO_DEBIASING
    options = {"train.seed": recipe["seed"], "train.iterations": recipe["iterations"], "train.debias": method}
    return _only_set_entries(project, options)


def cache_lineage(header: Header) -> Lineage | None:
    """Return a cache's lineage, or None if the cache was imported, and so was not made by a project."""
    if header.lineage:
        return _with_debias_entry(header.lineage)
    if not {"model", "data"} <= header.fingerprints.keys():
        return None
    inputs = {kind: digest(getattr(header, kind)) for kind in ("classes", "predicates")}
    return Lineage(
        inputs=inputs | {"v1 all": header.fingerprints["data"], "v1 model": header.fingerprints["model"]}
    )


def _split_options(manifest: Manifest) -> dict[str, Any]:
    """Infer from its manifest the options of `sbg extract` that a version 1 split was made with."""
    if manifest.lineage:
        return {}
    options = {
        "extract.pairs": "annotated" if manifest.coverage == "annotated" else "all",
        "extract.image_features": "image_features" in manifest.arrays,
    }
    return options | ({"extract.keep_best": None} if manifest.coverage == "all" else {})


def _inputs(project: Project, lineage: Lineage) -> list[Input]:
    """Return the inputs of earlier releases that `lineage` may hold."""
    splits, kinds = (DETECTOR_IMAGES, *SPLITS), ("images", "annotations", "pictures")
    limits = [int(key.split()[2]) for key in lineage.inputs if key.startswith("v1 val ")]
    return [
        *(_ordered_split(project, images, kind) for images in splits for kind in kinds),
        *(_version_1_split(project, images) for images in (DETECTOR_IMAGES, "train", "all")),
        *(_version_1_split(project, "val", limit) for limit in limits),
        _version_1_detector(project),
        _version_1_model(project),
    ]


def _only_set_entries(project: Project, resolved: dict[str, Any]) -> dict[str, Any]:
    """Keep only the entries of `resolved` that the project's settings set.

    Version 1 recorded the values that the preset supplied, and those cannot be compared with an entry that is
    left out.
    """
    return {entry: value for entry, value in resolved.items() if project.entries[entry] is not None}


def _ordered_split(project: Project, images: str, kind: str) -> Input:
    """Return a split's ids, annotations or sampled image files, as versions 2 and 3 digested them."""
    key = f"{images} {kind}"

    def compute(dataset: Dataset) -> str:
        scenes = scenes_of(dataset, images)
        if kind == "images":
            return digest([scene.image_id for scene in scenes])
        if kind == "pictures":
            return digest(_sampled_digests(scenes))
        if images == DETECTOR_IMAGES:
            scenes = [replace(scene, relations=scene.relations[:0]) for scene in scenes]
        return fingerprint(scenes)

    def present() -> str | None:
        is_here = kind != "pictures" or has_image_files(project, images)
        return project.data.remembered(key, compute) if project.data and is_here else None

    def describe_change(known: ImageDigests) -> str:
        if kind == "pictures":
            return image_files(project, images).describe_change(known[:0])
        change = ground_truth(project, images).describe_change(known)
        has_no_record = project.settings.require_data().image_digests is None
        if has_no_record and known[:, 1].any() and not has_image_files(project, images):
            return (
                f"{change}, or duplicate images were not recognised because the image files are missing "
                "(in that case, put the files back)"
            )
        return change

    return Input(key, present, describe_change, is_data=True)


def _version_1_split(project: Project, images: str, limit: int | None = None) -> Input:
    """Return the annotations of one split, or of `all` splits, including duplicate images."""
    key = f"v1 {images}" + ("" if limit is None else f" {limit}")

    def compute(_: Dataset) -> str:
        dataset = project.require_data().with_copies
        if images == "all":
            return digest({split: fingerprint(scenes_of(dataset, split)) for split in dataset.splits})
        scenes = scenes_of(dataset, images)
        return fingerprint(scenes if limit is None else validation_sample(scenes, limit))

    def describe_change(_: ImageDigests) -> str:
        return (
            f"the annotations or splits in {data_files(project)} have changed, "
            "or the splits held duplicate images when this output was made"
        )

    data = project.data
    return Input(key, lambda: data.remembered(key, compute) if data else None, describe_change, is_data=True)


def _version_1_detector(project: Project) -> Input:
    """Return the tensors of the detector that a model was trained on."""
    path = project.settings.detector.weights
    return Input(
        "v1 detector.weights",
        lambda: tensors_digest(path) if path and read_metadata(path, DETECTOR_KEY) else None,
        lambda _: f"{path} has changed",
    )


def _version_1_model(project: Project) -> Input:
    """Return the fingerprint of the model as this release runs it.

    Version 1 ran some checkpoints of forks wrongly, so the fingerprint can differ for an unchanged file.
    """
    model = project.settings.model

    def present() -> str | None:
        if not project.is_here(model.checkpoint or model.weights):
            return None
        from sbg.models import load_model, load_weights  # torchvision is slow to import

        if model.checkpoint is None:
            is_whole = read_metadata(model.weights, MODEL_KEY) is not None
            return load_weights(model.weights).fingerprint if is_whole else "damaged"
        names = project.cache.header if project.cache else project.data and project.data.summary
        return load_model(project.settings, *((names.classes, names.predicates) if names else ())).fingerprint

    change = f"{model.checkpoint or model.weights} holds a different model now"
    other_cause = ", or an earlier sbg misread it" if model.checkpoint else ""
    return Input("v1 model", present, lambda _: change + other_cause)


def _sampled_digests(scenes: Sequence[Scene]) -> list[int]:
    return [_sampled_digest(scene.image_path) for scene in scenes]


def _sampled_digest(path: Path | None) -> int:
    """Digest a file's length and contents. Of a large compressed image, only three blocks are read."""
    if path is None or not path.is_file():
        return 0
    with path.open("rb", buffering=0) as file:
        size, head = os.fstat(file.fileno()).st_size, file.read(_BLOCK_BYTES)
        state = xxhash.xxh3_64(head, seed=size)
        if size > 4 * _BLOCK_BYTES and head.startswith(_COMPRESSED_SIGNATURES):
            for start in (size // 2, size - _BLOCK_BYTES):
                file.seek(start)
                state.update(file.read(_BLOCK_BYTES))
        else:
            state.update(file.readall())
    return state.intdigest()
