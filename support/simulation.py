"""Test sets drawn from a population whose recalls are known, to see how often intervals hold them."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from scipy.stats import norm

from sbg.evaluate import Scores
from sbg.evaluate.groups import thirds
from sbg.metrics.intervals import Resampling
from sbg.metrics.scores import metric_named
from sbg.metrics.tallies import DEFAULT_DEPTH, GroundTruth

NAMES = ("R", "mR", "A", "F")
GROUP_NAMES = ("head-mR", "body-mR", "tail-mR")
COMPARISONS = {"biased": (0,), "corrected": (1,), "corrected - biased": (1, 0), "close methods": (2, 1)}


def population(predicates):
    """Long-tailed shares, and (3, P) recalls: of a biased model, a correction and a close rival of that."""
    frequencies = np.arange(1, predicates + 1) ** -1.6
    corrected = 0.65 * frequencies**0.2
    rival = corrected * np.random.default_rng(0).uniform(0.9, 1.15, predicates)
    return frequencies / frequencies.sum(), np.array(
        [np.maximum(0.9 * frequencies**0.8, 0.01), corrected, rival]
    )


def draw_results(rng, images, frequencies, recalls):
    """Rows of one image tend to be hit together, and so does one row under different methods."""
    owners = np.repeat(np.arange(images), 1 + rng.poisson(4, images))
    columns = rng.choice(len(frequencies), len(owners), p=frequencies)
    luck = np.where(rng.random(len(owners)) < 0.4, rng.random(images)[owners], rng.random(len(owners)))
    rival_luck = np.where(rng.random(len(owners)) < 0.85, luck, rng.random(len(owners)))
    ground_truth = GroundTruth(
        tuple(map(str, range(images))),
        len(frequencies),
        owners,
        columns + 1,
        owners >= 0,
        None,
        predicate_groups=thirds(frequencies),
    )
    hits = np.array([luck, luck, rival_luck]) < recalls[:, columns]
    return [
        Scores("method", None, ground_truth, {"graph": np.where(each, 0, DEFAULT_DEPTH)}) for each in hits
    ]


def equal_methods(rng, images, predicates, noise):
    """Two methods that add their own noise to one model's margins. A margin above 0 is a hit."""
    frequencies, recalls = population(predicates)
    template = draw_results(rng, images, frequencies, recalls)[0]
    truth = template.ground_truth
    margins = norm.ppf(recalls[1])[truth.predicates - 1] + rng.normal(size=len(truth.images))
    methods = []
    for _ in range(2):
        # Half of the noise is shared by the relations of an image.
        errors = (rng.normal(size=len(margins)) + rng.normal(size=images)[truth.images]) * noise / 2**0.5
        methods.append(replace(template, ranks={"graph": np.where(margins + errors > 0, 0, DEFAULT_DEPTH)}))
    return methods


def called_significant(images, predicates, noise, trials, names=NAMES):
    """For each metric, the percentage of differences between equal methods that are called significant."""
    rng, keys, verdicts = np.random.default_rng(2), [(name, 100) for name in names], []
    for _ in range(trials):
        first, second = equal_methods(rng, images, predicates, noise)
        resampling = Resampling([first, second], keys)
        verdicts.append([resampling.difference([first], [second], [key]).is_significant for key in keys])
    return dict(zip(names, 100 * np.mean(verdicts, axis=0), strict=True))


def coverage(images, predicates, trials, names=NAMES):
    """The percentage of intervals that hold the true value, by comparison and metric.

    A predicate that is absent from a test set counts as 0 in that set's true mR, as it does in mR.
    """
    rng, (frequencies, recalls) = np.random.default_rng(1), population(predicates)
    covered = defaultdict(list)
    for _ in range(trials):
        results = draw_results(rng, images, frequencies, recalls)
        resampling = Resampling(results, [(name, 100) for name in names])
        is_present = results[0].ground_truth.predicate_counts() > 0
        for name in names:
            metric = metric_named(name)
            columns = np.array(thirds(frequencies)[metric.group]) - 1 if metric.group else slice(None)
            if not is_present[columns].any():
                continue
            averages = {
                "recall": 100 * recalls @ frequencies,
                "mean_recall": 100 * (recalls * is_present)[:, columns].mean(axis=1),
            }
            true = metric.blend(*(averages[each] for each in metric.averages))
            for label, sides in COMPARISONS.items():
                estimate = resampling.interval if len(sides) == 1 else resampling.difference
                _, low, high = estimate(*([results[side]] for side in sides), [(name, 100)])
                covered[label, name].append(low <= true[sides[0]] - true[list(sides[1:])].sum() <= high)
    return {key: 100 * np.mean(values) for key, values in covered.items()}
