"""A model as one safetensors file that needs nothing beside it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sbg.errors import UserError
from sbg.models.config import RelationConfig
from sbg.models.detectors.build import rebuild_detector
from sbg.models.model import SceneGraphModel
from sbg.models.registry import model_class
from sbg.settings import NO_DEBIASING, Settings
from sbg.weight_files import MODEL_KEY, load_tensors, read_metadata, save_tensors

WEIGHTS_VERSION = 1


def default_name(name: str, method: str) -> str:
    """What tables call a model that sbg trained, unless it has a label."""
    return name if method == NO_DEBIASING else f"{name}+{method}"


def trained_method(header: dict[str, Any]) -> str:
    """The debiasing method of the weights that have `header`. Earlier releases knew only RTPB."""
    recipe = header["training"].get("recipe", {})
    return recipe.get("debias", "rtpb" if recipe.get("rtpb") else NO_DEBIASING)


def save_weights(model: SceneGraphModel, path: Path | str, training: dict[str, Any]) -> None:
    """Write `model`, detector included, with `training`: JSON that says how it was made."""
    header = {"format_version": WEIGHTS_VERSION, "name": model.name, **model.describe(), "training": training}
    save_tensors(Path(path), model.state_dict(), MODEL_KEY, header)


def read_header(path: Path | str) -> dict[str, Any]:
    """What `save_weights` wrote beside the tensors."""
    if not (path := Path(path)).is_file():
        raise UserError(f"{path}: no such file; run `sbg train-sgg` first")
    if (header := read_metadata(path, MODEL_KEY)) is None:
        raise UserError(f"{path}: not a whole model from `sbg train-sgg`; copy or train it again")
    if header["format_version"] > WEIGHTS_VERSION:
        raise UserError(f"{path}: format {header['format_version']} comes from a newer sbg; upgrade sbg")
    return header


def load_weights(path: Path | str) -> SceneGraphModel:
    """The model that `sbg train-sgg` saved at `path`, frozen, on the CPU."""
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
        raise UserError(f"{path}: its tensors do not fit the model it describes; train it again") from None
    model.label_frequencies = header["training"].get("label_frequencies")
    return model.eval().requires_grad_(False)


def load_model(
    settings: Settings, classes: Sequence[str] | None = None, predicates: Sequence[str] | None = None
) -> SceneGraphModel:
    """The frozen model of `settings`, on the CPU: its checkpoint if it names one, else its weights.

    Weights of another model or task, or for other `classes` or `predicates` (background first), are refused.
    """
    wanted = settings.model
    if wanted.checkpoint is not None:
        from sbg.models.checkpoint import load_checkpoint

        return load_checkpoint(settings, classes, predicates)
    if wanted.effect == "TDE":
        raise UserError("model.effect: TDE needs a checkpoint of the causal predictor; set model.checkpoint")
    model = load_weights(wanted.weights)
    model_class(wanted.name)
    fix = "run `sbg train-sgg --force`, or set model.weights to another file"
    if (model.config.name, model.task) != (wanted.name, settings.training_task):
        raise UserError(
            f"{wanted.weights}: holds {model.config.name} for {model.task}, but the settings ask for "
            f"{wanted.name} for {settings.training_task}; {fix}"
        )
    for kind, own, given in (
        ("classes", model.classes, classes),
        ("predicates", model.predicates, predicates),
    ):
        if given is not None and tuple(given) != own:
            raise UserError(f"{wanted.weights}: trained with other {kind} than the data set's; {fix}")
    model.name = wanted.label or default_name(wanted.name, trained_method(read_header(wanted.weights)))
    return model
