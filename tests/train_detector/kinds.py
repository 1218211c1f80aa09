"""The libraries that train a detector."""

from importlib.util import find_spec

import pytest

needs_detectron2 = [
    pytest.mark.detectron2,
    pytest.mark.skipif(find_spec("detectron2") is None, reason="detectron2 is not installed"),
]
KINDS = ["torchvision", pytest.param("detectron2", marks=needs_detectron2)]


def sgdet(kind):
    """The entries of an SGDet project."""
    return {"model.task": "sgdet", "detector.kind": kind}
