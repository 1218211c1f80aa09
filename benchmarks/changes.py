"""What a generator does to the best predicates of the annotated pairs, on val and on test.

python -m benchmarks.changes CACHE

It takes the cache's first generator. The strength is chosen on val, as `sbg predict` chooses it.
"""

import click

from sbg import Cache
from sbg.corrections import Split
from sbg.corrections.changes import best_for_reading, count_changes
from sbg.train_bgan import load_generators


@click.command(help=__doc__)
@click.argument("location")
def main(location):
    cache = Cache(location)
    generator = load_generators(cache)[0]
    val, test = (count_changes(generator, Split(name, cache.header, cache)) for name in ("val", "test"))
    chosen = best_for_reading(val)
    print(f"{generator.method}, seed {generator.seed}. On val {chosen or 'no strength is a gain'}. On test:")
    print("| Strength | Changed | Became right | Became wrong |")
    for each in test:
        right, wrong = (count / max(each.changed, 1) for count in (each.right, each.wrong))
        changed = f"{each.changed / each.pairs:.0%} of {each.pairs:,}"
        print(f"| {each.strength:g} | {changed} | {right:.0%} | {wrong:.0%} |")


if __name__ == "__main__":
    main()
