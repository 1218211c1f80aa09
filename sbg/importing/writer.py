"""`CacheWriter`: a cache from any model's inference loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from sbg.cache_schema import Cache, Header, ImageRecord, Lineage, Manifest, Part, Projection, SplitWriter
from sbg.cache_schema.header import ScoreKind, Task
from sbg.cache_schema.images import AnnotatedImage, unpack_images
from sbg.cache_schema.part import COLUMNS, Array
from sbg.cache_schema.record import as_numpy
from sbg.cache_schema.split_writer import PART_BYTES, PART_IMAGES, check_split_name
from sbg.cache_schema.tables import COMPACT_FEATURE_WIDTH
from sbg.conventions import flag
from sbg.errors import CacheError
from sbg.importing.commit import StagedSplit, commit
from sbg.importing.headers import UNNAMED_MODEL, joined_header, stated_header
from sbg.importing.plan import NewSplit
from sbg.importing.validation import Conventions, OutputValidator

# From here on a wrong convention is plain, and a long loop need not run to its end to be told.
_IMAGES_TO_JUDGE_EARLY = 500


class CacheWriter:
    """Writes one split image by image, holding at most one part and the ground truth in memory.

    Use it as a context manager. The split counts only once the block has ended without an error.
    Outputs that seem to follow a convention which was not declared are refused, and so is a split that
    shares images with train or val.

    Args:
        classes, predicates: the names of classes 1 to C and predicates 1 to P. A leading
            background is allowed.
        model: what tables call the model. Default: what the cache calls it.
        score_kind: how logits become probabilities. Default: as in the cache's other splits, or else softmax.
            Logits without a background column have no such default.
        has_background: whether the first column of the logits stands for "no relation".
        feature_width: wider union features are projected to this width; None stores them whole.
        seen_triplets: (n, 3) subject class, object class and predicate, if the zero-shot metrics should
            not use those of the split named `train`.
        drop_shared: leave out the images that another split has, rather than refuse them.
        allow_overlap: keep those images, because they only look alike. Every table then says so.
        allow_low_scores: accept outputs that hardly ever meet their ground truth. Every table then says so.
        source: a digest of the outputs, if known. Writing one source twice is then no error.
        notes: what the reader of a table of this split should know.
        part_bytes: the size of a part, 128 MB by default. Writing one takes about four times that.
        conventions: fields of `Conventions`, such as `probabilities=True` or `box_format="xywh"`.
    """

    _header: Header
    _validator: OutputValidator

    def __init__(
        self,
        cache: str | Path,
        *,
        split: str,
        task: Task,
        classes: Sequence[str],
        predicates: Sequence[str],
        model: str | None = None,
        score_kind: ScoreKind | None = None,
        has_background: bool = True,
        feature_width: int | None = COMPACT_FEATURE_WIDTH,
        seen_triplets: Any = None,
        drop_shared: bool = False,
        allow_overlap: bool = False,
        allow_low_scores: bool = False,
        source: str = "",
        notes: Sequence[str] = (),
        part_bytes: int | None = None,
        **conventions: Any,
    ) -> None:
        check_split_name(split)
        self._location, self._split, self._source = cache, split, source
        self._conventions, self._notes = Conventions(**conventions), list(notes)
        self._make_header = partial(
            self._conventions.header,
            model or UNNAMED_MODEL,
            task,
            classes,
            predicates,
            has_background=has_background,
        )
        self._score_kind, self._widest_features = score_kind, feature_width
        self._given_triplets = None if seen_triplets is None else as_numpy(seen_triplets)
        self._drop_shared, self._allow_overlap, self._allow_low_scores = (
            drop_shared,
            allow_overlap,
            allow_low_scores,
        )
        self._projection: Projection | None = None
        self._cache_tables: dict[str, Array] = {}
        self._writer: SplitWriter | None = None
        self._optional_arrays: dict[str, tuple[int, ...]] | None = None
        self._records: list[ImageRecord] = []
        self._pending_bytes, self._part_bytes = 0, part_bytes or PART_BYTES
        self._parts: dict[str, int] = {}
        self._images: list[AnnotatedImage] = []
        self._is_new_cache = False
        self._refusal: CacheError | None = None
        self.manifest: Manifest | None = None

        if (existing := Cache.find(cache)) and split in existing.splits() and not source:
            raise CacheError(
                f"{cache} already has a split {split}; choose another cache, or delete {cache}/{split}"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()

    def add(self, *, image_id: str | int, union_features: Any = None, **arrays: Any) -> None:
        """Add one image. Arrays may be lists, numpy arrays or tensors on any device; they are copied.

        Unless the writer was told otherwise, boxes are x1, y1, x2, y2 in the image's pixels, and classes
        and predicates count from 1. Indices count from 0 within the image.

        Args:
            size: width and height.
            gt_boxes, gt_labels: (G, 4) and (G,).
            gt_relations: (R, 3) subject, object (rows of `gt_boxes`) and predicate.
            boxes, labels, scores: (N, 4), (N,) and (N,), the model's objects after its post-processing.
                PredCls needs none of them, and SGCls no boxes.
            pairs: (n, 2) subject and object, as rows of `boxes`. Any set of distinct pairs.
            logits: (n, P + 1), or (n, P) without a background column.
            union_features: (n, width), for every image or for none.
            file_name: optional, as are the other arrays of docs/cache.md.
        """
        if self._refusal:
            raise self._refusal
        if self.manifest is not None:
            raise CacheError(f"{self._location}: split {self._split} is already closed")
        features = None if union_features is None else as_numpy(union_features)
        if features is not None and features.ndim != 2:
            raise CacheError(
                f"image {image_id}: union_features has shape {features.shape}, not (pairs, width)"
            )
        if self._writer is None:
            columns = as_numpy(arrays.get("logits", ())).shape[1:]
            self._settle_header(columns[0] if columns else 0, 0 if features is None else features.shape[1])
        if features is not None and self._projection is not None:
            if features.shape[1] != len(self._projection.mean):
                raise CacheError(
                    f"image {image_id}: union_features has {features.shape[1]} columns, "
                    f"but {self._location} was made from {len(self._projection.mean)}"
                )
            with np.errstate(invalid="ignore", over="ignore"):
                features = self._projection(features)
        self._keep(self._validator.record(self._header, image_id, arrays | {"union_features": features}))

    def add_triplets(self, *, boxes: Any, labels: Any, scores: Any, logits: Any, **arrays: Any) -> None:
        """Add one image of a one-stage model, in which each of n triplets has its own two boxes.

        `boxes` is (n, 2, 4) and `labels` and `scores` are (n, 2), subject first. The rest is as in `add`.
        """
        boxes, labels, scores = as_numpy(boxes), as_numpy(labels), as_numpy(scores)
        if boxes.shape[1:] != (2, 4) or not labels.shape == scores.shape == boxes.shape[:2]:
            raise CacheError(
                f"image {arrays.get('image_id')}: boxes must be (n, 2, 4), labels and scores (n, 2)"
            )
        pairs = np.arange(labels.size).reshape(-1, 2)
        self.add(
            boxes=boxes.reshape(-1, 4),
            labels=labels.ravel(),
            scores=scores.ravel(),
            pairs=pairs,
            logits=logits,
            **arrays,
        )

    def close(self) -> Manifest:
        """Write what is left and commit the split."""
        if self.manifest is None:
            staged = self.stage()
            with self._discarding_if_refused():
                self.manifest = commit(self._location, [staged], None)[self._split]
        return self.manifest

    def stage(self) -> StagedSplit:
        """Write what is left and judge the split as a whole, without committing it."""
        if self._refusal:
            raise self._refusal
        if self._writer is None:
            raise CacheError(f"{self._location}: split {self._split} has no images; add at least one")
        self._flush(self._writer, is_last=True)
        with self._discarding_if_refused():
            coverage = self._validator.coverage(self._split, list(self._optional_arrays or ()))
        warnings = []
        if evidence := self._validator.low_scores.evidence():
            warnings.append(f"Split {self._split} was imported with --allow-low-scores, although {evidence}.")
        settings = {"notes": self._notes, "warnings": warnings, "allow_overlap": self._allow_overlap}
        lineage = Lineage(
            settings=asdict(self._conventions) | settings,
            inputs={"outputs": self._source} if self._source else {},
        )
        return StagedSplit(
            self.describe(self._images),
            self._source,
            self._parts,
            coverage,
            lineage,
            self._cache_tables,
            self._seen_triplets(),
        )

    def describe(self, images: Sequence[AnnotatedImage]) -> NewSplit:
        """This split as `plan_import` needs it, if it had `images`. At least one must have been added."""
        return NewSplit(self._split, self._header, images, self._drop_shared, self._allow_overlap)

    def discard(self) -> None:
        """Take back what this writer stored, so that a refused split does not block the next attempt."""
        writer, self._writer = self._writer, None
        if writer is not None and not writer.is_finished():
            cache = Cache(self._location)
            cache.delete_split(self._split)
            if self._is_new_cache and not cache.begun_splits():
                cache.clear()

    @contextmanager
    def _discarding_if_refused(self) -> Iterator[None]:
        try:
            yield
        except CacheError as error:
            self._refusal = error
            self.discard()
            raise

    def _settle_header(self, columns: int, full_width: int) -> None:
        """The first image shows how many `columns` the logits have, and how wide the features are."""
        existing = Cache.find(self._location)
        held = stated_header(existing) if existing else None
        score_kind = self._score_kind or (held.score_kind if held else None)
        width = min(full_width, self._widest_features or full_width)
        header = self._make_header(score_kind=score_kind, columns=columns).model_copy(
            update={"feature_width": width}
        )
        joined_header(held, header, str(self._location))  # Refuses another model before the long work.
        self._header, self._is_new_cache = header, existing is None
        self._validator = OutputValidator(header, self._conventions, is_kind_assumed=score_kind is None)
        self._seen_triplets()
        if existing and held:
            self._projection = existing.projection()
        else:
            self._projection = Projection.random(full_width, width) if width < full_width else None
            self._cache_tables = self._projection.tables() if self._projection else {}
        if width < full_width and self._projection is None:
            raise CacheError(
                f"{self._location} was made from union features of width {width}, not {full_width}"
            )

    def _keep(self, record: ImageRecord) -> None:
        optional = {name: array.shape[1:] for name in COLUMNS if (array := getattr(record, name)) is not None}
        if self._writer is None:
            # Nothing is written before the first image has passed its checks.
            cache = Cache.find(self._location) or Cache.open_or_create(
                self._location, self._header, self._cache_tables
            )
            writer = SplitWriter(cache, self._split, self._source)
            writer.reopen_if_damaged()
            self._writer, self._optional_arrays = writer, optional
        if optional != self._optional_arrays:
            raise CacheError(
                f"image {record.image_id}: its optional arrays or their widths differ from the first image's"
            )
        self._records.append(record)
        self._pending_bytes += record.nbytes
        if self._pending_bytes >= self._part_bytes or len(self._records) == PART_IMAGES:
            self._flush(self._writer)

    def _flush(self, writer: SplitWriter, is_last: bool = False) -> None:
        parts = [Part.join(self._records)] if self._records else []
        self._records, self._pending_bytes = [], 0
        for part in parts:
            self._validator.add(part)
            self._images += unpack_images(part.arrays(), part.image_ids, part.file_names)
        if is_last or len(self._images) >= _IMAGES_TO_JUDGE_EARLY:
            with self._discarding_if_refused():
                self._judge()
        self._parts |= {writer.write(len(self._parts), part): len(part) for part in parts}

    def _judge(self) -> None:
        if problem := self._validator.problem():
            raise CacheError(f"split {self._split}: {problem}")
        if not self._allow_low_scores and (evidence := self._validator.low_scores.evidence()):
            raise CacheError(
                f"split {self._split}: {evidence}; check that the outputs belong to these images, with "
                "boxes in their pixels and the same numbers for classes and predicates, or insist with "
                f"{flag('allow_low_scores')}"
            )

    def _seen_triplets(self) -> Array | None:
        """The triplets that the user gave, checked and counted from 1."""
        if (triplets := self._given_triplets) is None:
            return None
        highest = [len(self._header.classes) - 1] * 2 + [self._header.num_predicates]
        if triplets.shape[1:] == (3,):
            triplets = triplets + self._conventions.triplet_shift
        if triplets.size and (
            triplets.shape[1:] != (3,) or (triplets < 1).any() or (triplets > highest).any()
        ):
            raise CacheError(
                "the training triplets must be rows of subject class, object class, predicate, from 1"
            )
        return triplets.astype(np.int32).reshape(-1, 3)
