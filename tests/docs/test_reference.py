"""The reference names the whole public surface."""

import re

from cluster.config.section import Section
from serve_app.api.fastapi_app import build_api
from tests.support.locations import ROOT


def test_every_configuration_key_is_described():
    page = (ROOT / "docs/configuration.md").read_text()
    keys = {key for section in Section.__subclasses__() for key in section.model_fields}
    assert {key for key in keys if f"`{key}`" not in page and f"## {key}" not in page} == set()


def test_every_route_and_error_code_is_listed():
    page = (ROOT / "docs/reference.md").read_text()
    routes = {path.rpartition("/")[2] for path in build_api(None, None, None).openapi()["paths"]}
    assert {route for route in routes if not route.startswith("{") and f"/{route}" not in page} == set()

    source = "".join(path.read_text() for folder in ("cluster", "serve_app") for path in (ROOT / folder).rglob("*.py"))
    kinds = "Invalid|Unauthenticated|Forbidden|NotFound|Conflict|TooLarge|OutOfFunds|Busy|ReplicaFailed|Unavailable"
    kinds += "|RateLimited|Abandoned"
    codes = set(re.findall(rf'(?:{kinds})\(\s*"(\w+)",', source))
    never_seen = {"device_taken", "device_quarantined", "disconnected", "tokenizer_not_found"}
    never_seen |= {"host_withdrawn", "host_full", "tunnel_unknown"}  # No client of the API gets these.
    assert {code for code in codes if f"`{code}`" not in page} == never_seen
