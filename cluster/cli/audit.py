"""slotbook audit"""

from typing import Annotated

import typer

from cluster.cli.client import Client
from cluster.cli.output import AsJson, local_time, note, show_json, show_table


def audit(
    limit: Annotated[int, typer.Option(min=1, max=1000, help="How many entries.")] = 50,
    before: Annotated[int | None, typer.Option(min=0, help="Only those older than the entry with this id.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show who changed what, newest first.

    $ slotbook audit --limit 20
    """
    page = Client().get("audit", limit=limit, before=before)
    if as_json:
        show_json(page)
        return
    rows = ((e["id"], local_time(e["at"]), e["by_name"], e["by"], e["summary"]) for e in page["data"])
    show_table(("id", "when", "who", "key", "what"), rows, empty="No entries.")
    if page["has_more"]:
        note(f"For older ones, add --before {page['data'][-1]['id']}")
