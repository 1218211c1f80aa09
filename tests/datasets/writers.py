"""One small data set, written in each annotation format."""

import json
from dataclasses import dataclass

import h5py
import numpy as np
from PIL import Image

from sbg.datasets import load_dataset
from sbg.settings import DataSettings

# Names of the paper's GQA vocabulary, in its order, so that every format can hold them.
CLASSES = ["window", "man", "shirt", "tree"]
PREDICATES = ["on", "wearing", "of"]
WIDTH, HEIGHT = 1024, 64


@dataclass
class Graph:
    """Labels and predicates count from 1. Box sizes are even, so that their centres are whole."""

    name: str
    split: str
    boxes: list
    labels: list
    relations: list


def some_graphs(count=10):
    return [
        Graph(
            str(100 + number),
            "test" if number < 3 else "train",
            [(number, 2, number + 20, 30), (40, 10, 60, 40), (8, 30, 50, 62)],
            [1, 2, 3 + number % 2],
            [(0, 1, 1), (1, 2, 1 + number % 3)],
        )
        for number in range(count)
    ]


def distinct_graphs(count):
    """Unlike `some_graphs`, which move by a pixel as a video's frames do, no two of these look alike."""
    graphs = some_graphs(count)
    for number, graph in enumerate(graphs):
        lefts = [60 * ((number // 16**place + 5 * place * number) % 16) for place in range(3)]
        graph.boxes = [(left, 2, left + 20, 30) for left in lefts]
    return graphs


def load(path, keep_unrelated=False, **options):
    return load_dataset(DataSettings(path=path, **options), keep_unrelated)


def all_scenes(dataset):
    return [scene for scenes in dataset.splits.values() for scene in scenes]


def graphs_of(dataset):
    scenes = [
        (s.boxes.round(2).tolist(), s.labels.tolist(), s.relations.tolist()) for s in all_scenes(dataset)
    ]
    return dataset.classes, dataset.predicates, scenes


def write_json(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(contents, ensure_ascii=False, indent=1), encoding="utf-8")
    return path


def edit_json(path, change):
    contents = json.loads(path.read_bytes())
    change(contents)
    return write_json(path, contents)


def write_images(folder, graphs):
    folder.mkdir(parents=True, exist_ok=True)
    for graph in graphs:
        Image.new("RGB", (WIDTH, HEIGHT), "teal").save(folder / f"{graph.name}.jpg")


def by_split(graphs):
    return {split: [graph for graph in graphs if graph.split == split] for split in ("train", "test")}


def coco_contents(graphs):
    images, annotations, relations = [], [], []
    for number, graph in enumerate(graphs):
        first = len(annotations) + 1
        images.append({"id": number, "file_name": f"{graph.name}.jpg", "width": WIDTH, "height": HEIGHT})
        for row, ((x1, y1, x2, y2), label) in enumerate(zip(graph.boxes, graph.labels, strict=True)):
            box = [x1, y1, x2 - x1, y2 - y1]
            annotations.append({"id": first + row, "image_id": number, "category_id": label, "bbox": box})
        relations += [
            {"image_id": number, "subject_id": first + s, "object_id": first + o, "predicate_id": p}
            for s, o, p in graph.relations
        ]
    return {
        "images": images,
        "annotations": annotations,
        "rel_annotations": relations,
        "categories": [{"id": key, "name": name} for key, name in enumerate(CLASSES, 1)],
        "rel_categories": [{"id": key, "name": name} for key, name in enumerate(PREDICATES, 1)],
    }


def write_coco(folder, graphs):
    for split, own in by_split(graphs).items():
        write_json(folder / split / "_annotations.coco.json", coco_contents(own))


def write_gqa200(folder, graphs):
    names = {
        "ind_to_classes": ["__background__", *CLASSES],
        "ind_to_predicates": ["__background__", *PREDICATES],
    }
    write_json(folder / "GQA_200_ID_Info.json", names)
    for split, own in by_split(graphs).items():
        lists = {
            "filenames_all": [f"{graph.name}.jpg" for graph in own],
            "img_info_all": [{"width": WIDTH, "height": HEIGHT} for _ in own],
            "gt_boxes_all": [graph.boxes for graph in own],
            "gt_classes_all": [graph.labels for graph in own],
            "relationships_all": [graph.relations for graph in own],
        }
        write_json(folder / f"GQA_200_{split.title()}.json", lists)


def write_gqa(folder, graphs):
    def objects(graph):
        return {
            f"o{row}": {
                "name": CLASSES[label - 1],
                **{"x": x1, "y": y1, "w": x2 - x1, "h": y2 - y1},
                "relations": [
                    {"name": PREDICATES[p - 1], "object": f"o{o}"} for s, o, p in graph.relations if s == row
                ],
            }
            for row, ((x1, y1, x2, y2), label) in enumerate(zip(graph.boxes, graph.labels, strict=True))
        }

    for name, own in zip(("train", "val"), by_split(graphs).values(), strict=True):
        contents = {
            graph.name: {"width": WIDTH, "height": HEIGHT, "objects": objects(graph)} for graph in own
        }
        write_json(folder / f"{name}_sceneGraphs.json", contents)


def write_psg(folder, graphs):
    data = [
        {
            "image_id": graph.name,
            "file_name": f"{graph.name}.jpg",
            **{"width": WIDTH, "height": HEIGHT},
            "annotations": [
                {"bbox": box, "category_id": label - 1}
                for box, label in zip(graph.boxes, graph.labels, strict=True)
            ],
            "relations": [(s, o, p - 1) for s, o, p in graph.relations],
        }
        for graph in graphs
    ]
    names = {"thing_classes": CLASSES[:3], "stuff_classes": CLASSES[3:], "predicate_classes": PREDICATES}
    test_ids = [int(graph.name) for graph in by_split(graphs)["test"]]
    write_json(folder / "psg.json", {"data": data, "test_image_ids": test_ids} | names)


def write_vrd(folder, graphs):
    def end(graph, row):
        x1, y1, x2, y2 = graph.boxes[row]
        return {"category": graph.labels[row] - 1, "bbox": [y1, y2, x1, x2]}

    def triplets(graph):
        return [
            {"subject": end(graph, s), "object": end(graph, o), "predicate": p - 1}
            for s, o, p in graph.relations
        ]

    write_json(folder / "objects.json", CLASSES)
    write_json(folder / "predicates.json", PREDICATES)
    for split, own in by_split(graphs).items():
        write_json(
            folder / f"annotations_{split}.json", {f"{graph.name}.jpg": triplets(graph) for graph in own}
        )
        sizes = {f"{graph.name}.jpg": {"width": WIDTH, "height": HEIGHT} for graph in own}
        write_json(folder / f"{split}_image_metadata.json", sizes)


def write_vg_h5(folder, graphs, stem="VG-SGG"):
    folder.mkdir(parents=True, exist_ok=True)
    boxes, labels, relations, spans = [], [], [], {"box": [], "rel": []}
    for graph in graphs:
        for what, rows, own in (("box", boxes, graph.boxes), ("rel", relations, graph.relations)):
            spans[what].append((len(rows), len(rows) + len(own) - 1) if own else (-1, -1))
        relations += [(len(boxes) + s, len(boxes) + o, p) for s, o, p in graph.relations]
        boxes += [((x1 + x2) // 2, (y1 + y2) // 2, x2 - x1, y2 - y1) for x1, y1, x2, y2 in graph.boxes]
        labels += graph.labels
    with h5py.File(folder / f"{stem}.h5", "w") as file:
        file["split"] = np.array([("train", "val", "test").index(graph.split) for graph in graphs], np.int32)
        file["boxes_1024"] = np.array(boxes, np.int32)
        file["labels"] = np.array(labels)[:, None]
        file["relationships"] = np.array(relations, np.int32)[:, :2]
        file["predicates"] = np.array(relations)[:, 2:]
        for what, rows in spans.items():
            file[f"img_to_first_{what}"], file[f"img_to_last_{what}"] = np.array(rows, np.int32).T
    names = {
        "label_to_idx": dict(sorted((name, key) for key, name in enumerate(CLASSES, 1))),
        "predicate_to_idx": dict(sorted((name, key) for key, name in enumerate(PREDICATES, 1))),
    }
    write_json(folder / f"{stem}-dicts.json", names)
    write_image_list(folder, graphs)


def write_reltr(folder, graphs):
    relations = {"rel_categories": ["__background__", *PREDICATES]}
    for split, own in by_split(graphs).items():
        contents = coco_contents(own)
        write_json(folder / f"{split}.json", {key: contents[key] for key in contents if "rel" not in key})
        relations[split] = {number: graph.relations for number, graph in enumerate(own)}
    write_json(folder / "rel.json", relations)


def write_open_images(folder, graphs):
    write_json(folder / "annotations/categories_dict.json", {"obj": CLASSES, "rel": PREDICATES})
    for split, own in by_split(graphs).items():
        records = [
            {
                "img_fn": graph.name,
                "img_size": [WIDTH, HEIGHT],
                "bbox": graph.boxes,
                "det_labels": [label - 1 for label in graph.labels],
                "rel": [(s, o, p - 1) for s, o, p in graph.relations],
            }
            for graph in own
        ]
        write_json(folder / f"annotations/vrd-{split}-anno.json", records)


def write_vg(folder, graphs, in_two_files=False):
    files = {"scene_graphs": [], "objects": [], "relationships": []}
    for graph in graphs:
        image = {"image_id": int(graph.name)}
        objects = [
            {"object_id": 10 + row, "names": [CLASSES[label - 1]], "x": x, "y": y, "w": x2 - x, "h": y2 - y}
            for row, ((x, y, x2, y2), label) in enumerate(zip(graph.boxes, graph.labels, strict=True))
        ]
        rows = [(objects[s], objects[o], PREDICATES[p - 1]) for s, o, p in graph.relations]
        links = [
            {"subject_id": s["object_id"], "object_id": o["object_id"], "predicate": p} for s, o, p in rows
        ]
        files["scene_graphs"].append(image | {"objects": objects, "relationships": links})
        files["objects"].append(image | {"objects": objects})
        files["relationships"].append(
            image | {"relationships": [{"subject": s, "object": o, "predicate": p} for s, o, p in rows]}
        )
    for name in ["objects", "relationships"] if in_two_files else ["scene_graphs"]:
        write_json(folder / f"{name}.json", files[name])
    write_image_list(folder, graphs)


def write_image_list(folder, graphs):
    records = [{"image_id": int(graph.name), "width": WIDTH, "height": HEIGHT} for graph in graphs]
    write_json(folder / "image_data.json", records)


def edit_h5(path, **changes):
    """Replace each named array by what its function makes of it; None removes it."""
    with h5py.File(path, "r+") as file:
        for name, change in changes.items():
            array = file[name][:]
            del file[name]
            if change:
                file[name] = change(array)


WRITERS = {
    "coco": write_coco,
    "gqa200": write_gqa200,
    "gqa": write_gqa,
    "open-images": write_open_images,
    "psg": write_psg,
    "reltr": write_reltr,
    "vg": write_vg,
    "vrd": write_vrd,
    "vg-h5": write_vg_h5,
    "vg1800": lambda folder, graphs: write_vg_h5(folder, graphs, "VG"),
}
