"""What a cache's generators cost, and what those of recipe `paper` have learnt, on its validation split.

python -m benchmarks.generators CACHE
"""

import time

import click
import numpy as np
import torch

from sbg import Cache, Correction
from sbg.corrections import Uncorrected
from sbg.evaluate import score_parts
from sbg.pairs import Pairs
from sbg.train_bgan import load_generators

CPU = torch.device("cpu")


class MeanBias(Correction):
    method = "mean bias"

    def __init__(self, bias):
        self.bias = bias

    def score(self, pairs):
        return pairs.activate(pairs.logits + self.bias)


def describe_bias(generator, cache, parts):
    """How its mean bias follows the global bias, and the headline when every pair gets just that mean."""
    rows = (generator.encode(Pairs.from_part(part, cache.header, CPU)) for part in parts)
    biases = torch.cat([generator.predict(each)["bias"] for each in rows])
    mean = torch.zeros(cache.header.logit_width).index_copy(0, generator.columns, biases.mean(dim=0))
    prior, learnt = generator.network.global_bias[1:].numpy(), biases.mean(dim=0)[1:].numpy()
    corrections = [Uncorrected(), MeanBias(mean), generator]
    scores = score_parts(cache.header, parts, corrections, quick=True, device=CPU)
    headlines = ", ".join(f"{each.method} {each.headline:.1f}" for each in scores)
    slope, correlation = np.polyfit(prior, learnt, 1)[0], np.corrcoef(prior, learnt)[0, 1]
    return f"  mean bias on global bias: slope {slope:.2f}, correlation {correlation:.2f}; A: {headlines}"


@click.command()
@click.argument("location")
def main(location):
    cache = Cache(location)
    parts = list(cache.parts("val", {"union_features"}))
    for generator in load_generators(cache):
        started = time.perf_counter()
        for part in parts:
            generator.score(Pairs.from_part(part, cache.header, CPU))
        milliseconds = 1000 * (time.perf_counter() - started) / cache.manifest("val").images
        parameters = sum(parameter.numel() for parameter in generator.parameters())
        cost = f"{parameters:,} parameters, {milliseconds:.2f} ms an image"
        print(f"{generator.method}, seed {generator.seed}: {cost}")
        if generator.recipe.name == "paper":
            print(describe_bias(generator, cache, parts))


if __name__ == "__main__":
    main()
