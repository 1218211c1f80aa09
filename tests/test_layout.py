"""The source tree is as the architecture page says. `make lint` checks the order of its layers."""

import re

import grimp
import networkx

from tests.manual.pages import ROOT


def test_no_modules_import_each_other_in_a_circle():
    imports = grimp.build_graph("sbg", cache_dir=None)  # It sees the imports inside functions too.
    graph = networkx.DiGraph(
        {name: imports.find_modules_directly_imported_by(name) for name in imports.modules}
    )
    assert graph.has_edge("sbg.run", "sbg.extract")
    assert [circle for circle in networkx.strongly_connected_components(graph) if len(circle) > 1] == []


def test_the_table_of_the_architecture_page_names_every_entry():
    page = (ROOT / "docs/contributing/architecture.md").read_text(encoding="utf-8")
    first_cells = " ".join(re.findall(r"^\| (`[^|]+) \|", page, re.MULTILINE))
    entries = [path.name for path in (ROOT / "sbg").glob("[!_.]*") if path.name != "py.typed"]
    assert sorted(re.findall(r"`([\w.]+)/?`", first_cells)) == sorted(entries)
