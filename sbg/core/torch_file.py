"""Reading a file of `torch.save`, in either format, without running its code or loading its tensors.

`torch.load` holds all tensors at once, and a results file may be larger than memory. Both formats are a
pickle that refers to blocks of raw numbers by key. So only the pickle is read here, and each tensor reads its
own bytes when it is used. Every class and function that the pickle names is replaced by a harmless substitute
that this module chooses.
"""

import pickle
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from sbg.core.errors import CacheError

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and of the padding.
# NumPy has no bfloat16. It is the upper half of a float32.
_BFLOAT16 = "V2"
_STORAGE_TYPES = {
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "BFloat16Storage": _BFLOAT16,
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}
_DAMAGED = (
    "the file is cut short, or does not hold tensors and plain data as `torch.save` writes them; "
    "copy the file again, or run the model's test script again"
)


def is_torch_file(head: bytes) -> bool:
    """Return whether a file that begins with `head` is in the zip format or the older one of `torch.save`."""
    is_legacy = head.startswith(b"\x80") and _LEGACY_MAGIC_NUMBER.to_bytes(10, "little") in head[:32]
    return is_legacy or (head.startswith(b"PK") and b"/data.pkl" in head)


def load_torch_file(path: Path) -> Any:
    """Return the file's contents, with a `StandIn` for each object of a custom class.

    Call `numpy.asarray` on a tensor or an array of the result to read its values.
    """
    try:
        with path.open("rb") as file:
            is_zip = file.peek(2).startswith(b"PK")
            return _load_zip(path, file) if is_zip else _load_legacy(path, file)
    except CacheError:
        raise
    except Exception:  # A damaged pickle fails in many ways.
        raise CacheError(_DAMAGED) from None


def load_older_format(path: Path) -> Any:
    """Return the plain contents of a file in the older format, with arrays for the tensors in dictionaries.

    Raises:
        pickle.UnpicklingError: If the file names a custom class or function.
    """

    def with_arrays(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: with_arrays(item) for key, item in value.items()}
        return np.asarray(value) if isinstance(value, _Tensor) else value

    with path.open("rb") as file:
        return with_arrays(_load_legacy(path, file, allows_stand_ins=False))


class StandIn:
    """A substitute for a class that the file names, such as `BoxList`. It only holds the attributes."""

    def __init__(self, *_: object) -> None:
        # Unpickling an object does not call `__init__`, so the file is trying to call a function.
        raise CacheError(
            f"loading the file would call {type(self).__name__[:80]}, and sbg runs no code from a file; "
            "save the results with only tensors, lists and BoxLists"
        )


@dataclass(slots=True)
class _Storage:
    """A block of `length` numbers that begins at byte `start` of the file."""

    path: Path
    dtype: np.dtype
    length: int
    start: int = 0

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize


@dataclass(slots=True)
class _Tensor:
    """A view of a storage. `offset` and `strides` count numbers, not bytes."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.storage.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        storage, steps = self.storage, zip(self.shape, self.strides, strict=True)
        span = 1 + sum((length - 1) * stride for length, stride in steps) if all(self.shape) else 0
        if span and (
            min((self.offset, *self.shape, *self.strides)) < 0 or self.offset + span > storage.length
        ):
            raise CacheError(_DAMAGED)
        start = storage.start + self.offset * storage.dtype.itemsize
        values = np.fromfile(storage.path, storage.dtype, span, offset=start if span else 0)
        if len(values) < span:
            raise CacheError(_DAMAGED)
        if storage.dtype == _BFLOAT16:
            values = (values.view("<u2").astype(np.uint32) << 16).view(np.float32)
        strides = [stride * values.itemsize for stride in self.strides]
        return np.ndarray(self.shape, values.dtype, values, strides=strides if span else None)


class _PickledType:
    """A `numpy.dtype`. Its byte order arrives later, as its state."""

    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code


class _PickledArray:
    """A `numpy.ndarray`, whose bytes lie in the pickle itself. An array of Python objects cannot be read."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, self.shape, kind, self._is_fortran, self._data = state
        self.dtype = np.dtype(kind.code)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return np.frombuffer(self._data, self.dtype).reshape(
            self.shape, order="F" if self._is_fortran else "C"
        )


class _Unpickler(pickle.Unpickler):
    """An unpickler that collects the storages by key. The caller fills in where each storage starts."""

    def __init__(self, file: IO[bytes], path: Path, allows_stand_ins: bool = True) -> None:
        super().__init__(file)
        self._path, self._allows_stand_ins = path, allows_stand_ins
        self.storages: dict[str, _Storage] = {}

    def persistent_load(self, reference: Any) -> _Storage:
        _, code, key, _, length, *_ = reference
        if code not in _STORAGE_TYPES.values():
            raise CacheError(_DAMAGED)
        return self.storages.setdefault(key, _Storage(self._path, np.dtype(code), length))

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if package == "torch" and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        replacements: dict[tuple[str, str], Any] = {
            ("torch", "_rebuild_tensor_v2"): lambda storage, offset, shape, strides, *_: _Tensor(
                storage, offset, shape, strides
            ),
            ("torch", "_rebuild_parameter"): lambda tensor, *_: tensor,
            ("torch", "Size"): tuple,
            ("torch", "device"): lambda *_: None,
            ("numpy", "dtype"): _PickledType,
            ("numpy", "_reconstruct"): _PickledArray,
            ("numpy", "scalar"): lambda kind, data: np.frombuffer(data, kind.code).item(),
            ("collections", "Counter"): dict,
            ("collections", "OrderedDict"): OrderedDict,
            ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
            **{(builtins, "set"): set for builtins in ("builtins", "__builtin__")},
            **{(builtins, "bytes"): lambda: b"" for builtins in ("builtins", "__builtin__")},
        }
        if (package, name) not in replacements and not self._allows_stand_ins:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return replacements.get((package, name)) or type(f"{module}.{name}", (StandIn,), {})


def _load_zip(path: Path, file: IO[bytes]) -> Any:
    with zipfile.ZipFile(file) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{folder}/data.pkl") as stream:
            unpickler = _Unpickler(stream, path)
            contents = unpickler.load()
        is_big_endian = (
            f"{folder}/byteorder" in archive.NameToInfo and archive.read(f"{folder}/byteorder") == b"big"
        )
        for key, storage in unpickler.storages.items():
            entry = archive.getinfo(f"{folder}/data/{key}")
            if is_big_endian or entry.compress_type != zipfile.ZIP_STORED or entry.file_size < storage.nbytes:
                raise CacheError(_DAMAGED)
            file.seek(entry.header_offset)
            lengths = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
            storage.start = entry.header_offset + _ZIP_LOCAL_HEADER.size + sum(lengths)
    return contents


def _load_legacy(path: Path, file: IO[bytes], allows_stand_ins: bool = True) -> Any:
    """Five pickles come first. Then each storage follows, after eight bytes that hold its length."""
    for _ in ("magic number", "protocol", "system"):
        _Unpickler(file, path).load()
    unpickler = _Unpickler(file, path, allows_stand_ins)
    contents, keys = unpickler.load(), _Unpickler(file, path).load()
    end = file.tell()
    for storage in map(unpickler.storages.pop, keys):
        storage.start = end + 8
        end = storage.start + storage.nbytes
    if unpickler.storages or end > path.stat().st_size:
        raise CacheError(_DAMAGED)
    return contents
