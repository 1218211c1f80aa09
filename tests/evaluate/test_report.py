import csv
from html.parser import HTMLParser
from xml.etree import ElementTree

import pandas as pd
import pytest

from sbg.evaluate import evaluate
from sbg.evaluate.grid import show_results
from sbg.evaluate.report.examples import find_changes
from sbg.evaluate.text import write_csv
from support.outputs import Sharpened, draw_images, make_header, write_cache, write_split

NAMES = ["on", "=1+1", "<script>x()</script>", r"$\frac{$", "上に", "_low", '"quoted", too', "red\x1b[31m"]
HEADER = make_header(classes=["<img src=x>", "a & b"], predicates=NAMES, model="</title><b>bold")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def labels(path):
    return {element.text for element in ElementTree.parse(path).findall(".//{*}text")}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("report")
    cache = write_cache(out / "cache.zarr", HEADER, count=60)
    return out, cache, evaluate(cache, [Sharpened(HEADER, method="$own$")], out=out)


def test_the_report_is_one_file_in_which_names_stay_text(run):
    page = Page(run[0] / "report.html")
    assert len(page.links) == 3
    assert all(link.startswith("data:image/svg+xml;base64,") for link in page.links)
    assert not page.tags & {"script", "b", "link"}
    for text in (
        HEADER.model,
        "<img src=x>",
        NAMES[2],
        "What $own$ fixed",
        "What $own$ broke",
        "starting point",
    ):
        assert text in page.text


def test_the_report_marks_the_best_sets_code_and_keeps_its_tables_narrow(run, tmp_path):
    _, cache, _ = run
    rows = [Sharpened(HEADER, method=f"own {index}", strength=index / 9) for index in range(9)]
    rows[0].remarks = ["use `a <b>`"]
    results = evaluate(cache, rows, out=tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"<strong>{results.summary()['mR@100'].max():.1f}</strong>" in page
    assert "use <code>a &lt;b&gt;</code>" in page
    assert "`" not in page
    assert "<details open" not in page
    assert page.index("What own 0 fixed") < page.index("Commonest confusions")
    assert max(heading.count("</th>") for heading in page.split("</thead>")) == 6
    differences = page.partition("Is a difference real?")[2].partition("<h2>")[0]
    assert differences.count("[") == 2 * (len(results.methods) - 1)
    assert f"minus {results.best_baseline.name}" in differences


def test_figures_show_names_as_they_are(run):
    assert labels(run[0] / "per_predicate.svg") >= {*NAMES[:-1], "$own$"}
    assert labels(run[0] / "tradeoff.svg") >= {"none", "logit-adjust", "dlfe", "reweight", "$own$"}
    assert labels(run[0] / "training.svg") >= {"loss", "val A"}


def test_the_tradeoff_names_the_best_row(run):
    best = run[2].summary().set_index("method")["A@100"].idxmax()
    assert f"best A@100: {best}" in labels(run[0] / "tradeoff.svg")


def test_examples_are_what_they_claim(run):
    _, cache, results = run
    before, after = results.scores[0], results.scores[-1]
    fixed, broke = find_changes(results, cache.annotations("test"), after)
    assert (
        fixed.num_relations - broke.num_relations
        == (after.ranks["graph"] < 100).sum() - (before.ranks["graph"] < 100).sum()
    )
    assert min(len(fixed.examples), len(broke.examples)) >= 2
    assert all(each.before != each.predicate == each.after for each in fixed.examples)
    assert all(each.before == each.predicate != each.after for each in broke.examples)


def test_many_predicates_are_drawn_in_bins(tmp_path):
    header = make_header(predicates=300)
    images = draw_images(header, 40)
    for index, image in enumerate(images):
        image["gt_relations"][:, 2] = range(7 * index + 1, 7 * index + 1 + len(image["gt_relations"]))
    evaluate(write_split(tmp_path / "cache.zarr", header, "test", images), out=tmp_path)
    assert "Ranks of predicates, commonest in test first" in labels(tmp_path / "per_predicate.svg")


def test_the_terminal_gets_no_control_characters(tmp_path, capsys):
    header = make_header(predicates=[*NAMES[:2], NAMES[-1]], model="[red]a\x1b[2J")
    cache = write_split(tmp_path / "cache.zarr", header, "test", draw_images(header, 2))
    show_results(evaluate(cache), "")
    printed = capsys.readouterr().out
    assert "[red]a [2J" in printed
    assert "\x1b" not in printed


@pytest.mark.parametrize(
    ("name", "cell"),
    [(name, f"'{name}") for name in ("=1+1", "+a", "-a", "@a", " =a", "1-2", "3/4", "007", "1e5")]
    + [(name, name) for name in ("on", "t-shirt", "12", "3d model", "上に", 'a, "b"')]
    + [("a\r=1+1", "a =1+1")],
)
def test_names_stay_text_in_a_spreadsheet(tmp_path, name, cell):
    write_csv(pd.DataFrame({"name": [name], "value": [-1.5], "zero": [-1e-9]}), tmp_path / "names.csv")
    with (tmp_path / "names.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [["name", "value", "zero"], [cell, "-1.5000", "0.0000"]]
    assert (tmp_path / "names.csv").read_bytes().startswith(b"name") == name.isascii()
