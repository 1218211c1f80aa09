"""The manual and the files beside it agree with the code."""

import re
import shlex
import tomllib

import click
import pytest
import yaml

from sbg.cli import main
from support.reference import pages
from tests.manual.pages import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def test_the_generated_pages_are_current():
    for path, text in pages().items():
        assert path.read_text(encoding="utf-8") == text, "run `make reference`"


def test_every_page_that_the_source_or_a_top_level_file_names_exists():
    """The site's build checks the links among its own pages."""
    files = [*ROOT.glob("*.md"), *ROOT.glob("sbg/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.\w+", file.read_text("utf-8"))}
    assert len(named) > 20
    assert {name for name in named if not (ROOT / name).is_file()} == set()


def test_the_menu_of_the_site_has_every_page():
    menu = re.findall(r"[\w/-]+\.md", (ROOT / "mkdocs.yml").read_text("utf-8"))
    assert sorted(menu) == sorted(
        page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/**/*.md")
    )


def test_the_readme_repeats_the_figures_of_the_results_page():
    def figures(page):
        text = (ROOT / page).read_text("utf-8").replace("&nbsp;", " ")
        return re.findall(r"(?m)^\|[^|]+((?:\| [\d.*]+ ){4}\| \S+ \[.*\]) \|$", text)

    assert len(figures("README.md")) == 4
    assert figures("README.md") == figures("docs/concepts/results.md")


def options_of(words):
    """Return the options of the command that `words` begin with."""
    command, context = main, click.Context(main)
    for word in words:
        if isinstance(command, click.Group):
            command = command.get_command(context, word)
            assert command, f"there is no command {word}"
    return {name for option in command.get_params(context) for name in (*option.opts, *option.secondary_opts)}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_the_commands_of_a_page_have_the_options_that_it_shows(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    code = "\n".join(re.findall(r"(?s)```.*?```|`.*?`", text))
    for line in re.findall(r"(?m)(?:^ *|`|-m )sbg ([a-z][^`#\n]*)", code):
        words = shlex.split(line)
        assert {word for word in words if word.startswith("--")} <= options_of(words), line


def test_the_version_is_the_same_everywhere():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))["version"] == version
    assert re.search(r"^## (\d.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[1] == version
