"""Stage 2: training a generator of per-pair biases from a cache alone.

Start with `bgan.py`, which is section 3.2 of the paper. `balanced.py` is our default recipe.
"""

from sbg.train_bgan.balanced import BalancedGenerator
from sbg.train_bgan.generator import Generator
from sbg.train_bgan.paper import PaperGenerator
from sbg.train_bgan.recipes import BalancedRecipe, PaperRecipe, Recipe
from sbg.train_bgan.saved import load_generator, load_generators
from sbg.train_bgan.stage import train_bgan, train_generator

__all__ = [
    "BalancedGenerator",
    "BalancedRecipe",
    "Generator",
    "PaperGenerator",
    "PaperRecipe",
    "Recipe",
    "load_generator",
    "load_generators",
    "train_bgan",
    "train_generator",
]
