import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from sbg import Cache, CacheWriter, Correction, UserError, fitting_splits
from sbg.train_bgan import load_generators, train_bgan
from support.forks import (
    CLASSES,
    PREDICATES,
    draw_images,
    write_annotations,
    write_dictionary,
    write_results,
    write_visual_info,
)
from support.toy_outputs import folder_contents
from tests.manual.pages import ROOT, code_blocks

DATA = Path("data")
SMALL = {"iterations": 40, "width": 16, "members": 1}


@pytest.fixture
def imported(sbg):
    def run(images, split="test", *options):
        return sbg("import", write_results(Path(split), images), "--split", split, *options)

    return run


def triplets(images):
    rows = [
        np.column_stack([image["gt_labels"][image["gt_relations"][:, :2]], image["gt_relations"][:, 2]])
        for image in images
    ]
    return np.vstack(rows)


def assert_trained_on(images):
    cache, rows = Cache("cache.zarr"), triplets(images)
    assert (cache.header.classes[1:], cache.header.predicates[1:]) == (tuple(CLASSES), tuple(PREDICATES))
    np.testing.assert_array_equal(cache.predicate_counts(), np.bincount(rows[:, 2])[1:])
    np.testing.assert_array_equal(cache.seen_triplets(), np.unique(rows, axis=0))
    assert cache.manifest("train").images == len(images)


def as_a_fork_reads(images):
    """Stretched, rounded, in another order, and without repeated pairs or a box that has no relation."""
    read = []
    for image in images:
        kept = np.unique(image["gt_relations"][:, :2])[::-1]
        places = np.zeros(4, dtype=int)
        places[kept] = np.arange(len(kept))
        pairs = np.argwhere(~np.eye(len(kept), dtype=bool))
        read.append(
            {
                "size": (320, 320),
                "gt_boxes": (image["gt_boxes"][kept] * (0.64, 0.8, 0.64, 0.8)).round().clip(0, 319),
                "gt_labels": image["gt_labels"][kept],
                "gt_relations": np.column_stack(
                    [places[image["gt_relations"][:, :2]], image["gt_relations"][:, 2]]
                ),
                "pairs": pairs,
                "logits": image["logits"][: len(pairs)],
            }
        )
    return read


def test_the_four_commands_of_the_readme_give_a_corrected_table(sbg, splits):
    write_annotations(Path("datasets/vg"), splits)
    for split in ("val", "test"):
        write_results(Path("inference", split), splits[split], zipped=False)
    commands = code_blocks("README.md")[2].splitlines()
    assert commands == code_blocks("docs/getting-started/results-files.md")[0].splitlines()
    assert len(commands) == 4
    printed = "".join(sbg(*shlex.split(command)[1:]) for command in commands)
    assert_trained_on(splits["train"])
    table = pd.read_csv("results/summary.csv", index_col="method")
    assert list(table.index) == [
        "none",
        "logit-adjust",
        "logit-adjust@1",
        "reweight",
        "reweight@val",
        "sbg-balanced",
    ]
    assert table.loc["sbg-balanced", "mR@50"] > table.loc["reweight", "mR@50"] + 20
    assert "zR" in set(pd.read_csv("results/metrics.csv")["metric"])
    assert "--dlfe-c" in printed
    assert "without a critic" in printed


@pytest.mark.parametrize("read", [list, as_a_fork_reads])
def test_another_order_of_names_is_found_from_the_images(sbg, imported, splits, read):
    imported(read(splits["test"]))
    sbg("import", "--annotations", write_annotations(DATA, splits, CLASSES[::-1], sorted(PREDICATES)))
    assert_trained_on(splits["train"])


def test_a_dictionary_that_the_images_contradict_is_refused(refused, imported, splits):
    wrong = write_dictionary(Path("names.json"), CLASSES, ["on", "near", "chasing", "under"])
    imported(splits["test"], "test", "--dictionary", wrong)
    before = folder_contents(Path("cache.zarr"))
    assert "of the same images say" in refused("import", "--annotations", write_annotations(DATA, splits))
    assert folder_contents(Path("cache.zarr")) == before


def test_without_shared_images_the_order_must_be_named(sbg, refused, imported, splits):
    imported(splits["test"])
    train = {"train": splits["train"]}
    exchanged = write_annotations(Path("exchanged"), train, CLASSES, ["on", "under", "near", "chasing"])
    assert "sbg cannot check" in refused("import", "--annotations", exchanged)
    more = write_annotations(Path("more"), train, CLASSES, [*PREDICATES, "by"])
    assert "4 predicates, but the annotations have 5" in refused("import", "--annotations", more)
    sbg("import", "--annotations", exchanged, "--dictionary", write_dictionary(Path("names.json")))
    assert_trained_on(splits["train"])


@pytest.mark.parametrize("read", [list, as_a_fork_reads])
def test_imported_images_are_never_trained_on(sbg, refused, imported, splits, read):
    data = write_annotations(DATA, {"train": splits["train"], "test": splits["test"]})
    imported(read(splits["train"][:30]), "val")
    imported(read(splits["test"] + splits["train"][-1:]))
    overlap = "of the 41 images of test, 1 are also in the train split of the annotations"
    assert overlap in refused("import", "--annotations", data)
    shutil.rmtree("cache.zarr/test")
    assert "lacks 30 images" in sbg("import", "--annotations", data)
    assert_trained_on(splits["train"][30:])
    assert overlap in refused("import", "test/eval_results.pytorch", "--split", "test")
    assert Cache("cache.zarr").begun_splits() == ["train", "val"]


@pytest.mark.parametrize(
    ("order", "option", "train", "test", "said"),
    [
        (1, "--drop-shared", 150, 40, "not the published test set"),
        (-1, "--drop-shared", 149, 41, "these figures are too high"),
        (1, "--allow-overlap", 150, 41, "1 of the 41 images of test seem to be in train"),
        (-1, "--allow-overlap", 150, 41, "1 of the 41 images of test seem to be in train"),
    ],
)
def test_each_advised_option_lets_a_training_image_of_the_annotations_in(
    sbg, refused, splits, order, option, train, test, said
):
    file = write_results(Path(), splits["test"] + splits["train"][:1])
    first, second = [("--annotations", write_annotations(DATA, splits)), (file, "--split", "test")][::order]
    sbg("import", *first)
    assert option in refused("import", *second)
    sbg("import", *second, option)
    assert [Cache("cache.zarr").manifest(split).images for split in ("train", "test")] == [train, test]
    assert said in sbg("eval", "--no-report")


def test_a_resized_copy_of_val_in_test_is_refused(refused, imported, splits):
    imported(as_a_fork_reads(splits["test"][:5]), "val")
    file = write_results(Path(), splits["test"])
    assert "of the 40 images of test, 5 are also in val" in refused("import", file, "--split", "test")


@pytest.mark.parametrize(("given", "named"), [("val", "test"), ("test", "val")])
@pytest.mark.parametrize("order", [1, -1])
def test_a_val_that_is_the_annotations_test_is_refused_and_so_is_the_reverse(
    sbg, refused, splits, given, named, order
):
    file = write_results(Path(), as_a_fork_reads(splits[given]))
    first, second = [("--annotations", write_annotations(DATA, splits)), (file, "--split", named)][::order]
    sbg("import", *first)
    before = folder_contents(Path("cache.zarr"))
    assert f"imported as {named} are in the {given} split of the annotations" in refused("import", *second)
    assert folder_contents(Path("cache.zarr")) == before


def test_part_of_test_may_be_val_and_a_val_may_stand_in_for_a_missing_test(imported, splits):
    imported(splits["test"], "test", "--hold-out", 25, "--annotations", write_annotations(DATA, splits))
    assert_trained_on(splits["train"])
    shutil.rmtree("cache.zarr")
    without_test = write_annotations(Path("other"), {"train": splits["train"], "val": splits["val"]})
    imported(splits["val"], "test", "--annotations", without_test)
    assert_trained_on(splits["train"])


@pytest.mark.parametrize("is_named", [True, False])
def test_the_frames_of_a_fixed_camera_are_no_training_images(sbg, splits, is_named):
    rng, (scene, *_) = np.random.default_rng(0), splits["train"]
    frames = [
        scene
        | {"image_id": f"frame{number}", "gt_boxes": scene["gt_boxes"].round() + rng.integers(-1, 2, (4, 4))}
        | {"gt_relations": np.array([[0, 1, rng.integers(1, 5)]])}
        for number in range(300)
    ]
    test = [frame | {"gt_boxes": frame["gt_boxes"] - (0, 0, 1, 1)} for frame in frames[240:]]
    file = write_results(Path(), test)
    if is_named:
        write_visual_info(Path(), test)
    data = write_annotations(DATA, {"train": frames[:240], "test": frames[240:]})
    assert "train holds 240 images" in sbg("import", file, "--split", "test", "--annotations", data)
    train_bgan("cache.zarr", **SMALL)
    assert "60 images" in sbg("eval", "--no-report")


def test_a_data_set_without_splits_gives_all_that_was_not_imported(sbg, imported, splits):
    imported(splits["test"])
    sbg("import", "--annotations", write_annotations(DATA, {"test": splits["test"] + splits["train"]}))
    assert_trained_on(splits["train"])


def test_annotations_may_come_first_and_be_replaced(sbg, refused, imported, splits):
    sbg("import", "--annotations", write_annotations(DATA, splits))
    detected = [image | {"boxes": image["gt_boxes"] + 3} for image in splits["val"][:3]]
    imported(detected, "val", "--name", "mine")
    assert repr(Cache("cache.zarr")).endswith("mine, sgdet; train, val>")
    generator = train_bgan("cache.zarr", **SMALL)
    assert generator.geometry_moments[1, -3:].isinf().all()
    sbg("import", "--annotations", DATA)
    assert len(load_generators("cache.zarr")) == 1
    sbg("import", "--annotations", write_annotations(Path("less"), splits | {"train": splits["train"][:99]}))
    assert_trained_on(splits["train"][:99])
    assert "out of date" in refused("eval", "--split", "val")


def test_what_needs_the_logits_of_train_is_refused(sbg, refused, imported, splits):
    imported(splits["test"], "test", "--annotations", write_annotations(DATA, splits))
    for command in ("train-bgan --recipe paper", "train-bgan --set critic=true", "eval --split train"):
        assert "has no logits of the model" in refused(*command.split())

    class Fitted(Correction):
        def __init__(self, read):
            self.read = read

        def fit(self, train, val):
            self.values = self.read(train)

    train, _ = fitting_splits("cache.zarr")
    for read in (lambda pairs: pairs.logits.mean(), lambda pairs: torch.cat([pairs.probabilities])):
        with pytest.raises(UserError, match="has no logits"):
            Fitted(lambda train, read=read: [read(pairs) for pairs, _ in train]).fit_on(train, None)
    assert next(train.parts()).logits is None
    counted = Fitted(lambda train: sum(y[y > 0].bincount(minlength=5) for x, y in train))
    assert counted.fit_on(train, None).values[1:].tolist() == train.counts.tolist()
    assert "inf" in sbg("eval", "--method", "inf", "--no-report")


def test_without_a_val_nothing_is_stacked_and_the_table_says_so(sbg, imported, splits):
    imported(splits["test"], "test", "--annotations", write_annotations(DATA, splits))
    generator = train_bgan("cache.zarr", **SMALL)
    assert not generator.stacking_weights.any()
    assert list(generator.lineage.inputs) == ["train split"]
    printed = " ".join(sbg("eval", "--no-report").split())
    assert "logit-adjust is left out" in printed
    assert "could not learn how to combine" in printed


def test_a_cache_with_features_takes_annotations_but_one_with_the_models_train_does_not(sbg, refused, splits):
    def write(split):
        with CacheWriter(
            "cache.zarr", split=split, task="predcls", classes=CLASSES, predicates=PREDICATES
        ) as writer:
            for image in splits[split]:
                writer.add(**image, union_features=image["logits"])

    write("val")
    sbg("import", "--annotations", write_annotations(DATA, splits))
    write("test")
    assert train_bgan("cache.zarr", **SMALL).stacking_weights.any()
    assert "sbg-balanced" in sbg("eval", "--no-report")
    shutil.rmtree("cache.zarr/train")
    write("train")
    assert "comes from the model" in refused("import", "--annotations", DATA)


@pytest.mark.parametrize("version", [3, 4])
def test_a_released_cache_of_annotations_still_gives_its_results(sbg, splits, version):
    shutil.unpack_archive(ROOT / "tests" / "released" / "imported" / f"cache-version-{version}.zip")
    assert "is whole" in sbg("cache", "verify")
    assert f"format version {version}" in sbg("cache", "info")
    sbg("import", write_results(Path(), draw_images("more", 9)), "--split", "more")
    sbg("eval", "--no-report")
    again, released = (pd.read_csv(file).iloc[:, :8] for file in ("results/metrics.csv", "metrics.csv"))
    assert "sbg-balanced" in set(released["method"])
    # Later releases add rows and metrics. Version 4 estimated the c of `dlfe` on val, which is not DLFE.
    released = released.query("method != 'dlfe'").reset_index(drop=True)
    pd.testing.assert_frame_equal(released.iloc[:, :7].merge(again, how="left"), released)
