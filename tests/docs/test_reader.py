"""A page whose examples are wrong fails, and the guides have no example that is skipped."""

import pytest

from tests.docs.pages import blocks
from tests.docs.reader import CANNOT_RUN, Reader, matches
from tests.support.locations import ROOT


def follow(server, *fenced):
    page = server.folder / "page.md"
    page.write_text("".join(f"```{language}\n{text}\n```\n" for language, text in fenced))
    return Reader(server).follow(page)


def test_files_variables_and_printed_ids_carry_over_to_later_blocks(server):
    ran = follow(
        server,
        ("yaml", "# saved.yaml\nkey: value"),
        ("sh", "export SAVED=$(tail -1 saved.yaml); echo bk_0123456789abcdef"),
        ("sh", "# Needs a GPU.\nfalse"),
        ("python", "import os; print(os.environ['SAVED'], 'BOOKING_ID'[-6:])"),
        ("text", "key: value abcdef"),
    )
    assert ran == 2


@pytest.mark.parametrize(
    "fenced",
    [
        [("sh", "false\ntrue")],
        [("sh", "false | cat")],
        [("sh", "make no-such-target")],
        [("python", "raise ValueError")],
        [("sh", "echo 2.00"), ("text", "3.00")],
        [("text", "...")],
    ],
)
def test_a_wrong_example_fails_and_names_its_line(server, fenced):
    with pytest.raises(AssertionError, match=r"page\.md:\d"):
        follow(server, *fenced)


def test_shown_output_leaves_out_only_what_it_marks():
    printed = "Price  2.00\nbk_0123456789abcdef  active\n"
    assert matches("...\nbk_ffffffffffffffff active", printed)
    assert not matches("bk_ffffffffffffffff active", printed)
    assert not matches("Price 2.00 ... failed", printed)


@pytest.mark.parametrize("page", ["README.md", "docs/tenants.md", "docs/operators.md"])
def test_the_readme_and_the_guides_skip_no_example(page):
    assert [block.content for block in blocks(ROOT / page) if block.content.startswith(CANNOT_RUN)] == []
