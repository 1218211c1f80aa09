"""How recipe `balanced` fits its networks, stacks them on the model and corrects a pair."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sbg.cache_schema.part import Array
from sbg.corrections.balanced.ensembles import Ensembles
from sbg.corrections.balanced.geometry import CROWD_COLUMNS, GEOMETRY_WIDTH, pair_geometry
from sbg.corrections.balanced.recipe import USUAL_ITERATIONS, BalancedRecipe
from sbg.corrections.baselines import Reweight, Uncorrected, balancing_weights
from sbg.corrections.generator import Batch, Generator
from sbg.corrections.splits import Split
from sbg.corrections.trainer import read_pool, train_gan, true_bias
from sbg.errors import NO_LOGITS, CannotFitError
from sbg.metrics.intervals import paired_difference
from sbg.pairs import Pairs

_EMBEDDED_CLASSES = 1024
# Where a model has ruled a predicate out, its exact log-probability says nothing more.
_LOWEST_LOG_PROBABILITY = -30.0
_IMAGE_LOSS_WEIGHT = 0.2
_STACKING_PRIOR_ROWS = 5.0
_VALIDATION_BYTES = 128 << 20


class BalancedGenerator(Generator):
    """Until its stacking weights are fitted, its scores are exactly those of `reweight`.

    Attributes:
        class_rows: (C + 1,) each class's row of the label embeddings; rare classes share row 0.
        stacking_weights: (2 + ensembles,) how the corrected logits move with the model's log-probabilities,
            with the log-frequencies of the predicates, and with each ensemble's log-probabilities.
        uses_image_weights: 1 if the predicted image weight is used, 0 if all images count alike.
    """

    method = "sbg-balanced"
    recipe: BalancedRecipe = BalancedRecipe()
    stored_names: ClassVar = {
        "ensembles": "committees",
        "stacking_weights": "trust",
        "mean_image_weight": "mean_worth",
        "uses_image_weights": "worth_trust",
    }
    earlier_settings: ClassVar = {"layers": 2, "shared_weights": False}
    class_rows: Tensor
    log_frequencies: Tensor
    rarities: Tensor

    def fit(self, train: Split, val: Split | None) -> None:
        tables = self.read_tables(train)
        if train.has_logits:
            self.initialise(train.header, tables)
        else:
            self.recipe = self.recipe.model_copy(update={"critic": False, "region": "none"})
            train, val = replace(train, features=frozenset()), val and replace(val, features=frozenset())
            self.initialise(train.header, tables)
            self.remarks[:] = [
                "It was trained on the annotations' labels and boxes alone, and without a critic, which "
                "needs the model's logits on train."
            ]
            if val is None:
                self._fit_without_val(train)
                return
        if val is None:
            train, val = train.hold_out()
            self.remarks.append(
                "It had no validation split, so a tenth of the training images stood in; a model that was "
                "trained on those gets more weight than it deserves."
            )
        coverage = val.coverage  # Refuses an unfinished split before the long work.
        train_gan(self, train)
        held_out = read_pool(self, val.parts(), _VALIDATION_BYTES)
        if held_out is None:
            self.remarks.append(
                "No held-out pair has a predicate to check it on, so it stays at its starting point, "
                "`reweight`."
            )
            return
        self.fit_stacking_weights(held_out[0])
        self.uses_image_weights.fill_(self.recipe.image_weights and coverage != "annotated")
        # Sampled detections have no metric; there the stacking weights are the only guard.
        if self.header.task != "sgdet" or coverage in ("all", "best"):
            self._undo_harm(val)

    def read_tables(self, train: Split) -> dict[str, Tensor]:
        tables, recipe = super().read_tables(train), self.recipe
        # The defaults give way to what annotations allow, but what was asked for must not.
        needs = {
            "critic": recipe.critic,
            "conditional_critic": recipe.conditional_critic,
            "region": recipe.region != "none" and train.header.feature_width,
        }
        for name in sorted(recipe.model_fields_set):
            if needs.get(name) and not train.has_logits:
                raise CannotFitError(
                    f"{name}={getattr(recipe, name)} needs the model's outputs, but {NO_LOGITS}"
                )
        if self.recipe.layout:
            classes = train.tables("seen_triplets")["seen_triplets"][:, :2].flatten()
            uses = torch.bincount(classes, minlength=len(train.header.classes))
            commonest = (-uses).argsort(stable=True)[: min(_EMBEDDED_CLASSES, int(uses.count_nonzero()))]
            tables["class_rows"] = (uses * 0).index_copy(0, commonest, torch.arange(len(commonest)) + 1)
        return tables

    def build(self) -> None:
        recipe, is_known = self.recipe, self.counts > 0
        classes = int(self.class_rows.max()) + 1 if recipe.layout else 0
        feature_width = 0 if recipe.region == "none" else self.header.feature_width
        if not classes and not feature_width:
            raise CannotFitError("it would read neither union features nor labels and boxes")
        names = list(compress(self.header.predicates[1:], is_known))
        self.ensembles = Ensembles(recipe, classes, feature_width, names)
        frequencies = self.counts[is_known] / self.counts.sum()
        self.register_buffer("log_frequencies", frequencies.log(), persistent=False)
        self.register_buffer("rarities", balancing_weights(self.counts)[is_known] - 1, persistent=False)
        self.geometry_moments = nn.Buffer(torch.ones(2, GEOMETRY_WIDTH))
        self.feature_moments = nn.Buffer(torch.ones(2, feature_width))
        self.mean_image_weight = nn.Buffer(torch.ones(()))
        self.stacking_weights = nn.Buffer(torch.zeros(2 + self.ensembles.count))
        self.uses_image_weights = nn.Buffer(torch.zeros(()))

    @property
    def upper_bounds(self) -> Tensor | None:  # type: ignore[override]
        """Known only at the starting point."""
        is_trained = self.stacking_weights.any() or self.uses_image_weights
        return None if is_trained else balancing_weights(self.counts, self.strength)

    def encode(self, pairs: Pairs) -> Batch:
        inputs = {}
        if pairs.has_logits:
            inputs["logits"] = self._logits(pairs).log_softmax(dim=1).clamp(min=_LOWEST_LOG_PROBABILITY)
        if self.recipe.layout:
            layout = self._layout(pairs)
            inputs["classes"] = self.class_rows[layout.labels[layout.pair_indices]]
            inputs["geometry"] = pair_geometry(layout)
        if self.recipe.region != "none":
            inputs["features"] = self._features(pairs)
        return inputs

    def predict(self, inputs: Batch) -> Batch:
        sources, image_weights = self._sources(inputs)
        stacked = (inputs["logits"] + torch.tensordot(self.stacking_weights, sources, 1)).softmax(dim=1)
        return {"probabilities": stacked, "image_weights": image_weights[:, None] ** self.uses_image_weights}

    def correct(self, prediction: Batch) -> Tensor:
        # What a hit adds to R, plus what it adds to mR.
        return prediction["probabilities"] * (prediction["image_weights"] + self.strength * self.rarities)

    def examples(self, pairs: Pairs, labels: Tensor, relation_counts: Tensor) -> Batch:
        examples = self.encode(pairs) | {"labels": labels, "image_weights": 1 / relation_counts}
        if "logits" in examples:
            prior = self.rarities.log1p().expand_as(examples["logits"])
            examples["targets"] = _centred(true_bias(examples["logits"], prior, labels, self.recipe.margin))
        return examples

    def adapt(self, examples: Batch) -> None:
        self.mean_image_weight.copy_(examples["image_weights"].mean())
        if "geometry" in examples:
            spread, mean = torch.std_mean(examples["geometry"], dim=0, correction=0)
            if "logits" not in examples and self.header.task == "sgdet":
                # Counts of annotated boxes say nothing about counts of detections, so they are not read.
                spread[-CROWD_COLUMNS:] = torch.inf
            self.geometry_moments.copy_(torch.stack([mean, spread.clamp(min=0.05)]))
        if "features" in examples:
            spread, mean = torch.std_mean(examples["features"].float(), dim=0, correction=0)
            # Half-way to whitening: weak directions are heard, but not as loudly as strong ones.
            scale = (spread.clamp(min=0.01 * spread.mean()) * spread.mean()).sqrt().clamp(min=1e-12)
            self.feature_moments.copy_(torch.stack([mean, scale]))

    def batch_indices(
        self, examples: Batch, image_sizes: Array, share: float, rng: np.random.Generator
    ) -> Iterable[Array]:
        rows, size = len(examples["labels"]), self.recipe.batch_size(int(self.counts.sum()))
        return np.resize(rng.permutation(rows), (max(1, rows // size), size))

    def losses(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        outputs, log_weights = self.ensembles(*self._standardised(batch))
        log_probabilities = (outputs + self.log_frequencies).log_softmax(dim=3)
        # Each member answers for itself, and without the model's logits: those are too good on training rows.
        labels = batch["labels"].expand(*log_probabilities.shape[:3])
        errors = -log_probabilities.gather(3, labels[..., None]).squeeze(3)
        poisson_errors = log_weights.exp() - log_weights * batch["image_weights"] / self.mean_image_weight
        loss = self.recipe.alpha * (errors + _IMAGE_LOSS_WEIGHT * poisson_errors).mean()
        if "logits" not in batch:  # No correction set, and so no critic.
            return loss.new_empty(0), loss.new_empty(0), loss
        halfway = (log_probabilities.mean(dim=(0, 1)) - batch["logits"]) / 2
        return _centred(halfway + self.rarities.log1p()), batch["targets"], loss

    def make_optimizer(self, rate: float) -> torch.optim.Optimizer:
        # A longer run forgets as much in each pass as the usual one.
        decay = self.recipe.weight_decay * min(1, USUAL_ITERATIONS / self.recipe.iterations)
        return torch.optim.AdamW(self.parameters(), rate, weight_decay=decay, fused=True)

    def fit_stacking_weights(self, held_out: Batch) -> None:
        """By weighted likelihood, which is steady on a small split where a search on A@K is not."""
        sources, class_weights = self._sources(held_out)[0], 1 + self.rarities
        start = held_out["logits"] + class_weights.log()
        weights = torch.zeros_like(self.stacking_weights, requires_grad=True)
        solver = torch.optim.LBFGS([weights], max_iter=50, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            solver.zero_grad()
            stacked = start + torch.tensordot(weights, sources, 1)
            value = functional.cross_entropy(stacked, held_out["labels"], class_weights)
            value = value + _STACKING_PRIOR_ROWS / len(start) * weights.square().sum()
            value.backward()
            return value.detach()

        solver.step(loss)
        self.stacking_weights.copy_(weights.detach())

    def _fit_without_val(self, train: Split) -> None:
        """Held-out annotations have no logits to stack on, so only the image weights can be used."""
        train_gan(self, train)
        self.uses_image_weights.fill_(self.recipe.image_weights)
        self.remarks.append(
            "It had no validation split, so nothing was stacked, tuned or checked: it is `reweight` with "
            "the image weights that it learned from the training annotations. Import a val split for more."
        )

    def _undo_harm(self, val: Split) -> None:
        """A model that was debiased in training may be better left alone than reweighted."""
        trained, *starts = val.evaluate([self, Reweight(self.header, self.counts), Uncorrected()])
        start = max(starts, key=lambda scores: scores.headline)
        gain = paired_difference([trained], [start])
        change = "moved {} by {:+.2f} ({:+.2f} to {:+.2f})".format(trained.family.headline_name, *gain)
        verdict = " from"
        # A loss within one standard error, a quarter of the interval, shows nothing.
        if gain.value < -(gain.high - gain.low) / 4:
            self.stacking_weights.zero_()
            self.uses_image_weights.zero_()
            self.strength = float(start is starts[0])
            verdict = ". That is harm, so it was put back to"
        self.remarks.append(
            f"On validation, training {change}{verdict} its starting point, `{start.method}`."
        )

    def _standardised(self, inputs: Batch) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The labels, geometry and features that the ensembles read."""
        geometry, features = (
            (inputs[name].float() - moments[0]) / moments[1] if name in inputs else None
            for name, moments in (("geometry", self.geometry_moments), ("features", self.feature_moments))
        )
        return inputs.get("classes"), geometry, features

    def _sources(self, inputs: Batch) -> tuple[Tensor, Tensor]:
        """(sources, rows, columns) in the order of `stacking_weights`, and (rows,) image weights, about 1.

        An ensemble's log-probabilities are not normalised, since a softmax follows.
        """
        (outputs, log_weights), logits = self.ensembles(*self._standardised(inputs)), inputs["logits"]
        ensembles = outputs.mean(dim=1) + self.log_frequencies
        sources = torch.stack([logits, self.log_frequencies.expand_as(logits), *ensembles])
        return sources, log_weights.mean(dim=(0, 1)).exp()


def _centred(biases: Tensor) -> Tensor:
    """A constant added to a whole row changes no probability, so the critic is not shown it."""
    return biases - biases.mean(dim=1, keepdim=True)
