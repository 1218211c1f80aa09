"""The registry of relation models: those in `sbg.models.zoo`, and any that a user's own code registers.

A name is only ever looked up. Nothing is imported because a settings file or a weights file names it.
"""

import pkgutil
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from sbg.core.errors import UserError
from sbg.models import zoo
from sbg.models.relation import RelationModel

Model = TypeVar("Model", bound=type[RelationModel])

_models: dict[str, type[RelationModel]] = {}


def register_model(name: str) -> Callable[[Model], Model]:
    """Return a class decorator that registers a subclass of `RelationModel` under `name`.

    The setting `model.name` can then select the model. A module may register a name again, which replaces its
    earlier model.

    Args:
        name: The model's name in the settings and in its weights file.

    Returns:
        A decorator that registers the class and returns it unchanged.

    Raises:
        UserError: When the decorator is applied, if another module has already registered `name`.
    """

    def register(model: Model) -> Model:
        if not model.__module__.startswith(zoo.__name__):
            _import_zoo()
        # A module may register its own model again, as a notebook does when a cell is rerun.
        if (owner := _models.get(name, model).__module__) != model.__module__:
            raise UserError(f"relation model {name!r} is already registered by {owner}; choose another name")
        _models[name] = model
        return model

    return register


def model_names() -> list[str]:
    """Return the sorted names of the models that can be trained, which `model.name` accepts."""
    _import_zoo()
    return sorted(name for name, model in _models.items() if not model.checkpoint_only)


def model_class(
    name: str, origin: object = "model.name", *, for_training: bool = False
) -> type[RelationModel]:
    """Return the class that is registered as `name`.

    Args:
        name: The model's name.
        origin: The setting, option or file that gave the name. An error message starts with it.
        for_training: Whether to refuse a model that can only be loaded from a checkpoint.
    """
    known = model_names()
    if name not in (known if for_training else _models):
        raise UserError(
            f"{origin}: relation model {name!r} is not registered; choose one of {', '.join(known)}. "
            "To use your own model, import its file in Python first, or put that file in sbg/models/zoo"
        )
    return _models[name]


def _import_zoo() -> None:
    for module in pkgutil.iter_modules(zoo.__path__, f"{zoo.__name__}."):
        import_module(module.name)


def preset_entries(preset: str, name: str) -> dict[str, Any]:
    """Return the fields of `RelationConfig` that `preset` changes from the defaults for model `name`."""
    if preset == "paper":
        return dict(model_class(name).paper_entries)
    return {
        "features": "compact",
        "feature_width": 256,
        "pooling_width": 256,
        "hidden_width": 96,
        "embedding_width": 64,
        "heads": 4,
        "key_width": 24,
        "value_width": 24,
        "inner_width": 192,
        "dropout": 0.1,
        "refines_labels": True,
    }
