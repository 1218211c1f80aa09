"""Recipe `balanced`, our default: Algorithm 1 with a generator that aims at the best A@K.

Read this file from top to bottom beside docs/concepts/method.md. Its symbols have these names here:

    p   logits             (rows, P)  the frozen model's probabilities of the P predicates, as logs
    π   log_frequencies    (P,)       each predicate's share of the training relations, as logs
    π'  rarities           (P,)       the same share on val, estimated as a power of π; stored as 1 / (P · π')
    q   ensembles                     small networks that predict the predicate without seeing p
    u   image_weights      (rows,)    what a hit in the pair's image adds to R; its mean on val is 1
    t   stacking_weights   (sources,) how much p, π and each q count in the corrected probabilities
    λ   strength                      the weight of mR beside R

A@K is the mean of R and mR. So the best ranking is by a triplet's probability times what a hit adds to both:

    probability = softmax((1 + t₀) · log p + t₁ · log π + t₂ · log q_layout + t₃ · log q_feature)
    score       = probability · (u + λ / (P · π'))

With t = 0, u = 1 and π' = π this is the baseline `reweight`, where training starts. A hit is an annotated
relation that is recalled. Each of the `rows` is one pair.
"""

from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sbg.core.errors import NO_LOGITS, CannotFitError
from sbg.corrections.baselines import Reweight, Uncorrected, balancing_weights
from sbg.corrections.names import DEFAULT_GENERATOR
from sbg.corrections.splits import Split
from sbg.metrics.intervals import paired_difference
from sbg.pairs import Pairs
from sbg.train_bgan.ablations import new_bgan
from sbg.train_bgan.batches import TrainingPools, read_pool, shuffled_rows
from sbg.train_bgan.bgan import Batch, Bgan, Prediction, true_bias
from sbg.train_bgan.ensembles import Ensembles
from sbg.train_bgan.generator import Generator
from sbg.train_bgan.geometry import CROWD_COLUMNS, GEOMETRY_WIDTH, pair_geometry
from sbg.train_bgan.recipes import USUAL_ITERATIONS, BalancedRecipe
from sbg.train_bgan.training import run_iterations

_EMBEDDED_CLASSES = 1024
# Where a model has ruled a predicate out, its exact log-probability says nothing more.
_LOWEST_LOG_PROBABILITY = -30.0
_IMAGE_LOSS_WEIGHT = 0.2
_STACKING_PRIOR_ROWS = 5.0
# Before val is seen, the exponent of π is expected to be 1, with this standard deviation.
_EXPONENT_SPREAD = 0.15
_VALIDATION_BYTES = 128 << 20
_NO_VAL = "The generator had no validation split"


class BalancedGenerator(Generator):
    """The generator of recipe `balanced`, which scores a pair by the formula at the top of this module.

    Attributes:
        rarities: (P,) 1 / (P · π'), which is what a hit on each predicate adds to mR.
        class_rows: (C + 1,) each class's row of the label embeddings. Rare classes share row 0.
        image_weight_scale: The factor that gives the predicted u a mean of 1 on val.
        uses_image_weights: 1 if the predicted u is used, and 0 if all images have the same weight.
    """

    method = DEFAULT_GENERATOR
    recipe: BalancedRecipe = BalancedRecipe()
    class_rows: Tensor
    log_frequencies: Tensor
    rarities: Tensor
    image_weight_scale: Tensor

    # The score.

    def correct(self, prediction: Batch) -> Tensor:
        """Return the score, which is the probability times u + λ / (P · π')."""
        return prediction["probabilities"] * (prediction["image_weights"] + self.strength * self.rarities)

    def predict(self, inputs: Batch) -> Batch:
        """Return the stacked probabilities and the image weights u."""
        sources, image_weights = self._sources(inputs)
        stacked = (inputs["logits"] + torch.tensordot(self.stacking_weights, sources, 1)).softmax(dim=1)
        return {"probabilities": stacked, "image_weights": image_weights[:, None] ** self.uses_image_weights}

    def _sources(self, inputs: Batch) -> tuple[Tensor, Tensor]:
        """Return the (sources, rows, P) log p, log π and each log q, in the order of t, and the (rows,) u.

        A q is the geometric mean of an ensemble's networks. It is not normalised, since a softmax follows.
        """
        (outputs, log_weights), logits = self.ensembles(*self._standardised(inputs)), inputs["logits"]
        ensembles = outputs.mean(dim=1) + self.log_frequencies
        sources = torch.stack([logits, self.log_frequencies.expand_as(logits), *ensembles])
        return sources, log_weights.mean(dim=(0, 1)).exp() * self.image_weight_scale

    # The fit, in four steps.

    def fit(self, train: Split, val: Split | None) -> None:
        train, val = self._prepare(train, val)
        coverage = val and val.coverage  # This refuses an unfinished split before the long work.
        self._train_networks(train)
        if val is None:
            self.uses_image_weights.fill_(self.recipe.image_weights)
            return
        held_out = read_pool(self, val, val.parts(), self.encode, _VALIDATION_BYTES)
        if held_out is None:
            self.remarks.append(
                "No pair of the validation images has an annotated predicate, "
                "so sbg could not measure whether training helped. "
                "The generator therefore gives the same scores as the baseline `reweight`."
            )
            return
        if self.recipe.calibrate:
            self._calibrate(val, held_out.examples)
        self.fit_stacking_weights(held_out.examples)
        self.uses_image_weights.fill_(self.recipe.image_weights and coverage != "annotated")
        # An SGDet split of sampled pairs has no metric, so only the stacking weights guard against harm.
        if self.header.task != "sgdet" or coverage in ("all", "best"):
            self._fall_back_if_worse(val)

    def _train_networks(self, train: Split) -> None:
        """Step 1: train the ensembles by Algorithm 1, on the foreground pairs of `train`."""
        pools = TrainingPools(self, train, self.encode)
        self.measure_inputs(pools.pool.examples)
        size = self.recipe.batch_size(int(self.counts.sum()))
        run_iterations(self, self.start_bgan, pools.batches(partial(shuffled_rows, size=size)))

    def start_bgan(self) -> Bgan:
        """Set up Algorithm 1 with the paper's critic, this recipe's forward pass, and AdamW for G."""
        # A longer run gets a lower weight decay, so that the decay in each pass stays that of the usual run.
        decay = self.recipe.weight_decay * min(1, USUAL_ITERATIONS / self.recipe.iterations)
        optimizer = torch.optim.AdamW(
            self.parameters(), self.recipe.generator_rate, weight_decay=decay, fused=True
        )
        return new_bgan(self._forward_pass, optimizer, len(self.columns), self.recipe)

    def _forward_pass(self, batch: Batch) -> Prediction:
        """Return b_pre, b_tru and the supervised loss, which replaces the cross-entropy in Equation 5."""
        outputs, log_weights = self.ensembles(*self._standardised(batch))
        log_q = (outputs + self.log_frequencies).log_softmax(dim=3)
        # Each network has its own cross-entropy. The loss leaves out p, because the model is more often right
        # on its training images than on new images.
        labels = batch["labels"].expand(*log_q.shape[:3])
        cross_entropies = -log_q.gather(3, labels[..., None]).squeeze(3)
        # The networks learn u by a Poisson loss. u is proportional to 1 / (the image's number of relations).
        image_weights = 1 / batch["relation_counts"]
        poisson_losses = log_weights.exp() - log_weights * image_weights / self.mean_image_weight
        loss = (cross_entropies + _IMAGE_LOSS_WEIGHT * poisson_losses).mean()
        if "logits" not in batch:  # Annotations alone give no correction set, and so there is no critic.
            return Prediction(loss.new_empty(0), loss.new_empty(0), loss)
        # The log of the weights of `reweight` takes the place of φ(f_uni) + b_glo.
        # b_pre adds to this prior a bias that moves log p half-way to log q.
        log_p = batch["logits"]
        prior = self.rarities.log1p().expand_as(log_p)
        predicted_bias = (log_q.mean(dim=(0, 1)) - log_p) / 2 + prior
        constructed_bias = true_bias(log_p, prior, batch["labels"], self.recipe.margin)
        return Prediction(_centred(predicted_bias), _centred(constructed_bias), loss)

    def _calibrate(self, val: Split, held_out: Batch) -> None:
        """Step 2: measure on `val` what a hit adds to R and to mR, since new images differ from train.

        If rare predicates are more common in val than in train, a hit on a rare predicate adds less to mR.
        Val has too few relations to count each predicate, so one exponent is fitted: π' ∝ π ** exponent.
        """
        self.image_weight_scale.div_(self._sources(held_out)[1].mean())
        annotated = np.concatenate(
            [part.gt_relations[:, 2] for part in replace(val, features=frozenset()).parts()]
        )
        counts = torch.from_numpy(np.bincount(annotated - 1, minlength=len(self.counts))).to(
            self.counts.device
        )
        exponents = torch.linspace(0, 2, 201, device=counts.device)
        log_frequencies = (exponents[:, None] * self.log_frequencies).log_softmax(dim=1)
        log_likelihoods = (log_frequencies * counts[self.counts > 0]).sum(dim=1)
        best = (log_likelihoods - ((exponents - 1) / _EXPONENT_SPREAD).square() / 2).argmax()
        self.rarities.copy_(1 / (len(self.counts) * log_frequencies[best].exp()))

    def fit_stacking_weights(self, held_out: Batch) -> None:
        """Step 3: fit t on held-out pairs, by the cross-entropy with the class weights 1 + 1 / (P · π').

        A fit by likelihood is stable on a small split, whereas a search for the best A@K is not.
        """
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

    def _fall_back_if_worse(self, val: Split) -> None:
        """Step 4: fall back to the better of `reweight` and `none` if training lowered A on `val`.

        A model that was debiased in training may score better without any correction than with `reweight`.
        """
        trained, *starts = val.evaluate([self, Reweight(self.header, self.counts), Uncorrected()])
        start = max(starts, key=lambda scores: scores.headline)
        gain = paired_difference([trained], [start])
        change = "changed {} by {:+.2f} (95% interval: {:+.2f} to {:+.2f})".format(
            trained.family.headline_name, *gain
        )
        verdict = ""
        # A loss of less than one standard error, which is a quarter of the interval, may be due to chance.
        if gain.value < -(gain.high - gain.low) / 4:
            self.stacking_weights.zero_()
            self.uses_image_weights.zero_()
            self.rarities.copy_(self._training_rarities())
            self.strength = float(start is starts[0])
            verdict = (
                " The generator is worse by more than one standard error, "
                f"so `{start.method}` is used instead."
            )
        self.remarks.append(
            f"On the validation images, the trained generator {change}, "
            f"compared with the baseline `{start.method}`.{verdict}"
        )

    @property
    def upper_bounds(self) -> Tensor | None:  # type: ignore[override]
        """The bounds of `reweight` while the generator is at its starting point, and otherwise None."""
        is_calibrated = not torch.equal(self.rarities, self._training_rarities())
        is_trained = self.stacking_weights.any() or self.uses_image_weights or is_calibrated
        return None if is_trained else balancing_weights(self.counts, self.strength)

    def caveats(self) -> list[str]:
        if self.upper_bounds is None:
            return [remark for remark in self.remarks if remark.startswith(_NO_VAL)]
        start = Reweight.method if self.strength else Uncorrected.method
        return [f"this generator is the same as {start}, because val did not show that training helps."]

    # The networks and their inputs.

    def _prepare(self, train: Split, val: Split | None) -> tuple[Split, Split | None]:
        """Make the untrained networks that the cache allows, and return the splits to fit them on."""
        tables = self.read_tables(train)
        if not train.has_logits:
            self.recipe = self.recipe.model_copy(update={"critic": False, "region": "none"})
            train, val = replace(train, features=frozenset()), val and replace(val, features=frozenset())
        self.initialise(train.header, tables).to(train.device)
        if not train.has_logits:
            self.remarks[:] = [
                "The generator was trained only on the annotated labels and boxes. "
                "It was trained without a critic (the second network of adversarial training), "
                "because a critic needs the model's logits on the train split."
            ]
        if val is None and train.has_logits:
            train, val = train.hold_out()
            self.remarks.append(
                f"{_NO_VAL}, so it was tuned on a tenth of the training images. "
                "A relation model is more accurate on its training images than on new images, "
                "so the correction may be weaker than it could be. "
                "To avoid this, add a val split and run `sbg train-bgan` again."
            )
        elif val is None:  # Held-out annotations would have no logits on which to fit the stacking weights.
            self.remarks.append(
                f"{_NO_VAL}, so sbg could not learn how to combine the generator's predictions "
                "with the model's, and could not measure the result. "
                "The generator only raises the scores of rare predicates, as the baseline `reweight` does, "
                "and gives more weight to images that seem to have few relations. "
                "To fit the whole generator, run `sbg import FILE --split val` and train it again."
            )
        return train, val

    def read_tables(self, train: Split) -> dict[str, Tensor]:
        tables, recipe = super().read_tables(train), self.recipe
        # Without logits, `_prepare` turns these settings off. If the user chose one, it is refused instead.
        needs = {
            "critic": recipe.critic,
            "conditional_critic": recipe.conditional_critic,
            "region": recipe.region != "none" and train.header.feature_width,
        }
        for name in sorted(recipe.model_fields_set):
            if needs.get(name) and not train.has_logits:
                raise CannotFitError(
                    f"the setting {name}={getattr(recipe, name)} needs the model's outputs, but {NO_LOGITS}; "
                    "train without that setting, or import the model's outputs on train"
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
            raise CannotFitError(
                "the generator would have no input, as it reads neither union features nor labels and boxes; "
                "give `--set layout=true`, which lets the generator read labels and boxes, "
                "or use a cache that has union features"
            )
        names = list(compress(self.header.predicates[1:], is_known))
        self.ensembles = Ensembles(recipe, classes, feature_width, names)
        frequencies = self.counts[is_known] / self.counts.sum()
        self.register_buffer("log_frequencies", frequencies.log())
        self.rarities = nn.Buffer(self._training_rarities())
        self.image_weight_scale = nn.Buffer(torch.ones(()))
        self.geometry_moments = nn.Buffer(torch.ones(2, GEOMETRY_WIDTH))
        self.feature_moments = nn.Buffer(torch.ones(2, feature_width))
        self.mean_image_weight = nn.Buffer(torch.ones(()))
        self.stacking_weights = nn.Buffer(torch.zeros(2 + self.ensembles.count))
        self.uses_image_weights = nn.Buffer(torch.zeros(()))

    def _derived_state(self) -> set[str]:
        uncalibrated = set() if self.recipe.calibrate else {"rarities", "image_weight_scale"}
        return super()._derived_state() | {"log_frequencies"} | uncalibrated

    def _training_rarities(self) -> Tensor:
        """Return 1 / (P · π) for the predicates that have training relations."""
        return balancing_weights(self.counts)[self.counts > 0] - 1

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

    def measure_inputs(self, examples: Batch) -> None:
        """Estimate the means and scales of the inputs from some training `examples`."""
        self.mean_image_weight.copy_((1 / examples["relation_counts"]).mean())
        if "geometry" in examples:
            spread, mean = torch.std_mean(examples["geometry"], dim=0, correction=0)
            if "logits" not in examples and self.header.task == "sgdet":
                # Counts of annotated boxes say nothing about counts of detections, so they are not read.
                spread[-CROWD_COLUMNS:] = torch.inf
            self.geometry_moments.copy_(torch.stack([mean, spread.clamp(min=0.05)]))
        if "features" in examples:
            spread, mean = torch.std_mean(examples["features"].float(), dim=0, correction=0)
            # Divide by the square root of the standard deviation: partial whitening.
            scale = (spread.clamp(min=0.01 * spread.mean()) * spread.mean()).sqrt().clamp(min=1e-12)
            self.feature_moments.copy_(torch.stack([mean, scale]))

    def _standardised(self, inputs: Batch) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Return the labels, and the standardised geometry and features, that the ensembles read."""
        geometry, features = (
            (inputs[name].float() - moments[0]) / moments[1] if name in inputs else None
            for name, moments in (("geometry", self.geometry_moments), ("features", self.feature_moments))
        )
        return inputs.get("classes"), geometry, features


def _centred(biases: Tensor) -> Tensor:
    """Subtract each row's mean. A constant added to a row changes no probability, so D must not see it."""
    return biases - biases.mean(dim=1, keepdim=True)
