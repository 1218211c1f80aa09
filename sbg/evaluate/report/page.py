"""Writing report.html. The file contains its tables, figures and examples, and loads nothing else."""

import html
import re
from base64 import b64encode
from collections.abc import Callable, Collection
from io import BytesIO
from pathlib import Path

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from sbg.cache_schema import Cache
from sbg.corrections.names import DEFAULT_GENERATOR
from sbg.evaluate.figures import charts
from sbg.evaluate.figures.plot import is_shown_by_predicate
from sbg.evaluate.figures.style import render
from sbg.evaluate.grid import Grids
from sbg.evaluate.notes import verdict
from sbg.evaluate.report.examples import find_changes
from sbg.evaluate.results import Results
from sbg.evaluate.tables.rows import table_rows
from sbg.evaluate.text import one_line
from sbg.evaluate.values import TASK_TITLES

_THUMBNAIL_SIZE = 640, 384
_FIGURE_INCHES, _FONT_SIZE = 9, 9
# A table with a column for each method is cut into several, so that none is wider than the page.
_METHODS_ACROSS = 5
_CONFUSIONS = 10


def write_report(
    out: Path,
    results: Results,
    cache: Cache,
    given: Collection[str],
    find_image: Callable[[str], Image.Image | None] | None,
) -> None:
    """Write the figures and report.html. `given` are the names of the corrections that this run was given."""
    figures = _draw_figures(results)
    for name, svg in figures.items():
        (out / name).write_bytes(svg)

    # Examples are shown for the default recipe and for this run's `--method`, or else for the last method.
    methods = list(results.methods.values())
    keys = {
        method.name: method.records[0].key
        for method in methods[1:]
        if method.records[0].key.strength is None and method.seeds[0].predictions is not None
    }
    shown = [label for label, key in keys.items() if key.name == DEFAULT_GENERATOR][:1]
    shown += [label for label, key in keys.items() if key.name in given and key.source.kind != "generator"]
    images = cache.annotations(results.split)
    changes = [
        change
        for label in shown or list(keys)[-1:]
        for change in find_changes(results, images, results.methods[label].seeds[0])
    ]
    image_ids = {example.image.image_id for change in changes for example in change.examples}
    thumbnails = {key: _thumbnail(image) for key in image_ids if find_image and (image := find_image(key))}

    environment = Environment(
        loader=PackageLoader("sbg.evaluate.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(with_code=_with_code, table=_table)
    grids = Grids(results, methods, _escape, "<strong>{}</strong>")
    by_method = grids.intervals([*results.keys, *results.group_keys]).set_index("method")
    intervals = by_method.T.rename_axis(index="metric", columns=None)
    starts = range(0, len(methods), _METHODS_ACROSS)
    page = environment.get_template("report.html.jinja").render(
        results=results,
        task=TASK_TITLES[results.task],
        verdict=verdict(results),
        grids=grids,
        intervals=[intervals.iloc[:, start : start + _METHODS_ACROSS].reset_index() for start in starts],
        confusions=_confusions(results),
        figures={name: b64encode(svg).decode() for name, svg in figures.items()},
        changes=changes,
        thumbnails=thumbnails,
    )
    (out / "report.html").write_bytes(page.encode())


def _draw_figures(results: Results) -> dict[str, bytes]:
    """Return each SVG figure by its file name. training.svg is drawn only if a correction has a `history`."""
    rows, k = table_rows({Path(): results}, {Path(): ()}), results.family.focus
    by_predicate = list(filter(is_shown_by_predicate, rows))
    painters = {
        "tradeoff.svg": lambda: charts.tradeoff(rows, k, _FIGURE_INCHES),
        "per_predicate.svg": lambda: charts.per_predicate(by_predicate, k, _FIGURE_INCHES),
    }
    trained = [method for method in results.methods.values() if any(each.history for each in method.records)]
    if trained:
        painters["training.svg"] = lambda: charts.training(trained, _FIGURE_INCHES)
    return {name: render(paint, "svg", _FONT_SIZE)[0] for name, paint in painters.items()}


def _confusions(results: Results) -> dict[str, dict[str, pd.DataFrame]]:
    """Return two tables for each correction, with the commonest confusions `before` and `after` it.

    If the results have no correction, there is only the table `before` of the uncorrected model.
    """

    def commonest(frame: pd.DataFrame, side: str) -> pd.DataFrame:
        frame = frame[frame[f"count_{side}"] > 0].nlargest(_CONFUSIONS, f"count_{side}")
        names = frame[["true_predicate", "predicted_predicate"]].map(_escape)
        counts = frame[["true_count", "count_before", "count_after"]].map(
            lambda count: f"{count:,.1f}".removesuffix(".0")
        )
        return names.join(counts).set_axis(["true", "predicted", "relations", "before", "after"], axis=1)

    frames = {
        str(name): frame for name, frame in results.confusions(_CONFUSIONS).groupby("method", sort=False)
    }
    if len(results.methods) == 1:
        return {name: {"before": commonest(frame, "before")} for name, frame in frames.items()}
    frames.pop(results.scores[0].method, None)
    return {
        name: {side: commonest(frame, side) for side in ("before", "after")} for name, frame in frames.items()
    }


def _escape(text: str) -> str:
    return html.escape(one_line(text))


def _table(text: pd.DataFrame) -> str:
    """Convert a table of text that is already escaped to HTML."""
    return f'<div class="wide">{text.to_html(index=False, escape=False, border=0)}</div>'


def _with_code(note: str) -> str:
    """Convert a note to HTML, and set the words between backticks as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(note))


def _thumbnail(image: Image.Image) -> str:
    """Return a small JPEG in base64. The image's metadata is left out, because people share reports."""
    small, file = image.convert("RGB"), BytesIO()
    small.thumbnail(_THUMBNAIL_SIZE)
    small.info = {}
    small.save(file, "JPEG")
    return b64encode(file.getvalue()).decode()
