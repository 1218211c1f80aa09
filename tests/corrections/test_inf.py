from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

from sbg import UserError, fitting_splits
from sbg.corrections import Inf
from sbg.evaluate import evaluate
from sbg.pairs import Pairs
from support.outputs import draw_image, draw_images, keep_best, make_header, write_split


def fitted(path, header, train):
    cache = write_split(path / "cache.zarr", header, "train", train)
    return Inf().fit_on(*fitting_splits(cache))


def pairs_of(path, header, images):
    (part,) = write_split(path / "cache.zarr", header, "test", images).parts("test")
    return Pairs.from_part(part, header, torch.device("cpu"))


def plain_loop(train, pairs):
    counts = Counter()
    for image in train:
        boxes, labels = image["gt_boxes"], image["gt_labels"]
        last = {(*boxes[s], *boxes[o]): (labels[s], labels[o], p) for s, o, p in image["gt_relations"]}
        counts.update(last.values())
    predicates = range(1, pairs.probabilities.shape[1] + 1)
    marginal = [sum(n for key, n in counts.items() if key[2] == p) / counts.total() for p in predicates]
    classes = pairs.layout.labels[pairs.layout.pair_indices].tolist()
    for (s, o), own in zip(classes, pairs.probabilities.numpy(), strict=True):
        prior = np.array([counts[s, o, p] for p in predicates])
        prior = prior / prior.sum() if prior.any() else np.full(len(prior), 1 / len(prior))
        posterior = own * [
            given / alone if alone else 1 for given, alone in zip(prior, marginal, strict=True)
        ]
        yield posterior / posterior.max() * own.max()


@pytest.mark.parametrize("task", ["predcls", "sgdet"])
def test_it_relabels_pairs_like_a_plain_loop_and_leaves_their_order(tmp_path, task):
    header = make_header(task, classes=9, predicates=30)
    train = draw_images(header, 25, 2000)
    inf, pairs = fitted(tmp_path, header, train), pairs_of(tmp_path, header, draw_images(header, 6))
    assert (inf.marginal == 0).any()
    assert len(inf.class_pairs.unique()) < 81
    scores = inf.score(pairs)
    np.testing.assert_allclose(scores, list(plain_loop(train, pairs)), rtol=1e-5)
    assert torch.equal(scores.amax(dim=1), pairs.probabilities.amax(dim=1))
    assert any("object labels" in remark for remark in inf.remarks) == (task != "predcls")

    inf.save(tmp_path / "inf.safetensors")
    assert torch.equal(Inf.load(tmp_path / "inf.safetensors").score(pairs).cpu(), scores)


def test_a_pair_without_a_posterior_keeps_its_probabilities(tmp_path):
    header = make_header(classes=1, predicates=2)
    image = draw_image(header, 1, 2) | {"gt_relations": np.array([[0, 1, 1]])}
    inf = fitted(tmp_path, header, [image])
    pairs = pairs_of(
        tmp_path, header, [draw_image(header, 2, 2) | {"logits": np.tile([0, -1e3, -1e3], (2, 1))}]
    )
    assert torch.equal(inf.score(pairs), pairs.probabilities)


def test_its_size_follows_the_triplets_and_not_the_vocabulary(tmp_path):
    header = make_header(classes=70_000, predicates=1807)
    train = [draw_image(header, index, 4) for index in range(5)]
    inf, pairs = fitted(tmp_path, header, train), pairs_of(tmp_path / "other", header, train)
    np.testing.assert_allclose(inf.score(pairs), list(plain_loop(train, pairs)), rtol=1e-5)
    assert sum(each.nbytes for each in vars(inf).values() if torch.is_tensor(each)) < 10_000


def test_it_is_proven_wherever_the_model_is(tmp_path):
    header = make_header("sgdet")
    images = draw_images(header, 6, detections=14)
    rows = {}
    for name, test in {"all": images, "best": [keep_best(header, each, 110) for each in images]}.items():
        write_split(tmp_path / name, header, "train", draw_images(header, 20, 2000))
        (rows[name],) = (
            evaluate(write_split(tmp_path / name, header, "test", test), [Inf()]).methods["inf"].seeds
        )
    assert rows["best"].exact_k["graph"] == 100
    assert np.array_equal(rows["best"].ranks["graph"], rows["all"].ranks["graph"])


@pytest.mark.usefixtures("in_toy_folder")
def test_its_name_adds_a_row_that_stays(sbg, refused):
    sbg("eval", "--no-report")
    before = pd.read_csv("results/metrics.csv")
    assert "without the paper's augmentation" in sbg("eval", "--no-report", "--method", "inf")
    after = pd.read_csv("results/metrics.csv")
    assert set(after["method"]) - set(before["method"]) == {"inf", "inf@val"}
    pd.testing.assert_frame_equal(after[: len(before)], before)
    sbg("eval", "--no-report")
    pd.testing.assert_frame_equal(pd.read_csv("results/metrics.csv"), after)
    assert 'needs --method is "inf"' in refused("eval", "--method", "reweight")


def test_a_call_without_the_objects_names_the_missing_arguments(toy_cache):
    inf = Inf().fit_on(*fitting_splits(toy_cache))
    with pytest.raises(UserError, match="pass the arguments `pairs`, `boxes`, `labels` and `size`"):
        inf(torch.zeros(2, toy_cache.header.logit_width))
