"""The corrections that `--method` names, with the name and the settings that the command line gives them."""

import ast
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any, cast

from sbg.core.devices import pick_device, seeded
from sbg.core.errors import UserError
from sbg.corrections import Correction, Inf
from sbg.corrections.declared import class_attributes, describe, given_arguments
from sbg.corrections.user_code import UserCode, digest_file
from sbg.evaluate.text import listed

_KINDS_OF_SETTING = {
    "true or false": (bool,),
    "a number": (int, float),
    "a list": (list, tuple),
    "a dictionary": (dict,),
}


def load_method(
    address: str,
    seeds: Sequence[int] = (),
    name: str | None = None,
    settings: Mapping[str, str] = {},
    fit: Path | None = None,
) -> list[Correction]:
    """Load the class at the address `FILE.py:CLASS`, and return an instance for each seed.

    The address `inf` gives one instance of `Inf`, because Inf uses no random numbers.

    Args:
        seeds: without any, there is one instance, with the seed of its class or else with seed 0.
        name: the name of the row in tables. The default is the class's `method`, followed by any `settings`.
        settings: the values of `--set`, as text. Each key is an attribute of the class, or an argument of its
            `__init__`.
        fit: a file that `Correction.save` wrote. The one instance is then loaded from that file.
    """
    if address == Inf.method:
        if settings or name:
            raise UserError(f"{address} has no settings and cannot be renamed; leave out --set and --name")
        return [Inf.load(fit) if fit else Inf()]
    kind = _load_class(address)
    defaults = _defaults(kind)
    values = {key: _parsed(address, key, text, defaults) for key, text in sorted(settings.items())}
    requests = [values | {"seed": seed} for seed in sorted(set(seeds))] or [values]
    if fit:
        return [_load_fit(kind, fit, requests[0], name)]
    with UserCode.of(kind).running():
        corrections = [_instantiate(kind, request) for request in requests]
    listing = ", ".join(f"{key}={describe(value)}" for key, value in values.items())
    for correction in corrections:
        correction.seed = correction.seed or 0
        correction.method = name or (f"{correction.method} ({listing})" if values else correction.method)
    return corrections


def _load_fit(kind: type[Correction], path: Path, wanted: Mapping[str, Any], name: str | None) -> Correction:
    """Load a saved fit, and refuse it if it lacks the `wanted` seed or settings."""
    if not path.is_file():
        raise UserError(f"{path}: no such file; give --load-fit a file that --save-fit wrote")
    correction = kind.load(path)
    correction.seed, correction.method = correction.seed or 0, name or correction.method
    saved = correction.requested_settings() | {"seed": correction.seed}
    for key, value in wanted.items():
        if saved.get(key) != (None if value is None else describe(value)):
            raise UserError(
                f"{path} was fitted with {key}={saved.get(key)}, and not with {key}={describe(value)}; "
                "a saved fit keeps its seed and its settings, so leave out --seed and --set"
            )
    correction.input_digests[path.resolve()] = digest_file(path)
    return correction


def _load_class(address: str) -> type[Correction]:
    file, _, name = address.rpartition(":")
    if not file or not name.isidentifier():
        raise UserError(
            f"--method {address} does not have the form FILE.py:CLASS; "
            "give a file and a class, as in mine.py:Mine. "
            f"The only built-in method that needs --method is {listed([Inf.method])}"
        )
    module = UserCode.load_script(Path(file).expanduser())
    if not isinstance(kind := vars(module).get(name), type):
        classes = (value for value in vars(module).values() if isinstance(value, type))
        found = [kind.__name__ for kind in classes if kind.__module__ == module.__name__]
        raise UserError(f"{file} has no class {name}; it has {listed(found) if found else 'none'}")
    if not issubclass(kind, Correction):
        raise UserError(f"{address} is not a correction; derive it from sbg.Correction")
    return kind


def _arguments(kind: type[Correction]) -> dict[str, Any]:
    """Return the named arguments of the class's `__init__`, each with its default or None."""
    arguments = list(inspect.signature(kind.__init__).parameters.values())[1:]
    named = (each.name for each in arguments if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    return dict.fromkeys(named) | given_arguments(kind, (), {})


def _defaults(kind: type[Correction]) -> dict[str, Any]:
    """Return the settings that `--set` may change, with their defaults."""
    strength = {} if kind.strength is None else {"strength": kind.strength}
    defaults = class_attributes(kind, Correction) | strength | _arguments(kind)
    return {name: value for name, value in defaults.items() if name not in ("seed", "method")}


def _parsed(address: str, key: str, text: str, defaults: Mapping[str, Any]) -> Any:
    """Parse `text` as a value of the same kind as the setting's default."""
    if key not in defaults:
        raise UserError(
            f"{address} has no setting {key!r}; "
            f"it has {listed(sorted(defaults)) if defaults else 'no settings'}"
        )
    default = defaults[key]
    if isinstance(default, Path):
        return Path(text)
    if isinstance(default, Enum) and text in type(default).__members__:
        return type(default)[text]
    is_plain = isinstance(default, bool | int | float | str | list | tuple | dict | None)
    if not is_plain or isinstance(default, Enum):
        raise UserError(
            f"--set {key}={text}: the default of {key} in {address} is of type {type(default).__name__}, "
            "and this text gives no such value; change the setting in a subclass"
        )
    value: Any = text
    if not isinstance(default, str):
        with suppress(ValueError, SyntaxError, TypeError):
            value = ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
    for kind, types in _KINDS_OF_SETTING.items():
        if type(default) in types and type(value) not in (*types, type(None)):
            raise UserError(
                f"--set {key}={text}: the default of {key} in {address} is {default!r}; give {kind}"
            )
    return type(default)(value) if type(default) in (float, list, tuple) and value is not None else value


def _instantiate(kind: type[Correction], values: Mapping[str, Any]) -> Correction:
    """Make an instance. `values` become arguments of `__init__` where possible, or else attributes."""
    arguments = {key: value for key, value in values.items() if key in _arguments(kind)}
    attributes = {key: value for key, value in values.items() if key not in arguments or key == "seed"}
    try:
        inspect.signature(kind.__init__).bind(None, **arguments)
    except TypeError as error:
        raise UserError(
            f"{kind.__name__} cannot be created, because its `__init__` is {error}; "
            "give the argument a default, or a value with --set"
        ) from None
    correction = cast(Any, kind).__new__(kind, **arguments)
    # The attributes are set first, so that `__init__` derives its other values from them.
    vars(correction).update(attributes)
    with seeded(values.get("seed", kind.seed) or 0, pick_device()):
        correction.__init__(**arguments)
    # A row records what was asked for. `__init__` may have changed such a value, for example by its seed.
    asked = _defaults(kind) | {key: value for key, value in values.items() if key != "seed"}
    requested = {key: None if value is None else describe(value) for key, value in asked.items()}
    vars(correction).update(attributes, _before_fit=requested)
    return correction
