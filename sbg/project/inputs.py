"""The settings and inputs of a project as they are now, under the names that a `Lineage` records them by.

| Input | Digest of |
|---|---|
| `classes`, `predicates` | the data set's names |
| `<images> images`, `... annotations`, `... files` | ids, ground truth and image files |
| `<images> pictures` | three blocks of each image file, as earlier releases recorded them |
| an entry that names a file, such as `model.weights` | that file, or the files of a folder |
| `<split> split`, `<name> generator` | what the cache holds |

`<images>` is a split, or `detector` for the training images with or without relations. A name that begins
with `v1` stands for a digest as format version 1 made it.
"""

import hashlib
import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from sbg.cache_schema import Cache, Lineage
from sbg.cache_schema.bundle import digest
from sbg.cache_schema.images import ImageDigests
from sbg.datasets import Dataset, Scene, fingerprint, load_dataset
from sbg.datasets.splits import validation_sample
from sbg.project.legacy import sampled_file_digest
from sbg.settings import DEFAULT_CONFIG, Settings
from sbg.weight_files import DETECTOR_KEY, MODEL_KEY, read_metadata, tensors_digest

_FILE_ENTRIES = (
    "detector.weights",
    "detector.config",
    "model.word_vectors",
    "model.weights",
    "model.checkpoint",
    "model.checkpoint_config",
    "train.plain_weights",
)


class Project:
    """Each input is read once, when it is first asked for. Make a new one when an input has been replaced.

    Attributes:
        absent: the files that were asked for and are not here, so that nothing could be said of them.
    """

    def __init__(self, settings: Settings, dataset: Dataset | None = None) -> None:
        self.settings = settings
        self.absent: dict[str, None] = {}
        self._dataset = dataset
        self._digests: dict[str, str | None] = {}

    @cached_property
    def dataset(self) -> Dataset | None:
        """None if the data set is not on this machine."""
        return self._dataset or self._load()

    @cached_property
    def cache(self) -> Cache | None:
        return Cache.find(self.settings.cache)

    def command(self, text: str) -> str:
        """`sbg <text>` for this project, as a message shows it."""
        path = self.settings.path
        is_usual = path is None or path == DEFAULT_CONFIG.absolute()
        return f"`sbg {text}`" if is_usual else f"`sbg {text} --config {shlex.quote(str(path))}`"

    def owner(self, folder: Path) -> str:
        """The way from `folder` to the settings file."""
        config = self.settings.path or DEFAULT_CONFIG
        try:
            return Path(os.path.relpath(config.parent.resolve() / config.name, folder.resolve())).as_posix()
        except ValueError:  # Windows has no way from one drive to another.
            return config.name

    def record(self, entries: Iterable[str], inputs: Iterable[str]) -> Lineage:
        """The lineage of an output that is made now from these entries and inputs."""
        used = {entry: self._entries[entry] for entry in entries}
        overridden = self.settings.overridden
        return Lineage(
            settings=used,
            overridden={
                entry: overridden[entry]
                for entry in used
                if overridden.get(entry, used[entry]) != used[entry]
            },
            inputs={name: value for name in inputs if (value := self.digest(name))},
        )

    def change(
        self, lineage: Lineage, *, options: str = "train.", images: ImageDigests | None = None
    ) -> str | None:
        """The first entry or file that is no longer what `lineage` records, in words; None if there is none.

        Args:
            options: the section whose overrides are meant for this output. Others are for another.
            images: the digests that a replaced image is found by. Default: the lineage's.
        """
        in_file = {
            name: value for name, value in self.settings.overridden.items() if not name.startswith(options)
        }
        present = self._entries | in_file
        if self.settings.model.checkpoint and "task" not in self.settings.model.model_fields_set:
            del present["model.task"]
        for entry in lineage.changed_settings(present):
            was, now = (
                "unset" if value is None else value for value in (lineage.settings[entry], present[entry])
            )
            is_option = entry in self.settings.overridden and entry not in in_file
            place = "" if is_option else f" in {(self.settings.path or DEFAULT_CONFIG).name}"
            return f"{entry}{place} changed from {was} to {now}"
        for name in lineage.changed_inputs(self.digest):
            return self._describe(name, lineage.fitted_on if images is None else images)
        return None

    def digest(self, name: str) -> str | None:
        """Of the input `name`; None if it is not at hand."""
        if name not in self._digests:
            self._digests[name] = self._digest(name)
        return self._digests[name]

    def scenes(self, images: str) -> list[Scene]:
        dataset = self._with_unrelated if images == "detector" else self.dataset
        return dataset.splits.get("train" if images == "detector" else images, []) if dataset else []

    @cached_property
    def _entries(self) -> dict[str, Any]:
        """A file counts by its content, so its entry says only whether there is one."""
        entries = self.settings.entries()
        return entries | {name: entries[name] and "a file" for name in _FILE_ENTRIES}

    @cached_property
    def _with_unrelated(self) -> Dataset | None:
        return self._load(keep_unrelated=True)

    def _load(self, **options: Any) -> Dataset | None:
        data = self.settings.data
        if data is None or not self._is_here(data.path):
            return None
        if data.images and not self._is_here(data.images):
            data = data.model_copy(update={"images": None})
        return load_dataset(data, **options)

    def _is_here(self, path: Path) -> bool:
        if not path.exists():
            self.absent[str(path)] = None
        return path.exists()

    def _file(self, entry: str) -> Path | None:
        section, name = entry.split(".")
        path: Path | None = getattr(getattr(self.settings, section), name)
        if entry == "model.checkpoint_config" and path is None and self.settings.model.checkpoint:
            from sbg.models.checkpoint.config import find_config  # torchvision is slow to import

            return find_config(self.settings.model.checkpoint)
        return path

    def _digest(self, name: str) -> str | None:
        if name in _FILE_ENTRIES:
            path = self._file(name)
            if path is None or not self._is_here(path):
                return None
            if path.is_dir():
                files = (file for file in sorted(path.glob("[!.]*")) if file.is_file())
                return digest([[file.name, _file_digest(file)] for file in files])
            return _file_digest(path)
        if name.startswith("v1 "):
            return self._version_1_digest(*name.split()[1:])
        subject, _, kind = name.rpartition(" ")
        if kind == "split":
            return (
                self.cache.manifest(subject).digest if self.cache and subject in self.cache.splits() else None
            )
        if kind == "generator":
            if self.cache is None or subject not in self.cache.generator_names():
                return None
            return xxhash.xxh3_64_hexdigest(self.cache.read_generator(subject))
        if self.dataset is None:
            return None
        if kind in ("classes", "predicates"):
            return digest(getattr(self.dataset, kind))
        return self._scenes_digest(subject, kind)

    def _scenes_digest(self, images: str, kind: str) -> str | None:
        scenes = self.scenes(images)
        if kind == "images":
            return digest([scene.image_id for scene in scenes])
        if kind == "annotations":
            # A detector learns nothing from relations.
            is_detector = images == "detector"
            return fingerprint(
                replace(scene, relations=scene.relations[:0]) if is_detector else scene for scene in scenes
            )
        if kind not in ("files", "pictures"):
            return None
        if not any(scene.file_digest for scene in scenes):
            self.absent["the image files"] = None
            return None
        return digest(
            [
                scene.file_digest if kind == "files" else sampled_file_digest(scene.image_path)
                for scene in scenes
            ]
        )

    def _version_1_digest(self, subject: str, limit: str = "0") -> str | None:
        """Version 1 knew weights by their tensors, and left copies of an image in its split."""
        if subject == "model":
            model = self.settings.model
            if not self._is_here(model.checkpoint or model.weights):
                return None
            from sbg.models import load_model, load_weights  # torchvision is slow to import

            if model.checkpoint is None:
                is_whole = read_metadata(model.weights, MODEL_KEY) is not None
                return load_weights(model.weights).fingerprint if is_whole else "damaged"
            names = self.cache.header if self.cache else self.dataset
            return load_model(
                self.settings, *((names.classes, names.predicates) if names else ())
            ).fingerprint
        if subject == "detector.weights":
            path = self.settings.detector.weights
            return tensors_digest(path) if path and read_metadata(path, DETECTOR_KEY) else None
        dataset = self._version_1_dataset
        if dataset is None:
            return None
        splits = dataset.related().splits
        if subject == "all":
            return digest({name: fingerprint(scenes) for name, scenes in splits.items()})
        if subject == "val":
            return fingerprint(validation_sample(splits["val"], int(limit)))
        return fingerprint((dataset.splits if subject == "detector" else splits)["train"])

    @cached_property
    def _version_1_dataset(self) -> Dataset | None:
        return self._load(keep_unrelated=True, keep_copies=True)

    def _describe(self, name: str, images: ImageDigests) -> str:
        if (entry := name.removeprefix("v1 ")) in _FILE_ENTRIES:
            return f"{self._file(entry)} has changed"
        if name == "v1 model":
            return (
                f"{self.settings.model.checkpoint or self.settings.model.weights} holds a different model now"
            )
        subject, _, kind = name.rpartition(" ")
        if kind in ("split", "generator"):
            return f"{kind} {subject} of {self.settings.cache} was replaced"
        assert self.dataset is not None
        if name.startswith("v1 "):
            return (
                f"the annotations or splits in {_listed(self.dataset.files)} have changed, or held duplicates"
            )
        if not subject:
            return f"the names of the {kind} in {_listed(self.dataset.files)} have changed"
        scenes, split = self.scenes(subject), "train" if subject == "detector" else subject
        origins = [scene.origin for scene in scenes]
        if kind == "images":
            files = _listed([*origins, self.settings.require_data().splits])
            return f"the images of split {split} have changed in {files}"
        if kind == "annotations":
            return f"the annotations of split {split} have changed in {_listed(origins)}"
        known = set(images[:, 1].tolist()) if kind == "files" else set()
        new = next((scene.image_path for scene in scenes if scene.pixel_digest not in known), None)
        return f"the image files of split {split} have changed" + (
            f", {new} among them" if known and new else ""
        )


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _listed(paths: Sequence[Path | None]) -> str:
    return " or ".join(map(str, dict.fromkeys(filter(None, paths))))
