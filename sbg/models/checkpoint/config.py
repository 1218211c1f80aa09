"""The folder of a Scene-Graph-Benchmark run: its newest checkpoint, and the `config.yml` beside that file."""

from ast import literal_eval
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from sbg.core.errors import UserError
from sbg.settings import Task

T = TypeVar("T")

RELATION_HEAD = "MODEL.ROI_RELATION_HEAD"
IMPORT_INSTEAD = (
    "evaluate the checkpoint with the code that trained it, "
    "and import the results with `sbg import eval_results.pytorch`"
)
_MAX_DEPTH = 4


@dataclass(frozen=True)
class Config:
    """A config's entries by dotted name.

    An entry that the file lacks takes its value from the standard X-101 relation config.
    """

    path: Path | None
    entries: dict[str, Any]

    def get(self, name: str, standard: T) -> T:
        """Return the entry `name`, or `standard` if it is missing. It must have the type of `standard`."""
        value = self.entries.get(name, standard)
        expected: Any = tuple[float, ...] if isinstance(standard, tuple) else type(standard)
        try:
            # Hand-written configs spell a tuple as a string.
            literal = literal_eval(value) if isinstance(value, str) and isinstance(standard, tuple) else value
            return TypeAdapter(expected).validate_python(literal)
        except (ValidationError, ValueError, SyntaxError):
            raise UserError(
                f"{self.path}: the entry {name} has a value of the wrong type; give a value like {standard!r}"
            ) from None

    @property
    def task(self) -> Task | None:
        """The task that the file states, or None if it states none."""
        boxes, labels = f"{RELATION_HEAD}.USE_GT_BOX", f"{RELATION_HEAD}.USE_GT_OBJECT_LABEL"
        if boxes not in self.entries and labels not in self.entries:
            return None
        if not self.get(boxes, True):
            return "sgdet"
        return "predcls" if self.get(labels, True) else "sgcls"


def find_config(checkpoint: Path) -> Path | None:
    """Find a YAML file beside the checkpoint: one with the checkpoint's name, or else `config.yml`."""
    names = [stem + suffix for stem in (checkpoint.stem, "config") for suffix in (".yml", ".yaml")]
    return next(filter(Path.is_file, map(checkpoint.with_name, names)), None)


def read_config(checkpoint: Path, path: Path | None = None) -> Config:
    """Read the config at `path`, or else the one that `find_config` finds. With neither, it is empty."""
    if (path := path or find_config(checkpoint)) is None:
        return Config(None, {})
    if not path.is_file():
        raise UserError(f"{path}: no such file; check the path of the checkpoint's config")
    try:
        tree = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(
            f"{path}: the config is not plain YAML ({' '.join(str(error).split())}); correct the file"
        ) from None
    if (
        isinstance(tree, dict)
        and isinstance(tree.get("model"), dict)
        and "roi_relation_head" in tree["model"]
    ):
        raise UserError(f"{path}: sbg does not support SGG-Benchmark's Hydra configs; {IMPORT_INSTEAD}")
    if not isinstance(tree, dict) or not {"MODEL", "INPUT", "TEST"} & set(tree):
        raise UserError(
            f"{path}: the file is not a Scene-Graph-Benchmark config; "
            "use --model-config to name the config.yml that the checkpoint's training wrote"
        )
    return Config(path, dict(_flatten(tree)))


def _flatten(tree: dict[str, Any], parents: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        names = (*parents, str(name))
        if isinstance(value, dict) and len(names) < _MAX_DEPTH:
            yield from _flatten(value, names)
        else:
            yield ".".join(names), value


def checkpoint_file(path: Path) -> Path:
    """Return `path`, or for a folder the file that Scene-Graph-Benchmark itself would load from it.

    A run that stops early writes no `model_final.pth`. Its file `last_checkpoint` has the path of the newest
    checkpoint on the machine that trained, so only the name in that path is used.
    """
    if not path.is_dir():
        return path
    listing, name = path / "last_checkpoint", "model_final.pth"
    if listing.is_file():
        name = PureWindowsPath(listing.read_text(encoding="utf-8-sig", errors="replace").strip()).name
    if not (path / name).is_file():
        cause = f"which {listing.name} names" if listing.is_file() else f"and no file {listing.name}"
        raise UserError(f"{path}: this folder has no {name}, {cause}; name the file of the checkpoint")
    return path / name
