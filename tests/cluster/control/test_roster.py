"""A roster gives the same people however it was saved, and a bad one is refused by its row."""

import csv
import io
import zipfile

import pytest
from openpyxl import Workbook

from cluster.common.errors import Invalid
from cluster.control.members.roster import read_roster

ROWS = [
    ["Email", "Name", "Role", "Budget"],
    ["student001@example.org", "Stüdent, 001", "Student", "5.50"],
    ["teacher001@example.org", "Teacher 001", "Student, Teacher", ""],
]
PEOPLE = [
    ("student001@example.org", {"name": "Stüdent, 001", "role": "member", "monthly_nanos": 5_500_000_000}),
    ("teacher001@example.org", {"name": "Teacher 001", "role": "admin"}),
]
UNTIDY = [
    ["Email"],
    ["Course 101", "Autumn"],
    [],
    ["", " E-MAIL ", "name", "ROLE", "budget"],
    ["", "", "", "", ""],
    ["", "\u00adSTUDENT001@example.org\u00a0", "Stüdent,  001", "student", "5,50"],
    ["", *ROWS[0]],
    ["", *ROWS[2]],
    ["", *ROWS[1]],
    [],
]


def as_csv(rows, separator=",", encoding="utf-8"):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    return text.getvalue().encode(encoding)


def as_xlsx(rows):
    (book := Workbook()).active.append(["Notes"])
    sheet = book.create_sheet()
    for row in rows:
        sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("rows", [ROWS, UNTIDY])
def test_separators_encodings_and_workbooks_give_the_same_people(rows):
    encodings = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
    for content in (as_xlsx(rows), *(as_csv(rows, s, encoding) for s in ",;\t|" for encoding in encodings)):
        assert read_roster(content)[1] == PEOPLE, content


@pytest.mark.parametrize(
    ("text", "column", "member"),
    [
        pytest.param(
            "Student,ID,SIS User ID,SIS Login ID,Section,Quiz (1)\n,,,,,Manual Posting\n    Points Possible,,,,,10\n"
            '"Student 001",7,S1,student001,A,9\n"Student, Test",8,,0123abcd,A,\n',
            "SIS Login ID",
            "student001",
            id="Canvas",
        ),
        pytest.param(
            '"First name",Surname,"ID number",Institution,"Email address"\nStudent,001,,,student001@example.org\n',
            "Email address",
            "student001@example.org",
            id="Moodle",
        ),
        pytest.param(
            '"Last Name"\t"First Name"\t"Username"\t"Student ID"\n"001"\t"Student"\t"student001"\t""',
            "Username",
            "student001",
            id="Blackboard",
        ),
        pytest.param(
            "Last Name,First Name,Email Address,Essay\nDate,,,Sep 1\nPoints,,,100\nClass average,,,80\n"
            "001,Student,student001@example.org,80\n",
            "Email Address",
            "student001@example.org",
            id="Google Classroom",
        ),
        pytest.param("Student;ID;Email\nStudent 001;7;\n", "ID", "7", id="an empty column"),
    ],
)
def test_a_course_systems_export_gives_its_people_and_none_of_its_other_rows(text, column, member):
    assert read_roster(text.encode()) == (column, [(member, {"name": "Student 001"})])


def test_a_person_is_not_taken_for_a_gradebooks_row_and_a_column_can_be_chosen():
    content = as_xlsx([["Last name", "Username", "Number"], ["Date", "student001", 1001]])
    assert [read_roster(content, column)[1][0].member for column in (None, "NUMBER")] == ["student001", "1001"]


def test_excels_own_forms_of_csv_give_the_same_people():
    macintosh = as_csv(ROWS, encoding="mac-roman").replace(b"\n", b"")
    for content in (macintosh, b"sep=;\r\n" + as_csv(ROWS, ";"), b'\xef\xbb\xbf"sep=,"\n' + as_csv(ROWS)):
        assert read_roster(content)[1] == PEOPLE, content


def test_numbers_in_a_workbook_are_read_as_they_are_shown():
    """Google Sheets writes whole numbers with a point, which openpyxl itself never does."""
    saved = zipfile.ZipFile(io.BytesIO(as_xlsx([["Student ID", "Budget"], [1001, 3], [123456789, 3]])))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in saved.namelist():
            part = saved.read(name).replace(b">1001<", b">1001.0<").replace(b">123456789<", b">1.23456789E8<")
            archive.writestr(name, part.replace(b"<v>3<", b"<v>0.30000000000000004<"))
    budget = {"monthly_nanos": 300_000_000}
    assert read_roster(file.getvalue())[1] == [("1001", budget), ("123456789", budget)]


def zipped(size):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("part.xml", b" " * size)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (
            b"Title\nEmail,Name\na@example.org,A\n\n,B\nc,C\n",
            "Row 5: it has nothing under Email. Row 6: 'c' is no email",
        ),
        (b"Login,Budget\na,1\nA,2\n", "Row 3: a is in row 2 too"),
        (b'Login,Budget\na,"1,000"\n', "Row 2: the budget 1,000 could mean two things"),
        (b"Login,Budget\na,1.000\nb,n/a\n", "Row 2: the budget 1.000 could .* Row 3: 'n/a' is not an amount"),
        (b"ID\n1.23457E+11\n", "Row 2: a spreadsheet has rounded the id"),
        (b"Login\n=1+1\n", "Row 2: '=1\\+1' is no address"),
        (b"Name,Login\nStudent, 001,student001\n", "Row 2: it has more cells"),
        (b'Login,Note\na,"open\nb,\n', "Row 2 opens a quotation"),
        (b"student001@example.org\n", "no column with a heading such as Email"),
        (b"Email\n\n", "names nobody"),
        (b"", "no column"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "old .xls workbook"),
        (b"Login\n" + b"".join(b"s%d\n" % n for n in range(2001)), "may have 2000 people"),
        (b"Login\n" + b"\n" * 30_000 + b"a", "more than 20000 rows"),
        (b"a" * 3_000_000, "larger than 2 MiB"),
        (zipped(10), "cannot be read as xlsx"),
        (zipped(20_000_000), "more than 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_roster_is_refused_with_its_cause(content, problem):
    with pytest.raises(Invalid, match=problem):
        read_roster(content)


@pytest.mark.parametrize("name", ["Student 学生", "Studentн", "Stüdentß"])
def test_even_a_short_file_in_utf_8_is_never_taken_for_another_encoding(name):
    assert read_roster(f"Name,Login\n{name},student001\n".encode())[1] == [("student001", {"name": name})]
