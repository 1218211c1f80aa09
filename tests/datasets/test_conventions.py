"""Files in another convention than their format's are read rightly, or refused with the option for it."""

import pytest

from sbg.core.errors import UserError
from tests.datasets.writers import (
    HEIGHT,
    PREDICATES,
    WIDTH,
    WRITERS,
    all_scenes,
    coco_contents,
    edit_h5,
    edit_json,
    graphs_of,
    load,
    some_graphs,
    write_json,
)


@pytest.fixture
def file(tmp_path):
    return write_json(tmp_path / "mine.json", coco_contents(some_graphs()))


def change_boxes(contents, change, rows=slice(None)):
    for entry in contents["annotations"][rows]:
        entry["bbox"] = change(*entry["bbox"])


BOX_CHANGES = {
    "xyxy": lambda x, y, w, h: [x, y, x + w, y + h],
    "cxcywh": lambda x, y, w, h: [x + w / 2, y + h / 2, w, h],
    "normalized-xywh": lambda x, y, w, h: [x / WIDTH, y / HEIGHT, w / WIDTH, h / HEIGHT],
}


@pytest.mark.parametrize("box_format", BOX_CHANGES)
def test_coco_boxes_in_another_format(file, box_format):
    clean = graphs_of(load(file))
    edit_json(file, lambda contents: change_boxes(contents, BOX_CHANGES[box_format]))
    with pytest.raises(UserError, match="--box-format"):
        load(file)
    assert graphs_of(load(file, box_format=box_format)) == clean


@pytest.mark.parametrize("box_format", BOX_CHANGES)
def test_one_stray_box_neither_trips_nor_defeats_the_check(file, box_format):
    assert all_scenes(load(edit_json(file, lambda c: change_boxes(c, BOX_CHANGES[box_format], slice(2, 3)))))
    write_json(file, coco_contents(some_graphs()))
    with pytest.raises(UserError, match="--box-format"):
        load(edit_json(file, lambda c: change_boxes(c, BOX_CHANGES[box_format], slice(1, None))))


def test_tiny_real_boxes_pass(file):
    edit_json(file, lambda contents: change_boxes(contents, lambda x, y, w, h: [x, y, 0.5, 1]))
    assert len(all_scenes(load(file))) == 10


def test_each_file_is_judged_by_itself(tmp_path):
    WRITERS["coco"](tmp_path, some_graphs(40))
    edit_json(
        tmp_path / "test/_annotations.coco.json", lambda c: change_boxes(c, BOX_CHANGES["normalized-xywh"])
    )
    with pytest.raises(UserError, match=r"test/_annotations\.coco\.json: the boxes look like fractions"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["gqa200", "psg"])
def test_sizes_where_corners_belong(tmp_path, name):
    graphs = some_graphs()
    WRITERS[name](tmp_path, graphs)
    clean = graphs_of(load(tmp_path))
    for graph in graphs:
        graph.boxes = [(x1, y1, x2 - x1, y2 - y1) for x1, y1, x2, y2 in graph.boxes]
    WRITERS[name](tmp_path, graphs)
    with pytest.raises(UserError, match="have a negative width or height"):
        load(tmp_path)
    assert graphs_of(load(tmp_path, box_format="xywh")) == clean


def test_corners_in_an_h5_file(tmp_path):
    graphs = some_graphs()
    WRITERS["vg-h5"](tmp_path, graphs)
    clean = graphs_of(load(tmp_path))
    edit_h5(tmp_path / "VG-SGG.h5", boxes_1024=lambda _: [box for graph in graphs for box in graph.boxes])
    with pytest.raises(UserError, match="--box-format xyxy"):
        load(tmp_path)
    assert graphs_of(load(tmp_path, box_format="xyxy")) == clean


@pytest.mark.parametrize(
    "listed",
    [
        ["background", *PREDICATES],
        ["No relation", *PREDICATES],
        [*PREDICATES, "background"],
        [{"id": key, "name": name} for key, name in enumerate([*PREDICATES, "no_rel"], 1)],
    ],
)
def test_a_background_at_either_end_of_the_predicates(file, listed):
    clean = graphs_of(load(file))
    assert graphs_of(load(edit_json(file, lambda contents: contents.update(rel_categories=listed)))) == clean


def test_background_amid_the_predicates_is_a_word(file):
    edit_json(file, lambda contents: contents.update(rel_categories=["on", "background", "of"]))
    assert load(file).predicates[1:] == ("on", "background", "of")


@pytest.mark.parametrize("listed", [PREDICATES, [*PREDICATES, "__background__"]])
def test_bare_predicates_that_count_from_0(file, listed):
    def from_zero(contents):
        contents["rel_categories"] = listed
        for relation in contents["rel_annotations"]:
            relation["predicate_id"] -= 1

    clean = graphs_of(load(file))
    with pytest.raises(UserError, match="--first-predicate 0"):
        load(edit_json(file, from_zero))
    assert graphs_of(load(file, first_predicate=0)) == clean


@pytest.mark.parametrize(("name", "shift"), [("gqa200", -1), ("psg", 1), ("vrd", 1)])
def test_classes_that_count_from_the_other_number(tmp_path, name, shift):
    graphs = some_graphs()
    WRITERS[name](tmp_path, graphs)
    clean = graphs_of(load(tmp_path))
    for graph in graphs:
        graph.labels = [label + shift for label in graph.labels]
    WRITERS[name](tmp_path, graphs)
    with pytest.raises(UserError, match=f"--first-class {max(shift, 0)}"):
        load(tmp_path)
    assert graphs_of(load(tmp_path, first_class=max(shift, 0))) == clean


def test_a_gqa200_dictionary_without_its_background_shifts_no_name(tmp_path):
    WRITERS["gqa200"](tmp_path, some_graphs())
    edit_json(
        tmp_path / "GQA_200_ID_Info.json",
        lambda c: c.update(ind_to_predicates=[*PREDICATES, "__background__"]),
    )
    with pytest.raises(UserError, match="ind_to_predicates begins with 'on'"):
        load(tmp_path)
