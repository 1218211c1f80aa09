"""An untrained model for a data set, with initial values from counts, GloVe vectors and the detector."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sbg.core.console import note
from sbg.core.errors import UserError
from sbg.datasets import Dataset
from sbg.models.config import RelationConfig
from sbg.models.detectors.base import Detector
from sbg.models.detectors.build import build_detector
from sbg.models.features import PyramidFeatures
from sbg.models.model import SceneGraphModel
from sbg.models.registry import model_class, preset_entries
from sbg.models.relation import RelationModel
from sbg.models.weights import default_name
from sbg.settings import ModelSettings, Settings
from sbg.train_sgg.counts import MAX_FREQUENCY_ENTRIES, Counts


@torch.no_grad()
def build_model(settings: Settings, dataset: Dataset, counts: Counts) -> SceneGraphModel:
    """Build the untrained model on the CPU. Its random values come from torch's global generator."""
    model_settings = settings.model
    counts_only = model_class(model_settings.name).counts_only
    detector = build_detector(settings, dataset.classes)
    _check_detector(settings, detector)
    vectors = (
        read_word_vectors(model_settings.word_vectors, dataset.classes) if model_settings.word_vectors else {}
    )

    entries: dict[str, Any] = preset_entries(model_settings.preset, model_settings.name)
    pixels = model_settings.pixels and bool(detector.strides) and not counts_only
    if not pixels or detector.num_classes is None or len(set(detector.channels)) > 1:
        entries["features"] = "compact"
    if vectors:
        entries["embedding_width"] = len(next(iter(vectors.values())))
    config = RelationConfig(
        name=model_settings.name,
        num_classes=len(dataset.classes),
        num_predicates=len(dataset.predicates),
        pixels=pixels,
        frequency_keys=_frequency_keys(
            model_settings, counts, is_required=counts_only or model_settings.frequency_term is True
        ),
        classifies=settings.training_task != "predcls",
        **entries,
    )
    name = model_settings.label or default_name(model_settings.name, settings.train.debias)
    model = SceneGraphModel(
        detector, config, settings.training_task, dataset.classes, dataset.predicates, name
    )

    if (term := model.relation.frequency) is not None:
        term.keys.copy_(torch.from_numpy(counts.keys))
        term.rows.copy_(counts.frequency_rows())
    if not counts_only:
        _start_from_words(model.relation, vectors)
        _start_from_detector(model.relation, detector)
    if counts.as_reference:
        model.relation.start_from_counts(torch.from_numpy(counts.keys), counts.frequency_rows)
    return model


def _check_detector(settings: Settings, detector: Detector) -> None:
    task = settings.training_task
    if task == "sgcls" and settings.has_hub_detector:
        raise UserError(
            "in sgcls the detector must classify given boxes, "
            'which a pretrained detector of the transformers library cannot do; set model.task to "sgdet"'
        )
    if task != "predcls" and not detector.strides:
        raise UserError(
            f"{task} needs pixels, but the detector kind `none` does not read images; "
            'set model.task to "predcls", or choose another detector.kind'
        )
    if task == "sgdet" and detector.num_classes is None:
        raise UserError("sgdet needs a trained detector; run `sbg train-detector`, or set detector.weights")


def _frequency_keys(model_settings: ModelSettings, counts: Counts, is_required: bool) -> int | None:
    if not is_required and (model_settings.frequency_term is False or model_settings.preset == "small"):
        return None
    if len(counts.keys) * counts.num_predicates <= MAX_FREQUENCY_ENTRIES:
        return len(counts.keys)
    problem = (
        f"a frequency table for {len(counts.keys):,} class pairs and {counts.num_predicates - 1:,} "
        f"predicates is over the limit of {MAX_FREQUENCY_ENTRIES:,} entries"
    )
    if is_required:
        raise UserError(
            f"{problem}; set model.name to a model other than `frequency`, "
            "and set model.frequency_term = false"
        )
    note(
        "The model gets no frequency term (a bias from the predicate counts of each class pair), "
        f"because {problem}."
    )
    return None


def _start_from_words(relation: RelationModel, vectors: dict[int, Tensor]) -> None:
    classes, width = relation.config.num_classes, relation.config.embedding_width
    # A decoder's table has a row for "no label yet" before the classes. A table of any other shape does not
    # embed labels.
    for module in relation.modules():
        if isinstance(module, nn.Embedding) and module.weight.shape in (
            (classes, width),
            (classes + 1, width),
        ):
            rows = module.weight[-classes:]
            for label, vector in vectors.items():
                rows[label] = vector


def _start_from_detector(relation: RelationModel, detector: Detector) -> None:
    if not isinstance(relation.features, PyramidFeatures) or (trained := detector.box_mlp()) is None:
        return
    for mlp in (relation.features.box_mlp, relation.features.union_mlp):
        layers = [layer for layer in mlp if isinstance(layer, nn.Linear)]
        if [layer.weight.shape for layer in layers] == [layer.weight.shape for layer in trained]:
            for layer, source in zip(layers, trained, strict=True):
                layer.load_state_dict(source.state_dict())


def read_word_vectors(path: Path, classes: Sequence[str]) -> dict[int, Tensor]:
    """Read a vector for each class from a GloVe text file, and return the vectors by label.

    A class gets the vector of its whole name, or else the mean vector of the words in its name. A class
    without any known word is left out.
    """
    if not path.is_file():
        raise UserError(f"{path}: no such file; correct the entry model.word_vectors, or remove that entry")
    names = {label: name.lower() for label, name in enumerate(classes) if label}
    words = {label: name.replace("_", " ").replace("-", " ").split() for label, name in names.items()}
    found = _read_vectors_of_words(
        path, {*names.values(), *(word for parts in words.values() for word in parts)}
    )
    vectors = {}
    for label, name in names.items():
        if known := [found[word] for word in ([name] if name in found else words[label]) if word in found]:
            vectors[label] = torch.stack(known).mean(dim=0)
    if not vectors:
        raise UserError(
            f"{path}: no class name is among the words of this file; "
            "set model.word_vectors to a GloVe text file in the language of the class names"
        )
    return vectors


def _read_vectors_of_words(path: Path, words: set[str]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, start=1):
            word, _, values = line.partition(" ")
            if word not in words or word in found:
                continue
            problem = (
                f"{path}, line {number}: the line is not a word followed by a valid vector; "
                "set model.word_vectors to a complete GloVe text file"
            )
            try:
                found[word] = vector = torch.tensor([float(value) for value in values.split()])
            except ValueError:
                raise UserError(problem) from None
            if not 0 < len(vector) == len(next(iter(found.values()))) or not vector.isfinite().all():
                raise UserError(problem)
    return found
