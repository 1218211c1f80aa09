"""The rule for the same image: what it must find, and the look-alikes that it must let pass."""

from dataclasses import replace

import numpy as np
import pytest

from sbg.cache_schema.images import digests_of
from sbg.overlap import rule
from sbg.overlap.paths import PathIndex
from sbg.overlap.rule import count_fitted_on, find_copies, find_same_images
from support.annotations import frames, photographs


def reordered(image):
    last = len(image.boxes) - 1
    relations = np.column_stack([last - image.relations[:, :2], image.relations[:, 2]])
    return replace(image, boxes=image.boxes[::-1], labels=image.labels[::-1], relations=relations[::-1])


COPIES = {
    "exact": replace,
    "renamed": lambda image: replace(image, file_name="copy.jpg"),
    "reordered": reordered,
    "rounded": lambda image: replace(image, boxes=image.boxes.round()),
    "inclusive corners": lambda image: replace(image, boxes=image.boxes - (0, 0, 1, 1)),
    "stretched": lambda image: replace(
        image, size=(320, 320), boxes=(image.boxes * (0.64, 0.8, 0.64, 0.8)).round()
    ),
    "a box dropped": lambda image: replace(
        image, boxes=image.boxes[:3], labels=image.labels[:3], relations=image.relations[:2]
    ),
}


@pytest.mark.parametrize("kind", COPIES)
def test_copies_are_found_whichever_split_comes_first(kind):
    train, test = photographs(600), photographs(200, seed=1)
    test[5], test[70] = COPIES[kind](train[3]), COPIES[kind](train[400])
    assert find_same_images(test, train) == [(5, 3), (70, 400)]
    assert find_same_images(train, test) == [(3, 5), (400, 70)]


def test_the_index_finds_what_a_plain_loop_finds():
    train = photographs(150)
    test = photographs(20, seed=1) + [
        copy(image) for copy, image in zip(COPIES.values(), train, strict=False)
    ]
    expected = [
        (row, other)
        for row, image in enumerate(test)
        for other, known in enumerate(train)
        if rule.annotations_agree(image, known)
    ]
    assert find_same_images(test, train) == expected
    assert len(expected) == len(COPIES)


def test_two_boxes_are_too_little_evidence_in_large_splits_unless_many_images_match():
    train, test = photographs(4000, 2), photographs(2000, 2, seed=1)
    copies = list(map(COPIES["rounded"], train[:300]))
    assert find_same_images(test + copies[:1], train) == []
    assert len(find_same_images(test + copies, train)) >= 290


def test_other_classes_or_predicates_are_another_image_unless_labels_are_ignored():
    train = photographs(50)
    for change in ({"labels": train[0].labels + 1}, {"relations": np.add(train[0].relations, (0, 0, 1))}):
        test = [replace(train[0], **change)]
        assert find_same_images(test, train) == []
        assert find_same_images(test, train, by_labels=False) == [(0, 0)]


@pytest.mark.parametrize("count", [30, 300, 1500])
@pytest.mark.parametrize(("jitter", "moving"), [(0, 3), (1, 3), (3, 3), (5, 3), (10, 3), (3, 1), (20, 1)])
@pytest.mark.parametrize("predicates", [1, 4])
def test_the_frames_of_a_fixed_camera_are_different_images(count, jitter, moving, predicates):
    images = frames(count, jitter, moving, predicates)
    assert find_same_images(images[: count // 4], images[count // 4 :]) == []


def test_frames_are_the_same_if_their_paths_are_too():
    images = frames(300, 1)
    moved = [
        replace(image, boxes=image.boxes - (0, 0, 1, 1), file_name=f"/data/{image.file_name}")
        for image in images[:3]
    ]
    assert find_same_images(moved, images) == [(0, 0), (1, 1), (2, 2)]
    in_folders = [
        replace(image, file_name=f"{folder}/{image.file_name}") for folder in "ab" for image in images
    ]
    assert find_same_images([replace(image, file_name="0.jpg") for image in moved[:1]], in_folders) == []


@pytest.mark.parametrize("jitter", [0, 3])
def test_a_copy_of_a_whole_split_of_frames_is_found_by_its_order(jitter):
    images = [replace(image, file_name="") for image in frames(200, jitter)]
    copies = list(map(COPIES["inclusive corners"], images[:50]))
    assert find_same_images(copies, images) == [(row, row) for row in range(50)]
    assert find_same_images(images[:4] * 20, images[:4] * 30) == []


def test_the_pixels_decide_where_both_images_have_them():
    first, second = photographs(2)
    known = [replace(first, pixel_digest=10)]
    for image, pixels, is_same in [
        (first, 10, True),
        (first, 11, False),
        (second, 10, True),
        (first, 0, True),
    ]:
        images = [replace(image, pixel_digest=pixels)]
        assert bool(find_same_images(images, known)) == is_same
        assert bool(find_copies(known + images)) == is_same
        assert count_fitted_on(images, digests_of(known), digests_of([])) == is_same


def test_a_fit_on_other_frames_of_a_fixed_camera_does_not_count():
    images = frames(300, 0)
    assert count_fitted_on(images[:100], digests_of(images[100:]), digests_of([])) == 0


@pytest.mark.parametrize("jitter", [0, 1, 8])
def test_the_number_of_comparisons_grows_at_most_linearly(monkeypatch, jitter):
    calls = []
    monkeypatch.setattr(rule, "annotations_agree", lambda *_: calls.append(1))
    images = frames(3000, jitter)
    find_same_images(images[:1000], images[1000:])
    assert len(calls) < len(images)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/data/a/0.jpg", [0]),
        ("D:\\data\\b\\0.jpg", [1]),
        ("./a/0.jpg", [0]),
        ("0.jpg", [0, 1]),
        ("c/0.jpg", []),
        ("1.jpg", [2]),
        ("/data/b/1.jpg", [3]),
        ("/data/c/1.jpg", [2]),
        ("11.jpg", []),
        ("", []),
    ],
)
def test_a_path_names_the_images_that_share_most_of_it(path, expected):
    assert PathIndex(enumerate(["a/0.jpg", "b/0.jpg", "1.jpg", "b/1.jpg", ""])).find(path) == expected
