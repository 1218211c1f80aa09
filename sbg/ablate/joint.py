"""Table 12: BGAN trained along with the relation model, against BGAN trained after it."""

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
from sbg.train_sgg import train_sgg


class _Follower:
    """Takes one BGAN iteration on each of the relation model's batches, whose logits keep changing."""

    def __init__(self, cache: Cache, recipe: Recipe, seed: int) -> None:
        self._cache = cache
        self._bgan: Bgan | None = None
        self.generator = PaperGenerator(recipe, seed)
        self.projection: Projection | None = None

    @torch.enable_grad()
    def __call__(self, logits: Tensor, features: Tensor, labels: Tensor) -> None:
        self._bgan = self._bgan or self._start(features)
        with torch.no_grad():
            batch = self.generator.training_inputs(
                Pairs(logits, self.generator.project_union_features(features))
            )
        if len(labels):
            self._bgan.train_one_iteration(batch | {"labels": self.generator.column_indices()[labels]})
            self._bgan.update_learning_rates()

    def _start(self, features: Tensor) -> Bgan:
        """Features that are still being learnt have no principal directions yet, so these are random."""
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
    """Train the settings' model anew in `folder`. Return its cache, and the `joint` and `gradual` generators.

    No gradient of BGAN reaches the relation model, so both generators correct the same logits.
    """
    settings = (
        settings.model_copy(update={"cache": str(folder / "cache.zarr")})
        .override("model", weights=folder / "model.safetensors")
        .override("train", seed=seed)
        .override("extract", features="model", feature_width=COMPACT_FEATURE_WIDTH, image_features=False)
    )
    follower = _Follower(cache, recipe, seed)
    train_sgg(settings, follower)
    extract(settings, list(dict.fromkeys(["train", split])), projection=follower.projection)
    retrained = Cache(settings.cache)
    return retrained, {"joint": follower.generator, "gradual": train_generator(retrained, recipe, seed)}
