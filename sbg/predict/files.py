"""From image files and folders to a JSON graph and a drawing for each."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import networkx

from sbg.console import progress
from sbg.datasets.images import IMAGE_SUFFIXES, read_upright_image
from sbg.errors import UserError
from sbg.files import replacing
from sbg.predict.drawing import draw_graph
from sbg.predict.given_boxes import BoxesFile
from sbg.predict.pair_plot import draw_pair
from sbg.predict.predictor import Predictor
from sbg.scene_graph import SceneGraph

_GRAPH_SUFFIX, _PAIR_SUFFIX, _GRAPHML_SUFFIX = ".graph.png", ".pair.png", ".graphml"
# Images that cannot be read here. They are picked up to be named, not passed over in silence.
_OTHER_SUFFIXES = frozenset({".avif", ".heic", ".heif", ".jxl"})


@dataclass(frozen=True)
class Outcome:
    """What became of one image: its graph and the files written, or the line that says why not."""

    image: Path
    graph: SceneGraph | None = None
    written: tuple[Path, ...] = ()
    problem: str | None = None


def predict_files(
    predictor: Predictor,
    paths: Path | str | Iterable[Path | str],
    out: Path | str,
    boxes: BoxesFile | None = None,
    top: int = 20,
    pair: tuple[int, int] | None = None,
    min_score: float | None = None,
    graphml: bool = False,
) -> Iterator[Outcome]:
    """Write `<stem>.json` and `<stem>.graph.png` into `out` for each image of `paths`, files or folders.

    An image that fails does not stop the rest. A file in `out` is replaced only if it came from the
    same image; otherwise the stem gets a number.

    Args:
        min_score: of what is drawn, and of what goes into `<stem>.graphml` if `graphml` asks for that.
            Default: each graph's `default_min_score`.
    """
    out = Path(out)
    images = list_images(map(Path, [paths] if isinstance(paths, Path | str) else paths))
    if boxes:
        boxes.require_distinct(images)
    labels = boxes.labels(predictor.model.classes) if boxes and predictor.takes_labels else {}
    predictor.check_inputs(has_boxes=boxes is not None, has_labels=boxes is not None and boxes.has_labels)
    out.mkdir(parents=True, exist_ok=True)
    for path in progress(images, "Predicting"):
        try:
            image = read_upright_image(path)
            if boxes:
                key = boxes.key_of(path)
                corners, scores = boxes.boxes(key, image.size), boxes.entries[key].scores
                graph = predictor.graph(image, corners, labels.get(key), scores=scores, box_format="xyxy")
            else:
                graph = predictor.graph(image)
        except UserError as error:
            yield Outcome(path, problem=str(error))
            continue
        origin = Path(os.path.relpath(path.resolve(), out.resolve())).as_posix()
        stem = _free_stem(out, path.stem, origin)
        written = [out / f"{stem}.json", out / f"{stem}{_GRAPH_SUFFIX}"]
        contents = {"picture": origin, "width": image.width, "height": image.height} | graph.as_json(top)
        with replacing(written[0]) as scratch:
            scratch.write_text(json.dumps(contents, indent=1) + "\n", encoding="utf-8")
        draw_graph(image, graph, written[1], top, min_score)
        if graphml:
            written.append(out / f"{stem}{_GRAPHML_SUFFIX}")
            with replacing(written[-1]) as scratch:
                networkx.write_graphml(graph.as_networkx(top, min_score), scratch, named_key_ids=True)
        problem = None
        if pair:
            try:
                draw_pair(graph, pair, out / f"{stem}{_PAIR_SUFFIX}")
                written.append(out / f"{stem}{_PAIR_SUFFIX}")
            except UserError as error:
                problem = f"{path}: {error}"
        yield Outcome(path, graph, tuple(written), problem)


def list_images(paths: Iterable[Path]) -> list[Path]:
    """Each file of `paths` and each image under its folders, once, without sbg's own drawings."""
    images: dict[Path, Path] = {}
    for path in paths:
        found = (
            [file for file in sorted(path.rglob("*")) if _is_image(file, path)] if path.is_dir() else [path]
        )
        if not found:
            raise UserError(f"{path}: no images in this folder; name one with JPEG, PNG or WebP files")
        for file in found:
            images.setdefault(file.resolve(), file)
    return list(images.values())


def _is_image(path: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
    is_drawing = path.name.endswith((_GRAPH_SUFFIX, _PAIR_SUFFIX))
    return path.suffix.lower() in IMAGE_SUFFIXES | _OTHER_SUFFIXES and not (
        is_hidden or is_drawing or path.is_dir()
    )


def _free_stem(out: Path, stem: str, origin: str) -> str:
    candidates = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in candidates if _is_free(out / f"{name}.json", origin))


def _is_free(path: Path, origin: str) -> bool:
    try:
        contents = json.loads(path.read_bytes())
    except FileNotFoundError:
        return not path.with_suffix(_GRAPHML_SUFFIX).exists()
    except ValueError:
        return False
    return isinstance(contents, dict) and contents.get("picture") == origin
