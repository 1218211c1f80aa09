"""The dataset-level corrections, which treat all pairs alike.

In this module, `counts` holds the (P,) number of training relations of each predicate. A predicate without
training relations is left unadjusted. A baseline needs no `fit` if its statistics are passed to `__init__`.
"""

import json
from pathlib import Path
from typing import Any, Literal, Self, cast, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sbg.cache_schema import Header
from sbg.core.errors import NO_LOGITS, CannotFitError, UserError
from sbg.corrections.base import Correction
from sbg.corrections.splits import Split
from sbg.corrections.tuning import best_on_val
from sbg.pairs import Pairs

Background = Literal["uniform", "zero"]

# A negative τ weakens a model that has been corrected too much. The A of such a model can be flat around 0,
# so the search starts far out on that side.
_TAUS = (-2.0, -1.5, -1.25, *(tenths / 10 for tenths in range(-10, 11)), 1.25, 1.5)
_DLFE_EPSILON = 1e-5
# A search on val may try a strength whose weights would overflow float32.
_LARGEST_WEIGHT = 1e30


def balancing_weights(counts: Tensor, strength: float = 1.0) -> Tensor:
    """Return the (P,) weights `1 + strength / (P · frequency)`.

    With calibrated probabilities, ranking by probability times weight maximises R + strength · mR.
    """
    frequencies = counts.double() / counts.sum()
    return torch.where(counts > 0, 1 + strength / (len(counts) * frequencies), 1).float()


class Uncorrected(Correction):
    """The model's probabilities, unchanged."""

    method = "none"
    upper_bounds = torch.ones(())

    def score(self, pairs: Pairs) -> Tensor:
        return pairs.probabilities


class Reweight(Correction):
    """The model's probabilities times `balancing_weights`."""

    method = "reweight"
    strength: float
    curve_strengths = (0, 0.25, 0.5, 1, 2, 4, 8)
    tuning_strengths = (0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 1, 1.4, 2, 3)

    def __init__(self, header: Any = None, counts: ArrayLike | None = None, strength: float = 1.0) -> None:
        self.header, self.strength = header, strength
        if counts is not None:
            self.counts, self.is_fitted = torch.as_tensor(counts), True

    def fit(self, train: Split, val: Split | None) -> None:
        self.counts = train.counts

    @property
    def upper_bounds(self) -> Tensor:  # type: ignore[override]
        return balancing_weights(self.counts, self.strength)

    def score(self, pairs: Pairs) -> Tensor:
        probabilities = pairs.probabilities
        return probabilities * balancing_weights(self.counts, self.strength).to(probabilities.device)


class Dlfe(Correction):
    """The model's probabilities divided by `c ** strength`, where `c` holds the (P,) label frequencies.

    DLFE as published has a strength of 1.
    """

    method = "dlfe"
    strength: float
    curve_strengths = (0, 0.25, 0.5, 0.75, 1)
    tuning_strengths = (*(tenths / 10 for tenths in range(-2, 11)), 1.25)
    allows_negative_strength = True
    _is_static = False

    def __init__(
        self, header: Any = None, frequencies: ArrayLike | None = None, strength: float = 1.0
    ) -> None:
        self.header, self.strength = header, strength
        if frequencies is not None:
            self.frequencies, self.is_fitted = torch.as_tensor(frequencies, dtype=torch.float64), True

    @classmethod
    def from_json(cls, header: Header, path: Path | str) -> Self:
        """Create the correction with `c` from a JSON file.

        The file holds an object whose keys are the predicate names, or a list with or without the background.
        """
        names = header.predicates[1:]
        try:
            given = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise UserError(
                f"{path}: the file is not JSON ({error}); "
                "save DLFE's c as a JSON list, or as a JSON object whose keys are the predicate names"
            ) from None
        if isinstance(given, dict):
            given = [given.get(name) for name in names]
        if not isinstance(given, list) or len(given) - len(names) not in (0, 1):
            raise UserError(
                f"{path}: the file does not hold one label frequency c for each predicate; "
                f"give a list of {len(names)} numbers, or an object whose keys are the predicate names"
            )
        for name, value in zip(names, values := given[-len(names) :], strict=True):
            if type(value) not in (int, float) or not 0 < value <= 1:
                raise UserError(
                    f"{path}: {name!r} has c = {value!r}, which is not a valid label frequency; "
                    "give a number above 0 and at most 1"
                )
        # The values are not passed to `__init__`, because they are an input of the row and not a setting.
        dlfe = cls(header)
        dlfe.frequencies, dlfe.is_fitted = torch.tensor(values, dtype=torch.float64), True
        dlfe.depends_on = [str(Path(path).resolve())]
        dlfe.remarks.append(f"the label frequencies c are those of {Path(path).name}.")
        return dlfe

    def fit(self, train: Split, val: Split | None) -> None:
        """Use the running estimate of `c` if the cache has it, or else compute the static estimate on train.

        An estimate from val would not be DLFE: on unseen pairs, the `c` of a rare predicate collapses.
        """
        if (running := train.label_frequencies) is not None:
            self.frequencies = torch.where(train.counts > 0, running.double(), 1)
            self.remarks.append("the label frequencies c were estimated during the model's training.")
        elif train.has_logits:
            self.frequencies, self._is_static = self._static_frequencies(train), True
            self.remarks.append(
                "the label frequencies c were estimated from the trained model's outputs on the train split. "
                "DLFE normally estimates c during the model's training, but the cache has no such estimate."
            )
        else:
            raise CannotFitError(
                "DLFE estimates its label frequencies c from the model's outputs on train, "
                f"but {NO_LOGITS}; import those outputs, or give c with --dlfe-c"
            )

    def caveats(self) -> list[str]:
        return list(self.remarks) if self._is_static else []

    @staticmethod
    def _static_frequencies(split: Split) -> Tensor:
        """Return the (P,) mean probability of each predicate on the pairs that are labelled with it.

        A predicate that has training relations but labels no pair of `split` gets the median of the other
        predicates.
        """
        counts = split.counts.numpy()
        sums, totals = np.zeros((2, len(counts)))
        for pairs, labels in split:
            columns = labels[labels > 0] - 1
            true_probabilities = pairs.activate(pairs.logits[labels > 0]).gather(1, columns[:, None])[:, 0]
            sums += np.bincount(columns.cpu(), true_probabilities.cpu(), len(counts))
            totals += np.bincount(columns.cpu(), minlength=len(counts))
        if not totals.any():
            raise CannotFitError(
                "DLFE cannot estimate its label frequencies c, "
                f"because no pair of the {split.name} split has an annotated predicate; give c with --dlfe-c"
            )
        means = sums / np.maximum(totals, 1)
        filled = np.select([totals > 0, counts > 0], [means, np.median(means[totals > 0])], 1.0)
        return torch.from_numpy(filled)

    @property
    def upper_bounds(self) -> Tensor:  # type: ignore[override]
        return self._weights()

    def score(self, pairs: Pairs) -> Tensor:
        probabilities = pairs.probabilities
        return probabilities * self._weights().to(probabilities.device)

    def _weights(self) -> Tensor:
        return (self.frequencies + _DLFE_EPSILON).pow(-self.strength).clamp(max=_LARGEST_WEIGHT).float()


class LogitAdjust(Correction):
    """The model's logits minus `τ · log frequency`. The strength is τ.

    With the `uniform` background, the background has a frequency of 1/P, so equal counts change nothing. With
    the `zero` background, the background's offset is 0, which raises every predicate relative to the
    background.
    """

    method = "logit-adjust"
    strength: float
    curve_strengths = (0, 0.2, 0.4, 0.6, 0.8, 1, 1.25)
    published_strength = 1.0
    allows_negative_strength = True

    def __init__(
        self,
        header: Any = None,
        counts: ArrayLike | None = None,
        tau: float = 1.0,
        background: Background = "uniform",
    ) -> None:
        self.header, self.strength, self.background = header, tau, background
        if counts is not None:
            self.counts, self.is_fitted = torch.as_tensor(counts), True

    @property
    def tau(self) -> float:
        return self.strength

    def fit(self, train: Split, val: Split | None) -> None:
        """Choose the τ and background with the best headline on `val`. In a tie, the τ nearest to 0 wins."""
        self.counts = train.counts

        def candidates(tau: float) -> list[Correction]:
            return [LogitAdjust(self.header, self.counts, tau, kind) for kind in get_args(Background)]

        best = cast(LogitAdjust, best_on_val(val, _TAUS, candidates, preferred=0))
        self.strength, self.background = best.strength, best.background
        offset = (
            "is adjusted like a predicate of average frequency"
            if self.background == "uniform"
            else "is not adjusted"
        )
        self.remarks.append(
            f"the strength τ = {self.strength:g} was chosen on val, "
            f"together with the variant `{self.background}`, in which the background's logit {offset}."
        )

    def caveats(self) -> list[str]:
        return []

    @property
    def upper_bounds(self) -> Tensor:  # type: ignore[override]
        # Renormalising divides by a weighted mean of exp(offsets), which is at least exp(lowest).
        # A sigmoid is a softmax over two outcomes, of which the negative outcome has an offset of 0.
        offsets = self._offsets()
        lowest = offsets.min() if self.header.score_kind == "softmax" else offsets.clamp(max=0)
        return (offsets - lowest).exp()[self.header.has_background :]

    def score(self, pairs: Pairs) -> Tensor:
        return pairs.activate(pairs.logits + self._offsets().to(pairs.logits.device))

    def _offsets(self) -> Tensor:
        counts = self.counts.double()
        frequencies = counts / counts.sum() * (len(counts) if self.background == "uniform" else 1)
        offsets = torch.where(counts > 0, -self.strength * frequencies.log(), 0).float()
        return torch.cat([offsets.new_zeros(int(self.header.has_background)), offsets])


def new_baselines(header: Header, dlfe_frequencies: Path | str | None = None) -> list[Correction]:
    """Return the baselines that every table has. `dlfe_frequencies` is a JSON file with DLFE's `c`."""
    dlfe = Dlfe.from_json(header, dlfe_frequencies) if dlfe_frequencies else Dlfe()
    return [Uncorrected(), LogitAdjust(), dlfe, Reweight()]
