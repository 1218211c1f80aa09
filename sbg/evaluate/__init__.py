"""Stage 3: scoring corrections on a cache, and making tables and figures.

docs/concepts/metrics.md defines the metrics.
"""

from sbg.evaluate.results import Results
from sbg.evaluate.stage import evaluate, score_parts
from sbg.evaluate.tables.join import join_results
from sbg.evaluate.tables.selection import Selection
from sbg.metrics.intervals import paired_difference
from sbg.metrics.scores import Scores

__all__ = ["Results", "Scores", "Selection", "evaluate", "join_results", "paired_difference", "score_parts"]
