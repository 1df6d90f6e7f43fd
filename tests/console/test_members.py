"""An admin runs a course in the console, and a member is offered only what is theirs."""

import csv
import io

from playwright.sync_api import expect


def test_an_admin_imports_a_roster_and_manages_members_and_the_operator_archives(
    console, visit, operator, server, tenant
):
    def choose(text):
        file = {"name": "roster.csv", "mimeType": "text/csv", "buffer": text.encode("cp1252")}
        console.dialog.get_by_label("File").set_input_files(file)

    console.sign_in(tenant.key, "members").press("Import a roster")
    choose("Email;Name\nstudent001@example.org;Stüdent 001\nstudent002;Student 002\n")
    expect(console.dialog.get_by_role("alert")).to_contain_text("Row 3: 'student002' is no email address")
    console.fill(monthly_budget="5", booking="denied")
    choose("Email;Name\nstudent001@example.org;Stüdent 001\nstudent002@example.org;<b>Student</b> 002\n")
    expect(console.dialog).to_contain_text("To add (2)")
    console.submit("Import")
    first, _ = csv.DictReader(io.StringIO(console.download(console.dialog).removeprefix("\ufeff")))
    console.press("Done")
    expect(console.row("student001")).to_contain_text("Stüdent 001MemberMay not bookactive5.00 a month")

    console.press("Change", console.row("<b>Student</b> 002"))
    console.dialog.get_by_label("Is an admin").check()
    console.submit("Save", concurrency=2)
    expect(console.row("student002")).to_contain_text("AdminMay not bookactive5.00 a month · 2 at once")
    console.press("New member")
    console.submit("Add the member", member="Student003")
    expect(console.dialog).to_contain_text("sk-slotbook-")
    console.press("Done")
    console.press("Remove", console.row("student003"))
    expect(console.dialog).to_contain_text("Keys that end1")
    console.submit("Remove")
    expect(console.row("student003")).to_contain_text("removed")

    student = visit(server).sign_in(first["key"], "usage")
    expect(student.page.locator(".stats")).to_contain_text("of 5.00")
    expect(student.page.locator(".stats")).not_to_contain_text("Balance")
    links = student.page.get_by_role("navigation").get_by_role("link").all_inner_texts()
    assert {"Members", "Invoices"}.isdisjoint(links)
    for link in links:
        text = student.go(link.lower() + "?visit").page.locator("body").inner_text()
        assert [words for words in ("student002", "New booking", "could not be loaded") if words in text] == []
    for page in (student, console):
        page.page.close()

    staff = operator("tenants")
    row = staff.page.get_by_role("row").filter(has=staff.page.get_by_text(tenant.name, exact=True))
    staff.press("Settings", row)
    staff.dialog.get_by_label("Keep its prompts").check()
    staff.submit("Save", cost_centre="0042", longest_booking="2h", models="chat")
    shown = server.api.get(f"/api/v1/tenants/{tenant.name}").json()
    settings = [shown[name] for name in ("keep_in_cluster", "cost_centre", "longest_booking", "models")]
    assert settings == [True, "0042", 7200, ["chat"]]
    staff.press("Archive", row)
    expect(staff.dialog).to_contain_text("Members who leave2Keys that end3")
    staff.submit("Archive")
    expect(row).to_contain_text("Archived")
    assert tenant.http.get("/api/v1/keys").status_code == 401
