"""Corrections: the base class, the splits that a correction is fitted on, and the baselines."""

from sbg.core.errors import CannotFitError
from sbg.corrections.base import Correction
from sbg.corrections.baselines import Dlfe, LogitAdjust, Reweight, Uncorrected
from sbg.corrections.inf import Inf
from sbg.corrections.splits import Split, fitting_splits
from sbg.corrections.tuning import tuned_on_val

__all__ = [
    "CannotFitError",
    "Correction",
    "Dlfe",
    "Inf",
    "LogitAdjust",
    "Reweight",
    "Split",
    "Uncorrected",
    "fitting_splits",
    "tuned_on_val",
]
