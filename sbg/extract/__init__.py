"""Stage 1: a frozen detector and relation model in, a cache out."""

from sbg.extract.stage import extract

__all__ = ["extract"]
