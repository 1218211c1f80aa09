"""Recipe `paper`: the networks of `bgan.py`, fitted on a cache and applied to its pairs."""

from functools import partial

import torch
from torch import Tensor, nn

from sbg.core.errors import NO_LOGITS, CannotFitError, UserError
from sbg.corrections.splits import Split
from sbg.pairs import Pairs
from sbg.train_bgan import bgan
from sbg.train_bgan.ablations import new_bgan, new_bias_generator
from sbg.train_bgan.batches import TrainingPools, mixed_rows, whole_images
from sbg.train_bgan.bgan import Batch
from sbg.train_bgan.generator import Generator
from sbg.train_bgan.recipes import PaperRecipe
from sbg.train_bgan.training import run_iterations

_MEASURED_PAIRS = 8192


class PaperGenerator(Generator):
    """The generator of recipe `paper`, which scores a pair by softmax(z + strength · b_pre).

    Attributes:
        feature_map: φ, or None if the recipe reads no feature.
        network: G.
        feature_moments: (2, F) the centre and the scale of each channel of the feature. A generator that
            reads only φ(f_uni) has none.
    """

    method = "sbg-paper"
    recipe: PaperRecipe = PaperRecipe()
    feature_moments: Tensor
    frequency_keys: Tensor
    frequency_rows: Tensor
    frequency_default: Tensor

    def build(self) -> None:
        recipe, self.feature_map = self.recipe, None
        width = 0 if recipe.region == "none" else self.header.feature_width
        if width:
            self.feature_map = bgan.FeatureMap(width, len(self.columns), recipe.encoder_layers)
            self.feature_map.requires_grad_(recipe.train_encoder)
        if recipe.reads_feature:
            self.feature_moments = nn.Buffer(torch.stack([torch.zeros(width), torch.ones(width)]))
        global_bias = bgan.global_bias(self.counts)[self.columns + (not self.header.has_background)]
        self.network = new_bias_generator(width, global_bias, recipe)

    def fit(self, train: Split, val: Split | None) -> None:
        self.initialise(train.header, self.read_tables(train)).to(train.device).train()
        if self.recipe.reads_feature and self.feature_map is not None:
            self._measure_features(train)
        pools, share = TrainingPools(self, train, self.training_inputs), self.recipe.foreground_share
        if isinstance(share, float):
            batches = pools.batches(
                partial(mixed_rows, foreground_share=share, iterations=self.recipe.iterations)
            )
        else:
            batches = pools.batches(whole_images)
        run_iterations(self, self.start_bgan, batches)

    def _measure_features(self, train: Split) -> None:
        """Set `feature_moments` from the first pairs of `train`."""
        sample: list[Tensor] = []
        for part in train.parts():
            sample.append(self._features(Pairs.from_part(part, train.header, train.device))[:_MEASURED_PAIRS])
            if sum(map(len, sample)) >= _MEASURED_PAIRS:
                break
        if any(map(len, sample)):
            self.feature_moments.copy_(feature_moments(torch.cat(sample)))

    def start_bgan(self) -> bgan.Bgan:
        """Set up Algorithm 1 for this generator, with a new critic."""

        def forward_pass(batch: Batch) -> bgan.Prediction:
            prepare = self._with_mapped_features if self.recipe.train_encoder else self._with_scaled_features
            return bgan.forward_pass(self.network, prepare(batch), self.recipe.margin)

        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.RMSprop(trained, self.recipe.generator_rate, foreach=True)
        return new_bgan(forward_pass, optimizer, len(self.columns), self.recipe)

    def encode(self, pairs: Pairs) -> Batch:
        inputs = {"logits": self._logits(pairs)}
        if self.recipe.before_frequency:
            inputs["frequency"] = self._frequency_term(pairs)
            inputs["logits"] = inputs["logits"] - inputs["frequency"]
        inputs["features"] = inputs["logits"][:, :0] if self.feature_map is None else self._features(pairs)
        return inputs

    def training_inputs(self, pairs: Pairs) -> Batch:
        """Return what a pool holds for `pairs`. If φ is not trained, that includes φ(f_uni)."""
        inputs = self.encode(pairs)
        return inputs if self.recipe.train_encoder else self._with_mapped_features(inputs)

    def predict(self, inputs: Batch) -> Batch:
        # A G that reads the feature itself needs φ only in training, for the correction set.
        prepare = self._with_scaled_features if self.recipe.reads_feature else self._with_mapped_features
        return {
            "logits": inputs["logits"] + inputs.get("frequency", 0),
            "bias": self.network(prepare(inputs)),
        }

    def correct(self, prediction: Batch) -> Tensor:
        return bgan.corrected_logits(prediction["logits"], self.strength * prediction["bias"]).softmax(dim=1)

    def read_tables(self, train: Split) -> dict[str, Tensor]:
        if not train.has_logits:
            raise CannotFitError(
                f"the recipe `paper` learns from the model's logits, but {NO_LOGITS}; give --recipe balanced"
            )
        frequencies = train.tables("frequency_table") if self.recipe.before_frequency else {}
        if self.recipe.before_frequency and not frequencies:
            raise CannotFitError(
                "the setting before_frequency needs a model with a frequency term, but this model has none; "
                "train without that setting"
            )
        return super().read_tables(train) | frequencies

    @property
    def moves_background(self) -> bool:  # type: ignore[override]
        return self.header.has_background and self.header.score_kind == "softmax"

    def _with_scaled_features(self, inputs: Batch) -> Batch:
        """Return `inputs` with f_uni as the networks read it. A pool keeps the stored float16 values."""
        features = inputs["features"].to(inputs["logits"].dtype)
        if self.recipe.reads_feature:
            features = (features - self.feature_moments[0]) / self.feature_moments[1]
        return inputs | {"features": features}

    def _with_mapped_features(self, inputs: Batch) -> Batch:
        """Return `inputs` together with φ(f_uni). Without a feature, φ(f_uni) is 0."""
        if self.feature_map is None:
            return inputs | {"mapped_features": torch.zeros_like(inputs["logits"])}
        return inputs | {"mapped_features": self.feature_map(self._with_scaled_features(inputs)["features"])}

    def _frequency_term(self, pairs: Pairs) -> Tensor:
        """Return the (pairs, columns) values that the model's frequency table added to the logits."""
        layout = self._layout(pairs)
        if layout.context_labels is None:
            raise UserError(
                "this generator was trained with the setting before_frequency, "
                "so it needs the object labels that the model used for its frequency term, "
                "but these outputs lack those labels; use a cache that `sbg extract` wrote for this model"
            )
        strides = layout.pair_indices.new_tensor([len(self.header.classes), 1])
        keys, order = (self.frequency_keys * strides).sum(dim=1).sort()
        wanted = (layout.context_labels[layout.pair_indices] * strides).sum(dim=1)
        found = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
        is_listed = (keys[found] == wanted)[:, None]
        terms = torch.where(is_listed, self.frequency_rows[order[found]], self.frequency_default)
        return terms[:, self.columns]


def feature_moments(features: Tensor) -> Tensor:
    """Return the (2, F) centre and scale that give (rows, F) `features` a mean of 0 and a mean square of 1.

    A channel's scale grows with its standard deviation. A lower limit keeps the scale of a dead or rarely
    active channel from becoming tiny.
    """
    spread, centre = torch.std_mean(features.float(), dim=0, correction=0)
    if not spread.any():
        return torch.stack([centre, torch.ones_like(centre)])
    scale = spread.clamp(min=0.1 * spread[spread > 0].median())
    return torch.stack([centre, scale * (spread / scale).square().mean().sqrt()])
