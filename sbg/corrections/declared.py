"""What a correction declares: its settings, and the files that it depends on."""

import inspect
import io
import math
import os
import pickle
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch
import xxhash

from sbg.core.digests import digest_tensors
from sbg.core.errors import UserError
from sbg.corrections.user_code import UserCode
from sbg.metrics.scorer import is_built_in

Setting = bool | int | float | str
"""The value of a setting, as a row records it."""

_THIS_PROCESS = uuid.uuid4().hex


def given_arguments(kind: type, arguments: Iterable[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of the class's `__init__` by name, with the defaults of those that are missing."""
    signature = inspect.signature(kind.__init__)  # type: ignore[misc]
    try:
        bound = signature.bind_partial(None, *arguments, **named)
    except TypeError:  # `__init__` itself reports the wrong arguments.
        return {}
    bound.apply_defaults()
    given: dict[str, Any] = {}
    for name, value in list(bound.arguments.items())[1:]:
        if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            given |= value
        elif signature.parameters[name].kind is not inspect.Parameter.VAR_POSITIONAL or value:
            given[name] = value
    return given


def class_attributes(kind: type, base: type) -> dict[str, Any]:
    """Return the public attributes that `kind` adds to `base`, without its methods and properties."""
    inherited = {"method", *dir(base), *(dir(torch.nn.Module) if issubclass(kind, torch.nn.Module) else ())}
    return {
        name: value
        for name, value in inspect.getmembers_static(kind)
        if name not in inherited and not name.startswith("_") and not hasattr(type(value), "__get__")
    }


def describe(value: Any) -> Setting:
    """Return a form of `value` that JSON can hold, and that is equal only for equal values."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return Path(value).as_posix() if isinstance(value, os.PathLike) else _as_text(value)


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, bool | int | float | str | range | torch.dtype):
        return repr(value)
    if isinstance(value, np.generic | Enum | os.PathLike):
        return repr(describe(value))
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{_as_text(key)}: {_as_text(item)}' for key, item in value.items())}}}"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_as_text, value)))}}}"
    if isinstance(value, list | tuple):
        return ("[{}]" if isinstance(value, list) else "({})").format(", ".join(map(_as_text, value)))
    # The `repr` of other values may leave out some of their contents, or hold an address.
    file = io.BytesIO()
    try:
        _ContentPickler(file).dump(value)
    except Exception:  # Such a value is known to be equal only to itself.
        file = io.BytesIO(f"{_THIS_PROCESS} {id(value)}".encode())
    return f"{getattr(value, '__name__', type(value).__name__)} {xxhash.xxh32_hexdigest(file.getvalue())}"


class _ContentPickler(pickle.Pickler):
    """A pickler whose bytes depend only on the contents of a value. They are digested, and never loaded."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().numpy()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return digest_tensors([(f"{value.dtype} {value.shape}", value)])
        if isinstance(value, set | frozenset):  # The order of a set differs from one process to the next.
            return _as_text(value)
        if isinstance(value, FunctionType):
            # Two lambdas have the same name, so their code and the values that they have captured count too.
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            code = value.__code__
            constants = [constant for constant in code.co_consts if not inspect.iscode(constant)]
            return [value.__qualname__, code.co_code, code.co_names, constants, value.__defaults__, captured]
        return value.__qualname__ if isinstance(value, type) else None


def named_files(correction: Any) -> list[Path]:
    """Return the files that the settings of a user's correction name."""
    kind = type(correction)
    named = () if is_built_in(kind) else _named_paths(correction.settings, UserCode.of(kind).file)
    return [path for path in named if path.is_file()]


def declared_paths(correction: Any) -> Iterator[Path]:
    """Yield the files and folders of the correction's `depends_on`, and refuse a missing one."""
    names = correction.depends_on
    for name in [names] if isinstance(names, str | Path) else names:
        if not (found := list(_named_paths(name, UserCode.of(type(correction)).file))):
            raise UserError(f"{correction.method} depends on {name}, which does not exist; check the path")
        yield from found


def _named_paths(value: Any, script: Path | None) -> Iterator[Path]:
    """Yield the existing files and folders that `value` or its items name.

    A path may be relative to the working folder, or to the folder of `script`.
    """
    if isinstance(value, str | os.PathLike):
        with suppress(OSError, ValueError, RuntimeError):  # Not every text can be a path.
            paths = (folder / Path(value).expanduser() for folder in (Path(), (script or Path()).parent))
            yield from (path.resolve() for path in paths if path.exists())
    elif isinstance(value, Mapping | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _named_paths(item, script)
