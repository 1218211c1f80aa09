"""Which model, detector and generator `sbg predict` uses."""

from collections.abc import Mapping
from pathlib import Path

from sbg import starter
from sbg.cache_schema import Cache
from sbg.corrections import Correction, fitting_splits
from sbg.corrections.changes import best_for_reading, count_changes
from sbg.corrections.graph_rules import GraphRules
from sbg.corrections.names import check_name
from sbg.datasets import load_dataset
from sbg.errors import CacheError, UserError
from sbg.evaluate.rows import require_correction
from sbg.evaluate.saved_fits import fit_or_reuse
from sbg.models import SceneGraphModel, load_model, load_weights
from sbg.models.checkpoint.config import read_config
from sbg.models.detectors.class_matching import read_synonyms
from sbg.models.detectors.hub import DEFAULT_DETECTOR
from sbg.models.detectors.matched import MatchedDetector
from sbg.predict.given_boxes import BoxesFile
from sbg.predict.pixel_check import PixelCheck
from sbg.predict.predictor import Predictor, require_same_model
from sbg.project.check import current_cache, out_of_date, require_current
from sbg.project.project import Project
from sbg.project.stages import GENERATOR, MODEL
from sbg.settings import DetectorSettings, ModelSettings, Settings, Task, load_settings
from sbg.train_bgan import Generator, load_generator, load_generators
from sbg.train_bgan.saved import file_name

_STARTER_REMARK = (
    "This is the starter model. It reads only labels and boxes, and has met GQA-200's test images, so do not "
    "benchmark it there."
)


def load_predictor(
    settings: Settings | Path | str | None = None,
    *,
    checkpoint: Path | str | None = None,
    model_config: Path | str | None = None,
    dictionary: Path | str | None = None,
    task: Task | None = None,
    boxes: BoxesFile | None = None,
    generator: Path | str | None = None,
    method: Correction | None = None,
    corrected: bool = True,
    strength: float | None = None,
    detector: Path | str | None = None,
    synonyms: Mapping[str, str] | Path | str | None = None,
    detector_score: float | None = None,
    pixel_check: bool | None = None,
    batch_size: int | None = None,
) -> Predictor:
    """The model of `settings`, or of `checkpoint`, with its generator. Without either, the starter model.

    Args:
        settings: or the path of their file.
        checkpoint: sbg's own .safetensors weights, a Scene-Graph-Benchmark checkpoint, or "starter".
        boxes: what will be given, which decides the task of a checkpoint that states none.
        generator: a generator's file. By default, the one trained in the cache of `settings`, if validation
            showed a gain.
        method: a correction of your own, in place of the generator. Unless it is fitted, it is fitted on
            the cache of `settings`.
        corrected: False leaves the generator out.
        strength: of the generator. By default, the greatest at which enough of its changes were right on val.
        detector: a hub name or a folder. It finds the objects of an image that comes without boxes.
        synonyms: from that detector's labels to the model's classes, or a JSON file of them.
        detector_score: the least score of an object that it passes on.
        pixel_check: whether to check postures against the pixels. By default, only the starter model does.
        batch_size: how many images the networks take at once. By default, 8 on a GPU and 1 on a CPU.
    """
    settings = load_settings(settings) if isinstance(settings, Path | str) else settings or Settings()
    if _is_starter_meant(settings, checkpoint):
        checkpoint = starter.MODEL
    checkpoint, model_config, dictionary, generator = (
        Path(path) if path else None for path in (checkpoint, model_config, dictionary, generator)
    )
    for path in (checkpoint, generator):
        if path and not path.is_file():
            raise UserError(f"{path}: no such file; check the path")
    if batch_size is not None and batch_size < 1:
        raise UserError(f"the batch size is {batch_size}; give 1 or more")
    if not corrected and strength is not None:
        raise UserError("--strength is the generator's; leave it out, or --no-generator")
    if method and (generator or not corrected):
        raise UserError("--method takes the place of the generator; leave out --generator and --no-generator")
    named = load_generator(generator) if generator else None
    given_task = "predcls" if detector else _task_of(boxes)
    model, task = _load_model(settings, checkpoint, model_config, dictionary, task, given_task, named)

    remarks, cache = [], None
    wanted = settings.detector if checkpoint is None and settings.has_hub_detector else DetectorSettings()
    if is_starter := checkpoint is not None and starter.is_starter(checkpoint):
        model.name, wanted = starter.NAME, DetectorSettings(name=DEFAULT_DETECTOR)
        remarks.append(_STARTER_REMARK)
        own: Generator | None = load_generator(starter.GENERATOR)
    else:
        cache = Cache.find(settings.cache) if corrected and not (named or method) else None
        own = _cached_generator(cache, settings, model, checkpoint is None) if cache else None
    trained = named or own
    rules = trained.graph_rules if trained else None
    if rules is None:
        rules, remark = _rules_of_cache(settings, model)
        remarks += remark
    chosen: Correction | None = None
    if method:
        chosen = _fitted_method(method, settings, model, strength)
    elif corrected and trained:
        try:
            require_same_model(trained, model)
        except UserError as error:
            raise UserError(
                f"{generator or settings.cache}: {error}, or predict with --no-generator"
            ) from None
        if strength is None:
            chosen, remark = _for_reading(trained, cache, rules, is_named=named is not None)
            remarks += remark
        else:
            chosen = trained.with_strength(strength)
    elif strength is not None:
        raise UserError("--strength needs a generator; run `sbg train-bgan`, or name one with --generator")

    matched = _load_detector(
        wanted if boxes is None else DetectorSettings(), model, detector, synonyms, detector_score
    )
    if matched and detector:
        remarks += matched.describe_unmatched()
    check = PixelCheck() if (is_starter if pixel_check is None else pixel_check) else None
    return Predictor(model, chosen, task != "sgcls", matched, remarks, rules, check, batch_size)


def _is_starter_meant(settings: Settings, checkpoint: Path | str | None) -> bool:
    """By its name, or where there is no trace of a project."""
    if checkpoint:
        return str(checkpoint) == starter.NAME and not Path(checkpoint).is_file()
    is_default = settings.path is None and settings.model_dump() == Settings().model_dump()
    return is_default and not settings.model.weights.exists()


def _load_model(
    settings: Settings,
    checkpoint: Path | None,
    model_config: Path | None,
    dictionary: Path | None,
    task: Task | None,
    given_task: Task,
    generator: Generator | None,
) -> tuple[SceneGraphModel, Task | None]:
    """The model and the task that it is to do. `given_task` is the one that its input would suit."""
    is_foreign = checkpoint.suffix != ".safetensors" if checkpoint else settings.model.checkpoint is not None
    if is_foreign:
        if checkpoint and checkpoint.resolve() != (settings.model.checkpoint or Path()).resolve():
            task = task or read_config(checkpoint, model_config).task or given_task
            settings = Settings(cache=settings.cache, model=ModelSettings(checkpoint=checkpoint))
        settings = settings.override(
            "model", checkpoint_config=model_config, dictionary=dictionary, task=task
        )
        model = _load_checkpoint(settings, generator)
        return model, model.task
    if unused := model_config or dictionary:
        raise UserError(
            f"{unused}: sbg's own weights hold their config and names; "
            "leave it out, or name a Scene-Graph-Benchmark file with --checkpoint"
        )
    if checkpoint:
        return load_weights(checkpoint), task
    if not settings.model.weights.is_file():
        raise UserError(
            f"{settings.model.weights}: no such file; run `sbg train-sgg`, or name a model with "
            f"--checkpoint, such as `{starter.NAME}`"
        )
    if settings.data:
        require_current(Project(settings), MODEL)
    return load_model(settings), task


def _task_of(boxes: BoxesFile | None) -> Task:
    return "sgdet" if boxes is None else "predcls" if boxes.has_labels else "sgcls"


def _load_checkpoint(settings: Settings, generator: Generator | None) -> SceneGraphModel:
    """A checkpoint holds no names. They come from the dictionary, the data set or the generator."""
    if settings.model.dictionary:
        return load_model(settings)
    if settings.data and settings.data.path.exists():
        dataset = load_dataset(settings.data)
        return load_model(settings, dataset.classes, dataset.predicates)
    model = load_model(settings)
    if generator:
        names = generator.header.classes, generator.header.predicates
        if list(map(len, names)) == [len(model.classes), len(model.predicates)]:
            model.classes, model.predicates = names
    return model


def _load_detector(
    default: DetectorSettings,
    model: SceneGraphModel,
    name: Path | str | None,
    synonyms: Mapping[str, str] | Path | str | None,
    min_score: float | None,
) -> MatchedDetector | None:
    """The detector `name`, or else that of `default` if there is one."""
    own = read_synonyms(synonyms) if isinstance(synonyms, Path | str) else synonyms
    if name:
        return MatchedDetector(name, model.classes, own, min_score)
    if default.name or default.weights:
        options = {
            "synonyms": {**(default.synonyms or {}), **(own or {})},
            "min_score": default.min_score if min_score is None else min_score,
        }
        return MatchedDetector.from_settings(default.model_copy(update=options), model.classes)
    if own is not None or min_score is not None:
        raise UserError("--synonyms and --detector-score are a hub detector's; name one with --detector")
    return None


def _fitted_method(
    method: Correction, settings: Settings, model: SceneGraphModel, strength: float | None
) -> Correction:
    check_name(require_correction(method))
    if strength is not None and method.strength is None:
        raise UserError(f"{method.method} has no `strength`; leave out --strength")
    if not method.is_fitted:
        cache = current_cache(Project(settings))
        if cache.header.fingerprints.get("model") != model.fingerprint:
            raise UserError(
                f"{method.method} would be fitted on {cache.location}, which was not extracted from the "
                f"model {model.name}; name that model's cache with --cache"
            )
        fit_or_reuse(method, cache)
    return method if strength is None else method.with_strength(strength)


def _cached_generator(
    cache: Cache, settings: Settings, model: SceneGraphModel, is_caches_model: bool
) -> Generator | None:
    """A model that the user named instead of the project's gets the cache's generator only if it fits."""
    if not (is_caches_model or cache.header.fingerprints.get("model") == model.fingerprint):
        return None
    generators = sorted(
        load_generators(cache), key=lambda each: (each.method != settings.bgan.method, each.seed)
    )
    if not generators:
        return None
    project = Project(settings)
    for output in GENERATOR.outputs(project):
        if output.name == file_name(generators[0]) and output.flaw:
            raise out_of_date(project, GENERATOR, output, output.flaw, is_asked_for=False).refusal()
    return generators[0]


def _rules_of_cache(settings: Settings, model: SceneGraphModel) -> tuple[GraphRules | None, list[str]]:
    """Learn the rules from the cache of `model`, if there is one. A graph can be drawn without them."""
    try:
        cache = Cache.find(settings.cache)
        if (
            cache
            and cache.header.fingerprints.get("model") == model.fingerprint
            and "train" in cache.splits()
        ):
            return GraphRules.learn(cache), []
    except (UserError, CacheError) as error:
        return None, [f"Relations are drawn by their scores alone, since the cache cannot be read: {error}"]
    return None, []


def _for_reading(
    generator: Generator, cache: Cache | None, rules: GraphRules | None, is_named: bool
) -> tuple[Generator | None, list[str]]:
    """`generator` at the strength that val found best for reading, and what its user should know of that."""
    changes, are_finer = generator.changes, generator.graph_rules is not None
    if not (changes and are_finer) and cache and rules and (val := fitting_splits(cache)[1]):
        changes, are_finer = count_changes(generator, val, rules), True
    if gain := best_for_reading(changes, are_finer):
        return generator.with_strength(gain.strength), []
    cause = f"on validation, {changes[-1]}" if changes else "it has no record of a validation"
    if is_named:
        return generator, [f"{generator.method} is applied because you named it, though {cause}."]
    return None, [f"{generator.method} is left out: {cause}. --strength applies it all the same."]
