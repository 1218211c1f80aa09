"""`sbg plot`: one figure for a paper, from the results that `sbg eval` wrote."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from PIL import Image

from sbg.cache_schema import Cache
from sbg.core.conventions import require_choice
from sbg.core.errors import UserError
from sbg.core.files import replacing, require_replaceable
from sbg.corrections import Dlfe, LogitAdjust, Uncorrected
from sbg.corrections.names import DEFAULT_GENERATOR
from sbg.evaluate.evaluation import Evaluation
from sbg.evaluate.figures import charts
from sbg.evaluate.figures.before_and_after import Comparison, before_and_after
from sbg.evaluate.figures.style import FORMATS, POINTS_PER_INCH, render, styled
from sbg.evaluate.tables.caveats import caveats_of, omissions_of, warnings_of
from sbg.evaluate.tables.rows import Row, baselines_of, chosen_rows, rows_called, table_rows
from sbg.evaluate.text import all_listed, listed

COLUMN_WIDTH = 237.0
"""The width of one column of a two-column paper, in points."""
_FONT_SIZE = 7
_IMAGES = 2


class Drawing(NamedTuple):
    """A function that draws a figure, and the notes on that figure."""

    draw: Callable[[], Figure]
    notes: list[str]

    def write(self, out: Path) -> None:
        """Write the figure as PDF, SVG or PNG, as the ending of `out` says."""
        if (file_format := out.suffix.lower().removeprefix(".")) not in FORMATS:
            raise UserError(
                f"{out}: sbg writes figures as PDF, SVG or PNG; give a name that ends in .pdf, .svg or .png"
            )
        require_replaceable([out], "choose another file with --out")
        data, has_all_characters = render(self.draw, file_format, _FONT_SIZE)
        if not has_all_characters and file_format != "svg":
            raise UserError(
                f"{out}: the figure's font lacks some characters of the names; "
                "write an SVG file, or change the names with --rename"
            )
        with replacing(out) as scratch:
            scratch.write_bytes(data)


@dataclass(frozen=True)
class Plot:
    """The options of `sbg plot`. Each method returns the `Drawing` of one kind of figure.

    Attributes:
        loaded: the results, by their folders.
        rows, rename, baseline: the same as in a table's `Selection`.
        k: the K of the recalls. The default is 100, or 1 if the results have only accuracy metrics.
        width: the width of the figure in points. The text has the right size at that width.
    """

    loaded: Mapping[Path, Evaluation]
    rows: Sequence[str] = ()
    rename: Sequence[str] | Mapping[str, str] = ()
    baseline: str | None = None
    k: int | None = None
    width: float = COLUMN_WIDTH

    def tradeoff(self) -> Drawing:
        """Draw R against mR. By default, rows at other strengths are left out, as they lie on the curves."""
        rows = self._chosen(default=lambda row: row.key.strength is None)
        k = self._checked_k(rows)
        notes = self._notes(rows)
        if lacking := [str(folder) for folder, results in self.loaded.items() if not results.curves]:
            notes.append(
                f"The results in {', '.join(lacking)} have no curves of R against mR, "
                "so only their points are drawn. To get the curves, run `sbg eval` without --no-report."
            )
        return Drawing(lambda: charts.tradeoff(rows, k, self._inches), notes)

    def per_predicate(self) -> Drawing:
        """Draw each predicate's recall, or its difference from the baseline."""
        rows, baselines = self._chosen(default=is_shown_by_predicate), {}
        if self.baseline:
            named, baselines = rows_called(self.baseline, self._rows), baselines_of(self._rows, self.baseline)
            if unpaired := [row.model for row in rows if row not in baselines and row not in named]:
                raise UserError(
                    f"{unpaired[0]} cannot be compared with the baseline {self.baseline}, "
                    "because their tasks, images or annotations differ; "
                    "choose another --baseline, or other rows with --row"
                )
            if not (baselines := {row: baselines[row] for row in rows if row in baselines}):
                raise UserError(f"there is no row to compare with {self.baseline}; name one with --row")
            rows = list(baselines)
        drawn = [*dict.fromkeys([*rows, *baselines.values()])]
        k = self._checked_k(drawn)
        return Drawing(lambda: charts.per_predicate(rows, k, self._inches, baselines), self._notes(drawn))

    def examples(
        self,
        cache: Cache | Path | str,
        images: Sequence[str] = (),
        find_image: Callable[[str], Image.Image | None] | None = None,
    ) -> Drawing:
        """Draw images with the predicates of the baseline and of one row, each with its first seed.

        Args:
            cache: the cache that was scored, from which the boxes are read.
            images: ids or file names. The default is the two images that the row improves most.
            find_image: a function that returns the picture for an image id, or None if it has no picture.
        """
        rows = self._chosen(default=lambda row: (row.key.name, row.key.strength) == (DEFAULT_GENERATOR, None))
        baseline = baselines_of(self._rows, self.baseline or Uncorrected.method).get(rows[0])
        if len(rows) > 1 or baseline is None:
            raise UserError(
                "the figure of examples compares exactly one row with the baseline; "
                "name one row other than the baseline with --row"
            )
        (row,), results = rows, rows[0].results
        before, after = baseline.beside(row).seeds[0], row.beside(baseline).seeds[0]
        comparison = Comparison(results, before, after, (baseline.method, row.method))
        if comparison.before.predictions is None or comparison.after.predictions is None:
            raise UserError(
                "an older sbg wrote these results, and did not save the predicted predicates; "
                "run `sbg eval` again"
            )
        cache = cache if isinstance(cache, Cache) else Cache(cache)
        annotated = {image.image_id: image for image in cache.annotations(results.split)}
        is_same = cache.manifest(results.split).ground_truth == results.ground_truth_digest
        if not is_same or tuple(annotated) != results.ground_truth.image_ids:
            raise UserError(
                f"{cache.location} has other images or annotations than these results; "
                "use --cache to name the cache that the results came from"
            )

        ids = []
        for name in images:
            found = (
                [name]
                if name in annotated
                else [key for key, image in annotated.items() if image.file_name == name]
            )
            if len(found) != 1:
                raise UserError(
                    f"split {results.split} has {len(found) or 'no'} images called {name!r}; "
                    f"give --image the id of one image, such as {listed([*annotated][:3])}"
                )
            ids += found
        ids = ids or comparison.most_improved(_IMAGES)
        shown = [(annotated[key], find_image(key) if find_image else None) for key in ids]
        notes = warnings_of([baseline, row])  # The other notes are about metrics, which this figure lacks.
        if not images:
            notes.append(
                f"The images {all_listed(ids)} are those that {row.method} improves most, "
                "so they are not typical."
            )
        if absent := [image.image_id for image, picture in shown if picture is None]:
            notes.append(f"No picture was found for {all_listed(absent)}, so only the boxes are drawn.")
        return Drawing(lambda: before_and_after(comparison, shown, cache.header.classes, self._inches), notes)

    @property
    def _inches(self) -> float:
        return self.width / POINTS_PER_INCH

    @cached_property
    def _rows(self) -> list[Row]:
        keys = {folder: results.family.keys for folder, results in self.loaded.items()}
        return table_rows(self.loaded, keys, self.rename)

    def _chosen(self, default: Callable[[Row], bool]) -> list[Row]:
        """Return the named rows, or else the rows for which `default` is true, or else all rows."""
        rows = chosen_rows(self.rows, self._rows) or [*filter(default, self._rows)] or self._rows
        kinds = {
            (row.test_set, row.results.task, row.results.family, tuple(row.results.predicates))
            for row in rows
        }
        if len(kinds) > 1:
            raise UserError(
                "these rows are of different tasks or test sets, so one figure cannot compare them; "
                "give only folders or rows of one task and test set"
            )
        return rows

    def _checked_k(self, rows: Sequence[Row]) -> int:
        k = rows[0].results.family.focus if self.k is None else self.k
        for row in rows:
            if not 1 <= k <= (depth := min(scores.depth for scores in row.seeds)):
                raise UserError(
                    f"{row.method} was scored only for K from 1 to {depth}, so K = {k} cannot be drawn; "
                    "to score a larger K, use `sbg eval --k`"
                )
        return k

    def _notes(self, rows: Sequence[Row]) -> list[str]:
        """Return the notes on `rows`. A row that is out of date is named only if the user chose no rows."""
        omissions = [] if self.rows else omissions_of(self.loaded)
        return [*warnings_of(rows), *caveats_of(dict.fromkeys(rows, ())), *omissions]


def figure_of(results: Evaluation, figure: str, **options: Any) -> Figure:
    """Draw the figure that `Results.plot` describes."""
    require_choice("figure", figure, ("tradeoff", "per-predicate", "examples"))
    of_examples = {name: options.pop(name) for name in ("cache", "images", "find_image") if name in options}
    if (figure == "examples") != ("cache" in of_examples):
        raise UserError(
            "the figure `examples` needs the `cache` that was scored, and no other figure takes it"
        )
    plot = Plot({Path(): results}, **options)
    with styled(_FONT_SIZE):
        return getattr(plot, figure.replace("-", "_"))(**of_examples).draw()


def is_shown_by_predicate(row: Row) -> bool:
    """Return whether the per-predicate figure shows a row by default.

    Bars for every row would be too thin, so two baselines and the rows at other strengths are left out.
    """
    return row.key.strength is None and row.key.name not in (LogitAdjust.method, Dlfe.method)
