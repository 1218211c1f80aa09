"""A fixed list of zero-shot triplets, such as the one that Scene-Graph-Benchmark has for VG150."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from sbg.core.errors import UserError
from sbg.core.weight_files import load_without_code
from sbg.evaluate.results import Results


def with_zero_shot_list(results: Results, triplets: np.ndarray, path: Path) -> Results:
    """Return `results` in which zR, ng-zR and zmR count the `triplets` of the file `path`."""
    truth = results.ground_truth
    if truth.labels is None:
        raise UserError(
            f"an older sbg scored {results.model} without the classes of each relation, so {path} "
            "cannot be applied; run `sbg eval` again"
        )
    listed = set(map(tuple, triplets.tolist()))
    relations = np.column_stack([truth.labels, truth.predicates]).tolist()
    is_listed = np.array([tuple(relation) in listed for relation in relations])
    highest = [len(results.classes), len(results.classes), len(results.predicates)]
    if (triplets < 1).any() or (triplets > highest).any() or not is_listed.any():
        raise UserError(
            f"the triplets of {path} do not fit the classes, predicates and relations of {results.model}; "
            "give a list that was made for this data set"
        )
    caveat = f"The zero-shot metrics count the {len(listed):,} triplets of {path.name}."
    truth = replace(truth, is_unseen=is_listed)
    return replace(results, ground_truth=truth, caveats=[*results.caveats, caveat])


def read_triplets(path: Path) -> np.ndarray:
    """Read an (n, 3) tensor of subject class, object class and predicate, each counted from 1."""
    try:
        triplets = torch.as_tensor(load_without_code(path))
    except OSError:
        raise
    except Exception:  # A damaged pickle can raise nearly anything.
        triplets = None
    if triplets is None or triplets.shape[1:] != (3,):
        raise UserError(
            f"{path} does not hold one tensor of shape (n, 3); give Scene-Graph-Benchmark's "
            "zeroshot_triplet.pytorch, or save rows of subject class, object class and predicate "
            "with `torch.save`"
        )
    return triplets.long().numpy()
