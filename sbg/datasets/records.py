"""Reading JSON files into typed records, so that an error can name its place in the file."""

import codecs
import json
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import ijson
from pydantic import BeforeValidator, Field, StringConstraints, TypeAdapter, ValidationError

from sbg.core.boxes import BoxFormat
from sbg.core.errors import UserError


def _as_text(value: Any) -> Any:
    """Turn a whole number into text, so that 7, 7.0 and "7" are the same id."""
    if type(value) is int or (type(value) is float and value.is_integer()):
        return str(int(value))
    return value


def _with_slashes(value: Any) -> Any:
    return value.replace("\\", "/") if isinstance(value, str) else _as_text(value)


def _on_one_line(value: Any) -> Any:
    """Replace line breaks, NUL padding and terminal codes in a name, which are accidents of its export."""
    return re.sub(r"[\x00-\x20\x7f-\x9f]+", " ", value) if isinstance(value, str) else _as_text(value)


_FILLED = StringConstraints(strip_whitespace=True, min_length=1)

Id = Annotated[str, _FILLED, BeforeValidator(_as_text)]
Name = Annotated[str, _FILLED, BeforeValidator(_on_one_line)]
FileName = Annotated[str, _FILLED, BeforeValidator(_with_slashes)]
Index = Annotated[int, Field(gt=-(2**31), lt=2**31)]
Side = Annotated[int, Field(gt=0)]
Coordinate = Annotated[float, Field(allow_inf_nan=False, gt=-1e9, lt=1e9)]
Box = tuple[Coordinate, Coordinate, Coordinate, Coordinate]

# detectron2's `BoxMode`, which PSG and some COCO-style files state for each box.
_BOX_MODES = {
    "XYXY_ABS": "xyxy",
    "XYWH_ABS": "xywh",
    "XYXY_REL": "normalized-xyxy",
    "XYWH_REL": "normalized-xywh",
}


def _as_box_format(mode: Any) -> Any:
    name = str(_as_text(mode)).removeprefix("BoxMode.")
    by_number = {str(number): box_format for number, box_format in enumerate(_BOX_MODES.values())}
    if name not in _BOX_MODES | by_number and name not in _BOX_MODES.values():
        raise ValueError("sbg reads only the modes 0 to 3 of detectron2")
    return (_BOX_MODES | by_number).get(name, name)


BoxMode = Annotated[BoxFormat, BeforeValidator(_as_box_format)]


_BRIEF = reprlib.Repr()
_BRIEF.maxlevel = 1


def read_text(path: Path) -> str:
    """Read a text file in UTF-8, or in UTF-16 as Windows writes it."""
    if not path.is_file():
        raise UserError(f"{path}: no such file; check the path, or put the file there")
    contents = path.read_bytes()
    try:
        return contents.decode(json.detect_encoding(contents), "surrogatepass")
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None


def read_json(path: Path, schema: Any) -> Any:
    """Read a JSON file as `schema`, which is any type that pydantic validates. Unknown keys are ignored."""
    text = read_text(path)
    try:
        contents = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path}: the file is cut short or is not JSON ({error}); fix it or copy it again"
        ) from None
    del text
    return _validated(path, TypeAdapter(schema), contents)


def read_records(path: Path, schema: Any) -> Iterator[Any]:
    """Yield the entries of a JSON list as `schema`, one at a time.

    Parsing the whole file at once would take many times its size in memory.
    """
    adapter, count = TypeAdapter(schema), 0
    with open_as_utf8(path) as file, suppress(ijson.JSONError, UnicodeError):
        for entry in ijson.items(file, "item", use_float=True):
            yield _validated(path, adapter, entry, count)
            count += 1
        if count:
            return
    # Python's parser reports where a file is broken, and reads NaN, which Python writes but ijson refuses.
    yield from read_json(path, list[schema])[count:]


@contextmanager
def open_as_utf8(path: Path) -> Iterator[Any]:
    """Open a JSON file as a UTF-8 stream without a byte-order mark, the only encoding that ijson reads."""
    with path.open("rb") as file:
        recoder = codecs.EncodedFile(file, "utf-8", json.detect_encoding(file.peek(4)[:4]))
        yield SimpleNamespace(read=recoder.read)  # ijson prefers `readinto`, which would not recode.


def _validated(path: Path, adapter: TypeAdapter, contents: Any, *within: int) -> Any:
    try:
        return adapter.validate_python(contents)
    except ValidationError as error:
        problem = error.errors(include_url=False)[0]
    steps = (
        f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{step!r}]"
        for step in (*within, *problem["loc"])
        if step not in ("[key]", "list[str]")
    )
    place = "".join(steps).removeprefix(".") or "the top level"
    if problem["type"] == "missing":
        raise UserError(f"{path}: {place} is missing; add it")
    cause = "input should be a JSON object" if problem["type"] == "dataclass_type" else problem["msg"].lower()
    raise UserError(f"{path}: {place} is {_BRIEF.repr(problem['input'])} ({cause}); fix that entry")
