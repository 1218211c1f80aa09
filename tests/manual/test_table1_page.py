"""The manual's commands for Table 1, for one of its three models, on random checkpoints and drawn scenes."""

import pytest

from sbg.datasets.synthetic import write_scenes
from tests.manual.pages import code_blocks, run_block
from tests.models.checkpoint.random_checkpoints import write_run


@pytest.mark.acceptance
def test_the_commands_give_a_table(tmp_path):
    # A random detector seldom finds both objects of a relation, and the generator needs a few such pairs.
    write_scenes(tmp_path / "vg150", train=200, val=5, test=5)
    for task in ("predcls", "sgcls", "sgdet"):
        write_run(tmp_path / f"checkpoints/vctree-{task}", "vctree", task)
    commands = code_blocks("docs/guides/checkpoints.md")[0].replace("motif vctree transformer", "vctree")

    run_block(commands.replace("--recipe paper", "--recipe paper --iterations 20"), tmp_path)

    table = (tmp_path / "table1/table.md").read_text()
    print(table)
    assert all(word in table for word in ("PredCls", "SGCls", "SGDet", "dlfe", "sbg-paper"))
