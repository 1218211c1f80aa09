"""The first page of the manual, run as it stands."""

import pandas as pd
import pytest

from tests.manual.pages import code_blocks, run_block

pytestmark = pytest.mark.acceptance


def test_the_demo_is_a_project_that_takes_a_second_seed(tmp_path):
    run_block("".join(code_blocks("docs/getting-started/demo.md")), tmp_path)
    table = pd.read_csv(tmp_path / "sbg-demo/results/summary.csv", index_col="method")
    assert table.loc["sbg-balanced", "seeds"] == 2
