"""`SceneGraphRecall` against the field's evaluator, against `sbg eval`, and inside other libraries."""

import doctest
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection

from sbg import SceneGraphRecall, UserError
from sbg.evaluate import evaluate
from sbg.metrics import recall
from sbg.metrics.scores import METRICS
from sbg.metrics.tallies import LIST_RANKINGS
from support.outputs import as_dictionaries, as_records, draw_images, make_header, write_split

GOLDEN = Path(__file__).parent / "golden"
EVERY_TASK = pytest.mark.parametrize("task", ["predcls", "sgcls", "sgdet"])


def golden(task):
    """Return the predictions, the targets and the training triplets of a golden case."""
    arrays = dict(np.load(GOLDEN / f"{task}.npz"))

    def by_image(offsets, **names):
        columns = [
            torch.from_numpy(arrays[name]).tensor_split(arrays[offsets][1:-1].tolist())
            for name in names.values()
        ]
        return [dict(zip(names, image, strict=True)) for image in zip(*columns, strict=True)]

    given = {"predcls": (), "sgcls": ("labels", "scores"), "sgdet": ("labels", "scores", "boxes")}[task]
    objects = by_image("pred_box_offsets", boxes="pred_boxes", labels="pred_labels", scores="pred_scores")
    pairs = by_image("pair_offsets", pairs="pairs", logits="rel_logits")
    boxes = by_image("gt_box_offsets", boxes="gt_boxes", labels="gt_labels")
    relations = by_image("gt_rel_offsets", relations="gt_rels")
    predictions = [each | {key: own[key] for key in given} for each, own in zip(pairs, objects, strict=True)]
    return predictions, list(map(dict.__or__, boxes, relations)), arrays["train_triplets"]


def computed(metric, predictions, targets, size=8):
    for start in range(0, len(targets), size):
        metric.update(predictions[start : start + size], targets[start : start + size])
    return {name: value.tolist() for name, value in metric.compute().items()}


def test_the_example_in_the_docstring():
    assert doctest.testmod(recall) == (0, 5)


@EVERY_TASK
@pytest.mark.parametrize("size", [1, 7, 60])
def test_it_equals_scene_graph_benchmark(task, size):
    *images, seen = golden(task)
    values = computed(SceneGraphRecall(task, 12, seen_triplets=seen, per_predicate=True), *images, size)
    expected = json.loads((GOLDEN / "expected.json").read_bytes())[task]
    for k in ("20", "50", "100"):
        for name in ("R", "mR", "ng-R", "ng-mR", "zR", "ng-zR"):
            assert values[f"{name}@{k}"] / 100 == pytest.approx(expected[name][k], abs=1e-6)
        recalls = np.nan_to_num(values[f"per-predicate-R@{k}"]) / 100
        assert recalls == pytest.approx(expected["per_predicate_recall"][k], abs=1e-6)


@EVERY_TASK
def test_every_metric_equals_that_of_eval(task, tmp_path):
    header, ks = make_header(task), (1, 5, 50, 300)
    images = draw_images(header, 40)
    images[3] |= {name: images[3][name][:0] for name in ("pairs", "logits")}
    images[4]["gt_relations"] = images[4]["gt_relations"][:0]
    write_split(tmp_path, header, "train", draw_images(header, 6, 100))
    cache = write_split(tmp_path, header, "test", images)
    results = evaluate(tmp_path, ks=ks)
    names = [name for name, metric in METRICS.items() if task != "sgdet" or metric.ranking in LIST_RANKINGS]
    groups = results.ground_truth.predicate_groups
    metric = SceneGraphRecall(task, 12, ks, metrics=names, seen_triplets=cache.seen_triplets(), groups=groups)
    values = computed(metric, *as_dictionaries(task, as_records(header, images)))
    assert values.keys() == {f"{name}@{k}" for name in results.metric_names for k in ks}
    for key, value in values.items():
        name, k = key.split("@")
        assert value == pytest.approx(results.scores[0][name, int(k)], abs=1e-4), key


def test_any_kind_of_input_gives_the_same_values():
    predictions, targets, _ = golden("sgdet")
    expected = computed(SceneGraphRecall("sgdet", 12), predictions, targets)
    with_gradients = [each | {"logits": each["logits"].double().requires_grad_()} for each in predictions]
    as_lists = [{key: value.tolist() for key, value in each.items()} for each in targets]
    as_scores = [
        {key: value.numpy() for key, value in each.items() if key != "logits"}
        | {"predicate_scores": 7 * each["logits"].softmax(dim=1)[:, 1:]}
        for each in predictions
    ]
    with torch.autocast("cpu", torch.bfloat16):
        for given in (with_gradients, as_scores):
            assert computed(SceneGraphRecall("sgdet", 12).half(), given, as_lists) == expected


def test_an_untrained_model_and_empty_images_are_accepted():
    predictions, targets, _ = golden("sgdet")
    nothing = {key: [] for key in predictions[0]}
    assert set(computed(SceneGraphRecall("sgdet", 12), [nothing] * 60, targets).values()) == {0}
    untrained = [each | {"logits": torch.zeros_like(each["logits"]).bfloat16()} for each in predictions]
    assert 0 < computed(SceneGraphRecall("sgdet", 12), untrained, targets)["R@100"] < 30
    metric = SceneGraphRecall("sgdet", 12)
    metric.update([], [])
    assert np.isnan(computed(metric, [nothing], [{key: [] for key in targets[0]}])["R@50"])


def test_its_memory_grows_only_with_the_relations():
    predictions, targets, _ = golden("sgdet")
    metric = SceneGraphRecall("sgdet", 12)
    metric.update([each | {"logits": each["logits"].requires_grad_()} for each in predictions], targets)
    tensors = [tensor for state in metric.metric_state.values() for tensor in state]
    assert sum(each.untyped_storage().nbytes() for each in tensors) == 32 * sum(
        len(t["relations"]) for t in targets
    )


@pytest.mark.parametrize(
    ("argument", "key", "change", "cause"),
    [
        (0, "logits", lambda x: x[:, 1:], r"has shape \(\d+, 12\); give the shape \(rows, 13\)"),
        (0, "logits", lambda x: x[1:], "one row for each"),
        (0, "logits", lambda x: x * torch.nan, "NaN"),
        (0, "pairs", lambda x: x + 1, "a box that the image lacks"),
        (0, "pairs", lambda x: x * 0, "a pair twice"),
        (0, "pairs", lambda x: x / 2, "whole numbers"),
        (0, "scores", lambda x: x * 100, "not logits or percentages"),
        (0, "scores", lambda x: None, "has no entry 'scores'"),
        (0, "labels", lambda x: x[1:], "same number of rows"),
        (0, "labels", lambda x: ["cat"] * len(x), "not an array of numbers"),
        (0, "boxes", lambda x: x[:, [2, 3, 0, 1]], "x2 < x1"),
        (1, "relations", lambda x: x * torch.tensor([1, 1, 0]), "predicates count from 1"),
        (1, "relations", lambda x: x - torch.tensor([99, 0, 0]), "a box that the image lacks"),
        (1, "labels", lambda x: -x, "a class outside"),
    ],
)
def test_a_wrong_entry_is_named_and_the_batch_is_not_added(argument, key, change, cause):
    *images, _ = golden("sgdet")
    metric, batch = SceneGraphRecall("sgdet", 12), [each[:4] for each in images]
    expected = computed(metric, *batch)
    batch[argument][2] = batch[argument][2] | {key: change(batch[argument][2][key])}
    with pytest.raises(UserError, match=rf"{('predictions', 'targets')[argument]}\[2\].*{cause}"):
        metric.update(*batch)
    assert computed(metric, [], []) == expected


def test_conventions_that_would_give_a_wrong_value_are_refused():
    predictions, targets, _ = golden("predcls")
    metric = SceneGraphRecall("predcls", 12)
    for given, cause in [
        (
            ([each | {"logits": each["logits"].softmax(dim=1)} for each in predictions], targets),
            "probabilities",
        ),
        (
            (
                [{"pairs": each["pairs"], "predicate_scores": each["logits"][:, 1:]} for each in predictions],
                targets,
            ),
            "negative",
        ),
        (([{"pairs": each["pairs"]} for each in predictions], targets), "either `logits` or"),
        ((predictions, [each | {"boxes": each["boxes"] / 1000} for each in targets]), "fractions"),
        ((predictions[1:], targets), "59 predictions but 60 targets"),
        ((predictions[0], targets[0]), "as lists"),
    ]:
        with pytest.raises(UserError, match=cause):
            metric.update(*given)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"task": "SGGen"}, "choose one of 'predcls'"),
        ({"ks": [0]}, "whole numbers from 1"),
        ({"metrics": ["recall"]}, "choose one of 'R'"),
        ({"metrics": ["zR"]}, "give `seen_triplets`"),
        ({"metrics": ["Acc"]}, "SGDet does not have it"),
        ({"seen_triplets": [[1, 2, 13]]}, "predicates from 1 to 12"),
        ({"groups": {"tail": [0]}}, "the group 'tail'"),
    ],
)
def test_a_wrong_option_is_refused(options, cause):
    with pytest.raises(UserError, match=cause):
        SceneGraphRecall(**{"task": "sgdet", "num_predicates": 12} | options)


def test_forward_reset_and_a_collection():
    *images, seen = golden("predcls")
    options = {"a": {"ks": [100]}, "b": {"ks": [1000]}, "c": {"ks": [20, 100], "seen_triplets": seen}}
    metrics = {name: SceneGraphRecall("predcls", 12, **own) for name, own in options.items()}
    collection = MetricCollection({name: metric.clone() for name, metric in metrics.items()})
    first = [each[:3] for each in images]
    assert collection(*first)["b_R@1000"] == metrics["b"].clone()(*first)["R@1000"]
    collection.reset()
    values = computed(collection, *images)
    for name, metric in metrics.items():
        for key, value in computed(metric, *images).items():
            assert values.get(f"{name}_{key}", values.get(key)) == value


def on_one_rank(rank, folder, shares):
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=2, rank=rank)
    *images, seen = golden("sgdet")
    for number, share in enumerate(shares):
        own = [each[:share] if rank == 0 else each[share:] for each in images]
        values = computed(SceneGraphRecall("sgdet", 12, seen_triplets=seen), *own)
        Path(folder, f"{number}-{rank}.json").write_text(json.dumps(values))
    torch.distributed.destroy_process_group()


def test_two_processes_give_the_value_of_one(tmp_path):
    """In the second case, one process gets no image."""
    root = str(Path(__file__).parents[2])
    script = (
        f"import sys; sys.path.insert(0, {root!r}); from tests.metrics.test_recall import on_one_rank; "
        f"on_one_rank(int(sys.argv[1]), {str(tmp_path)!r}, [23, 60])"
    )
    processes = [
        subprocess.Popen([sys.executable, "-W", "ignore", "-c", script, str(rank)]) for rank in (0, 1)
    ]
    assert [process.wait(timeout=300) for process in processes] == [0, 0]
    *images, seen = golden("sgdet")
    expected = computed(SceneGraphRecall("sgdet", 12, seen_triplets=seen), *images)
    assert [json.loads(path.read_bytes()) for path in tmp_path.glob("*.json")] == [expected] * 4


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_lightning_logs_it_after_each_validation(tmp_path):
    lightning = pytest.importorskip("lightning")
    predictions, targets, _ = golden("sgcls")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.recall = SceneGraphRecall("sgcls", 12)

        def validation_step(self, batch):
            self.recall.update(*batch)

        def on_validation_epoch_end(self):
            self.log_dict(self.recall.compute())
            self.recall.reset()

    def loader(count):
        images = list(zip(predictions, targets, strict=True))[:count]
        return torch.utils.data.DataLoader(images, 8, collate_fn=lambda rows: list(zip(*rows, strict=True)))

    module, trainer = (
        Module(),
        lightning.Trainer(default_root_dir=tmp_path, logger=False, precision="bf16-mixed"),
    )
    for count in (10, 60):
        (logged,) = trainer.validate(module, loader(count), verbose=False)
        assert logged == computed(SceneGraphRecall("sgcls", 12), predictions[:count], targets[:count])
