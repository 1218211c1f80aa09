"""The part of a correction that the metrics use. `sbg.Correction` adds fitting and saving to it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sbg.cache_schema import Lineage
from sbg.errors import UserError
from sbg.pairs import Pairs
from sbg.user_code import UserCode


class Scorer:
    """Gives each pair a score for each predicate.

    Attributes:
        method: its name in tables. Default: the class's.
        seed: what torch, numpy and `random` are seeded with during `fit`; None stands for 0.
        feature_arrays: which of `union_features`, `object_features` and `image_features` it reads.
        upper_bounds: (P,) factors such that no score of a pair is above the largest of its probabilities
            times these. With them, a result can be proven exact on a split that dropped pairs.
        lineage: the splits and images that it was fitted on.
    """

    method: str
    seed: int | None = None
    feature_arrays: frozenset[str] = frozenset()
    upper_bounds: Tensor | None = None
    lineage: Lineage | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Bounds hold only for the `score` that they were written with.
        bounded = next(base for base in cls.__mro__ if "upper_bounds" in vars(base))
        if cls.score is not getattr(bounded, "score", None):
            cls.upper_bounds = None

    def score(self, pairs: Pairs) -> Tensor:
        """(pairs, P) non-negative scores, column 0 for predicate 1. They need not sum to one."""
        raise UserError(f"{self.method} has no `score`; write one that returns (pairs, P) scores")


def score_pairs(
    scorer: Scorer, pairs: Pairs, shape: tuple[int, int], device: torch.device, image_of: Callable[[int], str]
) -> tuple[Tensor, Tensor]:
    """Score at least one pair, and refuse scores that cannot be ranked.

    Args:
        shape: the number of pairs, and P.
        image_of: names the image of a pair, for a message.

    Returns:
        The (pairs, P) float32 scores, and each pair's highest.
    """
    with UserCode.of(type(scorer)).running():
        scores = scorer.score(pairs)
    if not isinstance(scores, Tensor | np.ndarray):
        raise UserError(f"{scorer.method} gave {type(scores).__name__} for scores; return a {shape} tensor")
    if scores.shape != shape:
        raise UserError(f"{scorer.method} gave scores of shape {tuple(scores.shape)}; return {shape}")
    scores = torch.as_tensor(scores).to(device, torch.float32).contiguous()
    highest = scores.amax(dim=1)
    if not (highest.isfinite().all() and scores.amin() >= 0):
        pair = int((~(scores.isfinite() & (scores >= 0))).any(dim=1).nonzero()[0])
        raise UserError(
            f"{scorer.method}, {image_of(pair)}: a score is negative or not finite; a correction must return "
            "probabilities, not logits"
        )
    return scores, highest
