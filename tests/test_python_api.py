"""sbg as a notebook meets it."""

import re
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch.export import Dim, export

import sbg
from sbg.evaluate import evaluate
from sbg.train_bgan import train_bgan
from support.toy_outputs import toy_image
from tests.manual.pages import ROOT


def test_every_documented_name_is_there_after_a_bare_import():
    pages = "".join(
        path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    )
    names = set(re.findall(r"(?<![\w./#-])sbg(?:\.\w+)+", pages)) - {"sbg.toml", "sbg.model", "sbg.detector"}
    assert {"sbg.evaluate.evaluate", "sbg.train_sgg.train_sgg"} < names
    subprocess.run([sys.executable, "-c", "\n".join(["import sbg", *sorted(names)])], check=True)


def test_the_package_shows_what_it_has():
    assert {"Correction", "CacheWriter", "evaluate", "train_bgan", "__version__"} < set(dir(sbg))
    assert sbg.__version__ == version("sbg")
    assert not hasattr(sbg, "nothing")


def test_results_show_as_their_table(toy_cache):
    results = evaluate(toy_cache.location)
    title, headings, *rows = repr(results).splitlines()
    assert title.endswith("predcls, test: 80 images")
    assert "mR@50" in headings
    assert rows[0].split()[:3] == ["none", "1", f"{results.scores[0]['R', 50]:.1f}"]
    assert results._repr_html_().count("<tr") == 1 + len(results.methods)
    assert max(len(repr(each)) for each in (toy_cache, results.scores[0], results.methods["none"])) < 300


def test_results_say_which_generators_they_lack(in_toy_folder):
    generator = train_bgan("cache.zarr", iterations=2)
    for results in (evaluate("cache.zarr"), evaluate("cache.zarr", out="results", report=False)):
        for text in (repr(results), results._repr_html_(), " ".join(results.notes)):
            assert "sbg-balanced-seed0" in text
            assert "load_generators(cache)" in text
    assert not evaluate("cache.zarr", [generator], out="results", report=False).omissions
    assert not evaluate("cache.zarr", out="results", report=False).omissions


def test_results_give_the_figures_of_plot(in_toy_folder):
    results = evaluate("cache.zarr", [train_bgan("cache.zarr", iterations=2)])
    tradeoff = results.plot(rows=["none", "reweight"], rename={"none": "Plain"}, k=50)
    assert tradeoff.axes[0].get_ylabel().startswith("mR@50")
    bars = results.plot("per-predicate", rows=["none"])
    assert "parked on" in " ".join(label.get_text() for label in bars.axes[0].get_xticklabels())
    for figure in (tradeoff, bars, results.plot("examples", cache="cache.zarr", images=["test3"])):
        assert isinstance(figure, Figure)
        assert figure._repr_png_().startswith(b"\x89PNG")
    for name, cause in (("examples", "needs the `cache`"), ("bars", "choose one of")):
        with pytest.raises(sbg.UserError, match=cause):
            results.plot(name)


def inputs(objects):
    toy = toy_image(np.random.default_rng(objects), 0, objects=objects)
    tensors = {"logits": "logits", "features": "union_features", "boxes": "gt_boxes", "size": "size"}
    given = {ours: torch.tensor(toy[name]).float() for ours, name in tensors.items()}
    return given | {"pairs": torch.tensor(toy["pairs"]), "labels": torch.tensor(toy["gt_labels"])}


@pytest.fixture(params=["balanced", "paper"])
def generator(request, in_toy_folder):
    train_bgan("cache.zarr", request.param, iterations=20)
    return sbg.load_generator(f"cache.zarr/generators/sbg-{request.param}-seed0.safetensors")


def test_an_exported_generator_corrects_images_of_any_size(generator):
    pairs, objects = {0: Dim.DYNAMIC}, {0: Dim.AUTO}
    shapes = {"logits": pairs, "features": pairs, "pairs": objects, "boxes": objects, "labels": objects}
    program = export(generator, (), inputs(4), dynamic_shapes=shapes | {"size": None})
    torch.export.save(program, "generator.pt2")
    module = torch.export.load("generator.pt2").module()
    for given in map(inputs, (2, 7, 70)):
        torch.testing.assert_close(module(**given), generator(**given))


@pytest.mark.parametrize("device", ["meta", *["cuda"] * torch.cuda.is_available()])
def test_a_generator_takes_cpu_boxes_with_logits_on_another_device(generator, device):
    """Meta tensors stand in for a GPU's, as they do not mix with the CPU's."""
    given = inputs(4)
    expected = generator(**given)
    scores = generator(**given | {"logits": given["logits"].to(device)})
    assert (scores.device.type, scores.shape) == (device, expected.shape)
    if device == "cuda":
        torch.testing.assert_close(scores.cpu(), expected, rtol=1e-3, atol=1e-5)
