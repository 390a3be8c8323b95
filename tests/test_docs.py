"""The examples in the README and the manual give the results that they show."""

import inspect
import re
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

import gffn

from .examples import agrees, run_page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text("utf-8")],
    ids=lambda page: page.name,
)
def test_page(page, float32, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    faults = run_page(page.read_text("utf-8"), str(page))
    plt.close("all")
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


@pytest.mark.parametrize(
    ("code", "output", "fault"),
    [
        ("print(2 + 2)", "\n```text\n5\n```\n", "prints\n4\nbut the page shows\n5\n"),
        ("print(2 + 2)", "", "prints\n4\nbut the page shows\n"),
        ("y = 2 + 2", "\n```text\n4\n```\n", "prints\nbut the page shows\n4\n"),
        ("y = 2 + 2", "", "neither prints nor asserts a result"),
    ],
)
def test_a_wrong_or_missing_result_is_found(code, output, fault):
    page = f"# Sums\n\n```python\n{code}\n```\n{output}"
    assert run_page(page, "sums.md") == [f"sums.md:3 {fault}"]


@pytest.mark.parametrize(
    ("printed", "right", "wrong"),
    [
        ("[ 0.12345 -2.5 ]", "[0.123 -2.5]", "[0.125 -2.5]"),
        ("loss -0.5", "... -0.5", "... 0.5"),
        ("12.5 ms", "12.5 ...", "...2.5 ms"),
        ("3.14e-05", "3.1e-05", "3.1e-04"),
        ("8 nodes\n9 edges", "8 nodes ...", "8 nodes"),
        ("[nan]", "[nan]", "[0.0]"),
    ],
)
def test_output_is_compared_to_the_digits_shown(printed, right, wrong):
    assert agrees(printed, right)
    assert not agrees(printed, wrong)


def test_the_api_page_lists_every_public_name():
    public = {
        n
        for n, value in vars(gffn).items()
        if n[0] != "_" and not inspect.ismodule(value)
    }
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert set(re.findall(r"^::: gffn\.(\w+)$", page, re.M)) == public
    overview = "".join(re.findall(r"^\|.*", page, re.M))
    assert set(re.findall(r"`(\w+)`", overview)) == public


@pytest.mark.parametrize("contents", ["README.md", "docs/index.md"])
def test_the_contents_list_every_page_and_notebook(contents):
    text = (ROOT / contents).read_text("utf-8")
    files = [*ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    assert {file.name for file in files if file.name not in text} <= {"index.md"}
