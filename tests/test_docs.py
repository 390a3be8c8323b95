"""The code in the README and the manual runs, page by page."""

import inspect
import re
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

import gffn

ROOT = Path(__file__).parents[1]
BLOCKS = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (
        blocks := re.findall(
            r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S
        )
    )
}


@pytest.mark.parametrize("page", BLOCKS)
def test_page(page, float32, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for number, block in enumerate(BLOCKS[page], 1):
        exec(compile(block, f"{page}, block {number}", "exec"), namespace)
    plt.close("all")
    assert "gffn" in namespace


def test_the_api_page_lists_every_public_name():
    public = {
        n
        for n, value in vars(gffn).items()
        if n[0] != "_" and not inspect.ismodule(value)
    }
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert set(re.findall(r"^::: gffn\.(\w+)$", page, re.M)) == public
