"""The rows of one run: which rows a correction has, and scoring those that have no current record."""

import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import xxhash
from pydantic import TypeAdapter, ValidationError

from sbg.cache_schema import Cache, Lineage
from sbg.cache_schema.lineage import generator_key, relative_path
from sbg.core.devices import pick_device
from sbg.core.errors import CannotFitError, UserError
from sbg.core.loops import long_loop
from sbg.corrections import Correction, fitting_splits
from sbg.corrections.tuning import tuned_on_val
from sbg.corrections.user_code import UserCode
from sbg.evaluate.records import Record, RowKey, Source, Strength, labels_of
from sbg.evaluate.stored_rows import Inputs
from sbg.metrics.open_images import is_open_images
from sbg.metrics.scorer import is_built_in
from sbg.metrics.scores import Scores
from sbg.metrics.scoring import ImageBatch, allowed_rankings, batches, score_rankings


@dataclass(frozen=True, eq=False)
class Row:
    """One seed of a row before it is scored. `origin` is the row's correction at its own strength."""

    key: RowKey
    origin: Correction
    cache: Cache
    lineage: Lineage

    @cached_property
    def correction(self) -> Correction:
        """`origin` at the row's strength. Reading it fits and tunes, and may raise `CannotFitError`."""
        train, val = fitting_splits(self.cache)
        origin, strength = self.origin, self.key.strength
        if not origin.is_fitted:
            origin.fit_on(train, val)
        if strength is None:
            return origin
        return tuned_on_val(origin, val) if strength == "val" else origin.with_strength(strength)

    def fitted(self) -> Correction:
        """Return `correction`, for a row that must not be left out."""
        try:
            return self.correction
        except CannotFitError as error:
            raise UserError(f"{self.label} cannot be fitted: {error}") from None

    @property
    def label(self) -> str:
        return labels_of([self.key])[0]

    @property
    def is_tuned(self) -> bool:
        return self.origin.tuning_strengths is not None and len(self.origin.tuning_strengths) > 0

    def labelled(self) -> Correction:
        """Return a copy of the fitted correction whose `method` is the row's label."""
        correction = copy(self.fitted())
        correction.method = self.label
        return correction

    def at(self, strength: Strength) -> "Row":
        """Return the row of the same correction at another strength."""
        if strength is not None and self.origin.strength is None:
            raise UserError(
                f"{self.key.name} has no strength, so it cannot be scored at @{strength}; "
                "a class of your own declares one with a line such as `strength = 1.0`"
            )
        if strength == "val" and not self.is_tuned:
            raise UserError(f"{self.key.name} is not tuned on val, because it has no `tuning_strengths`")
        return replace(self, key=self.key.model_copy(update={"strength": strength}))

    def declared_strengths(self) -> list[Strength]:
        """Return the strengths of the rows that the class asks for: its own, as published, and as tuned."""
        published = [] if self.origin.published_strength is None else [float(self.origin.published_strength)]
        return [None, *published, "val"] if self.is_tuned else [None, *published]


def new_rows(corrections: Sequence[Correction], cache: Cache, inputs: Inputs) -> list[Row]:
    """Return the row of each correction at its own strength, and refuse rows that nothing tells apart."""
    rows, run = [], uuid.uuid4().hex
    for correction in corrections:
        kind, used = type(correction), dict(inputs.splits)
        if is_built_in(kind):
            is_generator = isinstance(correction, torch.nn.Module)
            source = Source(kind="generator" if is_generator else "baseline", class_name=kind.__name__)
            used |= inputs.of_built_in_rows
            if (key := generator_key(f"{correction.method}-seed{correction.seed}")) in inputs.generators:
                used[key] = inputs.generators[key]
            if correction.is_fitted:
                used["fit"] = xxhash.xxh3_64_hexdigest(correction.to_bytes())
            used |= inputs.of_files(correction.input_digests)
        else:
            file = relative_path(path, inputs.folder) if (path := UserCode.of(kind).file) else None
            code = correction.code_digest() or xxhash.xxh3_64_hexdigest(f"{run} {id(kind)}".encode())
            source = Source(kind="own", class_name=kind.__name__, file=file, code=code)
        settings = correction.requested_settings()
        row_key = RowKey(name=correction.method, settings=settings, seed=correction.seed, source=source)
        rows.append(Row(row_key, correction, cache, Lineage(inputs=used)))
    for ((name, *_), seed), count in Counter((row.key.row, row.key.seed or 0) for row in rows).items():
        if count > 1:
            raise UserError(
                f"{count} corrections are called {name!r}, with the same settings and seed {seed}; "
                "give each correction its own name"
            )
    return rows


def at_further_strengths(
    originals: Sequence[Row], strengths: Sequence[float], stored: Sequence[Record]
) -> list[Row]:
    """Return the rows at `strengths`. A generator also keeps the strengths of its `stored` records."""
    adjustable, rows = [row for row in originals if row.origin.strength is not None], []
    if strengths and not adjustable:
        raise UserError(
            "--strength needs a generator or another correction that has a strength, but there is none; "
            "run `sbg train-bgan` first"
        )
    keys = (record.key for record in stored if record.key.source.kind != "own")
    earlier = {(key.name, key.strength) for key in keys if isinstance(key.strength, float)}
    for strength in sorted({*map(float, strengths), *(strength for _, strength in earlier)}):
        asked = [row for row in adjustable if strength in strengths or (row.key.name, strength) in earlier]
        # A seed that has this strength already is still needed for the mean, unless all seeds have it.
        differing = {row.key.row for row in asked if row.origin.strength != strength}
        rows += [
            row.at(strength)
            for row in asked
            if row.key.row in differing and strength not in row.declared_strengths()
        ]
    return rows


def score_rows(
    rows: Sequence[Row],
    stored: Sequence[Record],
    inputs: Inputs,
    depth: int,
    wmap: bool | None,
    with_curves: bool,
) -> tuple[list[Record], list[str]]:
    """Return the records of `rows`, and a note for each row that cannot be fitted and is left out.

    A row that sbg defines takes its `stored` record, if scoring the row again would give the same.

    Args:
        depth: how many entries of each list are ranked.
        wmap: whether to add the metrics of Open Images. With None, its predicates get them.
        with_curves: whether to score the curves of the trade-off figure too.
    """
    cache, split, notes = rows[0].cache, inputs.split, []
    rankings = allowed_rankings(cache.header, coverage := cache.manifest(split).coverage)
    if wmap is None:
        wmap = is_open_images(cache.header.predicates) and coverage in ("all", "best")
    first_seeds = {row.key.row: row for row in reversed(rows) if row.key.strength is None}.values()
    records: dict[Row, Record] = {}
    # Each row that is scored has its corrections by strength. The one under None is for the tables.
    wanted: dict[Row, dict[float | None, Correction]] = {}
    for row in rows:
        is_adjustable = row.origin.strength is not None and row.origin.curve_strengths is not None
        has_curve = with_curves and row in first_seeds and is_adjustable
        curve = sorted(map(float, row.origin.curve_strengths)) if has_curve else []
        for record in stored if row.key.source.kind != "own" else ():
            is_same = (record.key, record.lineage.inputs) == (row.key, row.lineage.inputs)
            has_metrics = (record.scores.depth, bool(record.scores.open_images)) == (depth, wmap)
            if is_same and has_metrics and (record.curve or not curve):
                records[row] = record
        try:
            if row not in records:
                wanted[row] = {None: row.correction} | {point: row.at(point).correction for point in curve}
        except CannotFitError as error:
            notes.append(f"{row.label if row.origin.is_fitted else row.key.name} is left out: {error}.")
    jobs = [
        (each, rankings if point is None else rankings[:1])
        for points in wanted.values()
        for point, each in points.items()
    ]
    if jobs:
        features = frozenset().union(*(row.origin.feature_arrays for row in wanted))
        parts = long_loop(cache.parts(split, features), f"Scoring {split}", len(cache.manifest(split).parts))
        seen = cache.seen_triplets()
        scored = iter(score_rankings(cache.header, parts, jobs, seen, wmap=wmap, depth=depth))
        for row, points in wanted.items():
            records[row] = _record(row, inputs, dict(zip(points, scored, strict=False)))
    return [records[row] for row in rows if row in records], notes


def _record(row: Row, inputs: Inputs, scores: dict[Any, Scores]) -> Record:
    correction, key, used, history = row.correction, row.key, row.lineage.inputs, []
    if key.source.kind == "own":  # Its files are known only now, because `fit` and `score` may import more.
        source = key.source.model_copy(update={"code": correction.code_digest() or key.source.code})
        key = key.model_copy(update={"source": source})
        used = used | inputs.of_files(UserCode.of(type(correction)).files | row.origin.input_digests)
    with suppress(ValidationError):  # A user's class may keep something else under this name.
        history = TypeAdapter(list[dict[str, float]]).validate_python(correction.history)
    own = scores.pop(None)
    return Record(
        key=key,
        scores=own,
        curve=scores and scores | {correction.strength: own},
        lineage=Lineage(settings=correction.used_settings(), inputs=used),
        remarks=[] if isinstance(key.strength, float) else list(map(str, correction.remarks)),
        caveats=list(map(str, row.origin.caveats())),
        fitted_splits=list(correction.lineage.splits if correction.lineage else ()),
        history=history if key.strength is None else [],
        parameters=correction.count_parameters(),
        fit_seconds=correction.fit_seconds and round(correction.fit_seconds, 3),
    )


def require_correction(given: Any) -> Correction:
    """Return `given` if it is a usable instance of a subclass of `Correction`, and refuse it otherwise."""
    if isinstance(given, type):
        raise UserError(f"{given.__name__} is a class; give an instance, {given.__name__}()")
    if not isinstance(given, Correction):
        raise UserError(f"{type(given).__name__} is not a correction; derive it from sbg.Correction")
    # With a replaced `score`, the instance would wrongly keep the name and upper bounds of its class.
    if "score" in vars(given):
        raise UserError(
            f"the `score` of {given.method} was replaced on the instance; override `score` in a subclass"
        )
    if isinstance(given.feature_arrays, str):
        raise UserError(
            f"{given.method}: `feature_arrays` must be a set, not a string; "
            f"write {{{given.feature_arrays!r}}}"
        )
    return given


@torch.no_grad()
def require_working_strength(row: Row, split: str) -> None:
    """Refuse a row of the user's if its correction gives the same scores at other strengths.

    The row would only repeat the correction's own row under another label.
    """
    origin, cache, strength = row.origin, row.cache, row.key.strength
    if strength is None or row.key.source.kind != "own":
        return
    strengths = origin.tuning_strengths if strength == "val" else [strength]
    others = [origin.with_strength(float(each)) for each in strengths if each != origin.strength]
    if not others:
        return
    for part in cache.parts(split, origin.feature_arrays):
        for images in batches(part, cache.header.logit_width, pick_device()):
            batch = ImageBatch(cache.header, images, pick_device())
            own = batch.score(origin)[0].clone() if len(images.pairs) else None
            if own is not None and any(not torch.equal(batch.score(other)[0], own) for other in others):
                return
    raise UserError(
        f"{row.label} has the same scores as {origin.method}, "
        "because sbg changes the strength without fitting again; "
        "read `self.strength` in `score`, or fit once for each value with --set strength=VALUE"
    )
