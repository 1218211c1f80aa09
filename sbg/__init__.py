"""Fine-grained scene graphs by sample-level bias prediction, trained from a feature cache."""

from importlib import import_module
from typing import Any

# Resolved on first use, so that `sbg --help` does not wait for torch.
_HOMES = {
    "Cache": "sbg.cache_schema",
    "CacheError": "sbg.cache_schema",
    "CacheWriter": "sbg.cache_schema",
    "UserError": "sbg.errors",
    "load_generator": "sbg.train_bgan",
    "load_settings": "sbg.settings",
    "train_classifier_correction": "sbg.train_bgan",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sbg' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
