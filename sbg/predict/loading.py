"""Which model and which generator `sbg predict` uses."""

from pathlib import Path
from typing import TYPE_CHECKING

from sbg.cache_schema import Cache
from sbg.errors import UserError
from sbg.models import SceneGraphModel, load_model, load_weights
from sbg.models.checkpoint.config import read_config
from sbg.predict.given_boxes import BoxesFile
from sbg.predict.predictor import Predictor
from sbg.settings import ModelSettings, Settings, Task

if TYPE_CHECKING:
    from sbg.train_bgan import Generator

DEFAULT_METHOD = "sbg-balanced"


def load_predictor(
    settings: Settings | None = None,
    *,
    checkpoint: Path | None = None,
    model_config: Path | None = None,
    dictionary: Path | None = None,
    task: Task | None = None,
    boxes: BoxesFile | None = None,
    generator: Path | None = None,
    corrected: bool = True,
) -> Predictor:
    """The model of `settings`, or of `checkpoint`, with its generator. No data set is read.

    Args:
        checkpoint: sbg's own .safetensors weights, or a Scene-Graph-Benchmark checkpoint.
        boxes: what will be given, which decides the task of a checkpoint that states none.
        generator: a generator's file. By default, the one trained in the cache of `settings`, if any.
        corrected: False leaves the generator out.
    """
    settings = settings or Settings()
    if checkpoint and checkpoint.suffix == ".safetensors":
        if not checkpoint.is_file():
            raise UserError(f"{checkpoint}: no such file; check the path")
        model, is_foreign = load_weights(checkpoint), False
    else:
        if checkpoint and checkpoint.resolve() != (settings.model.checkpoint or Path()).resolve():
            task = task or read_config(checkpoint, model_config).task or _task_of(boxes)
            settings = settings.model_copy(update={"model": ModelSettings(checkpoint=checkpoint)})
        model, is_foreign = _load(settings, model_config, dictionary, task), bool(settings.model.checkpoint)
    if (model_config or dictionary) and not is_foreign:
        raise UserError(
            f"{model_config or dictionary}: sbg's own weights hold their config and names; "
            "leave it out, or name a Scene-Graph-Benchmark file with --checkpoint"
        )
    # A checkpoint for SGCls is scored as its own tool would, whatever else the boxes file holds.
    takes_labels = (task or (model.task if is_foreign else None)) != "sgcls"
    return Predictor(
        model, _generator(model, settings, generator, checkpoint is None) if corrected else None, takes_labels
    )


def _task_of(boxes: BoxesFile | None) -> Task:
    return "sgdet" if boxes is None else "predcls" if boxes.has_labels else "sgcls"


def _load(
    settings: Settings, config: Path | None, dictionary: Path | None, task: Task | None
) -> SceneGraphModel:
    if settings.model.checkpoint:
        return load_model(
            settings.override("model", checkpoint_config=config, dictionary=dictionary, task=task)
        )
    if not settings.model.weights.is_file():
        raise UserError(
            f"{settings.model.weights}: no such file; run `sbg train-sgg`, or name a model with --checkpoint"
        )
    return load_model(settings)


def _generator(
    model: SceneGraphModel, settings: Settings, path: Path | None, is_projects: bool
) -> "Generator | None":
    """The generator at `path`, or else the cache's. Another model gets the cache's only if it fits."""
    cache = None if path else Cache.find(settings.cache)
    if path is None and (cache is None or not cache.generator_names()):
        return None
    from sbg.train_bgan import load_generator, load_generators

    if path:
        return load_generator(path)
    assert cache is not None
    if not is_projects and cache.header.fingerprints.get("model") != model.fingerprint:
        return None
    return min(
        load_generators(cache), key=lambda generator: (generator.method != DEFAULT_METHOD, generator.seed)
    )
