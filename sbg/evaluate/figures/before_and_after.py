"""The figure of examples: images with the predicate of each relation, before and after a correction."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from sbg.cache_schema.images import AnnotatedImage
from sbg.core.tags import place_tags, text_width
from sbg.evaluate.evaluation import Evaluation
from sbg.evaluate.figures.style import NotebookFigure, short_label
from sbg.metrics.scores import Scores

_RELATIONS_PER_IMAGE = 4
_PANEL_INCHES = 3.2
_LONGEST_SIDE = 1200
_RIGHT, _WRONG = "#007a5a", "#b84f00"
_BOX_COLOURS = ("#f0e442", "#56b4e9", "#e69f00", "#cc79a7", "#7fd8be", "#dddddd", "#b8a9ff", "#ffb3a7")


class Comparison(NamedTuple):
    """The scores of one seed of the baseline and of one seed of a correction, with their `names`."""

    results: Evaluation
    before: Scores
    after: Scores
    names: tuple[str, str]

    def changes(self) -> np.ndarray:
        """Return for each relation 1 if its best predicate became right, -1 if it became wrong, or else 0.

        An exact repeat of an earlier relation gets 0.
        """
        ground_truth = self.results.ground_truth
        was_right, is_right = (
            scores.predictions == ground_truth.predicates for scores in (self.before, self.after)
        )
        return (np.asarray(is_right, dtype=int) - was_right) * ground_truth.is_distinct

    def most_improved(self, count: int) -> list[str]:
        """Return the ids of the `count` images with the largest sum of `changes`."""
        ground_truth = self.results.ground_truth
        gains, annotated = np.bincount(ground_truth.images, self.changes()), np.unique(ground_truth.images)
        best = annotated[np.argsort(-gains[annotated], kind="stable")[:count]]
        return [ground_truth.image_ids[index] for index in best]

    def shown_relations(self, image_id: str) -> np.ndarray:
        """Return the indices of the image's relations to draw. Those with a changed predicate come first."""
        ground_truth = self.results.ground_truth
        is_of_image = ground_truth.images == ground_truth.image_ids.index(image_id)
        indices = np.flatnonzero(is_of_image & ground_truth.is_distinct)
        is_unchanged = np.asarray(self.before.predictions == self.after.predictions)[indices]
        return indices[np.argsort(is_unchanged, kind="stable")][:_RELATIONS_PER_IMAGE]


def before_and_after(
    comparison: Comparison,
    images: Sequence[tuple[AnnotatedImage, Image.Image | None]],
    classes: Sequence[str],
    width: float,
) -> Figure:
    """Draw each image above a table of its relations. `classes` has the background at index 0."""
    columns = max(1, min(len(images), int(width / _PANEL_INCHES)))
    panel_width, line_height = width / columns, 1.3 * mpl.rcParams["font.size"] / 72
    characters = int(panel_width / (0.46 * line_height))
    panels = [_Panel(comparison, *image, classes, characters) for image in images]
    lines = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    heights = []
    for line in lines:
        heights.append(
            panel_width * min(0.7, max(panel.image.size[1] / panel.image.size[0] for panel in line))
        )
        heights.append(line_height * (1 + max(panel.text_lines for panel in line)))
    figure = NotebookFigure(figsize=(width, sum(heights)))
    grid = figure.add_gridspec(
        len(heights),
        columns,
        height_ratios=heights,
        left=0.01,
        right=0.99,
        top=0.995,
        bottom=0,
        hspace=0,
        wspace=0.04,
    )
    for index, panel in enumerate(panels):
        line_number, column = divmod(index, columns)
        axes = figure.add_subplot(grid[2 * line_number, column])
        panel.draw_picture(axes, np.array(axes.bbox.size) * 72 / figure.dpi)
        panel.draw_table(
            figure.add_subplot(grid[2 * line_number + 1, column]), heights[2 * line_number + 1] / line_height
        )
    return figure


class _Panel:
    """One image, with a line of text for each relation that is shown."""

    _COLUMN_STARTS = (0.0, 0.46, 0.73, 1.0)

    def __init__(
        self,
        comparison: Comparison,
        image: AnnotatedImage,
        picture: Image.Image | None,
        classes: Sequence[str],
        characters: int,
    ) -> None:
        self.image, self._picture = image, picture
        ground_truth, indices = comparison.results.ground_truth, comparison.shown_relations(image.image_id)
        first_index = np.searchsorted(ground_truth.images, ground_truth.image_ids.index(image.image_id))
        relations = image.relations[indices - first_index].tolist()
        labels = {
            box: short_label(classes[image.labels[box]]) for relation in relations for box in relation[:2]
        }
        # Objects of one class are numbered, so that the text says which box it means.
        self._names = {}
        for box, label in labels.items():
            namesakes = [other for other in labels if labels[other] == label]
            self._names[box] = label if len(namesakes) == 1 else f"{label} {namesakes.index(box) + 1}"

        predicates = ["(no pair)", *map(short_label, comparison.results.predicates)]
        table = [[(heading, "black") for heading in ("Annotated", *map(short_label, comparison.names))]]
        for index, (subject, object_, true) in zip(indices, relations, strict=True):
            table.append([(f"{self._names[subject]} – {predicates[true]} – {self._names[object_]}", "black")])
            for scores in (comparison.before, comparison.after):
                assert scores.predictions is not None
                mark, colour = ("✓", _RIGHT) if scores.predictions[index] == true else ("✗", _WRONG)
                table[-1].append((f"{mark} {predicates[scores.predictions[index]]}", colour))
        widths = np.diff(self._COLUMN_STARTS) * characters
        self._table = [
            [
                (textwrap.fill(text, max(int(room) - 1, 1), subsequent_indent="  "), colour)
                for (text, colour), room in zip(line, widths, strict=True)
            ]
            for line in table
        ]
        self._line_counts = [1 + max(text.count("\n") for text, _ in line) for line in self._table]
        self.text_lines = sum(self._line_counts)

    def draw_picture(self, axes: Axes, room: np.ndarray) -> None:
        """Draw the image with its boxes. `room` is the width and the height of `axes` in points."""
        width, height = self.image.size
        if self._picture:
            picture = self._picture.convert("RGB")
            picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
            axes.imshow(picture, extent=(0, width, height, 0))
        else:
            axes.add_patch(Rectangle((0, 0), width, height, color="#555555"))
        scale, font_size = min(room[0] / width, room[1] / height), mpl.rcParams["font.size"]
        boxes, tag_height = self.image.boxes[list(self._names)], 1.4 * font_size
        # The tags are placed around boxes that keep a distance from the top and the bottom of the image.
        anchors = boxes * scale - [0, tag_height] * 2
        anchors[:, 1::2] = anchors[:, 1::2].clip(0, max(height * scale - 2 * tag_height, 0))
        widths = [text_width(name, font_size) + 3 for name in self._names.values()]
        tags = (place_tags(anchors, widths, width * scale, tag_height) + [0, tag_height] * 2) / scale
        for (x1, y1, x2, y2), tag, name, colour in zip(
            boxes.tolist(), tags, self._names.values(), _BOX_COLOURS, strict=False
        ):
            axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=colour, linewidth=1.2))
            x, y = (tag[:2] + tag[2:]) / 2
            axes.text(
                x, y, name, ha="center", va="center", bbox={"facecolor": colour, "linewidth": 0, "pad": 0.8}
            )
        axes.set(xlim=(0, width), ylim=(height, 0), aspect="equal")
        axes.set_axis_off()

    def draw_table(self, axes: Axes, lines: float) -> None:
        top = 0.3
        for index, (line, count) in enumerate(zip(self._table, self._line_counts, strict=True)):
            for (text, colour), start in zip(line, self._COLUMN_STARTS, strict=False):
                axes.text(start, top, text, color=colour, va="top", weight="normal" if index else "bold")
            top += count
        axes.set(xlim=(0, 1), ylim=(lines, 0))
        axes.set_axis_off()
