"""Stage 2: a cache in, a generator of per-pair biases out. docs/method.md describes both recipes."""

from sbg.train_bgan.classifier import train_classifier_correction
from sbg.train_bgan.generator import Generator
from sbg.train_bgan.recipe import BalancedRecipe, PaperRecipe, Recipe
from sbg.train_bgan.saving import load_generator, load_generators
from sbg.train_bgan.stage import train_bgan, train_generator

__all__ = [
    "BalancedRecipe",
    "Generator",
    "PaperRecipe",
    "Recipe",
    "load_generator",
    "load_generators",
    "train_bgan",
    "train_classifier_correction",
    "train_generator",
]
