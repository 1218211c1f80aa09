"""Fine-grained scene graphs by sample-level bias prediction, trained from a feature cache."""

from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sbg.cache_schema import Cache, CacheError
    from sbg.core.errors import UserError
    from sbg.core.training_log import tensorboard
    from sbg.corrections import Correction, fitting_splits
    from sbg.importing.writer import CacheWriter
    from sbg.metrics.recall import SceneGraphRecall
    from sbg.pairs import Pairs
    from sbg.settings import load_settings
    from sbg.train_bgan import load_generator
    from sbg.train_bgan.classifier import train_classifier_correction

__all__ = [
    "Cache",
    "CacheError",
    "CacheWriter",
    "Correction",
    "Pairs",
    "SceneGraphRecall",
    "UserError",
    "fitting_splits",
    "load_generator",
    "load_settings",
    "tensorboard",
    "train_classifier_correction",
]

# These and the submodules are imported on first use, so that `sbg --help` does not wait for torch.
_HOMES = {
    "Cache": "cache_schema",
    "CacheError": "cache_schema",
    "CacheWriter": "importing",
    "Correction": "corrections",
    "Pairs": "pairs",
    "SceneGraphRecall": "metrics.recall",
    "UserError": "core.errors",
    "fitting_splits": "corrections",
    "load_generator": "train_bgan",
    "load_settings": "settings",
    "tensorboard": "core.training_log",
    "train_classifier_correction": "train_bgan.classifier",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("sbg")
    if name in _HOMES:
        return getattr(import_module(f"sbg.{_HOMES[name]}"), name)
    if name in __dir__():
        return import_module(f"sbg.{name}")
    raise AttributeError(f"module 'sbg' has no attribute {name!r}")


def __dir__() -> list[str]:
    submodules = [module.name for module in iter_modules(__path__) if not module.name.startswith("_")]
    return [*__all__, *submodules, "__version__"]
