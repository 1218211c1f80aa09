"""What a generator does to the best predicates of the annotated pairs, on val and on test.

python -m benchmarks.changes CACHE

It takes the cache's first generator. The strength is chosen on val, as `sbg predict` chooses it.
"""

import click
import numpy as np
import torch

from sbg import Cache
from sbg.corrections import Split
from sbg.corrections.changes import best_for_reading, count_changes
from sbg.corrections.splits import foreground_rows
from sbg.pairs import Pairs
from sbg.train_bgan import load_generators


@torch.no_grad()
def changed_columns(generator, split):
    """Return (2, changes) the predicate before and after each change of an annotated pair."""
    columns = []
    for part in split.parts():
        rows = torch.from_numpy(np.unique(foreground_rows(part)[0])).to(split.device)
        pairs = Pairs.from_part(part, split.header, split.device).select(rows)
        uncorrected = pairs.probabilities.cpu().numpy()
        after = generator.graph_rules.refined(uncorrected, generator.score(pairs).cpu().numpy())
        columns.append(np.stack([uncorrected.argmax(axis=1), after]))
    columns = np.concatenate(columns, axis=1)
    return columns[:, columns[0] != columns[1]]


@click.command(help=__doc__)
@click.argument("location")
def main(location):
    cache = Cache(location)
    generator = load_generators(cache)[0]
    features = frozenset(generator.feature_arrays)
    val, test = (Split(name, cache.header, cache, features=features) for name in ("val", "test"))
    chosen = best_for_reading(count_changes(generator, val, generator.graph_rules))
    print(f"{generator.method}, seed {generator.seed}. On val {chosen or 'no strength is chosen'}. On test:")
    for each in count_changes(generator, test, generator.graph_rules):
        print(f"  {each}")
    if chosen:
        before, after = changed_columns(generator.with_strength(chosen.strength), test)
        counts, names = generator.counts.cpu().numpy(), np.array(cache.header.predicates[1:])
        is_rarer = (counts[after] < counts[before]) & (names[after] != "near")
        print(
            f'At the chosen strength, {is_rarer.sum()} of {len(after)} go to a rarer one that is not "near".'
        )


if __name__ == "__main__":
    main()
