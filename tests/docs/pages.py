"""Reads the manual's Markdown pages: their fenced blocks, links and headings."""

import re
from collections import Counter

from markdown_it import MarkdownIt

from tests.support.locations import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks(page):
    """Returns the page's fenced blocks in order. A block's `info` is its language, and its `map` is its lines."""
    return [token for token in _tokens(page) if token.type == "fence"]


def links(page):
    """Returns the target of every link and image on the page."""
    inline = (child for token in _tokens(page) for child in token.children or ())
    return [target for child in inline if (target := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    """Returns the anchors that GitHub gives the page's headings."""
    tokens, seen, found = _tokens(page), Counter(), set()
    for heading in (tokens[number + 1] for number, token in enumerate(tokens) if token.type == "heading_open"):
        anchor = re.sub(r"[^\w -]", "", "".join(child.content for child in heading.children).lower()).replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found
