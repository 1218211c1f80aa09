"""Corrections: what one is, the data that it is fitted on, the baselines, and the two recipes of BGAN."""

from sbg.corrections.balanced import BalancedGenerator, BalancedRecipe
from sbg.corrections.base import Correction
from sbg.corrections.baselines import Dlfe, LogitAdjust, Reweight, Uncorrected
from sbg.corrections.generator import Generator, Recipe
from sbg.corrections.inf import Inf
from sbg.corrections.paper import PaperGenerator, PaperRecipe
from sbg.corrections.splits import Split, fitting_splits
from sbg.errors import CannotFitError
