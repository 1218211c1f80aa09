"""SGCls and SGDet on gqa-photos with default settings. Both download a backbone."""

import re
import time

import pandas as pd
import pytest

from tests.documented import ROOT

pytestmark = pytest.mark.acceptance

MOST_SECONDS = 40 * 60


def uncorrected_recalls(sbg, shared, task):
    data, started = shared / "data/gqa200", time.monotonic()
    sbg("init", data, "--splits", data / "split-photos.json", "--task", task)
    print(sbg("run"))
    seconds = time.monotonic() - started
    print(f"{task}: {seconds:.0f} s by the clock, {time.process_time():.0f} s of processor time so far")
    assert seconds < MOST_SECONDS
    return pd.read_csv("results/metrics.csv").query("method == 'none' and metric == 'R'").set_index("k").value


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_sgcls(sbg, shared):
    assert uncorrected_recalls(sbg, shared, "sgcls")[100] >= 18


def test_sgdet_doubles_the_recall_of_the_faster_rcnn(sbg, shared):
    recall = uncorrected_recalls(sbg, shared, "sgdet")[50]
    row = re.search(
        r"\| Faster R-CNN on ResNet-18 .*\| ([\d.]+) / [\d.]+ \|", (ROOT / "docs/detectors.md").read_text()
    )
    assert recall >= 2 * float(row[1])
