"""Saving and loading a model as one self-contained safetensors file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sbg.core.errors import UserError
from sbg.core.weight_files import MODEL_KEY, load_tensors, read_metadata, save_tensors
from sbg.models.config import RelationConfig
from sbg.models.detectors.build import rebuild_detector
from sbg.models.model import SceneGraphModel
from sbg.models.registry import model_class
from sbg.settings import NO_DEBIASING, Settings

WEIGHTS_VERSION = 1


def default_name(name: str, method: str) -> str:
    """Return the name in tables of a model that sbg trained, for use when `model.label` is not set."""
    return name if method == NO_DEBIASING else f"{name}+{method}"


def trained_method(header: dict[str, Any]) -> str:
    """Return the debiasing method that a weights file's `header` records.

    The files of earlier releases record only whether RTPB was used.
    """
    recipe = header["training"].get("recipe", {})
    return recipe.get("debias", "rtpb" if recipe.get("rtpb") else NO_DEBIASING)


def save_weights(model: SceneGraphModel, path: Path | str, training: dict[str, Any]) -> None:
    """Write `model` and its detector to `path`. `training` is JSON data on how the model was trained."""
    header = {"format_version": WEIGHTS_VERSION, "name": model.name, **model.describe(), "training": training}
    save_tensors(Path(path), model.state_dict(), MODEL_KEY, header)


def read_header(path: Path | str) -> dict[str, Any]:
    """Return the header that `save_weights` wrote, without loading the tensors."""
    if not (path := Path(path)).is_file():
        raise UserError(f"{path}: no such file; run `sbg train-sgg` first")
    if (header := read_metadata(path, MODEL_KEY)) is None:
        raise UserError(
            f"{path}: the file is cut short, or is not a model from `sbg train-sgg`; "
            "copy the file again, or train the model again"
        )
    if header["format_version"] > WEIGHTS_VERSION:
        raise UserError(
            f"{path}: the file has format version {header['format_version']}, which comes from a newer sbg; "
            "upgrade sbg"
        )
    return header


def load_weights(path: Path | str) -> SceneGraphModel:
    """Load a model that `sbg train-sgg` saved.

    Args:
        path: The weights file, such as `model.safetensors`.

    Returns:
        The model with its detector, on the CPU, in evaluation mode and with frozen weights.

    Raises:
        UserError: If the file is missing, is damaged, is not a model's weights file or comes from a newer
            sbg. Also if its relation model is not registered, or the library of its detector is not
            installed.
    """
    header = read_header(path)
    model_class(header["relation"]["name"], origin=path)
    model = SceneGraphModel(
        rebuild_detector(header["detector"]),
        RelationConfig(**header["relation"]),
        header["task"],
        header["classes"],
        header["predicates"],
        header["name"],
    )
    try:
        model.load_state_dict(load_tensors(Path(path), header))
    except RuntimeError:
        raise UserError(
            f"{path}: the tensors do not fit the architecture that the file describes; train the model again"
        ) from None
    model.label_frequencies = header["training"].get("label_frequencies")
    return model.eval().requires_grad_(False)


def load_model(
    settings: Settings, classes: Sequence[str] | None = None, predicates: Sequence[str] | None = None
) -> SceneGraphModel:
    """Load the frozen model of `settings` on the CPU, from `model.checkpoint` if set, else `model.weights`.

    Args:
        settings: The project's settings.
        classes: The class names that the model must have, with the background first.
        predicates: The predicate names that the model must have, with the background first.

    Raises:
        UserError: If the weights belong to another model or task, or to other `classes` or `predicates`.
    """
    section = settings.model
    if section.checkpoint is not None:
        from sbg.models.checkpoint.load import load_checkpoint

        return load_checkpoint(settings, classes, predicates)
    if section.effect == "TDE":
        raise UserError(
            "model.effect is TDE, but TDE needs a checkpoint of the causal predictor; "
            "set model.checkpoint to such a checkpoint, or remove model.effect from the settings"
        )
    model = load_weights(section.weights)
    model_class(section.name)
    fix = "set model.weights to another file, and run `sbg train-sgg`"
    if (model.config.name, model.task) != (section.name, settings.training_task):
        raise UserError(
            f"{section.weights}: the file holds the model {model.config.name} for {model.task}, "
            f"but the settings ask for {section.name} for {settings.training_task}; {fix}"
        )
    for kind, trained_names, given_names in (
        ("classes", model.classes, classes),
        ("predicates", model.predicates, predicates),
    ):
        if given_names is not None and tuple(given_names) != trained_names:
            raise UserError(
                f"{section.weights}: the model was trained with other {kind} than the data set has; {fix}"
            )
    model.name = section.label or default_name(section.name, trained_method(read_header(section.weights)))
    return model
