"""The tables of one evaluation as text, for the terminal and for the report."""

from collections.abc import Callable, Sequence

import pandas as pd
from rich import box
from rich.table import Table
from rich.text import Text

from sbg.core.console import say, stdout
from sbg.evaluate.notes import limiting_notes, verdict
from sbg.evaluate.results import Results
from sbg.evaluate.text import one_line
from sbg.evaluate.values import APPROXIMATE, Column, Method, as_text, cells_of, value_frame
from sbg.metrics.scores import Key


class Grids:
    """Some `methods` of `results` in several tables. `escape` and `bold` are the arguments of `as_text`."""

    def __init__(
        self,
        results: Results,
        methods: Sequence[Method],
        escape: Callable[[str], str] = one_line,
        bold: str = "{}",
    ) -> None:
        self.results, self.methods, self.escape, self.bold = results, methods, escape, bold

    def summary(self) -> pd.DataFrame:
        """Return the main metrics of each method, and its gain over the uncorrected model."""
        results = self.results
        table = self._text(value_frame(self.methods, results.summary_keys), results.summary_keys, rivals=[])
        table[f"{results.family.columns[2]} gain [95%]"] = self._differences_from(self.methods[0], "{}")
        return table

    def intervals(self, keys: Sequence[Key]) -> pd.DataFrame:
        """Return the metrics `keys` of each method, with their intervals."""
        return self._text(value_frame(self.methods, keys, self.results.resampling), keys)

    def groups(self) -> pd.DataFrame:
        return self.intervals([key for key in self.results.group_keys if key[1] == self.results.family.focus])

    def differences(self) -> pd.DataFrame:
        """Return each method's headline minus that of the uncorrected model, and of the best baseline."""
        table = pd.DataFrame({"method": [self.escape(method.name) for method in self.methods]})
        for baseline in (self.methods[0], self.results.best_baseline):
            table[f"minus {self.escape(baseline.name)}"] = self._differences_from(baseline, self.bold)
        return table

    def _differences_from(self, baseline: Method, bold: str) -> list[str]:
        """Return each method's difference in the headline, with its interval. A significant one is bold."""
        keys, texts = self.results.family.headline, []
        for method in self.methods:
            interval = self.results.headline_resampling.difference(method.seeds, baseline.seeds, keys)
            mark = "" if method.is_exact(*keys) and baseline.is_exact(*keys) else APPROXIMATE
            value = (bold if interval.is_significant else "{}").format(f"{mark}{interval.value:+z.1f}")
            texts.append(
                "" if method is baseline else f"{value} [{interval.low:+z.1f}, {interval.high:+z.1f}]"
            )
        return texts

    def _text(
        self, frame: pd.DataFrame, keys: Sequence[Key], rivals: list[str] | None = None
    ) -> pd.DataFrame:
        seeds = frame["seeds"].map(lambda count: f" ({count} seeds)" if count > 1 else "")
        frame = frame.drop(columns="seed_std").assign(task="", method=frame["method"] + seeds)
        cells = cells_of(frame, ["method"], [Column("", *key) for key in keys], rivals=rivals)
        return as_text(cells, self.escape, self.bold)


def show(text: pd.DataFrame, notes: Sequence[str]) -> None:
    """Print a table and its notes. The table keeps its full width, so that no number is cut."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in text.columns:
        is_label = heading.lower() in ("model", "test set", "method")
        table.add_column(Text(heading), justify="left" if is_label else "right")
    for row in text.to_numpy():
        table.add_row(*map(Text, row))
    table.width = stdout.measure(table, options=stdout.options.update_width(10_000)).maximum
    stdout.print(table, crop=False)
    for line in notes:
        say(line)


def show_results(results: Results, place: str, with_groups: bool = False) -> None:
    """Print the results of `sbg eval`, then the sentence `place` on where they are, and last the verdict.

    A baseline has several rows. Only the best of them is printed, because a method has to beat that row.
    """
    best_rows: dict[object, Method] = {}
    for method in results.methods.values():
        name = method.records[0].key.request if method.is_baseline else method.name
        if name not in best_rows or method.headline > best_rows[name].headline:
            best_rows[name] = method
    grids = Grids(results, list(best_rows.values()))
    say(results.title)
    show(grids.summary(), limiting_notes(results, grids.methods))
    if results.open_images_keys:
        show(grids.intervals(results.open_images_keys), [])
    if with_groups:
        show(grids.groups(), [results.group_rule])
    for line in filter(None, (place, verdict(results))):
        say(line)
