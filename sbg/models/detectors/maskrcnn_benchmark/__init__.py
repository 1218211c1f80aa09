"""Scene-Graph-Benchmark's Faster R-CNN in plain torch, for inference. `sbg.models.checkpoint` loads it."""

from sbg.models.detectors.maskrcnn_benchmark.architecture import Architecture
from sbg.models.detectors.maskrcnn_benchmark.detector import BenchmarkDetector

__all__ = ["Architecture", "BenchmarkDetector"]
