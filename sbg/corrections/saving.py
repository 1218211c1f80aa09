"""Converting a fitted correction into the bytes of a safetensors file, and back. The file holds no code."""

import ast
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor, nn

from sbg.cache_schema import Header, Lineage
from sbg.cache_schema.generator_file import decode_generator, encode_generator
from sbg.core.devices import pick_device
from sbg.core.errors import CacheError, UserError

State = tuple[dict[str, Tensor], dict[str, Any]]
"""The tensors of a correction, and the fields that describe its other attributes."""

# The time stays out of the file, so that the same fit gives the same bytes.
_NOT_SAVED = ("fit_seconds", "input_digests", "depends_on", "_init_arguments", "_memo_owner")


class Description(BaseModel):
    """The attributes that every saved correction has. A subclass saves its attributes as extra fields."""

    model_config = ConfigDict(extra="allow", from_attributes=True)

    method: str | None = None
    seed: int | None
    strength: float | None = 1.0
    header: Header | None
    history: list[dict[str, float]]
    remarks: list[str]
    lineage: Lineage | None = None


def encode(correction: Any, tensors: dict[str, Tensor], fields: dict[str, Any]) -> bytes:
    try:
        description = Description.model_validate(correction).model_dump(mode="json")
    except ValidationError as error:
        raise UserError(
            f"{correction.method} cannot be saved, because sbg uses the attribute "
            f"`{error.errors()[0]['loc'][0]}` for another kind of value; give your attribute another name"
        ) from None
    arrays = {}
    for name, tensor in tensors.items():
        try:
            arrays[name] = tensor.detach().cpu().contiguous().numpy()
        except (TypeError, RuntimeError):
            raise _cannot_be_saved(f"{correction.method}.{name}") from None
    return encode_generator(arrays, description | fields)


def decode(kind: Any, data: bytes, origin: str) -> Any:
    arrays, fields = decode_generator(data, origin)
    with torch.random.fork_rng(devices=[]):
        correction = kind._from_state({name: torch.tensor(array) for name, array in arrays.items()}, fields)
    if correction is None:
        raise UserError(
            f"{origin} does not hold a correction of class {kind.__name__}; "
            "load the file with the class that saved it"
        )
    description = Description.model_validate(fields)
    vars(correction).update({name: getattr(description, name) for name in Description.model_fields})
    correction.method = description.method or type(correction).method
    return correction


def holds_fit(method: str, header: Header | None, path: Path) -> bool:
    """Return whether `path` is an unchanged fit of the row `method` for the model that `header` describes."""
    try:
        stored = Description.model_validate(decode_generator(path.read_bytes(), str(path))[1])
    except CacheError:
        return False
    models = {each and (each.model, each.task) for each in (header, stored.header)}
    return stored.method == method and len(models) == 1


def state_of(correction: Any) -> State:
    """Return the attributes that `Description` lacks, as tensors and a record of their kinds."""
    values = vars(correction) | {"settings": correction.used_settings()}
    if isinstance(correction, nn.Module):  # A module keeps its own weights and submodules in dictionaries.
        internal = vars(nn.Module())
        values = {name: value for name, value in values.items() if name not in internal}
        values |= {**correction._modules, **correction._parameters, **correction._buffers}
        # Its `__init__` usually creates the submodules, so `load` must call it with the same arguments.
        given = values["_init_arguments"].items()
        values["_init"] = {name: str(value) if isinstance(value, Path) else value for name, value in given}
    tensors: dict[str, Tensor] = {}
    attributes: dict[str, list[str | None]] = {}
    for name, value in values.items():
        if name in (*Description.model_fields, *_NOT_SAVED):
            continue
        if isinstance(value, nn.Module):
            tensors |= value.state_dict(prefix=f"{name}.")
            attributes[name] = ["module", None]
        elif isinstance(value, Tensor):
            tensors[name], attributes[name] = value, ["tensor", None]
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            tensors[name], attributes[name] = torch.from_numpy(np.array(value)), ["array", None]
        elif isinstance(value, Path):
            attributes[name] = ["path", value.as_posix()]
        else:
            attributes[name] = ["literal", _literal(value, f"{correction.method}.{name}")]
    return tensors, {"class": type(correction).__name__, "attributes": attributes}


def from_state(kind: Any, tensors: dict[str, Tensor], fields: dict[str, Any]) -> Any:
    """Rebuild a correction on the device that scoring uses. Return None if another class wrote the state."""
    if fields.get("class") != kind.__name__:
        return None
    correction, device, attributes = kind.__new__(kind), pick_device(), fields["attributes"].items()
    values = {name: ast.literal_eval(text) for name, (form, text) in attributes if form == "literal"}
    values |= {name: tensors[name].to(device) for name, (form, _) in attributes if form == "tensor"}
    values |= {name: tensors[name].numpy() for name, (form, _) in attributes if form == "array"}
    values |= {name: Path(text) for name, (form, text) in attributes if form == "path"}
    if "requested_settings" in values:  # Release 0.2.0 had this name for the attribute.
        values["_before_fit"] = values.pop("requested_settings")
    if isinstance(correction, nn.Module):
        correction.__init__(**values.pop("_init"))  # type: ignore[misc]
    vars(correction).update(values, header=Description.model_validate(fields).header)
    correction.build()
    vars(correction).update(values)
    if isinstance(correction, nn.Module):
        for name in correction.state_dict().keys() & values.keys():  # These are its parameters and buffers.
            value = vars(correction).pop(name)
            setattr(correction, name, nn.Parameter(value) if name in correction._parameters else value)
    for name in (name for name, (form, _) in attributes if form == "module"):
        if not isinstance(module := getattr(correction, name, None), nn.Module):
            raise UserError(
                f"{kind.__name__}.{name} is an `nn.Module`, which cannot be loaded without `build`; "
                "define `build`, and create the module there"
            )
        state = {key.partition(".")[2]: value for key, value in tensors.items() if key.startswith(f"{name}.")}
        module.to(device).eval().load_state_dict(state)
    return correction.eval() if isinstance(correction, nn.Module) else correction


def _literal(value: Any, name: str) -> str:
    value = set(value) if isinstance(value, frozenset) else value
    with suppress(ValueError, SyntaxError):
        if ast.literal_eval(repr(value)) == value:
            return repr(value)
    raise _cannot_be_saved(name)


def _cannot_be_saved(name: str) -> UserError:
    return UserError(
        f"{name} cannot be saved, because sbg cannot write such a value to a file; "
        "keep only modules, dense tensors, arrays and plain Python values in the correction's attributes"
    )
