"""`Output`, which describes one thing that a stage makes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sbg.cache_schema import Lineage
from sbg.cache_schema.images import ImageDigests
from sbg.project.inputs import Input


@dataclass(frozen=True)
class Output:
    """One thing that a stage makes, or should have made.

    Attributes:
        place: The name of the output in messages.
        command: The arguments of `sbg` that make the output again, apart from `options`.
        lineage: What the output was made from, or None if the output is missing.
        name: Which of the stage's outputs this is, such as the name of a split.
        flaw: Why the output is out of date, even if the settings and inputs that it records are unchanged.
        options: The options that the output was made with, by entry. An option is left out if its entry has
            been edited since.
        unattributed: Settings that the output was made with, where it did not record whether an option or the
            settings file set them.
        names: The classes and predicates that the output was made for, if it records them.
        read_images: A function that returns the images that the output was made from, if its lineage does not
            hold them.
        further_inputs: The inputs that its lineage may name, beside those that `inputs.py` lists.
        content: The header of the weights, the manifest of the split, or the loaded generator or results.
        owner: The settings file of the project that made the output, if the output records it.
        is_intact: A function that tells whether the output is as sbg wrote it.
    """

    place: str
    command: tuple[object, ...]
    lineage: Lineage | None
    name: str = ""
    flaw: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    unattributed: Mapping[str, Any] = field(default_factory=dict)
    names: frozenset[str] = frozenset()
    read_images: Callable[[], ImageDigests] | None = None
    further_inputs: Sequence[Input] = ()
    content: Any = None
    owner: Path | None = None
    is_intact: Callable[[], bool] = lambda: True

    def images(self) -> ImageDigests:
        return self.read_images() if self.read_images else (self.lineage or Lineage()).fitted_on
