"""`Correction`: the one class that a debiasing method is. docs/extending.md shows how to write one."""

import ast
import copy
import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, Self, SupportsFloat

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from sbg.cache_schema import Header, Lineage
from sbg.cache_schema.weights import decode_generator, encode_generator
from sbg.corrections.splits import Split
from sbg.devices import pick_device
from sbg.errors import UserError
from sbg.files import replacing
from sbg.pairs import Pairs
from sbg.training_log import log_scalars

_PLAIN = str | int | float | tuple | list | dict


class Description(BaseModel):
    """The attributes that every correction's file holds. A class adds its own as extra fields."""

    model_config = ConfigDict(extra="allow", from_attributes=True)

    method: str | None = None
    seed: int | None
    strength: float | None = 1.0
    header: Header | None
    history: list[dict[str, float]]
    remarks: list[str]
    lineage: Lineage | None = None


class Correction:
    """Turns a frozen model's outputs into better predicate scores. Only `score` has no default.

    Attributes:
        method: its name in tables. Default: the class's.
        seed: what torch, numpy and `random` are seeded with during `fit`; None stands for 0.
        feature_arrays: which of `union_features`, `object_features` and `image_features` it reads.
        strength: a number that `score` reads, to trade R for mR without another fit; None if it has none.
        curve_strengths: where the figure of that trade samples it.
        upper_bounds: (P,) factors such that no score of a pair is above the largest of its probabilities
            times these. With them, a result can be proven exact on a split that dropped pairs.
        header, lineage: of the cache, splits and images that it was fitted on. `fit` sets them.
    """

    method: str
    seed: int | None = None
    feature_arrays: frozenset[str] = frozenset()
    strength: float | None = None
    curve_strengths: Sequence[float] = (0, 0.5, 1, 2, 4)
    upper_bounds: Tensor | None = None
    header: Header = None  # type: ignore[assignment]
    lineage: Lineage | None = None
    is_fitted = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not hasattr(cls, "method"):
            cls.method = cls.__name__
        cls.fit = _recorded(cls.fit)  # type: ignore[method-assign]
        # Bounds hold for the `score` that they were written with.
        bounded: Any = next(base for base in cls.__mro__ if "upper_bounds" in vars(base))
        if cls.score is not getattr(bounded, "score", None):
            cls.upper_bounds = None

    def build(self) -> None:
        """Make untrained `nn.Module`s from `header` and the settings. `load` calls it, as `fit` should."""

    def fit(self, train: Split, val: Split | None) -> Any:
        """Learn from `train`, and tune on `val` if there is one. The caller gets this correction back."""

    def score(self, pairs: Pairs) -> Tensor:
        """(pairs, P) non-negative scores, column 0 for predicate 1. They need not sum to one."""
        raise UserError(f"{self.method} has no `score`; write one that returns (pairs, P) scores")

    @cached_property
    def remarks(self) -> list[str]:
        """What a reader of the table should know."""
        return []

    @cached_property
    def history(self) -> list[dict[str, float]]:
        """For the figure of training: an `iteration`, and any losses at that point."""
        return []

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What must be equal for seeds to be averaged. Default: its plain attributes before `fit`."""
        common = {"method", *dir(Correction)}
        return {
            name: value if isinstance(value, str | int | float) else repr(value)
            for name, value in inspect.getmembers_static(self)
            if name not in common and not name.startswith("_") and isinstance(value, _PLAIN)
        }

    @property
    def is_built_in(self) -> bool:
        """False for a user's subclass of a built-in too."""
        return type(self).__module__.startswith(("sbg.corrections.", "sbg.train_bgan."))

    def log(self, iteration: int, **losses: SupportsFloat) -> None:
        """Add a point to `history`, and to TensorBoard if that is on."""
        self.history.append({"iteration": iteration} | {name: float(loss) for name, loss in losses.items()})
        log_scalars(f"{self.method}-seed{self.seed or 0}".replace("/", "-"), iteration, losses)

    def with_strength(self, strength: float) -> Self:
        """A copy that is moved towards R (less) or mR (more)."""
        if not 0 <= strength < torch.inf:
            raise UserError(f"a strength of {strength} has no meaning; give a finite number, 0 or more")
        moved = copy.copy(self)
        moved.strength = strength
        return moved

    def save(self, path: str | Path) -> None:
        """Write a safetensors file, which holds no code."""
        with replacing(Path(path)) as scratch:
            scratch.write_bytes(self.to_bytes())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """What `save` wrote from a correction of this class."""
        return cls.from_bytes(Path(path).read_bytes(), str(path))

    def to_bytes(self) -> bytes:
        tensors, own = self._state()
        arrays = {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors.items()}
        return encode_generator(arrays, Description.model_validate(self).model_dump(mode="json") | own)

    @classmethod
    def from_bytes(cls, data: bytes, origin: str) -> Self:
        """`origin` names the file in errors."""
        arrays, fields = decode_generator(data, origin)
        with torch.random.fork_rng(devices=[]):
            correction = cls._from_state({name: torch.tensor(each) for name, each in arrays.items()}, fields)
        if correction is None:
            raise UserError(f"{origin} holds no {cls.__name__}; load it with the class that saved it")
        description = Description.model_validate(fields)
        vars(correction).update({name: getattr(description, name) for name in Description.model_fields})
        correction.method = description.method or type(correction).method
        return correction

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Every attribute that `Description` lacks: the tensors, and JSON that says what they were."""
        tensors: dict[str, Tensor] = {}
        attributes: dict[str, list[str | None]] = {}
        for name, value in vars(self).items():
            if name in Description.model_fields:
                continue
            if isinstance(value, nn.Module):
                if type(self).build is Correction.build:
                    raise UserError(f"{self.method}.{name} could not be loaded again; make it in `build`")
                tensors |= value.state_dict(prefix=f"{name}.")
                attributes[name] = ["module", None]
            elif isinstance(value, Tensor | np.ndarray | np.generic):
                tensors[name] = torch.as_tensor(value)
                attributes[name] = ["tensor" if isinstance(value, Tensor) else "array", None]
            else:
                attributes[name] = ["literal", _literal(value, f"{self.method}.{name}")]
        return tensors, {"class": type(self).__name__, "attributes": attributes}

    @classmethod
    def _from_state(cls, tensors: dict[str, Tensor], fields: dict[str, Any]) -> Self | None:
        """The reverse of `_state`, on the device that scoring uses. None if another class wrote it."""
        if fields.get("class") != cls.__name__:
            return None
        self, device = cls.__new__(cls), pick_device()
        readers: dict[str, Callable[[str, str], Any]] = {
            "tensor": lambda name, _: tensors[name].to(device),
            "array": lambda name, _: tensors[name].numpy(),
            "literal": lambda _, text: ast.literal_eval(text),
        }
        attributes = fields["attributes"].items()
        values = {name: readers[kind](name, text) for name, (kind, text) in attributes if kind != "module"}
        vars(self).update(values, header=Description.model_validate(fields).header)
        self.build()
        vars(self).update(values)
        for name in (name for name, (kind, _) in attributes if kind == "module"):
            own = {key.partition(".")[2]: each for key, each in tensors.items() if key.startswith(f"{name}.")}
            getattr(self, name).to(device).eval().load_state_dict(own)
        return self


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch, numpy and `random` for the length of a block, and leave the caller's state as it was."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def _recorded(fit: Callable[..., Any]) -> Callable[..., Any]:
    """`fit`, seeded, given the features that it names, and remembering what it read."""

    @wraps(fit)
    def recorded(self: Correction, train: Any, val: Any = None) -> Any:
        if type(self).fit is not recorded:  # Called by a subclass's.
            return fit(self, train, val)
        _ = self.settings  # Cached now, so that nothing fitted counts as a setting.
        if isinstance(train, Split):
            self.header = train.header
            train = replace(train, features=frozenset(self.feature_arrays), uses={})
            if isinstance(val, Split):
                val = replace(val, features=train.features, uses=train.uses)
        with seeded(self.seed or 0, pick_device()):
            fit(self, train, val)
        for module in vars(self).values():
            if isinstance(module, nn.Module):
                module.eval()
        self.lineage = train.lineage() if isinstance(train, Split) else None
        self.is_fitted = True
        return self

    return recorded


def _literal(value: Any, name: str) -> str:
    value = set(value) if isinstance(value, frozenset) else value
    with suppress(ValueError, SyntaxError):
        if ast.literal_eval(repr(value)) == value:
            return repr(value)
    raise UserError(f"{name} cannot be saved; keep only modules, tensors, arrays and plain Python values")
