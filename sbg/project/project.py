"""The present state of a project: its settings, its data set and its cache."""

import shlex
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from sbg.cache_schema import Cache
from sbg.cache_schema.header import Names
from sbg.cache_schema.lineage import relative_path
from sbg.core.errors import UserError
from sbg.core.weight_files import DETECTOR_KEY, MODEL_KEY, read_metadata
from sbg.datasets import read_dictionary
from sbg.project.data import ProjectData
from sbg.settings import DEFAULT_CONFIG, Settings
from sbg.train_bgan import Generator
from sbg.train_bgan.saved import read_generators

FILE_ENTRIES = (
    "detector.weights",
    "detector.config",
    "model.word_vectors",
    "model.weights",
    "model.checkpoint",
    "model.checkpoint_config",
    "train.plain_weights",
)
"""The entries that name a file. Files are compared by content, so a lineage does not record their paths."""


class Project:
    """A project's settings, with access to its data set and its cache.

    Each input is read once, when it is first needed. After an output has been replaced, call `refreshed`.

    Attributes:
        absent: The inputs that were needed but are missing, so that nothing could be checked against them.
        digests: The digests of the inputs that have been read, by their keys.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.absent: dict[str, None] = {}
        self.digests: dict[str, str | None] = {}

    def refreshed(self, settings: Settings | None = None) -> "Project":
        """Return a new `Project` that shares the loaded data set, but reads its outputs again."""
        project = Project(settings or self.settings)
        project.data = self.data
        return project

    @cached_property
    def data(self) -> ProjectData | None:
        """The data set, or None if the settings name none or its path does not exist."""
        data = self.settings.data
        if data is None or not self.is_here(data.path):
            return None
        if data.images and not self.is_here(data.images):
            data = data.model_copy(update={"images": None})
        return ProjectData(data, self._orders_of_names())

    def require_data(self) -> ProjectData:
        """Return the data set, for a stage that needs it. If it is missing, loading it raises an error."""
        return self.data or ProjectData(self.settings.require_data(), ())

    @cached_property
    def cache(self) -> Cache | None:
        """The cache, or None if there is none. What a killed import has left does not count."""
        cache = Cache.find(self.settings.cache)
        return None if cache is None or cache.is_unfinished_import() else cache

    @cached_property
    def generators(self) -> list[tuple[Generator, str | None]]:
        """Each generator of the cache, with the change in the cache that has made it out of date, if any."""
        return list(read_generators(self.cache)) if self.cache else []

    @cached_property
    def entries(self) -> dict[str, Any]:
        """The settings by dotted name, options included, as a lineage records them."""
        return recorded_entries(self.settings)

    def is_here(self, path: Path) -> bool:
        if not path.exists():
            self.absent[str(path)] = None
        return path.exists()

    def command(self, *words: object) -> str:
        """Return the command `sbg <words>` for this project, in backticks, as a message shows it."""
        path = self.settings.path
        config = [] if path is None or path == DEFAULT_CONFIG.absolute() else ["--config", path]
        return f"`{shlex.join(map(str, ['sbg', *words, *config]))}`"

    def owner(self, folder: Path) -> str:
        """Return the relative path from `folder` to the settings file."""
        config = self.settings.path or DEFAULT_CONFIG
        return Path(relative_path(config.parent, folder), config.name).as_posix()

    def _orders_of_names(self) -> list[Names]:
        """Return the lists of classes and of predicates in the project's outputs, earliest stage first."""
        settings, orders = self.settings, []
        # Errors are ignored here, because a stage that needs the dictionary or the cache reports them.
        with suppress(UserError):
            if settings.model.checkpoint is None:
                for path, key in (
                    (settings.detector.weights, DETECTOR_KEY),
                    (settings.model.weights, MODEL_KEY),
                ):
                    header = (path and read_metadata(path, key)) or {}
                    orders += [tuple(header.get(kind, ())) for kind in ("classes", "predicates")]
            elif settings.model.dictionary:
                orders += read_dictionary(settings.model.dictionary)
            if self.cache and self.cache.header.fingerprints:
                orders += self.cache.header.vocabulary
        return orders


def recorded_entries(settings: Settings) -> dict[str, Any]:
    entries = settings.entries()
    return entries | {entry: entries[entry] and "a file" for entry in FILE_ENTRIES}
