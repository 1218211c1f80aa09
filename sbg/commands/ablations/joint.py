"""Table 12, which compares training BGAN together with the relation model and training it afterwards."""

from pathlib import Path

import torch
from torch import Tensor

from sbg.cache_schema import Cache, Projection
from sbg.cache_schema.tables import COMPACT_FEATURE_WIDTH
from sbg.corrections import fitting_splits
from sbg.extract import extract
from sbg.pairs import Pairs
from sbg.settings import Settings
from sbg.train_bgan import Generator, PaperGenerator, Recipe, train_generator
from sbg.train_bgan.bgan import Bgan
from sbg.train_bgan.paper import feature_moments
from sbg.train_sgg import train_sgg

_MOMENTUM = 0.1


class _JointTrainer:
    """A callback that runs one BGAN iteration on each training batch of the relation model.

    The logits keep changing, because the relation model is still being trained.
    """

    def __init__(self, cache: Cache, recipe: Recipe, seed: int) -> None:
        self._cache, self._steps = cache, 0
        self._bgan: Bgan | None = None
        self.generator = PaperGenerator(recipe, seed)
        self.projection: Projection | None = None

    @torch.enable_grad()
    def __call__(self, logits: Tensor, features: Tensor, labels: Tensor) -> None:
        self._bgan = self._bgan or self._start(features)
        if not len(labels):
            return
        with torch.no_grad():
            features = self.generator.project_union_features(features)
            # The features keep changing too, so their centre and scale are running means.
            self._steps += 1
            weight = max(1 / self._steps, _MOMENTUM)
            self.generator.feature_moments.lerp_(feature_moments(features), weight)
            batch = self.generator.training_inputs(Pairs(logits, features))
        self._bgan.train_one_iteration(batch | {"labels": self.generator.column_indices()[labels]})
        self._bgan.update_learning_rates()

    def _start(self, features: Tensor) -> Bgan:
        """Create the generator and its trainer, when the first batch shows the width of the features.

        Features that are still being learnt have no principal directions yet, so the projection is random.
        """
        full_width = features.shape[1]
        width = min(full_width, COMPACT_FEATURE_WIDTH)
        tables = {"counts": fitting_splits(self._cache)[0].counts}
        if width < full_width:
            self.projection = Projection.random(full_width, width)
            tables |= {name: torch.from_numpy(table) for name, table in self.projection.tables().items()}
        header = self._cache.header.model_copy(update={"feature_width": width})
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.generator.seed + 1)
            return self.generator.initialise(header, tables).to(features.device).start_bgan()


def train_both_ways(
    settings: Settings, cache: Cache, recipe: Recipe, seed: int, split: str, folder: Path
) -> tuple[Cache, dict[str, Generator]]:
    """Train the relation model again in `folder`, with one generator during training and one after it.

    No gradient of BGAN reaches the relation model, so both generators correct the same logits.

    Returns:
        The new model's cache, and the generators by the names `joint` and `gradual`.
    """
    settings = (
        settings.model_copy(update={"cache": str(folder / "cache.zarr")})
        .override("model", weights=folder / "model.safetensors")
        .override("train", seed=seed)
        .override("extract", features="model", feature_width=COMPACT_FEATURE_WIDTH, image_features=False)
    )
    joint_trainer = _JointTrainer(cache, recipe, seed)
    train_sgg(settings, joint_trainer)
    extract(settings, list(dict.fromkeys(["train", split])), projection=joint_trainer.projection)
    retrained = Cache(settings.cache)
    return retrained, {"joint": joint_trainer.generator, "gradual": train_generator(retrained, recipe, seed)}
