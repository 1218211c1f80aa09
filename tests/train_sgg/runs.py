"""Variations of the settings of a training run, and the model that such a run starts from."""

from sbg.datasets import load_dataset
from sbg.init.settings_file import save_settings
from sbg.train_sgg.build import build_model
from sbg.train_sgg.counts import Counts


def written(settings):
    path = settings.model.weights.with_name("sbg.toml")
    save_settings(settings, path)
    return path


def elsewhere(settings):
    return settings.override("model", weights=settings.model.weights.parent / "other" / "model.safetensors")


def untrained(settings):
    dataset = load_dataset(settings.data)
    counts = Counts.of(dataset.splits["train"], len(dataset.classes), len(dataset.predicates), False)
    return build_model(settings, dataset, counts), dataset.splits["train"]
