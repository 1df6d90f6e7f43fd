"""Fits panes into a terminal of any size.

All text goes through `_text`, so that no name is taken for markup or for control characters.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.text import Text

from cluster.cli.top.panes import BLANK, Pane
from cluster.common.text import one_line

_GAP = "  "
_NAME_WIDTH = 24
"""A wide column is cut to a third of the screen, but not below this. A wider last column is taken for prose."""
_SCROLLS = {"up": -1, "down": 1}
_PAGES = {"page up": -1, "page down": 1}


@dataclass
class Screen:
    """The state that the keys change: which pane is shown, and how far it is scrolled."""

    focused: int | None = None
    """The index of the pane that has the whole screen, or None if all are shown."""
    first_row: int = 0
    _page_rows: int = 1

    def press(self, key: str, panes: Sequence[Pane]) -> None:
        if key == "tab":
            following = 0 if self.focused is None else self.focused + 1
            self.focused, self.first_row = following if following < len(panes) else None, 0
        else:
            self.first_row += _SCROLLS.get(key, 0) + _PAGES.get(key, 0) * self._page_rows

    def draw(self, head: Sequence[Text], panes: Sequence[Pane], width: int, height: int) -> Text:
        """Returns exactly `height` lines. If the panes do not all fit, it shows one of them."""
        available = max(height - len(head) - 1, 2)
        self._page_rows = available - 1
        if self.focused is None and available >= 2 * len(panes):
            gap = int(available >= 4 * len(panes))
            shares = _share_rows([max(len(pane.rows), 1) for pane in panes], available - len(panes) * (1 + gap))
            tables = (table(pane, width, 0, rows) for pane, rows in zip(panes, shares, strict=True))
            body, keys = [line for lines in tables for line in (*[Text()] * gap, *lines)], "Tab: one pane"
        else:
            pane = panes[self.focused or 0]
            self.first_row = max(min(self.first_row, len(pane.rows) - self._page_rows), 0)
            body, keys = table(pane, width, self.first_row, self._page_rows), "Tab: next  Up, Down, PgUp, PgDn: scroll"
        lines = [*head, *body, *[Text()] * (available - len(body)), Text(f"q: quit  {keys}", "dim")][:height]
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        return Text("\n", no_wrap=True, end="").join(lines)


def heading(title: str, totals: Sequence[str], problem: str | None) -> list[Text]:
    """Returns the two lines at the top: the title, and the problem if there is one or else the totals."""
    second = _text(problem, "bold reverse red") if problem else _text("   ".join(totals))
    return [_text(title, "bold"), second]


def table(pane: Pane, width: int | None = None, first: int = 0, max_rows: int | None = None) -> list[Text]:
    """Lays out a pane's rows. Columns that do not fit in `width` are left out from the right; the last may be cut."""
    rows = pane.rows[first : None if max_rows is None else first + max_rows]
    part = f" {first + 1}-{first + len(rows)} of {len(pane.rows)}" if len(rows) < len(pane.rows) else ""
    headings = [pane.name.upper() + part, *(heading.lstrip(">").upper() for heading in pane.headings)]
    if not rows:
        return [_line([_text(headings[0])], [width or 0], [False], "reverse"), _text(pane.empty, "dim")]
    cells = [[_text("-" if cell is None else cell) for cell in row.cells] for row in rows]
    kept = [n for n in range(len(headings)) if any(row.cells[n] != BLANK for row in rows)]
    widths = [max(cell_len(headings[n]), *(line[n].cell_len for line in cells)) for n in kept]
    if width is not None:
        widths = list(_fit_widths(widths, width))
    is_right = [n > 0 and pane.headings[n - 1].startswith(">") for n in kept]
    top = _line([_text(headings[n]) for n in kept], widths, is_right, "reverse")
    top.pad_right(max((width or 0) - top.cell_len, 0))
    styles = ("red" if row.is_problem else "" for row in rows)
    return [top, *(_line([c[n] for n in kept], widths, is_right, s) for c, s in zip(cells, styles, strict=True))]


def _text(value: object, style: str = "") -> Text:
    return Text(one_line(value), style)


def _line(cells: Sequence[Text], widths: Sequence[int], is_right: Sequence[bool], style: str) -> Text:
    for cell, width, right in zip(cells, widths, is_right, strict=False):
        if width:
            cell.truncate(width, overflow="ellipsis")
            cell.align("right" if right else "left", width)
    return Text(_GAP, style).join(cells[: len(widths)])


def _fit_widths(widths: Sequence[int], available: int) -> Iterator[int]:
    """Yields the width of each column from the left, and stops at the first one that does not fit."""
    widest = max(available // 3, _NAME_WIDTH)
    for number, wanted in enumerate(widths):
        is_prose = number == len(widths) - 1 and wanted > _NAME_WIDTH
        width = min(wanted, available if is_prose else widest)
        if number and (width > available or (is_prose and width < _NAME_WIDTH // 2)):
            return
        yield width
        available -= width + len(_GAP)


def _share_rows(wanted: Sequence[int], available: int) -> list[int]:
    """Divides the available rows equally among the panes. What one of them does not need goes to the others."""
    shares = [0] * len(wanted)
    for done, number in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[number] = min(wanted[number], available // (len(wanted) - done))
        available -= shares[number]
    return shares
