"""The part of a correction that the metrics use. `sbg.Correction` adds fitting and saving to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from sbg.cache_schema import Lineage
from sbg.core.errors import UserError
from sbg.pairs import Pairs


class Scorer:
    """Anything that gives each pair a score for each predicate. `sbg.Correction` explains the attributes."""

    method: str
    seed: int | None = None
    feature_arrays: frozenset[str] = frozenset()
    upper_bounds: Tensor | None = None
    lineage: Lineage | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Upper bounds hold only for the `score` that they were written for, so an override drops them.
        bounded = next(base for base in cls.__mro__ if "upper_bounds" in vars(base))
        if cls.score is not getattr(bounded, "score", None):
            cls.upper_bounds = None

    def score(self, pairs: Pairs) -> Tensor:
        """Return (pairs, P) non-negative scores, with column 0 for predicate 1. They need not sum to one."""
        raise UserError(f"{self.method} has no `score` method; write one that returns (pairs, P) scores")

    @property
    def memo_owner(self) -> "Scorer":
        """The scorer whose `Pairs.memo` this one uses. Only its copies at other strengths share a memo."""
        return vars(self).get("_memo_owner", self)

    @contextmanager
    def scoring_context(self, first_image: str) -> Iterator[None]:
        """The context in which `score` is called on the batch that starts with `first_image`."""
        yield


def is_built_in(kind: type) -> bool:
    """Return whether sbg itself defines a class."""
    return kind.__module__.startswith("sbg.")


def score_pairs(
    scorer: Scorer, pairs: Pairs, shape: tuple[int, int], device: torch.device, image_of: Callable[[int], str]
) -> tuple[Tensor, Tensor]:
    """Call the scorer on at least one pair, and refuse scores that cannot be ranked.

    Args:
        shape: the expected shape of the scores, which is (pairs, P).
        image_of: a function that names the image of a pair, for an error message.

    Returns:
        The (pairs, P) float32 scores, and the (pairs,) highest score of each pair.
    """
    with scorer.scoring_context(image_of(0)):
        scores = scorer.score(pairs)
    if not isinstance(scores, Tensor | np.ndarray):
        raise UserError(
            f"{scorer.method}: `score` returned {type(scores).__name__}; return a tensor of shape {shape}"
        )
    if scores.shape != shape:
        raise UserError(
            f"{scorer.method}: `score` returned scores of shape {tuple(scores.shape)}; "
            f"return shape {shape}, with a row for each pair and no column for the background"
        )
    scores = torch.as_tensor(scores).to(device, torch.float32).contiguous()
    highest, pair = highest_scores(scores)
    if pair is not None:
        raise UserError(
            f"{scorer.method}, {image_of(pair)}: a score is negative or not finite; a correction must return "
            "probabilities, not logits"
        )
    return scores, highest


def highest_scores(scores: Tensor) -> tuple[Tensor, int | None]:
    """Return each pair's highest float32 score, and the first pair that cannot be ranked, if there is one."""
    # Non-negative floats sort as their bits do, and a CPU finds the largest integer four times as fast.
    highest = scores.view(torch.int32).amax(dim=1).view(torch.float32)
    if not len(scores) or (highest.isfinite().all() and scores.amin() >= 0):
        return highest, None
    return highest, int((~(scores.isfinite() & (scores >= 0))).any(dim=1).nonzero()[0])
