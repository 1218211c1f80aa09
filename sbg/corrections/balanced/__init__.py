"""Recipe `balanced`: a generator whose biases aim at the best A@K. docs/method.md gives the reasons.

The best ranking for A@K is by probability times what a hit adds to it. So the bias has two terms: one that
stacks the model's log-probabilities with the generator's own, and the log of that weight.
"""

from sbg.corrections.balanced.generator import BalancedGenerator
from sbg.corrections.balanced.recipe import BalancedRecipe

__all__ = ["BalancedGenerator", "BalancedRecipe"]
