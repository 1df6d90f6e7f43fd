"""Reads a roster as a course system or a spreadsheet saves it: as CSV with any separator, or as xlsx.

Columns are known by their headings, and any others are ignored. Whatever stands above the headings is a title.
"""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from cluster.common.errors import Invalid
from cluster.common.units import MIB, parse_amount, to_nanos
from cluster.control.members.terms import MemberTerms, folded, member_name

MOST_PEOPLE = 2000
MOST_BYTES = 2 * MIB

_MOST_UNZIPPED = 16 * MIB
_MOST_ROWS = 10 * MOST_PEOPLE
_MOST_COLUMNS = 64
_MOST_TITLE_ROWS = 30
_MOST_PROBLEMS = 10

_IDENTIFIERS = (
    *("member", "email", "emailaddress", "studentemail", "mail"),
    *("username", "login", "loginid", "sisloginid", "netid", "userid", "sisuserid", "studentid", "idnumber", "id"),
)
"""The first of these headings whose column is not empty names the members."""
_HEADINGS = {
    "name": ("name", "fullname", "student", "studentname"),
    "first": ("firstname", "givenname"),
    "last": ("lastname", "surname", "familyname"),
    "role": ("role", "roles"),
    "budget": ("budget", "monthlybudget"),
}
_ADMINS = {"admin", "teacher", "editingteacher", "instructor"}
_NOT_PEOPLE = {"pointspossible", "manualposting", "muted", "date", "points", "classaverage", "total"}
"""Gradebooks have rows that begin with these words, and name nobody."""
_TEST_STUDENT = "student, test"
"""Canvas lists the student as whom a teacher previews the course."""

_Row = Sequence[str]


def read_roster(content: bytes, column: str | None = None) -> tuple[str, list[MemberTerms]]:
    """Returns the heading of the column that names the members, and the people. `column` chooses that heading."""
    if len(content) > MOST_BYTES:
        raise _refusal(f"The file is larger than {MOST_BYTES // MIB} MiB. Delete the columns of grades.")
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise _refusal("The file is an old .xls workbook, or has a password. Save it as CSV, or as xlsx without one.")
    identifiers = (_word(column),) if column else _IDENTIFIERS
    known = {*identifiers, *chain(*_HEADINGS.values())}
    readings = _sheets(content) if content.startswith(b"PK\x03\x04") else _by_each_separator(content)
    found = [
        (len(known.intersection(words)), len(words), at, top, rest)
        for top, rest in ((list(islice(rows, _MOST_TITLE_ROWS)), rows) for rows in readings)
        for at, words in enumerate([_word(cell) for cell in row] for row in top)
        if not set(identifiers).isdisjoint(words)
    ]
    if not found:
        wanted = f"the heading {column!r:.80}" if column else "a heading such as Email, Username, Login ID or Member"
        raise _refusal(f"The roster has no column with {wanted}. Add that heading, or name another column.")
    # A title may hold a heading's word, and so may a row that the wrong separator divides.
    *_, at, top, rest = max(found, key=lambda candidate: candidate[:2])
    below = [*top[at + 1 :], *islice(rest, _MOST_ROWS)]
    if any(map(any, rest)):
        raise _refusal(f"The roster has more than {_MOST_ROWS} rows.")
    if below and any(below[-1]):
        raise _refusal(f"Row {at + 1 + len(below)} opens a quotation that is never closed.")
    return _people(top[at], dict(enumerate(below, at + 2)), identifiers)


def _by_each_separator(content: bytes) -> Iterator[Iterator[_Row]]:
    """Yields the rows as each separator would divide them. The last row is empty, unless a quotation swallows it."""
    from bs4 import UnicodeDammit  # Like openpyxl, it is slow to import, and few gateways ever need it.

    legacy = "windows-1252" if b"\n" in content else "mac-roman"  # Only "CSV (Macintosh)" has no line feeds.
    text = UnicodeDammit(content, user_encodings=[json.detect_encoding(content), legacy]).unicode_markup

    def rows(separator: str) -> Iterator[_Row]:
        reader = csv.reader(io.StringIO(f"{text}\n\n", newline=""), delimiter=separator, skipinitialspace=True)
        try:
            yield from map(_cleaned, reader)
        except csv.Error as error:
            raise _refusal(f"Line {reader.line_num} cannot be read as CSV: {error}.") from None

    return map(rows, ",;\t|")


def _sheets(content: bytes) -> Iterator[Iterator[_Row]]:
    """Yields the rows of each visible sheet of a workbook, and then an empty one."""
    from openpyxl import load_workbook

    try:
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()) > _MOST_UNZIPPED:
            raise ValueError(f"it holds more than {_MOST_UNZIPPED // MIB} MiB")
        sheets = load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets
        for sheet in [sheet for sheet in sheets if sheet.sheet_state == "visible"][:10]:
            sheet.reset_dimensions()  # Some programs state a wrong size.
            cells = sheet.iter_rows(max_col=_MOST_COLUMNS, values_only=True)
            yield iter([*map(_cleaned, islice(cells, 2 * _MOST_ROWS)), []])
    except Exception as error:  # A damaged workbook can fail in any way.
        raise _refusal(f"The file cannot be read as xlsx: {error!s:.200}. Save it as CSV.") from None


def _cleaned(cells: Iterable[object]) -> _Row:
    """Returns cells as text, without the odd spaces and invisible characters that copying leaves."""
    words = (_as_shown(cell).split() for cell in cells)
    return ["".join(filter(str.isprintable, " ".join(one))).strip() if one else "" for one in words]


def _as_shown(cell: object) -> str:
    """Google Sheets stores the id 1001 as 1001.0, and a spreadsheet shows 15 digits."""
    return "" if cell is None else f"{cell:.15G}" if isinstance(cell, float) else str(cell)


def _people(headings: _Row, rows: Mapping[int, _Row], identifiers: Sequence[str]) -> tuple[str, list[MemberTerms]]:
    words = list(map(_word, headings))
    columns = {word: at for at, word in reversed(list(enumerate(words)))}
    filled = {number: row for number, row in rows.items() if any(row) and list(map(_word, row)) != words}
    cells = {n: {word: row[at] for word, at in columns.items() if at < len(row)} for n, row in filled.items()}
    identifier = next((one for one in identifiers if any(row.get(one) for row in cells.values())), "")
    heading, problems = headings[columns.get(identifier, 0)], []
    people: dict[str, tuple[int, MemberTerms]] = {}
    for number, row in filled.items() if identifier else ():
        try:
            if any(row[len(headings) :]):
                raise ValueError("it has more cells than there are headings")
            if not _is_placeholder(row, cells[number].get(identifier, "")):
                person = _person(cells[number], identifier, heading)
                # Somebody who is in two sections is listed twice.
                earlier, same = people.setdefault(person.member, (number, person))
                if folded(repr(same)) != folded(repr(person)):
                    raise ValueError(f"{person.member} is in row {earlier} too, with other values")
        except ValueError as problem:
            problems.append(f"Row {number}: {problem}.")
    if problems:
        more = [f"{len(problems) - _MOST_PROBLEMS} more rows are wrong."] * (len(problems) > _MOST_PROBLEMS)
        raise _refusal(" ".join(["Nothing was imported.", *problems[:_MOST_PROBLEMS], *more]))
    if not people:
        raise _refusal("The roster has headings, but names nobody under them.")
    if len(people) > MOST_PEOPLE:
        raise _refusal(f"A roster may have {MOST_PEOPLE} people, and this has {len(people)}. Import it in parts.")
    return heading, [person for _, person in people.values()]


def _is_placeholder(row: _Row, member: str) -> bool:
    first = next(filter(None, row))
    return (not member and _word(first) in _NOT_PEOPLE) or (first.lower() == _TEST_STUDENT and "@" not in member)


def _person(row: Mapping[str, str], identifier: str, heading: str) -> MemberTerms:
    cell = {part: next(filter(None, map(row.get, words)), "") for part, words in _HEADINGS.items()}
    if not (member := row.get(identifier)):
        raise ValueError(f"it has nothing under {heading}")
    if "mail" in identifier and not re.fullmatch(r"[^@]+@[^@]+", member):
        raise ValueError(f"{member!r:.60} is no email address")
    if re.fullmatch(r"\d([.,]\d+)?E\+\d+", member):
        raise ValueError(f"a spreadsheet has rounded the id {member}. Format that column as text")
    changes: dict[str, Any] = {}
    if name := f"{cell['first']} {cell['last']}".strip() or cell["name"]:
        changes["name"] = name[:128]
    if cell["role"]:
        changes["role"] = "member" if _ADMINS.isdisjoint(map(_word, cell["role"].split(","))) else "admin"
    if cell["budget"]:
        changes["monthly_nanos"] = _budget(cell["budget"])
    return MemberTerms(member_name(member), changes)


def _budget(text: str) -> int:
    """Reads an amount with a decimal point or comma. Before three digits, either could also mark thousands."""
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise ValueError(f"the budget {text} could mean two things. Write no mark for thousands, and two decimals")
    return to_nanos(parse_amount(text.replace(",", ".") if re.fullmatch(r"\d*,\d+", text) else text))


def _word(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _refusal(message: str) -> Invalid:
    return Invalid("invalid_roster", message, param="file")
