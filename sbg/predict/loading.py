"""Which model, detector and generator `sbg predict` uses."""

from collections.abc import Mapping
from pathlib import Path

from sbg.cache_schema import Cache
from sbg.core.errors import UserError
from sbg.corrections import Correction, fitting_splits
from sbg.corrections.changes import best_for_reading, count_changes
from sbg.corrections.graph_rules import GraphRules
from sbg.corrections.names import check_name
from sbg.datasets.load import read_names
from sbg.evaluate.lookup import find_row
from sbg.evaluate.records import Strength
from sbg.evaluate.rows import require_correction
from sbg.evaluate.stored_rows import Inputs
from sbg.models import SceneGraphModel, load_model, load_weights, starter
from sbg.models.checkpoint.config import checkpoint_file, read_config
from sbg.models.detectors.class_matching import read_synonyms
from sbg.models.detectors.hub import DEFAULT_DETECTOR
from sbg.models.detectors.matched import MatchedDetector
from sbg.predict.given_boxes import BoxesFile
from sbg.predict.predictor import Predictor, require_same_model
from sbg.project.check import current_cache, out_of_date, require_current
from sbg.project.project import Project
from sbg.project.stages import GENERATOR, MODEL
from sbg.settings import DetectorSettings, ModelSettings, Settings, Task, load_settings
from sbg.train_bgan import Generator, load_generator, load_generators
from sbg.train_bgan.saved import current_generators, file_name

_STARTER_REMARK = (
    "This is the starter model, which comes with sbg. It reads only labels and boxes. "
    "It was trained on images of GQA-200's test set, so do not benchmark it on GQA."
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
    method: Correction | str | None = None,
    corrected: bool = True,
    strength: Strength = None,
    detector: Path | str | None = None,
    synonyms: Mapping[str, str] | Path | str | None = None,
    detector_score: float | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
) -> Predictor:
    """Load a model with its generator and its detector, ready to predict the graphs of new images.

    The model is that of `checkpoint`, or else that of `settings`. Without either, it is `model.safetensors`
    in the working folder if that file exists, and otherwise the starter model.

    Args:
        settings: A project's settings, or the path of their file.
        checkpoint: A `.safetensors` file from `sbg train-sgg`, a Scene-Graph-Benchmark checkpoint or the
            folder of its run, or `"starter"` for the starter model.
        model_config: The YAML config of a Scene-Graph-Benchmark checkpoint, if it is not beside the
            checkpoint.
        dictionary: The file with the class and predicate names of such a checkpoint. Without it, the names
            come from the data set or the generator, or are numbers.
        task: The task, which is `"predcls"`, `"sgcls"` or `"sgdet"`. With `"sgcls"`, given labels are
            ignored. With `"sgdet"`, given boxes are ignored too. For a Scene-Graph-Benchmark checkpoint, the
            default is the task in its config, and given boxes are then used.
        boxes: The boxes that you will pass to `predict_files`. They decide the task of a checkpoint whose
            config states none. With them, or with the task `"predcls"`, the default hub detector is not
            loaded.
        generator: A generator's file. By default, the generator in the cache of `settings` is used, if
            validation showed a gain. The starter model has its own generator.
        method: A correction of your own, or the label of a row such as `"reweight@val"`, in place of the
            generator. If it is not fitted yet, it is fitted on the cache of `settings`.
        corrected: Whether to apply a generator. With False, the graphs are those of the model alone.
        strength: The strength of the generator or of `method`. For a generator, the default is the greatest
            strength at which enough of its changes were right on val. For `method`, `"val"` is its tuned row.
        detector: The hub name or the folder of a detector of the transformers library. It finds the objects
            of an image that comes without boxes.
        synonyms: A mapping from the hub detector's labels to the model's classes, or a JSON file of one.
        detector_score: The least score of the objects that the hub detector keeps.
        batch_size: How many images the networks take at once. The default is 8 on a GPU and 1 on a CPU.
        seed: Which seed to take if `method` is the label of a row with several. The default is the lowest.

    Returns:
        The predictor. Its `remarks` hold the notes that `sbg predict` would print, such as why a generator is
            left out.

    Raises:
        UserError: If a file is missing or cannot be read, two arguments contradict each other, the project's
            model or generator is out of date, or the generator was trained for another model.
        CacheError: If the cache is needed and cannot be read.
    """
    settings = load_settings(settings) if isinstance(settings, Path | str) else settings or Settings()
    if _is_starter_meant(settings, checkpoint):
        checkpoint = starter.MODEL
    checkpoint, model_config, dictionary, generator = (
        Path(path) if path else None for path in (checkpoint, model_config, dictionary, generator)
    )
    checkpoint, takes_boxes = checkpoint and checkpoint_file(checkpoint), task != "sgdet"
    boxes = boxes if takes_boxes else None
    has_own_boxes = boxes is not None or task == "predcls"
    for path in (checkpoint, generator):
        if path and not path.is_file():
            raise UserError(f"{path}: no such file; check the path")
    if batch_size is not None and batch_size < 1:
        raise UserError(f"the batch size is {batch_size}; give 1 or more")
    if not corrected and strength is not None:
        raise UserError(
            "--strength sets the strength of the generator, but --no-generator turns the generator off; "
            "leave out one of the two options"
        )
    if method and (generator or not corrected):
        raise UserError("--method takes the place of the generator; leave out --generator and --no-generator")
    named_generator = load_generator(generator) if generator else None
    given_task = "predcls" if detector else _task_of(boxes)
    model, task = _load_model(
        settings, checkpoint, model_config, dictionary, task, given_task, named_generator
    )

    remarks, cache = [], None
    default_detector = (
        settings.detector if checkpoint is None and settings.has_hub_detector else DetectorSettings()
    )
    if checkpoint is not None and starter.is_starter(checkpoint):
        model.name, default_detector = starter.NAME, DetectorSettings(name=DEFAULT_DETECTOR)
        remarks.append(_STARTER_REMARK)
        default_generator: Generator | None = load_generator(starter.GENERATOR)
    else:
        cache = Cache.find(settings.cache) if corrected and not (named_generator or method) else None
        default_generator = _cached_generator(cache, settings, model, checkpoint is None) if cache else None
    trained = named_generator or default_generator
    rules = trained.graph_rules if trained else None
    if rules is None:
        rules, remark = _rules_of_cache(settings, model)
        remarks += remark
    chosen: Correction | None = None
    if method:
        chosen = _fitted_method(method, settings, model, strength, seed)
    elif corrected and trained:
        try:
            require_same_model(trained, model)
        except UserError as error:
            raise UserError(
                f"{generator or settings.cache}: {error}, or predict with --no-generator"
            ) from None
        if strength is None:
            chosen, remark = _with_best_strength(trained, cache, rules, is_named=named_generator is not None)
            remarks += remark
        else:
            chosen = trained.with_strength(float(strength))
    elif strength is not None:
        raise UserError(
            "--strength needs a generator; run `sbg train-bgan`, or name a generator's file with --generator"
        )

    matched = _load_detector(
        DetectorSettings() if has_own_boxes else default_detector, model, detector, synonyms, detector_score
    )
    if matched and detector:
        remarks += matched.describe_unmatched()
    return Predictor(model, chosen, task != "sgcls", matched, remarks, rules, batch_size, takes_boxes)


def _is_starter_meant(settings: Settings, checkpoint: Path | str | None) -> bool:
    """Return whether the user names the starter model, or names no model and has no project."""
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
    """Return the model and its task. `given_task` is the task that suits the given boxes and labels."""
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
            f"{unused}: this file is not needed, "
            "because a model from `sbg train-sgg` holds its own config and its class and predicate names; "
            "leave the file out, or name a Scene-Graph-Benchmark checkpoint with --checkpoint"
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
    """Load a Scene-Graph-Benchmark checkpoint, which holds no class or predicate names.

    The names come from the dictionary, the data set or the generator.
    """
    if settings.model.dictionary:
        return load_model(settings)
    if settings.data and settings.data.path.exists():
        return load_model(settings, *read_names(settings.data))
    model = load_model(settings)
    if generator:
        names = generator.header.vocabulary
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
    """Load the hub detector `name`, or else the detector of `default`. Return None if there is neither."""
    given_synonyms = read_synonyms(synonyms) if isinstance(synonyms, Path | str) else synonyms
    if name:
        return MatchedDetector(name, model.classes, given_synonyms, min_score)
    if default.name or default.weights:
        options = {
            "synonyms": {**(default.synonyms or {}), **(given_synonyms or {})},
            "min_score": default.min_score if min_score is None else min_score,
        }
        return MatchedDetector.from_settings(default.model_copy(update=options), model.classes)
    if given_synonyms is not None or min_score is not None:
        raise UserError(
            "--synonyms and --detector-score apply only to a pretrained detector "
            "of the transformers library, and no such detector is in use; "
            "name a detector with --detector, or leave out these options"
        )
    return None


def _fitted_method(
    method: Correction | str, settings: Settings, model: SceneGraphModel, strength: Strength, seed: int | None
) -> Correction:
    if not isinstance(method, str) and require_correction(method).is_fitted and strength != "val":
        check_name(method)  # A fitted correction needs no cache.
        if strength is not None and method.strength is None:
            raise UserError(f"{method.method} has no `strength`; leave out --strength")
        return method if strength is None else method.with_strength(strength)
    cache = current_cache(Project(settings))
    if cache.header.fingerprints.get("model") != model.fingerprint:
        raise UserError(
            f"--method would be fitted on {cache.location}, which was not extracted from the "
            f"model {model.name}; name that model's cache with --cache"
        )
    inputs = Inputs(settings.results, cache, "test")
    return find_row(cache, method, inputs, lambda: load_generators(cache), seed, strength)[0].labelled()


def _cached_generator(
    cache: Cache, settings: Settings, model: SceneGraphModel, is_project_model: bool
) -> Generator | None:
    """Return the cache's generator, if it has one.

    If the user named a model in place of the project's, the cache must have been extracted from that model.
    """
    if not (is_project_model or cache.header.fingerprints.get("model") == model.fingerprint):
        return None
    project = Project(settings)
    generators = sorted(
        current_generators(cache, project.generators),
        key=lambda generator: (generator.method != settings.bgan.method, generator.seed),
    )
    if not generators:
        return None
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
    except UserError as error:
        return None, [
            "The drawings choose relations by their scores alone, without the statistics of the train split, "
            f"because the cache cannot be read: {error}"
        ]
    return None, []


def _with_best_strength(
    generator: Generator, cache: Cache | None, rules: GraphRules | None, is_named: bool
) -> tuple[Generator | None, list[str]]:
    """Return `generator` at the greatest strength with enough right changes on val, and any remarks.

    If there is no such strength, the generator is left out, unless the user named it.
    """
    changes, are_finer = generator.changes, generator.graph_rules is not None
    if not (changes and are_finer) and cache and rules and (val := fitting_splits(cache)[1]):
        changes, are_finer = count_changes(generator, val, rules), True
    if gain := best_for_reading(changes, are_finer):
        return generator.with_strength(gain.strength), []
    cause = (
        f"it does not clearly improve the graphs of the val split ({changes[-1]})"
        if changes
        else "its effect on graphs was never measured on a val split"
    )
    if is_named:
        return generator, [f"{generator.method} is applied because you named it, although {cause}."]
    return None, [f"{generator.method} is left out, because {cause}. Give --strength to apply it anyway."]
