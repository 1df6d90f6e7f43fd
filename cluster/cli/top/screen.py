"""Fits panes into a terminal of any size. Every text goes through `_text`, so none is taken for markup or controls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.text import Text

from cluster.cli.output import one_line
from cluster.cli.top.panes import BLANK, Pane

_GAP = "  "
_NARROWEST_NAME = 24
_SCROLLS = {"up": -1, "down": 1}
_PAGES = {"page up": -1, "page down": 1}


@dataclass
class Screen:
    only: int | None = None
    """The pane that has the whole screen."""
    first_row: int = 0
    _page: int = 1

    def press(self, key: str, panes: Sequence[Pane]) -> None:
        if key == "tab":
            following = 0 if self.only is None else self.only + 1
            self.only, self.first_row = following if following < len(panes) else None, 0
        else:
            self.first_row += _SCROLLS.get(key, 0) + _PAGES.get(key, 0) * self._page

    def draw(self, head: Sequence[Text], panes: Sequence[Pane], width: int, height: int) -> Text:
        room = max(height - len(head) - 1, 2)
        self._page = room - 1
        if self.only is None and room >= 2 * len(panes):
            gap = int(room >= 4 * len(panes))
            shares = _share([max(len(pane.rows), 1) for pane in panes], room - len(panes) * (1 + gap))
            tables = (table(pane, width, 0, rows) for pane, rows in zip(panes, shares, strict=True))
            body, keys = [line for lines in tables for line in (*[Text()] * gap, *lines)], "Tab: one pane"
        else:
            pane = panes[self.only or 0]
            self.first_row = max(min(self.first_row, len(pane.rows) - self._page), 0)
            body, keys = table(pane, width, self.first_row, self._page), "Tab: next  Up, Down, PgUp, PgDn: scroll"
        lines = [*head, *body, *[Text()] * (room - len(body)), Text(f"q: quit  {keys}", "dim")][:height]
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        return Text("\n", no_wrap=True, end="").join(lines)


def heading(title: str, figures: Sequence[str], problem: str | None) -> list[Text]:
    second = _text(problem, "bold reverse red") if problem else _text("   ".join(figures))
    return [_text(title, "bold"), second]


def table(pane: Pane, width: int | None = None, first: int = 0, most: int | None = None) -> list[Text]:
    """Columns that do not fit in `width` are left out, from the right. The last may be cut."""
    rows = pane.rows[first : None if most is None else first + most]
    part = f" {first + 1}-{first + len(rows)} of {len(pane.rows)}" if len(rows) < len(pane.rows) else ""
    headings = [pane.name.upper() + part, *(heading.lstrip(">").upper() for heading in pane.headings)]
    if not rows:
        return [_line([_text(headings[0])], [width or 0], [False], "reverse"), _text(pane.empty, "dim")]
    cells = [[_text("-" if cell is None else cell) for cell in row.cells] for row in rows]
    kept = [n for n in range(len(headings)) if any(row.cells[n] != BLANK for row in rows)]
    widths = [max(cell_len(headings[n]), *(line[n].cell_len for line in cells)) for n in kept]
    if width is not None:
        widths = list(_fit(widths, width))
    is_right = [n > 0 and pane.headings[n - 1].startswith(">") for n in kept]
    top = _line([_text(headings[n]) for n in kept], widths, is_right, "reverse")
    top.pad_right(max((width or 0) - top.cell_len, 0))
    styles = ("red" if row.is_trouble else "" for row in rows)
    return [top, *(_line([c[n] for n in kept], widths, is_right, s) for c, s in zip(cells, styles, strict=True))]


def _text(value: object, style: str = "") -> Text:
    return Text(one_line(value), style)


def _line(cells: Sequence[Text], widths: Sequence[int], is_right: Sequence[bool], style: str) -> Text:
    for cell, width, right in zip(cells, widths, is_right, strict=False):
        if width:
            cell.truncate(width, overflow="ellipsis")
            cell.align("right" if right else "left", width)
    return Text(_GAP, style).join(cells[: len(widths)])


def _fit(widths: Sequence[int], room: int) -> Iterator[int]:
    widest = max(room // 3, _NARROWEST_NAME)
    for number, wanted in enumerate(widths):
        is_prose = number == len(widths) - 1 and wanted > _NARROWEST_NAME
        width = min(wanted, room if is_prose else widest)
        if number and (width > room or (is_prose and width < _NARROWEST_NAME // 2)):
            return
        yield width
        room -= width + len(_GAP)


def _share(wanted: Sequence[int], room: int) -> list[int]:
    """Equally, and what one does not need goes to the others."""
    shares = [0] * len(wanted)
    for done, number in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[number] = min(wanted[number], room // (len(wanted) - done))
        room -= shares[number]
    return shares
