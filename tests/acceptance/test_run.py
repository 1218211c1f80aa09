"""`sbg init` and `sbg run` on real photographs, and the known ways to a wrong table."""

import re
import shlex
import time

import pandas as pd
import pytest

from support.memory import REPORTING_PEAK
from tests.manual.pages import run_block
from tests.project.album import write_times

pytestmark = pytest.mark.acceptance


@pytest.fixture(scope="module")
def photos(shared, tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("photos"), shlex.quote(str(shared / "data/gqa200"))
    run_block(f"sbg init {data} --splits {data}/split-photos.json", folder)
    return folder


def test_two_commands_give_the_table_and_a_third_does_nothing(photos):
    seconds, times = [], []
    for _ in range(2):
        start = time.monotonic()
        print(printed := run_block(f"python -c {shlex.quote(REPORTING_PEAK)} run", photos))
        assert float(re.search(r"peak: (\S+) GB", printed)[1]) < 5
        seconds.append(time.monotonic() - start)
        times.append(write_times(photos))
    print("sbg run took {:.0f} s, and then {:.1f} s".format(*seconds))
    assert times[0] == times[1]
    table = pd.read_csv(photos / "results/summary.csv", index_col="method")
    assert table.loc["none", "R@100"] >= 50
    assert table.loc["sbg-balanced", "mR@100"] > table.loc["none", "mR@100"]


def test_no_known_case_gives_a_wrong_result(shared, tmp_path):
    scripts = [path for path in (shared / "cases/wrong-results").glob("*.sh") if path.name != "lib.sh"]
    assert scripts
    for script in scripts:
        run_block(f"bash {shlex.quote(str(script))}", tmp_path)
