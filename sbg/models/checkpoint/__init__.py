"""The checkpoints of Scene-Graph-Benchmark and its forks, loaded strictly and without running their code."""
