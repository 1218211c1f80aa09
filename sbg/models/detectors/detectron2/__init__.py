"""Detector kind `detectron2`. Importing this package raises `UserError` if the library is not installed."""

from importlib.util import find_spec

from sbg.core.errors import UserError

if find_spec("detectron2") is None:
    raise UserError(
        "detector kind detectron2 needs the detectron2 library, which is not on PyPI; install it with "
        '`conda install -c conda-forge python=3.12 "detectron2=0.6=cpu*"` (`cuda*` for a GPU), '
        "or make sbg's own environment with `conda env create -f environment.yml`"
    )

from sbg.models.detectors.detectron2.detector import Detectron2Detector, load_detector

__all__ = ["Detectron2Detector", "load_detector"]
