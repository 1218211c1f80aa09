"""What is particular to RelTR's layout, Open Images and PSG."""

import pytest

from sbg.core.errors import UserError
from sbg.datasets import check_images, fingerprint
from tests.datasets.writers import PREDICATES, WRITERS, all_scenes, edit_json, load, some_graphs, write_images


def test_reltr_counts_from_zero_for_open_images_and_by_position_within_an_image(tmp_path):
    def from_zero(file):
        file["rel_categories"] = PREDICATES
        for row in (row for split in ("train", "test") for rows in file[split].values() for row in rows):
            row[2] -= 1

    def interleave(file):
        file["annotations"].sort(key=lambda entry: (entry["id"] - 1) % 3)
        for entry in file["annotations"]:
            entry.update(id=99 - entry["id"], category_id=entry["category_id"] - 1)
        for entry in file["categories"]:
            entry["id"] -= 1

    WRITERS["reltr"](tmp_path, some_graphs())
    clean = load(tmp_path)
    edit_json(tmp_path / "rel.json", from_zero)
    edit_json(tmp_path / "train.json", interleave)
    dataset = load(tmp_path)
    assert (dataset.classes, dataset.predicates) == (clean.classes, clean.predicates)
    assert fingerprint(all_scenes(dataset)) == fingerprint(all_scenes(clean))


def test_reltr_files_that_do_not_match(tmp_path):
    WRITERS["reltr"](tmp_path, some_graphs())
    edit_json(tmp_path / "rel.json", lambda file: file["test"].update({"77": file["test"].pop("0")}))
    dataset = load(tmp_path)
    assert len(dataset.splits["test"]) == 2
    assert dataset.repairs["relations were dropped, because their image is not in the COCO files"] == 2
    edit_json(tmp_path / "rel.json", lambda file: file.update(test={"77": []}))
    with pytest.raises(UserError, match=r"`test` names none of the images of test\.json"):
        load(tmp_path)


@pytest.mark.parametrize("named", ["", "annotations"])
def test_open_images_lie_beside_the_annotations(tmp_path, named):
    WRITERS["open-images"](tmp_path, some_graphs())
    write_images(tmp_path / "images", some_graphs())
    scenes = all_scenes(load(tmp_path / named))
    check_images(scenes)
    assert {scene.image_path.parent.resolve() for scene in scenes} == {tmp_path / "images"}


def test_psg_counts_a_repeated_test_triplet_once(tmp_path):
    graphs = some_graphs()
    graphs[0].relations = graphs[5].relations = [(1, 2, 3), (0, 1, 1), (1, 2, 3), (1, 2, 2)]
    WRITERS["psg"](tmp_path, graphs)
    relations = {scene.image_id: scene.relations.tolist() for scene in all_scenes(load(tmp_path))}
    assert relations["100"] == [[1, 2, 3], [0, 1, 1], [1, 2, 2]]
    assert len(relations["105"]) == 4
