"""An image with its boxes, beside its graph before and after the correction. Lengths are in points."""

from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, Rectangle
from numpy.typing import NDArray
from PIL import Image

from sbg.core.scene_graph import Relation, SceneGraph
from sbg.core.tags import place_tags, text_width
from sbg.predict.canvas import CHANGED, DPI, GREY, INK, plain_text, save, shortened
from sbg.predict.images import ImageLike, rgb_image

MOST_RELATIONS = 8
_SURE_OBJECT_SCORE = 0.5
# A sure object that covers this share of the image is always boxed. Smaller ones only fill up the drawing.
_LARGE_SHARE = 0.02
_ENOUGH_OBJECTS, _MOST_OBJECTS = 8, 30

_MARGIN, _COLUMN_GAP, _HEADING = 16, 30, 44
_SMALLEST_IMAGE, _LARGEST_IMAGE = 240, 400
_ROW, _NODE_HEIGHT = 36, 22
_FAINT = "#5c6169"
# Dark enough for white text, and none of them near the orange of a changed predicate.
_COLOURS = (
    *("#1f6fc5", "#1b8a4b", "#8e44ad", "#c2185b", "#00838f"),
    *("#6d4c41", "#3f3fb0", "#6b7a12", "#455a64", "#b3261e"),
)
_TAG_HEIGHT = 14


def draw_graph(
    image: ImageLike,
    graph: SceneGraph,
    path: Path | str,
    top: int | None = None,
    min_score: float | None = None,
) -> None:
    """Draw an image with its boxes beside its scene graph, and save the drawing.

    The drawing shows at most 8 confident relations. If a correction changed one of their predicates, the same
    pairs are drawn before and after the correction, and the changes are orange.

    Args:
        image: The image of the graph, in any form that `Predictor.graph` takes.
        graph: The scene graph to draw.
        path: The file to write. Its suffix, such as `.png` or `.pdf`, gives the format.
        top: Only this many of the best relations are considered. By default, all are.
        min_score: If it is given, the relations that reach this score are drawn in place of the confident
            relations.

    Raises:
        UserError: If the image cannot be read.
    """
    image = rgb_image(image)
    relations = relations_to_draw(graph, top, min_score)
    rows = objects_to_draw(graph, relations, image.size, min_score)
    colours = dict(zip(rows, cycle(_COLOURS), strict=False))
    names = {row: shortened(graph.object_name(row)) for row in colours}
    panels = _panels(graph, relations)
    when_empty = "No relation is likely enough" if min_score is None else f"No relation reaches {min_score:g}"
    if not len(graph.pairs):
        when_empty = graph.headline().capitalize()
    texts = [text for panel in panels for text in (panel.subtitle, *panel.predicates)]

    with plain_text([*names.values(), *texts]):
        diagram = _Diagram(relations, names, colours, panels, when_empty)
        diagram_height = _HEADING + _ROW * max(len(relations), 1)
        side = min(max(*image.size, diagram_height, _SMALLEST_IMAGE), _LARGEST_IMAGE)
        scale = side / max(image.size)
        boxes = graph.boxes[rows].clip(0, image.size * 2) * scale
        has_scores = (graph.object_scores < 1).any()  # Given boxes and labels all have the score 1.
        captions = [names[row] + f"  {graph.object_scores[row]:.2f}" * bool(has_scores) for row in rows]
        tags = place_tags(
            boxes, [text_width(caption, 9) + 8 for caption in captions], image.width * scale, _TAG_HEIGHT
        )
        left = _MARGIN + tags[:, 2].max(initial=image.width * scale) + _COLUMN_GAP
        width = left + len(panels) * (diagram.width + _COLUMN_GAP) - _COLUMN_GAP + _MARGIN
        height = 2 * _MARGIN + max(image.height * scale, diagram_height, *tags[:, 3] - _TAG_HEIGHT)
        figure = Figure(figsize=(width / 72, height / 72))
        axes = figure.add_axes((0, 0, 1, 1))
        _draw_image(axes, image, scale)
        for box, tag, caption, colour in zip(boxes, tags, captions, colours.values(), strict=True):
            _draw_box(axes, box + _MARGIN, tag + _MARGIN, caption, colour)
        for position, panel in enumerate(panels):
            diagram.draw(axes, panel, left + position * (diagram.width + _COLUMN_GAP))
        axes.set(xlim=(0, width), ylim=(height, 0))
        axes.set_axis_off()
        save(figure, Path(path))


def relations_to_draw(
    graph: SceneGraph, top: int | None = None, min_score: float | None = None
) -> list[Relation]:
    """Return the best confident relations, grouped by subject.

    If two objects have the same predicate in both directions, such as "near", only the better one is kept.
    """
    distinct: dict[tuple[frozenset[int], int], Relation] = {}
    for relation in graph.confident_relations(top, min_score):
        distinct.setdefault((frozenset((relation.subject, relation.object)), relation.predicate), relation)
    relations = list(distinct.values())[:MOST_RELATIONS]
    subjects = [relation.subject for relation in relations]
    return sorted(relations, key=lambda relation: subjects.index(relation.subject))


def objects_to_draw(
    graph: SceneGraph, relations: list[Relation], size: tuple[int, int], min_score: float | None = None
) -> list[int]:
    """Return the indices of the objects in `relations` and of other sure objects, the largest first."""
    related = {row for relation in relations for row in (relation.subject, relation.object)}
    shares = (graph.boxes[:, 2:] - graph.boxes[:, :2]).prod(axis=1) / (size[0] * size[1])
    by_size = np.argsort(-shares, kind="stable")
    drawn = set(related)
    for row in by_size[graph.object_scores[by_size] >= max(_SURE_OBJECT_SCORE, min_score or 0)].tolist():
        if len(drawn) < (_MOST_OBJECTS if shares[row] >= _LARGE_SHARE else _ENOUGH_OBJECTS):
            drawn.add(row)
    return [row for row in by_size.tolist() if row in drawn]


def _draw_image(axes: Axes, image: Image.Image, scale: float) -> None:
    width, height = image.width * scale, image.height * scale
    pixels = (max(1, round(width * DPI / 72)), max(1, round(height * DPI / 72)))
    shown = image.resize(pixels, Image.Resampling.LANCZOS, reducing_gap=3)
    axes.imshow(shown, extent=(_MARGIN, _MARGIN + width, _MARGIN + height, _MARGIN), aspect="auto")


def _draw_box(axes: Axes, box: NDArray, tag: NDArray, caption: str, colour: str) -> None:
    for line_colour, line_width in (("white", 3.2), (colour, 1.8)):
        axes.add_patch(
            Rectangle(tuple(box[:2]), *box[2:] - box[:2], fill=False, color=line_colour, linewidth=line_width)
        )
    axes.add_patch(Rectangle(tuple(tag[:2]), *tag[2:] - tag[:2], color=colour, linewidth=0, zorder=3))
    axes.text(tag[0] + 4, tag[3] - 4, caption, color="white", size=9, zorder=4)
    if tag[3] < box[1] - 1 or tag[1] > box[3] + 1:  # The tag had to move away, so a line leads to its box.
        centre = (tag[:2] + tag[2:]) / 2
        axes.plot(*zip(centre, centre.clip(box[:2], box[2:]), strict=True), color=colour, linewidth=1.2)


@dataclass(frozen=True)
class _Panel:
    title: str
    subtitle: str
    predicates: list[str]
    scores: list[float]
    changed: list[bool]


def _panels(graph: SceneGraph, relations: list[Relation]) -> list[_Panel]:
    model, unmarked = shortened(graph.model), [False] * len(relations)
    source = f"{model} + {graph.method}" if graph.method else model
    after = (
        [shortened(graph.predicates[relation.predicate]) for relation in relations],
        [relation.score for relation in relations],
    )
    changed = [relation.predicate != relation.uncorrected_predicate for relation in relations]
    if not any(changed):
        return [_Panel("Scene graph", source, *after, unmarked)]
    before = [shortened(graph.predicates[relation.uncorrected_predicate]) for relation in relations]
    return [
        _Panel("Before", model, before, [relation.uncorrected_score for relation in relations], unmarked),
        _Panel("After", f"{source}, {sum(changed)} changed", *after, changed),
    ]


class _Diagram:
    """The graph as a diagram with one line for each relation: subject node, arrow and object node.

    The arrows of one subject branch from a single node.
    """

    def __init__(
        self,
        relations: list[Relation],
        names: dict[int, str],
        colours: dict[int, str],
        panels: list[_Panel],
        when_empty: str,
    ) -> None:
        self.relations, self.names, self.colours, self.when_empty = relations, names, colours, when_empty
        self.subject_width = (
            max((text_width(names[relation.subject]) for relation in relations), default=0) + 16
        )
        self.object_width = (
            max((text_width(names[relation.object]) for relation in relations), default=0) + 16
        )
        predicates = (name for panel in panels for name in panel.predicates)
        arrow_width = max((text_width(name, weight="bold") for name in predicates), default=60) + 34
        subtitles = (text_width(panel.subtitle, 9) for panel in panels)
        self.width = max(
            self.subject_width + arrow_width + self.object_width,
            *subtitles,
            0 if relations else text_width(when_empty),
        )

    def draw(self, axes: Axes, panel: _Panel, left: float) -> None:
        axes.text(left, _MARGIN + 12, panel.title, color=INK, size=13, weight="bold")
        axes.text(left, _MARGIN + 27, panel.subtitle, color=_FAINT, size=9)
        axes.plot([left, left + self.width], [_MARGIN + 35] * 2, color="#d5d8dd", linewidth=0.8)
        if not self.relations:
            axes.text(left, _MARGIN + _HEADING + 16, self.when_empty, color=GREY)
        start = left + self.subject_width
        fork, end = start + 10, left + self.width - self.object_width
        subject_heights: dict[int, float] = {}
        for position, relation in enumerate(self.relations):
            y = _MARGIN + _HEADING + _ROW * (position + 0.5)
            if subject_heights.setdefault(relation.subject, y) == y:
                self._draw_node(axes, relation.subject, left, y, self.subject_width)
            self._draw_node(axes, relation.object, end, y, self.object_width)
            root = subject_heights[relation.subject]
            is_changed = panel.changed[position]
            colour = CHANGED if is_changed else GREY
            axes.plot([start, fork, fork], [root, root, y], color=GREY, linewidth=1.2, zorder=1)
            axes.plot([fork, end - 6], [y, y], color=colour, linewidth=1.2)
            axes.fill([end - 8, end - 1, end - 8], [y - 3.5, y, y + 3.5], color=colour, linewidth=0)
            text_style = {"color": CHANGED, "weight": "bold"} if is_changed else {"color": INK}
            axes.text((fork + end) / 2 - 3, y - 5, panel.predicates[position], text_style, ha="center")
            axes.text(
                (fork + end) / 2 - 3,
                y + 11,
                f"{panel.scores[position]:.2f}",
                color=_FAINT,
                size=8,
                ha="center",
            )

    def _draw_node(self, axes: Axes, row: int, x: float, y: float, width: float) -> None:
        corner, shape = (x, y - _NODE_HEIGHT / 2), "round,pad=0,rounding_size=6"
        axes.add_patch(FancyBboxPatch(corner, width, _NODE_HEIGHT, shape, color=self.colours[row], zorder=2))
        axes.text(x + width / 2, y + 4, self.names[row], color="white", ha="center")
