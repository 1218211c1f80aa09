"""Stage 3: a cache and corrections in, tables and figures out. docs/metrics.md defines the metrics."""

from sbg.evaluate.corrections import Dlfe, LogitAdjust, Reweight, Uncorrected
from sbg.evaluate.intervals import Interval, paired_difference
from sbg.evaluate.metrics import Scores
from sbg.evaluate.results import Results
from sbg.evaluate.scoring import score_parts
from sbg.evaluate.stage import evaluate

__all__ = [
    "Dlfe",
    "Interval",
    "LogitAdjust",
    "Results",
    "Reweight",
    "Scores",
    "Uncorrected",
    "evaluate",
    "paired_difference",
    "score_parts",
]
