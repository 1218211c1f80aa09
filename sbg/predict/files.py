"""From image files and folders to a JSON graph and a drawing for each."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import networkx
import torch
from PIL.Image import Image
from PIL.Image import new as new_image

from sbg.cache_schema.lineage import relative_path
from sbg.core.errors import UserError
from sbg.core.files import is_made_from, move_files, numbered, scratch_folder, why_protected
from sbg.core.loops import long_loop
from sbg.core.scene_graph import SceneGraph
from sbg.datasets.image_files import file_digest
from sbg.datasets.images import IMAGE_SUFFIXES, has_further_frames
from sbg.predict.drawing import draw_graph
from sbg.predict.given_boxes import BoxesFile
from sbg.predict.images import rgb_image
from sbg.predict.labels import Label
from sbg.predict.pair_plot import draw_pair
from sbg.predict.predictor import GivenImage, Predictor

_GRAPH_SUFFIX, _PAIR_SUFFIX, _GRAPHML_SUFFIX = ".graph.png", ".pair.png", ".graphml"
# sbg cannot read these formats. Such images are listed anyway, so that the user gets an error for each.
_OTHER_SUFFIXES = frozenset({".avif", ".heic", ".heif", ".jxl"})


@dataclass(frozen=True)
class Outcome:
    """The result of `predict_files` for one image.

    An image that was skipped because it was already done has neither a graph nor a problem.

    Attributes:
        image: The path of the image.
        graph: The scene graph, or None if the image was skipped or has failed.
        written: The image's files in the output folder.
        problem: The message that says why the image has no graph, or why one of its files is missing.
        remarks: Anything else that the user should know about this image.
    """

    image: Path
    graph: SceneGraph | None = None
    written: tuple[Path, ...] = ()
    problem: str | None = None
    remarks: tuple[str, ...] = ()


def predict_files(
    predictor: Predictor,
    paths: Path | str | Iterable[Path | str],
    out: Path | str,
    boxes: BoxesFile | None = None,
    top: int = 20,
    pair: tuple[int, int] | None = None,
    min_score: float | None = None,
    graphml: bool = False,
    draw: bool = True,
    skip_done: bool = False,
) -> Iterator[Outcome]:
    """Write the files of `sbg predict` for each image: `<stem>.json` and `<stem>.graph.png`.

    The work is done while you iterate over the result, so nothing is written until then. An image that fails
    does not stop the others. A file in `out` is replaced only if sbg made it from the same image with the
    same model, and it is unchanged. Otherwise the new files get a number after their stem.

    Args:
        predictor: The predictor, as `load_predictor` returns it.
        paths: One or more image files or folders. Folders are searched at any depth. With an empty list, each
            entry of `boxes` is predicted without its image, which suits a model that reads no pixels.
        out: The output folder. It is created if it does not exist.
        boxes: Your own boxes for the images, as `BoxesFile.read` returns them.
        top: How many of the best relations the JSON file lists.
        pair: The indices of a subject and an object. If they are given, `<stem>.pair.png` plots the scores of
            that pair.
        min_score: The least score of a confident relation. By default, the predictor's rules decide.
        graphml: Whether to write `<stem>.graphml` too.
        draw: Whether to write `<stem>.graph.png`.
        skip_done: Whether to skip an image whose files were made from the same inputs and are unchanged.

    Yields:
        An `Outcome` for each image, with its `graph`, the files `written`, and any `problem` or `remarks`. An
            image that is skipped or fails may come before earlier images of its batch.

    Raises:
        UserError: If a folder has no images, the model needs boxes or labels that are not given, or `boxes`
            has an invalid label or an entry that fits several images.
    """
    images = list_images(map(Path, [paths] if isinstance(paths, Path | str) else paths))
    boxes = boxes if predictor.takes_boxes else None
    if boxes and not images:
        predictor.check_without_images(boxes.has_labels)
    elif boxes:
        boxes.require_distinct(images)
    labels = boxes.labels(predictor.model.classes) if boxes and predictor.takes_labels else {}
    predictor.check_inputs(has_boxes=boxes is not None, has_labels=boxes is not None and boxes.has_labels)
    folder = _OutputFolder(Path(out), predictor.model.fingerprint, top, min_score, pair, graphml, draw)
    settings = [predictor.fingerprint(), top, min_score, pair, boxes and boxes.box_format]
    batch: list[tuple[Path, str, GivenImage]] = []

    def finish_batch(scratch: Path) -> Iterator[Outcome]:
        try:
            graphs = predictor.graphs_of_batch([given for _, _, given in batch])
        except UserError as error:
            yield from (Outcome(path, problem=f"{path}: {error}") for path, _, _ in batch)
        else:
            for (path, inputs, given), graph in zip(batch, graphs, strict=True):
                yield folder.write(path, inputs, given, graph, scratch)
        batch.clear()

    with scratch_folder(folder.path) as scratch:
        for path in long_loop(images or [*map(Path, boxes.entries if boxes else ())], "Predicting"):
            try:
                key = boxes.key_of(path) if boxes and images else path.as_posix()
                entry = boxes and [asdict(boxes.entries[key]), labels.get(key)]
                inputs = json.dumps([settings, images and _digest_of(path), entry])
                files = folder.files_of(path).values()
                if skip_done and all(is_made_from(file, inputs) for file in files):
                    yield Outcome(path, written=tuple(files))
                    continue
                image = rgb_image(path) if images else None
                batch.append((path, inputs, _given_image(predictor, image, boxes, key, labels.get(key))))
            except UserError as error:
                yield Outcome(path, problem=str(error))
            if len(batch) == predictor.batch_size:
                yield from finish_batch(scratch)
        yield from finish_batch(scratch)


def _given_image(
    predictor: Predictor, image: Image | None, boxes: BoxesFile | None, key: str, labels: list[Label] | None
) -> GivenImage:
    if boxes is None:
        return predictor.checked(image)
    size, scores = image.size if image else boxes.size(key), boxes.entries[key].scores
    # `boxes` has checked its entry already, and has named the file in any message.
    corners = torch.tensor(boxes.boxes(key, size)).float()
    return GivenImage(image, size, corners, labels, None if scores is None else torch.tensor(scores))


def _digest_of(image_path: Path) -> int:
    try:
        return file_digest(image_path)
    except OSError as error:
        raise UserError(f"{image_path}: the image cannot be read ({error.strerror})") from None


@dataclass(frozen=True)
class _OutputFolder:
    """A folder, and the options of `predict_files` that say what goes into it. `model` is a digest."""

    path: Path
    model: str
    top: int
    min_score: float | None
    pair: tuple[int, int] | None
    graphml: bool
    draw: bool

    def files_of(self, image_path: Path) -> dict[str, Path]:
        """Return the files that the image gets, by their suffixes."""
        wanted = {
            ".json": True,
            _GRAPH_SUFFIX: self.draw,
            _GRAPHML_SUFFIX: self.graphml,
            _PAIR_SUFFIX: self.pair,
        }
        stem = next(
            stem
            for stem in numbered(image_path.stem)
            if not any(why_protected(self.path / f"{stem}{end}", self._owner(image_path)) for end in wanted)
        )
        return {suffix: self.path / f"{stem}{suffix}" for suffix, is_wanted in wanted.items() if is_wanted}

    def write(
        self, image_path: Path, inputs: str, given: GivenImage, graph: SceneGraph, scratch: Path
    ) -> Outcome:
        files, problem = self.files_of(image_path), None
        origin = relative_path(image_path, self.path)
        contents = {"picture": origin, "width": given.size[0], "height": given.size[1]}
        text = json.dumps(contents | graph.as_json(self.top, self.min_score), indent=1)
        (scratch / files[".json"].name).write_text(text + "\n", encoding="utf-8")
        if self.draw:
            image = given.image or new_image("RGB", given.size, "white")
            draw_graph(image, graph, scratch / files[_GRAPH_SUFFIX].name, self.top, self.min_score)
        if self.graphml:
            network = graph.as_networkx(self.top, self.min_score)
            networkx.write_graphml(network, scratch / files[_GRAPHML_SUFFIX].name, named_key_ids=True)
        if self.pair:
            try:
                draw_pair(graph, self.pair, scratch / files[_PAIR_SUFFIX].name)
            except UserError as error:
                del files[_PAIR_SUFFIX]
                problem = f"{image_path}: {error}"
        move_files(
            scratch, self.path, [file.name for file in files.values()], self._owner(image_path), inputs
        )
        remarks = []
        if files[".json"].stem != image_path.stem:
            remarks.append(
                f"The new files are called {files['.json'].stem}, because those called {image_path.stem} "
                "are of another image or model, or may hold your own work."
            )
        if graph.unmatched:
            labels = ", ".join(graph.unmatched)
            remarks.append(f"These objects have no relations, because the model has no such class: {labels}.")
        if given.image and has_further_frames(image_path):
            remarks.append(
                "Only the first frame of this file is used. "
                "Save the other frames as images to get their graphs."
            )
        return Outcome(image_path, graph, tuple(files.values()), problem, tuple(remarks))

    def _owner(self, image_path: Path) -> str:
        return f"{self.model} on {relative_path(image_path, self.path)}"


def list_images(paths: Iterable[Path]) -> list[Path]:
    """List the files among `paths` and the images under the folders among them, each only once.

    sbg's own drawings in those folders are left out.
    """
    images: dict[Path, Path] = {}
    for path in paths:
        found = (
            [file for file in sorted(path.rglob("*")) if _is_image(file, path)] if path.is_dir() else [path]
        )
        if not found:
            raise UserError(f"{path}: this folder has no images; name a folder with JPEG, PNG or WebP files")
        for file in found:
            images.setdefault(file.resolve(), file)
    return list(images.values())


def _is_image(path: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
    is_drawing = path.name.endswith((_GRAPH_SUFFIX, _PAIR_SUFFIX))
    return path.suffix.lower() in IMAGE_SUFFIXES | _OTHER_SUFFIXES and not (
        is_hidden or is_drawing or path.is_dir()
    )
