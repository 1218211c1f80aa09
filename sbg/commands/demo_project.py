"""`sbg demo`: all three stages on scenes that sbg draws itself."""

from pathlib import Path

from sbg.cache_schema import Cache
from sbg.core.console import say
from sbg.core.errors import UserError
from sbg.core.files import require_replaceable
from sbg.datasets import load_dataset, read_image
from sbg.datasets.formats.coco import FILE_NAME
from sbg.datasets.synthetic import write_scenes
from sbg.evaluate import Results
from sbg.evaluate.folder import EXAMPLE_FILE
from sbg.extract import extract
from sbg.init.settings_file import save_settings
from sbg.predict import draw_graph, load_predictor
from sbg.project.project import Project
from sbg.project.scoring import evaluate_project, require_replaceable_results
from sbg.settings import (
    DataSettings,
    DetectorSettings,
    ExtractSettings,
    ModelSettings,
    Settings,
    TrainSettings,
    load_settings,
)
from sbg.train_bgan import train_bgan
from sbg.train_bgan.stage import describe_training
from sbg.train_sgg import train_sgg

_SGG_ITERATIONS = 200
_EXAMPLE_CANDIDATES = 40


def run_demo(out: Path | str) -> Results:
    """Make a whole project in `out` and return its results. An earlier demo there is continued."""
    settings = _start_project(Path(out).absolute())
    require_replaceable_results(Project(settings))
    require_replaceable([settings.results / EXAMPLE_FILE], "choose another --out")
    say(
        "The scenes are synthetic, so the results show how the method works, "
        "but not how good it is on real data."
    )
    say("The relation model sees only labels and boxes; the generators also see each pair's pixels.")
    # A demo that is continued keeps its scenes, because its model and its cache were made from them.
    if not (settings.require_data().path / "test" / FILE_NAME).exists():
        write_scenes(settings.require_data().path)
    train_sgg(settings)
    extract(settings)
    cache = Cache(settings.cache)
    for recipe in ("paper", "balanced"):
        say(describe_training(cache, train_bgan(cache, recipe)))
    results = evaluate_project(Project(settings), "test", settings.results)
    _draw_example(settings, settings.results / EXAMPLE_FILE)
    return results


def _start_project(out: Path) -> Settings:
    settings = Settings(
        cache=str(out / "cache.zarr"),
        results=out / "results",
        data=DataSettings(path=out / "scenes"),
        detector=DetectorSettings(backbone="tiny"),
        model=ModelSettings(pixels=False, weights=out / "model.safetensors"),
        train=TrainSettings(iterations=_SGG_ITERATIONS),
        extract=ExtractSettings(features="backbone"),
    )
    config = out / "sbg.toml"
    if config.is_file() and load_settings(config).model_dump() == settings.model_dump():
        return load_settings(config)
    for path in (
        config,
        Path(settings.cache),
        settings.results,
        settings.require_data().path,
        settings.model.weights,
    ):
        if path.exists():
            raise UserError(
                f"{path} was not made by the demo, and would be overwritten; choose another --out"
            )
    save_settings(settings, config)
    return load_settings(config)


def _draw_example(settings: Settings, path: Path) -> None:
    """Among the first test scenes, draw the one in which the correction changes the most predicates."""
    predictor = load_predictor(settings)
    candidates = []
    for scene in load_dataset(settings.require_data()).splits["test"][:_EXAMPLE_CANDIDATES]:
        image = read_image(scene)
        graph = predictor.graph(image, scene.boxes, scene.labels.tolist())
        relations = graph.relations(len(scene.relations))
        changed = sum(relation.predicate != relation.uncorrected_predicate for relation in relations)
        candidates.append((changed, image, graph))
    _, image, graph = max(candidates, key=lambda candidate: candidate[0])
    draw_graph(image, graph, path)
