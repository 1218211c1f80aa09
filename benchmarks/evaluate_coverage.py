"""How often the 95% intervals hold the true value, and how often equal methods seem to differ.

python -m benchmarks.evaluate_coverage
"""

import pandas as pd

from support.simulation import called_significant, coverage

TRIALS = 500
SIZES = [(6, 3), (30, 12), (200, 50), (1000, 100)]
NOISE_LEVELS = (0.003, 0.01, 0.03, 0.1, 0.3, 1)

if __name__ == "__main__":
    table = {f"{images} images, P = {size}": coverage(images, size, TRIALS) for images, size in SIZES}
    print(pd.DataFrame(table).sort_index().round(1).to_string())
    table = {
        (f"{images} images, P = {size}", noise): called_significant(images, size, noise, TRIALS)
        for images, size in SIZES[1:]
        for noise in NOISE_LEVELS
    }
    print(pd.DataFrame(table).T.round(1).to_string())
