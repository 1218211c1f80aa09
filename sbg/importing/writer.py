"""`CacheWriter`, which writes a cache from any model's inference loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from sbg.cache_schema import Cache, Header, Lineage, Manifest, Part, Projection, SplitWriter
from sbg.cache_schema.header import ScoreKind, Task
from sbg.cache_schema.images import AnnotatedImage, unpack_images
from sbg.cache_schema.part import COLUMNS, Array
from sbg.cache_schema.record import as_numpy
from sbg.cache_schema.split_writer import PART_BYTES, PART_IMAGES, check_split_name
from sbg.cache_schema.tables import COMPACT_FEATURE_WIDTH
from sbg.core.conventions import flag
from sbg.core.errors import CacheError
from sbg.importing.commit import commit
from sbg.importing.plan import UNNAMED_MODEL, StagedSplit, joined_header, stated_header
from sbg.importing.validation import Conventions, OutputValidator

# This many images are enough to show a wrong convention, so a long loop can be stopped before its end.
_IMAGES_TO_JUDGE_EARLY = 500


class CacheWriter:
    """A writer that stores one split of a model's outputs in a cache, image by image.

    Use it as a context manager, and call `add` or `add_triplets` for each image. The split is committed only
    when the `with` block ends without an error. The writer keeps at most one part and the split's ground
    truth in memory.

    The writer refuses a split that shares images with train or val. It also refuses outputs that seem to
    follow another convention than sbg's, unless one of these keywords declares the convention:

    - `probabilities`: True if `logits` holds probabilities. False states that it holds logits or
      log-probabilities, even if they look like probabilities.
    - `background`: `"first"`, `"last"` or `"none"`, the column of the logits that stands for "no relation".
    - `box_format`, `gt_box_format`: the format of the model's boxes and of the ground-truth boxes. It is
      `"xyxy"`, `"xywh"` or `"cxcywh"`, with the prefix `normalized-` for fractions of the image.
    - `first_class`, `first_predicate`: 0 or 1, the number of the first real class and of the first real
      predicate. The default is 1.
    - `coverage`: `"all"` if the model chose its pairs without the ground truth, and otherwise `"annotated"`
      or `"sampled"`.

    Args:
        cache: the folder or the `s3://` address of the cache. The cache is created if it does not exist.
        split: the name of the split, such as `train`, `val` or `test`.
        task: `predcls`, `sgcls` or `sgdet`.
        classes: the names of the classes 1 to C. The list may start with the background.
        predicates: the names of the predicates 1 to P. The list may start with the background.
        model: the model's name in tables. The default is the name that the cache already has.
        score_kind: how logits become probabilities, `softmax` or `sigmoid`. The default is the kind of the
            cache's other splits, or else softmax. Logits without a background column do not default to
            softmax.
        has_background: whether the logits have a column for "no relation". That column is the first, unless
            `background` says otherwise.
        feature_width: the width to which wider union features are projected. None stores them whole.
        seen_triplets: (n, 3) subject class, object class and predicate of the triplets that were seen in
            training, for the zero-shot metrics. The default is the triplets of the split named `train`.
        drop_shared: whether to leave out the images that another split has. Without it, such images cause a
            refusal.
        allow_overlap: whether to keep such images, because they only look alike. Every table then shows a
            warning.
        allow_low_scores: whether to accept outputs that hardly ever match their ground truth. Every table
            then shows a warning.
        source: a digest of the outputs, if you have one. Writing a split again with the same digest is then
            not an error.
        notes: sentences to show with every table of this split.
        part_bytes: the size of a part in bytes. The default is 128 MB. Writing a part takes about four times
            its size in memory.
        **conventions: the keywords that are listed above, such as `probabilities=True` or
            `box_format="xywh"`.

    Attributes:
        manifest: the manifest of the split once the split is committed, and None before that.

    Raises:
        CacheError: if the name of the split or a convention is not valid, `cache` is a folder of other files,
            or the cache already has this split and no `source` is given. The end of the `with` block raises
            it if the split as a whole is refused.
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
        self._records: list[Part] = []
        self._pending_bytes, self._part_bytes = 0, part_bytes or PART_BYTES
        self._parts: dict[str, int] = {}
        self._images: list[AnnotatedImage] = []
        self._is_new_cache = False
        self._refusal: CacheError | None = None
        self.manifest: Manifest | None = None

        if (existing := Cache.find(cache)) and split in existing.splits() and not source:
            raise CacheError(f"{cache} already has a split {split}; write these outputs to a new cache")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self.discard()

    def add(self, *, image_id: str | int, union_features: Any = None, **arrays: Any) -> None:
        """Add the model's outputs and the ground truth of one image.

        Arrays may be lists, numpy arrays or tensors on any device, and they are copied. Boxes are x1, y1, x2,
        y2 in the image's pixels, and classes and predicates count from 1, unless the writer was given another
        convention. Indices count from 0 within the image.

        Every image needs these keywords:

        - `size`: the width and the height of the image.
        - `gt_boxes`, `gt_labels`: the (G, 4) ground-truth boxes and their (G,) classes.
        - `gt_relations`: (R, 3) subject, object and predicate. Subject and object are indices into
          `gt_boxes`.
        - `pairs`: (n, 2) subject and object, as indices into `boxes`, or into `gt_boxes` if `boxes` is not
          given. Any set of distinct pairs is allowed.
        - `logits`: (n, P + 1), or (n, P) without a background column.

        These keywords describe the model's objects after its post-processing:

        - `labels`, `scores`: the (N,) predicted classes and their (N,) scores. SGCls and SGDet need them.
        - `boxes`: the (N, 4) detected boxes. SGDet needs them.

        Args:
            image_id: the id of the image. Error messages name the image by this id.
            union_features: (n, width) the union feature of each pair. Give it for every image or for none.
            **arrays: the keywords that are listed above. `file_name` is optional, and so are the other arrays
                of docs/reference/cache.md.

        Raises:
            CacheError: if an array is not valid, the outputs do not fit the cache, the images so far show a
                convention that was not declared, or the split is already closed or refused.
            TypeError: if a required keyword is missing, or a keyword is unknown.
        """
        if self._refusal:
            raise self._refusal
        if self.manifest is not None:
            raise CacheError(
                f"{self._location}: split {self._split} is already closed; "
                "add every image before the `with` block ends"
            )
        features = None if union_features is None else as_numpy(union_features)
        if features is not None and features.ndim != 2:
            raise CacheError(
                f"image {image_id}: union_features has shape {features.shape}, "
                "but the shape must be (pairs, width)"
            )
        if self._writer is None:
            columns = as_numpy(arrays.get("logits", ())).shape[1:]
            self._settle_header(columns[0] if columns else 0, 0 if features is None else features.shape[1])
        if features is not None and self._projection is not None:
            if features.shape[1] != len(self._projection.mean):
                raise CacheError(
                    f"image {image_id}: union_features has {features.shape[1]} columns, "
                    f"but {self._location} was made from features with {len(self._projection.mean)} columns; "
                    "give features of that width, or choose another cache"
                )
            with np.errstate(invalid="ignore", over="ignore"):
                features = self._projection(features)
        self._keep(self._validator.record(self._header, image_id, arrays | {"union_features": features}))

    def add_triplets(self, *, boxes: Any, labels: Any, scores: Any, logits: Any, **arrays: Any) -> None:
        """Add one image from a one-stage model, in which each of n triplets has its own two boxes.

        Args:
            boxes: (n, 2, 4) the subject's box and the object's box of each triplet.
            labels: (n, 2) the classes of the subject and of the object.
            scores: (n, 2) the scores of the subject and of the object.
            logits: (n, P + 1) the predicate logits of each triplet, or (n, P) without a background column.
            **arrays: the other keywords of `add`, except `pairs`. `image_id`, `size`, `gt_boxes`, `gt_labels`
                and `gt_relations` are required.

        Raises:
            CacheError: if `boxes`, `labels` or `scores` has a wrong shape, or for any reason that `add`
                lists.
        """
        boxes, labels, scores = as_numpy(boxes), as_numpy(labels), as_numpy(scores)
        if boxes.shape[1:] != (2, 4) or not labels.shape == scores.shape == boxes.shape[:2]:
            raise CacheError(
                f"image {arrays.get('image_id')}: boxes must have shape (n, 2, 4), "
                "and labels and scores must have shape (n, 2)"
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
        """Write the remaining images, commit the split and return its manifest."""
        if self.manifest is None:
            staged = self.stage()
            with self._discarding_if_refused():
                self.manifest = commit(self._location, [staged], None)[self._split]
        return self.manifest

    def stage(self) -> StagedSplit:
        """Write the remaining images and check the split as a whole, without committing it."""
        if self._refusal:
            raise self._refusal
        if self._writer is None:
            raise CacheError(f"{self._location}: split {self._split} has no images; add at least one image")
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
        return replace(self.describe(self._images), coverage=coverage, lineage=lineage)

    def describe(self, images: Sequence[AnnotatedImage]) -> StagedSplit:
        """Describe this split for `plan_import`, as if it held `images`. Call `add` at least once first."""
        return StagedSplit(
            self._split,
            self._header,
            images,
            self._drop_shared,
            self._allow_overlap,
            self._source,
            self._parts,
            self._cache_tables,
            self._seen_triplets(),
        )

    def discard(self) -> None:
        """Delete what this writer stored, so that a refused or failed split leaves nothing behind."""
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
        """Make the header from the first image's number of logit `columns` and its width of features."""
        existing = Cache.find(self._location)
        stated = stated_header(existing) if existing else None
        score_kind = self._score_kind or (stated.score_kind if stated else None)
        width = min(full_width, self._widest_features or full_width)
        header = self._make_header(score_kind=score_kind, columns=columns).model_copy(
            update={"feature_width": width}
        )
        joined_header(stated, header, str(self._location))  # This refuses another model before the work.
        self._header, self._is_new_cache = header, existing is None
        self._validator = OutputValidator(header, self._conventions, is_kind_assumed=score_kind is None)
        self._seen_triplets()
        if existing and stated:
            self._projection = existing.projection()
        else:
            self._projection = Projection.random(full_width, width) if width < full_width else None
            self._cache_tables = self._projection.tables() if self._projection else {}
        if width < full_width and self._projection is None:
            raise CacheError(
                f"{self._location} was made from union features of width {width}, not {full_width}; "
                f"give features of width {width}, or choose another cache"
            )

    def _keep(self, record: Part) -> None:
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
            first = self._optional_arrays or {}
            name = min(name for name in optional | first if optional.get(name) != first.get(name))
            if name in optional and name in first:
                fault = f"has {optional[name][0]} columns, but it had {first[name][0]} in the first image"
            elif name in first:
                fault = "is missing, but it was given for the first image"
            else:
                fault = "is given, but it was missing for the first image"
            raise CacheError(
                f"image {record.image_ids[0]}: the array {name} {fault}; "
                "give every image the same optional arrays, with the same widths"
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
                f"split {self._split}: {evidence}; check that the outputs belong to these images, "
                "that the boxes are in the pixels of these images, "
                "and that the model and the ground truth use the same numbers for classes and predicates. "
                f"If the model really is this weak, say {flag('allow_low_scores')}"
            )

    def _seen_triplets(self) -> Array | None:
        """Check the triplets that the user gave, and return them with numbers that count from 1."""
        if (triplets := self._given_triplets) is None:
            return None
        highest = [len(self._header.classes) - 1] * 2 + [self._header.num_predicates]
        if triplets.shape[1:] == (3,):
            triplets = triplets + self._conventions.triplet_shift
        if triplets.size and (
            triplets.shape[1:] != (3,) or (triplets < 1).any() or (triplets > highest).any()
        ):
            raise CacheError(
                "the training triplets are not valid (`seen_triplets`, or train_triplets in an .npz); "
                "give rows of subject class, object class and predicate, "
                "with numbers from 1 to the number of classes or predicates"
            )
        return triplets.astype(np.int32).reshape(-1, 3)
