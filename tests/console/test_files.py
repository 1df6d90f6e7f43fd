"""The console's files are served under a strict content security policy, and no other file is."""

import pytest
from playwright.sync_api import Error


def test_the_policy_lets_no_string_become_markup_and_no_other_host_be_asked(console, server):
    page = console.page
    page.goto(f"{console.origin}/console")
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>bold</b>'")
    refused_by = """(url) => new Promise((done) => {
        addEventListener("securitypolicyviolation", (it) => it.blockedURI === url && done(it.effectiveDirective));
        fetch(url, { mode: "no-cors" }).then(() => done("nothing"), () => {});
    })"""
    assert page.evaluate(refused_by, f"{server.url}/healthz") == "connect-src"
    page.close()
    console.faults.clear()


@pytest.mark.parametrize(
    "path", ["unknown.js", "lib", "%2e%2e/routes.py", "lib/..%2f..%2froutes.py", "a%00b", "a" * 300]
)
def test_nothing_but_the_consoles_files_is_served(server, path):
    assert server.api.get(f"/console/{path}").status_code == 404
