"""A detector from `train-detector` is good enough for SGDet on the demo's scenes, with either library."""

import pandas as pd
import pytest

from sbg.datasets.synthetic import write_scenes
from tests.train_detector.kinds import KINDS


@pytest.mark.acceptance
@pytest.mark.parametrize("kind", KINDS)
def test_sgdet_recall_with_a_trained_detector(kind, tmp_path, monkeypatch, sbg):
    monkeypatch.chdir(tmp_path)
    sbg(
        "init", write_scenes(tmp_path / "scenes"), "--task", "sgdet", "--detector", kind, "--backbone", "tiny"
    )
    print(sbg("train-detector"))
    sbg("train-sgg")
    sbg("extract", "--split", "test")
    sbg("eval", "--no-report")

    metrics = pd.read_csv("results/metrics.csv").query("method == 'none' and k == 50").set_index("metric")
    print(f"{kind}: SGDet R@50 {metrics.value['R']:.1f}, mR@50 {metrics.value['mR']:.1f}")
    assert metrics.value["R"] > 20
