import re

import pytest

from tests.manual.pages import ROOT, run_block


@pytest.mark.acceptance
def test_the_box_head_example_reports_every_row():
    printed = run_block("python examples/box_head.py", ROOT)
    print(printed)
    rows = {name: float(value) for name, value in re.findall(r"(\w+): mAP (\S+), tail mAP \d", printed)}
    assert list(rows) == ["head", "reweighted", "generator"]
    assert min(rows.values()) > 30
