"""The metrics that /metrics shows.

`catalog.py` lists every metric and writes Prometheus text. `request_metrics.py` counts what a gateway's requests did.
The route, which gathers the samples of every gateway and of the ledger, is `serve_app.api.control.scrape`.
"""
