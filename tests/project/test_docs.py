"""The examples in the manual run, its links lead somewhere, and its generated page is current."""

import re
import runpy
import shlex

import pytest
import torch
from paths import ROOT

from fmha import _cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("python")
def test_examples_run_in_order(page, without_alias):
    """An example that needs a GPU or several processes is fenced as ``py``."""
    if "import transformers" in page.read_text():
        pytest.importorskip("transformers")
    torch.compiler.reset()  # An earlier test may have made Dynamo skip our functions for good.
    names = {"__name__": "example"}
    for index, example in enumerate(blocks(page, "python")):
        exec(compile(example, f"{page.name}, example {index + 1}", "exec"), names)


@pages_with("sh")
def test_commands_parse_and_the_quick_ones_run(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"python -m fmha ([^;|&>\n]*)", text):
        words = shlex.split(line, comments=True)
        _cli.create_parser().parse_args(words)
        if words[0] in ("info", "explain"):
            assert _cli.main(words) == 0, line


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], anchor


def test_the_support_table_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "support_table.py"))
    assert script["PAGE"].read_text() == script["render"](), "run python scripts/support_table.py"
