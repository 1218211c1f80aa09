"""Writing a split in parts that are committed one by one.

This one mechanism lets a job resume, lets several processes share the work, and works on S3.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import xxhash

from sbg.cache_schema.bundle import BUNDLE_NAME, METADATA_KEY, PART_NAME, TABLES, Bundle, write_bundle
from sbg.cache_schema.cache import GENERATORS, Cache, sealed
from sbg.cache_schema.header import Coverage, Manifest
from sbg.cache_schema.images import unpack_images
from sbg.cache_schema.lineage import Lineage
from sbg.cache_schema.part import COLUMNS, Array, Part
from sbg.core.errors import CacheError, DamageError

PART_BYTES = 128 << 20
PART_IMAGES = 1024

_SCRATCH_KEY = re.compile(r"\.[0-9a-f]{32}\.partial$")
# A polynomial hash of the images' digests: it depends on their order, but not on where parts end.
_HASH_BASE, _HASH_MODULUS = 1_000_003, 2**61 - 1


def check_split_name(split: str) -> None:
    if not re.fullmatch(r"\w[\w-]*", split) or split == GENERATORS or split.startswith(f"{TABLES}-"):
        raise CacheError(
            f"{split!r} cannot name a split; "
            "choose a name such as train, val or test, made of letters, digits, - and _"
        )


class SplitWriter:
    """A writer of the parts of one split. Any number of writers may work on the split at the same time.

    Args:
        source: a digest of what the split is made from. Parts with different sources are never joined.
        lineage: what the split is made from, in a form that people can read. The manifest stores it.
    """

    def __init__(self, cache: Cache, split: str, source: str, lineage: Lineage | None = None) -> None:
        check_split_name(split)
        self._cache, self._store, self._split, self._source = cache, cache.store, split, source
        self._lineage = lineage
        self._manifest_key = f"{split}/{METADATA_KEY}"

    def is_finished(self) -> bool:
        return self._store.get(self._manifest_key) is not None

    def reopen_if_damaged(self) -> None:
        """Mark each damaged part as uncommitted and the split as unfinished, so that they are rewritten."""
        if self.is_finished():
            with suppress(DamageError):
                self._require_source(self._cache.manifest(self._split).source)
            if self._cache.is_whole(self._split):
                return
            self._cache.withdraw_split(self._split)
        for bundle in self._committed():
            try:
                bundle.verify()
            except DamageError:
                self._store.delete(f"{bundle.path}/{METADATA_KEY}")

    def has_other_source(self) -> bool:
        """Return whether any committed part of the split came from other data or settings."""
        return any(bundle.attributes["source"] != self._source for bundle in self._committed())

    def committed_parts(self) -> dict[int, str]:
        """Return the name of each committed part, by its position."""
        parts = {}
        for bundle in self._committed():
            self._require_source(bundle.attributes["source"])
            parts[bundle.attributes["position"]] = bundle.path.rpartition("/")[2]
        return parts

    def write(self, position: int, part: Part, pixel_digests: Sequence[int] | None = None) -> str:
        """Store and commit `part`, and return its name. `pixel_digests` holds one digest for each image."""
        arrays = part.arrays()
        axes = {
            name: (COLUMNS[name].level, *COLUMNS[name].axes) if name in COLUMNS else ("image_boundary",)
            for name in arrays
        }
        images = unpack_images(arrays, part.image_ids, part.file_names)
        digests = zip(images, pixel_digests or [0] * len(images), strict=True)
        attributes = {
            "position": position,
            "source": self._source,
            "pairs": len(part.pairs),
            "relations": len(part.gt_relations),
            "ground_truth": _hash_ground_truth(part),
            "image_ids": part.image_ids,
            "file_names": part.file_names,
            # An image without a relation is neither fitted on nor scored.
            "images": [
                f"{image.digest:016x}{pixels:016x}" for image, pixels in digests if len(image.relations)
            ],
        }
        path = ""
        with self._ignoring_errors_if_finished():
            path = write_bundle(self._store, f"{self._split}/part-{position:05d}", arrays, attributes, axes)
        return path.rpartition("/")[2]

    def finish(
        self, parts: Sequence[str], coverage: Coverage, tables: Mapping[str, Array] | None = None
    ) -> Manifest:
        """Commit the split with these parts, unless another process has committed the split first.

        Returns:
            The stored manifest, whichever process wrote it.
        """
        with self._ignoring_errors_if_finished():
            if not self.is_finished():
                manifest = self._summarise(parts, coverage, tables)
                self._store.put_if_absent(self._manifest_key, sealed(manifest.model_dump(mode="json")))
        manifest = self._cache.manifest(self._split)
        with self._ignoring_errors_if_finished():
            self._clear_leftovers(manifest)
        self._require_source(manifest.source)
        return manifest

    @contextmanager
    def _ignoring_errors_if_finished(self) -> Iterator[None]:
        """Ignore missing or damaged files if the split is finished.

        The process that finishes a split deletes the parts that other processes are still writing, and that
        is not an error.
        """
        try:
            yield
        except (FileNotFoundError, DamageError):
            if not self.is_finished():
                raise

    def _summarise(
        self, parts: Sequence[str], coverage: Coverage, tables: Mapping[str, Array] | None
    ) -> Manifest:
        totals = dict.fromkeys(["images", "pairs", "relations", "stored_bytes"], 0)
        ground_truth = 0
        for name in parts:
            bundle = Bundle.open(self._store, f"{self._split}/{name}")
            facts = bundle.attributes | {"images": len(bundle.attributes["image_ids"])}
            totals = {key: total + facts[key] for key, total in totals.items()}
            shift = pow(_HASH_BASE, facts["images"], _HASH_MODULUS)
            ground_truth = (ground_truth * shift + int(bundle.attributes["ground_truth"], 16)) % _HASH_MODULUS
        tables_path = write_bundle(self._store, f"{self._split}/{TABLES}", tables) if tables else None
        return Manifest(
            coverage=coverage,
            source=self._source,
            ground_truth=f"{ground_truth:016x}",
            parts=tuple(parts),
            arrays=tuple(sorted(bundle.array_names)),
            tables=tables_path and tables_path.rpartition("/")[2],
            lineage=self._lineage,
            **totals,
        )

    def _clear_leftovers(self, manifest: Manifest) -> None:
        """Delete what killed or slower writers left behind. Only names that sbg itself makes are deleted."""
        kept = set(manifest.bundles)
        for name in self._store.children(self._split):
            if name not in kept and BUNDLE_NAME.fullmatch(name):
                self._store.delete_folder(f"{self._split}/{name}")
        keys = [*self._store.children(""), *self._store.keys_under(self._split)]
        if self._cache.header.tables:
            keys += self._store.keys_under(self._cache.header.tables)
        for key in keys:
            if _SCRATCH_KEY.search(key):
                self._store.delete(key)

    def _committed(self) -> list[Bundle]:
        bundles = []
        for name in filter(PART_NAME.fullmatch, self._store.children(self._split)):
            try:
                bundles.append(Bundle.open(self._store, f"{self._split}/{name}"))
            except DamageError:
                continue  # The part is not committed: its writer is still at work, or was killed.
        return bundles

    def _require_source(self, source: str) -> None:
        if source != self._source:
            raise CacheError(
                f"{self._cache.location}: split {self._split} was made from other data or settings; "
                "write these outputs to a new cache with --cache"
            )


def _hash_ground_truth(part: Part) -> str:
    value = 0
    for image in range(len(part)):
        boxes = slice(*part.gt_box_offsets[image : image + 2])
        relations = slice(*part.gt_relation_offsets[image : image + 2])
        arrays = (
            part.image_sizes[image],
            part.gt_boxes[boxes],
            part.gt_labels[boxes],
            part.gt_relations[relations],
        )
        image_hash = xxhash.xxh3_64_intdigest(b"".join(array.tobytes() for array in arrays))
        value = (value * _HASH_BASE + image_hash) % _HASH_MODULUS
    return f"{value:016x}"
