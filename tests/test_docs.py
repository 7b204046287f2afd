"""Runs each page's Python blocks in order, and follows its links."""

import re

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.S | re.M)


def run_blocks(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("tf_idp.training.gradients.rules._RULES", {})
    names = {"__name__": "docs"}
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), names)
    return names


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    assert "tf_idp" in run_blocks(page, tmp_path, monkeypatch)


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / (name or page.name)
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"
