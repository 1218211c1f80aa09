"""Opening a cache and reading it."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import xxhash
from pydantic import BaseModel, ValidationError

from sbg.cache_schema.bundle import (
    BUNDLE_NAME,
    METADATA_KEY,
    TABLES,
    Bundle,
    group_metadata,
    read_attributes,
    write_bundle,
)
from sbg.cache_schema.header import FORMAT_VERSION, Header, Manifest
from sbg.cache_schema.images import (
    GROUND_TRUTH_ARRAYS,
    AnnotatedImage,
    ImageDigests,
    digests_of,
    unpack_images,
)
from sbg.cache_schema.lineage import relative_path
from sbg.cache_schema.part import FEATURE_ARRAYS, Array, Part
from sbg.cache_schema.prefetch import prefetch
from sbg.cache_schema.store import Store
from sbg.cache_schema.tables import FrequencyTable, Projection
from sbg.core.digests import digest
from sbg.core.errors import CacheError, DamageError

Model = TypeVar("Model", bound=BaseModel)

GENERATORS = "generators"
_GENERATOR_SUFFIX, _TIME_SUFFIX = ".safetensors", ".time.json"
_SPLIT_ORDER = {"train": 0, "val": 1, "test": 2}


def sealed(content: Mapping[str, Any]) -> bytes:
    """Return the `zarr.json` of the root or of a split, which holds `content` and a checksum of `content`."""
    return group_metadata({"sbg": content, "checksum": digest(content)})


def _is_beside_splits(name: str) -> bool:
    """Return whether `name` is hidden, or is the header, a part of it, the tables or the generators."""
    return name.startswith((f"{TABLES}-", "zarr.", ".")) or name == GENERATORS


def _read_images(bundle: Bundle) -> list[AnnotatedImage]:
    attributes = bundle.attributes
    images = unpack_images(
        bundle.read(GROUND_TRUTH_ARRAYS), attributes["image_ids"], attributes["file_names"]
    )
    related = (image for image in images if len(image.relations))
    for image, digests in zip(related, attributes.get("images", ()), strict=False):  # Version 1 stored none.
        image.digest, image.pixel_digest = int(digests[:16], 16), int(digests[16:], 16)
    return images


class Cache:
    """A cache, which holds one model's outputs on one task, in a folder or at an `s3://` address.

    Every read verifies checksums, so damaged data raises `DamageError` and is never returned.

    Args:
        location: the folder or the `s3://` address of an existing cache.

    Attributes:
        location: the folder or the address, as a string.
        header: the `Header`, with the facts that hold for every split, such as the task and the names of the
            classes and predicates.
        store: low-level access to the cache's keys and bytes.

    Raises:
        CacheError: if there is no cache at `location`, or a newer version of sbg wrote the cache.
        DamageError: if the header is damaged. This is a subclass of `CacheError`.
    """

    def __init__(self, location: str | Path) -> None:
        self.store = Store(location)
        self.location = self.store.location
        attributes = read_attributes(self.store, METADATA_KEY)
        if attributes is None or "sbg" not in attributes:
            raise CacheError(
                f"{self.location}: sbg found no cache there; "
                "make one with `sbg extract` or `sbg import`, or give the right path with --cache"
            )
        version = attributes["sbg"].get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise CacheError(
                f"{self.location}: a newer sbg wrote this cache, in format version {version}; upgrade sbg"
            )
        self.header = self._unseal(Header, attributes, METADATA_KEY)
        self._images: dict[str, ImageDigests] = {}

    def __repr__(self) -> str:
        splits = ", ".join(self.splits()) or "no split"
        return f"<Cache {self.location}: {self.header.model}, {self.header.task}; {splits}>"

    @classmethod
    def find(cls, location: str | Path) -> Self | None:
        """Return the cache at `location`, or None if there is none and a new one can be made there."""
        store = Store(location)
        names = store.children("")
        if METADATA_KEY in names:
            return cls(location)
        if not all(store.is_emptied(name) for name in names if not _is_beside_splits(name)):
            raise CacheError(f"{store.location} holds other files and is not a cache; choose another --cache")
        return None

    @classmethod
    def open_or_create(cls, location: str | Path, header: Header, tables: Mapping[str, Array]) -> Self:
        """Open the cache at `location`, or create it. Refuse an existing cache with a different header."""
        cache = cls.find(location)
        if cache is None:
            store = Store(location)
            path = write_bundle(store, TABLES, tables) if tables else None
            store.put_if_absent(METADATA_KEY, sealed(header.model_dump(mode="json") | {"tables": path}))
            cache = cls(location)
        cache.require_header(header)
        return cache

    def as_owner(self, folder: Path) -> str:
        """Return the text that marks the files in `folder` as made from this cache."""
        return f"{self.header.model} in {relative_path(self.location, folder)}"

    def require_header(self, header: Header) -> None:
        """Refuse `header` if it describes another model, data set or feature layout than this cache has."""
        if difference := self.header.difference(header):
            raise CacheError(f"{self.location} was made with {difference}; choose another --cache")

    def replace_header(self, header: Header, tables: Mapping[str, Array]) -> None:
        """Store `header`, and replace the cache's tables if `tables` is not empty.

        The splits that are already stored must keep their meaning under the new header.
        """
        old_header = self.header
        if tables:
            header = header.model_copy(update={"tables": write_bundle(self.store, TABLES, tables)})
        if header != old_header:
            self.store.put(METADATA_KEY, sealed(header.model_dump(mode="json")))
            self.header = header
        if old_header.tables not in (None, header.tables):
            self.store.delete_folder(str(old_header.tables))

    def begun_splits(self) -> list[str]:
        """Return the name of every split to which anything was written, whether it is finished or not."""
        return [
            name for name in self._split_names() if self._is_finished(name) or not self.store.is_emptied(name)
        ]

    def splits(self) -> list[str]:
        """List the finished splits.

        Returns:
            The names of the finished splits. The order is train, val and test, and then any other splits by
                name.
        """
        return list(filter(self._is_finished, self._split_names()))

    def manifest(self, split: str) -> Manifest:
        """Return the manifest of a finished split. Raise `CacheError` for a missing or unfinished split."""
        key = f"{split}/{METADATA_KEY}"
        attributes = read_attributes(self.store, key)
        if attributes is not None:
            return self._unseal(Manifest, attributes, key)
        if split in self.begun_splits():
            raise CacheError(
                f"{self.location}: split {split} is unfinished; "
                "to finish the split, run the command that started it again"
            )
        raise CacheError(
            f"{self.location} has no split {split}; run `sbg extract --split {split}` or `sbg import`"
        )

    def parts(
        self, split: str, features: Collection[str] = frozenset(), order: Iterable[int] | None = None
    ) -> Iterator[Part]:
        """Read a split part by part. The next part is loaded in the background while one is in use.

        Args:
            split: the name of a finished split.
            features: which of `union_features`, `object_features` and `image_features` to read. The feature
                arrays that are not named here are None in each part.
            order: the positions of the parts to read, counted from 0. By default, all parts are read in
                order.

        Returns:
            An iterator that yields one `Part` at a time.

        Raises:
            CacheError: if the split is missing or unfinished, or lacks one of the `features`.
            DamageError: during the iteration, if a part is damaged.
        """
        manifest = self.manifest(split)
        if missing := set(features) - set(manifest.arrays):
            name = min(missing)
            fix = f"import outputs that include {name} into a new cache"
            if name != "object_features":  # `sbg extract` never stores these.
                option = " --image-features" if name == "image_features" else ""
                fix = f"make a new cache with `sbg extract{option}`, or {fix}"
            raise CacheError(f"{self.location}: split {split} has no {name}; {fix}")
        names = [name for name in manifest.arrays if name in features or name not in FEATURE_ARRAYS]

        def read(position: int) -> Part:
            return self.read_part(split, manifest.parts[position], names)

        return prefetch(read, range(len(manifest.parts)) if order is None else order, ahead=1, threads=1)

    def read_part(self, split: str, name: str, arrays: Collection[str] | None = None) -> Part:
        """Read `arrays` (by default, all) of the part `name`. The part need not be in a manifest yet."""
        bundle = Bundle.open(self.store, f"{split}/{name}")
        return Part(
            image_ids=tuple(bundle.attributes["image_ids"]),
            file_names=tuple(bundle.attributes["file_names"]),
            **bundle.read(arrays or bundle.array_names),
        )

    def images(self, split: str) -> ImageDigests:
        """Return the digests of the split's images that have at least one relation."""
        if (key := self.manifest(split).digest) not in self._images:
            self.annotations(split)
        return self._images[key]

    def annotations(self, split: str) -> list[AnnotatedImage]:
        """Return each image of the split with its ground truth, without reading the model's outputs."""
        images = [image for bundle in self._bundles(split) for image in _read_images(bundle)]
        # The digests are small, so they are kept. The method `images` then need not read the split again.
        self._images[self.manifest(split).digest] = digests_of(
            image for image in images if len(image.relations)
        )
        return images

    def has_same_ground_truth(self, split: str, other: str) -> bool:
        """Return whether both splits are finished and have the same images in the same order."""
        are_finished = self._is_finished(split) and self._is_finished(other)
        return are_finished and self.manifest(split).ground_truth == self.manifest(other).ground_truth

    def has_annotations_as_train(self) -> bool:
        """Return whether split train came from `sbg import --annotations`."""
        return self._is_finished("train") and not self.manifest("train").has_logits

    def is_unfinished_import(self) -> bool:
        """Return whether an import began this cache, and has not finished any split."""
        return not (self.header.fingerprints or self.splits())

    def is_whole(self, split: str) -> bool:
        """Return whether every checksum of a finished split is correct."""
        try:
            for name in self.manifest(split).bundles:
                Bundle.open(self.store, f"{split}/{name}").verify()
        except DamageError:
            return False
        return True

    def drops_pairs(self, split: str) -> bool:
        """Return whether the split kept only the best pairs of at least one image."""
        return "dropped_bounds" in self.manifest(split).arrays and any(
            np.any(bundle.read(["dropped_bounds"])["dropped_bounds"]) for bundle in self._bundles(split)
        )

    def withdraw_split(self, split: str) -> None:
        """Delete the split's manifest, which makes the split unfinished. Its parts are kept."""
        self.store.delete(f"{split}/{METADATA_KEY}")

    def delete_split(self, split: str) -> None:
        """Delete a split. A file that the user has put into its folder stays.

        The manifest is deleted first, so that a killed process leaves an unfinished split and never a damaged
        one.
        """
        self.withdraw_split(split)
        for name in filter(BUNDLE_NAME.fullmatch, self.store.children(split)):
            self.store.delete_folder(f"{split}/{name}")
        if not any(path.startswith(f"{split}/") for path in self.other_files([split])):
            self.store.delete_folder(split)

    def other_files(self, splits: Collection[str]) -> list[str]:
        """Return the paths of what sbg did not write into the cache, and of any split but `splits`."""
        paths = []
        for name in self.store.children(""):
            if name in splits:
                inside = (each for each in self.store.children(name) if not BUNDLE_NAME.fullmatch(each))
                paths += [f"{name}/{each}" for each in inside if not each.startswith(("zarr.", "."))]
            elif not (_is_beside_splits(name) or self.store.is_emptied(name)):
                paths.append(name)
        return paths

    def clear(self) -> None:
        """Delete everything except the generators, whose recipes tell sbg what to train again."""
        for split in self.begun_splits():
            self.delete_split(split)
        self.store.delete(METADATA_KEY)
        if self.header.tables:
            self.store.delete_folder(self.header.tables)

    def table(self, name: str) -> Array | None:
        """Return one of the arrays that apply to the whole cache, or None if no array has that name."""
        holders = [bundle for bundle in self._table_bundles if name in bundle.array_names]
        return holders[0].read([name])[name] if holders else None

    def predicate_counts(self) -> Array | None:
        """Return the (P,) number of training relations of each predicate, or None without a train split."""
        return self.table("predicate_counts")

    def seen_triplets(self) -> Array | None:
        """Return the (n, 3) subject class, object class and predicate of every triplet seen in training."""
        return self.table("seen_triplets")

    def label_frequencies(self) -> Array | None:
        """Return DLFE's (P,) running estimate of `c`, or None if the model's training recorded none."""
        return self.table("label_frequencies")

    def projection(self) -> Projection | None:
        """Return the projection that was applied to the union features, or None if they are stored whole."""
        mean, matrix = self.table("projection_mean"), self.table("projection_matrix")
        return None if mean is None or matrix is None else Projection(mean, matrix)

    def frequency_table(self) -> FrequencyTable | None:
        keys, rows, default = (self.table(f"frequency_{name}") for name in FrequencyTable._fields)
        return (
            None if keys is None or rows is None or default is None else FrequencyTable(keys, rows, default)
        )

    def generator_names(self) -> list[str]:
        files = self.store.children(GENERATORS)
        return [name.removesuffix(_GENERATOR_SUFFIX) for name in files if name.endswith(_GENERATOR_SUFFIX)]

    def generator_location(self, name: str) -> str:
        return f"{self.location}/{GENERATORS}/{name}{_GENERATOR_SUFFIX}"

    def read_generator(self, name: str) -> bytes:
        data = self.store.get(f"{GENERATORS}/{name}{_GENERATOR_SUFFIX}")
        if data is None:
            raise CacheError(
                f"{self.generator_location(name)}: this generator does not exist; "
                "run `sbg train-bgan` to train it"
            )
        return data

    def write_generator(self, name: str, data: bytes, fit_seconds: float | None = None) -> None:
        """Store the generator file `data` under `name`.

        `fit_seconds` goes into a separate file, so that the same fit always gives the same generator file.
        """
        self.store.put(f"{GENERATORS}/{METADATA_KEY}", group_metadata({}))
        self.store.put(f"{GENERATORS}/{name}{_GENERATOR_SUFFIX}", data)
        if fit_seconds is not None:
            record = {"generator": xxhash.xxh3_64_hexdigest(data), "fit_seconds": fit_seconds}
            self.store.put(f"{GENERATORS}/{name}{_TIME_SUFFIX}", json.dumps(record).encode())

    def read_fit_seconds(self, name: str, data: bytes) -> float | None:
        """Return how long the generator in `data` took to fit, or None if no time is stored for that file."""
        with suppress(ValueError, KeyError, TypeError):
            record = json.loads(self.store.get(f"{GENERATORS}/{name}{_TIME_SUFFIX}") or b"{}")
            if record["generator"] == xxhash.xxh3_64_hexdigest(data):
                return float(record["fit_seconds"])
        return None

    def _split_names(self) -> list[str]:
        names = self.store.children("")
        splits = [
            name
            for name in names
            if name != GENERATORS and not name.startswith(f"{TABLES}-") and "." not in name
        ]
        return sorted(splits, key=lambda name: _SPLIT_ORDER.get(name, len(_SPLIT_ORDER)))

    def _is_finished(self, split: str) -> bool:
        return self.store.get(f"{split}/{METADATA_KEY}") is not None

    def _bundles(self, split: str) -> Iterator[Bundle]:
        return (Bundle.open(self.store, f"{split}/{name}") for name in self.manifest(split).parts)

    @property
    def _table_bundles(self) -> list[Bundle]:
        """The bundles that hold tables. If several hold a table of the same name, the first one is used.

        Train comes last, so that seen triplets given with a split are preferred to those derived from train.
        """
        paths = [
            f"{split}/{name}" for split in reversed(self.splits()) if (name := self.manifest(split).tables)
        ]
        return [Bundle.open(self.store, path) for path in (self.header.tables, *paths) if path]

    def _unseal(self, model: type[Model], attributes: dict[str, Any], key: str) -> Model:
        """Verify the checksum that `sealed` stored, and parse the content as `model`."""
        damaged = DamageError(f"{self.location}/{key} was altered; copy the cache again, or make a new one")
        if digest(attributes.get("sbg")) != attributes.get("checksum"):
            raise damaged
        try:
            return model.model_validate(attributes["sbg"])
        except ValidationError:
            raise damaged from None
