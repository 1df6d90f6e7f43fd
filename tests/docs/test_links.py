"""Every link within the manual resolves, and so does every mention of a page in the product."""

import re

import pytest

from tests.docs.pages import PAGES, anchors, links
from tests.support.locations import ROOT


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    assert [link for link in links(page) if "://" not in link and not resolves(page, link)] == []


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# Run `up`, now\n\n| a |\n| - |\n| [a](#run-up-now) [b](#run) ![c](gone.png) [d](page.md) |\n")
    assert [link for link in links(page) if not resolves(page, link)] == ["#run", "gone.png"]


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) - linked == set()


def test_the_pages_that_the_source_and_the_configurations_name_exist():
    folders = (ROOT / name for name in ("cluster", "serve_app", "loadtest", "configs"))
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    named = {link for path in files for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", path.read_text())}
    assert named
    assert [link for link in named if not resolves(ROOT / "README.md", link)] == []
