"""The checkpoints of Scene-Graph-Benchmark and its forks, loaded strictly and without running their code."""

from sbg.models.checkpoint.load import describe_checkpoint, load_checkpoint

__all__ = ["describe_checkpoint", "load_checkpoint"]
